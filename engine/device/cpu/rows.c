/* The rows of float32 tiles that kernels read and write in place. See borrowing.py. */

#include "prelude.h"

/* Points each row that the mask cuts at a filled copy in `own`. Returns where the others lie. */
struct span tg_borrow(pointer *rows, float *own, int count, int n, const int32_t *first,
                      const int32_t *end, float other) {
  struct span span = {__INT64_MAX__, 0};
  for (int i = 0; i < count; i++, own += n) {
    if (first[i] <= 0 && end[i] >= n) {
      if (rows[i] < span.low) span.low = rows[i];
      if (rows[i] + 4 * n > span.high) span.high = rows[i] + 4 * n;
      continue;
    }
    load_f32(own, rows[i], n, first[i], end[i], other);
    rows[i] = (pointer)own;
  }
  return span;
}

/* Copies every row to `own`, after which the tile borrows nothing. */
struct span tg_own(pointer *rows, float *own, int count, int n) {
  for (int i = 0; i < count; i++, own += n) {
    if (rows[i] != (pointer)own) __builtin_memcpy(own, (float *)rows[i], 4 * n);
    rows[i] = (pointer)own;
  }
  return (struct span){0, 0};
}
