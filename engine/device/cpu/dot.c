/* The product of two tiles, whose sizes are powers of two. It is built once, not with every kernel. */

#include "prelude.h"

/* Six rows of WIDTH vectors fit in registers beside their operands. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define WIDTH 4
#else
#define WIDTH 2
#endif

/* Of an operand of this many rows and columns. */
INLINE float element(const struct operand *x, int rows, int columns, int i, int j) {
  int count = x->transposed ? columns : rows, row = x->transposed ? j : i, at = x->transposed ? i : j;
  return ((const float *)x->runs[at / x->run * count + row])[at % x->run];
}

#if LANES == 16
#define ZIP(o) o, 16 + o, 1 + o, 17 + o, 2 + o, 18 + o, 3 + o, 19 + o, \
               4 + o, 20 + o, 5 + o, 21 + o, 6 + o, 22 + o, 7 + o, 23 + o
#elif LANES == 8
#define ZIP(o) o, 8 + o, 1 + o, 9 + o, 2 + o, 10 + o, 3 + o, 11 + o
#else
#define ZIP(o) o, 4 + o, 1 + o, 5 + o
#endif

#ifdef __clang__
#define INTERLEAVE(x, y, from) __builtin_shufflevector(x, y, ZIP(from))
#else
typedef int indices __attribute__((vector_size(4 * LANES)));
#define INTERLEAVE(x, y, from) __builtin_shuffle(x, y, (indices){ZIP(from)})
#endif

/* Interleaving the two halves of a square, once for each bit of its size, transposes it. */
INLINE void transpose(float *out, long stride, const pointer *rows, long at, long run) {
  vector square[LANES], next[LANES];
  for (int r = 0; r < LANES; r++) {
    square[r] = *(const vector *)(rows[r] + 4 * at);
    PREFETCH(rows[r] + 4 * (at + run)); /* for the next turn */
  }
#pragma GCC unroll 4
  for (int bit = 1; bit < LANES; bit *= 2) {
    for (int r = 0; r < LANES / 2; r++) {
      next[2 * r] = INTERLEAVE(square[r], square[r + LANES / 2], 0);
      next[2 * r + 1] = INTERLEAVE(square[r], square[r + LANES / 2], LANES / 2);
    }
    for (int r = 0; r < LANES; r++) square[r] = next[r];
  }
  for (int r = 0; r < LANES; r++) *(vector *)(out + r * stride) = square[r];
}

/* b as a row-major array: where it lies if it is one, and else in `spare`. */
static const float *packed(const struct operand *b, float *spare, long k, long n) {
  const pointer *runs = b->runs;
  long run = b->run, gaps = b->transposed || run < n;
  if (!gaps)
    for (long p = 0; p < k; p++) gaps |= runs[p] - runs[0] - 4 * n * p;
  if (!gaps) return (const float *)runs[0];
  if (run < LANES || n < LANES) {
    for (long i = 0; i < k * n; i++) spare[i] = element(b, k, n, i / n, i % n);
  } else if (b->transposed) {
    for (long band = 0; band < k; band += run, runs += n)
      for (long j = 0; j < n; j += LANES)
        for (long p = 0; p < run; p += LANES)
          transpose(spare + (band + p) * n + j, n, runs + j, p, run);
  } else {
    for (long band = 0; band < n; band += run, runs += k)
      for (long p = 0; p < k; p++)
        for (long j = 0; j < run; j += LANES) {
          *(vector *)(spare + p * n + band + j) = *(const vector *)(runs[p] + 4 * j);
          __asm__(""); /* or this becomes a call of memcpy */
        }
  }
  return spare;
}

/* Keeps rows x width vectors of c in registers for the whole of k. Unrolled, GCC spills them. */
INLINE void block(float *c, const pointer *a, const int transposed, long i, const float *b, long n,
                  long k, const int rows, const int width) {
  vector sums[8][4];
  const float *left[8];
  prefetch(least(rows * width * k / 16, 16));
  c += i * n;
  for (int r = 0; r < rows; r++) {
    if (!transposed) left[r] = (const float *)a[i + r];
    /* A row's next k elements are those of the next turn. */
    for (long p = 0; !transposed && width > 1 && p < k; p += LINE / 4) PREFETCH(left[r] + k + p);
    for (int v = 0; v < width; v++) sums[r][v] = ((vector *)(c + r * n))[v];
  }
  for (long p = 0; p < k; p++, b += n) {
    vector right[4];
    for (int v = 0; v < width; v++) right[v] = ((const vector *)b)[v];
    for (int r = 0; r < rows; r++) {
      float x = transposed ? ((const float *)a[p])[i + r] : left[r][p];
      for (int v = 0; v < width; v++) sums[r][v] += x * right[v];
    }
  }
  for (int r = 0; r < rows; r++)
    for (int v = 0; v < width; v++) ((vector *)(c + r * n))[v] = sums[r][v];
}

INLINE void blocks(float *c, const pointer *a, const int transposed, const float *b, long m, long n,
                   long k, const int width) {
  for (long j = 0; j < n; j += width * LANES) {
    long i = 0; /* a power of two is some sixes, and then fours */
    if (width * 8 <= WIDTH * 6) /* it takes eight sums to keep two multipliers busy */
      for (; m - i >= 8; i += 8) block(c + j, a, transposed, i, b + j, n, k, 8, width);
    else
      for (; m - i > 8; i += 6) block(c + j, a, transposed, i, b + j, n, k, 6, width);
    for (; i < m; i += 4) block(c + j, a, transposed, i, b + j, n, k, 4, width);
  }
}

/* For one band of a. */
INLINE void multiply(float *c, const pointer *a, const int transposed, const float *b, long m, long n,
                     long k) {
  if (n >= WIDTH * LANES) blocks(c, a, transposed, b, m, n, k, WIDTH);
  else if (n >= 2 * LANES) blocks(c, a, transposed, b, m, n, k, 2);
  else if (k == 16) blocks(c, a, transposed, b, m, LANES, 16, 1); /* loads at known offsets */
  else blocks(c, a, transposed, b, m, LANES, k, 1);
}

static int are_zeros(const pointer *rows, int count) {
  pointer others = rows[0] ^ (pointer)zeros;
  if (!others)
    for (int i = 0; i < count; i++) others |= rows[i] ^ (pointer)zeros;
  return !others;
}

static int are_finite(const float *x, int count) {
  int32_t largest = 0;
  for (int i = 0; i < count; i++) largest = greatest(largest, to_f32(x[i]) & 0x7fffffff);
  return largest < 0x7f800000;
}

/* c += a b, where c is row-major. `spare` has room for b. */
void tg_dot(float *c, const struct operand *a, const struct operand *b, float *spare, int m, int n,
            int k) {
  const float *right = packed(b, spare, k, n);
  const pointer *runs = a->runs;
  long run = a->run;
  if (n < LANES || (a->transposed ? run : m) < 4) {
    for (int i = 0; i < m; i++)
      for (int p = 0; p < k; p++) {
        float x = element(a, m, k, i, p);
        for (int j = 0; j < n; j++) c[i * n + j] += x * right[p * n + j];
      }
  } else if (a->transposed) {
    for (long i = 0; i < m; i += run, runs += k)
      if (!(are_zeros(runs, k) && are_finite(right, k * n))) /* as a last tile's padding is */
        multiply(c + i * n, runs, 1, right, run, n, k);
  } else {
    for (long p = 0; p < k; p += run, runs += m) multiply(c, runs, 0, right + p * n, m, n, run);
  }
}
