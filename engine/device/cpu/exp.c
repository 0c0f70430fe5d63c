/* The exponential of a whole tile, with the bits of `tg_expf`. */

#include "prelude.h"

#define PIECE 64
#define LARGEST_PLAIN 86.0f /* up to this magnitude, a result is a normal number */
/* What INTERLEAVED works on, hidden so that the compiler keeps that work. */
#define SPARE_BYTES struct { char bytes[64]; } spare, *volatile hidden = &spare, *t = hidden

INLINE int are_plain(const float *x, int count) {
  int32_t largest = 0;
  VECTOR for (int i = 0; i < count; i++) largest = greatest(largest, to_f32(x[i]) & 0x7fffffff);
  return largest <= to_f32(LARGEST_PLAIN);
}

static __attribute__((noinline)) void exp_of_plain(float *tile, int count) {
  SPARE_BYTES;
  for (float *x = tile; x < tile + count; x += PIECE) {
    prefetch(2 * PIECE * 4 / LINE);
    INTERLEAVED(i, PIECE) {
      int32_t exponent;
      float fraction = exp_fraction(x[i], &exponent);
      x[i] = from_f32(to_f32(fraction) + (exponent << 23));
    }
  }
}

/* `count` is a multiple of PIECE. Few pieces need the care that special values take. */
void tg_exp_in_place(float *tile, int count) {
  SPARE_BYTES;
  if (are_plain(tile, count)) return exp_of_plain(tile, count);
  for (float *x = tile; x < tile + count; x += PIECE) {
    int32_t vanishing = 0;
    for (int i = 0; i < PIECE; i++) vanishing += x[i] < -104.0f;
    if (vanishing == PIECE) { /* as masked lanes do */
      for (int i = 0; i < PIECE; i++) x[i] = 0;
    } else if (are_plain(x, PIECE)) {
      exp_of_plain(x, PIECE);
    } else {
      INTERLEAVED(i, PIECE) x[i] = tg_expf(x[i]);
    }
  }
}
