/* The rows of float32 tiles that kernels read where they lie. See borrowing.py. */

#include "prelude.h"

#define ZEROS 4096

static const _Alignas(64) float zeros[ZEROS];

/* Points each row that the mask cuts at a filled copy in `own`, or at `zeros`. */
void tg_borrow(pointer *restrict rows, float *own, int count, int n, const int32_t *first,
               const int32_t *end, float other) {
  int32_t copies = 0, blank = !to_f32(other) && n <= ZEROS;
  for (int i = 0; i < count; i++) {
    int32_t is_zero = blank & (first[i] >= end[i]);
    rows[i] = is_zero ? (pointer)zeros : rows[i];
    copies |= !is_zero & (end[i] - first[i] < n);
  }
  for (int i = 0; copies && i < count; i++, own += n) {
    if (rows[i] == (pointer)zeros || end[i] - first[i] >= n) continue;
    if (n == 16) load_f32(own, rows[i], 16, first[i], end[i], other); /* with no loop */
    else load_f32(own, rows[i], n, first[i], end[i], other);
    rows[i] = (pointer)own;
  }
}

/* Copies every row to `own`, after which the tile borrows nothing. */
struct span tg_own(pointer *rows, float *own, int count, int n) {
  for (int i = 0; i < count; i++, own += n) {
    if (rows[i] != (pointer)own) __builtin_memcpy(own, (float *)rows[i], 4 * n);
    rows[i] = (pointer)own;
  }
  return (struct span){0, 0};
}

void tg_point(pointer *rows, const float *first, int count, int stride) {
  for (long i = 0; i < count; i++) rows[i] = (pointer)(first + i * stride);
}
