/* The product of two tiles. It is built once, not with every kernel. */

#if defined(__AVX512F__)
#define LANES 16
#define SUMS 16 /* accumulators that fit in registers beside their operands */
#elif defined(__AVX__)
#define LANES 8
#define SUMS 8
#elif defined(__aarch64__)
#define LANES 4
#define SUMS 16
#else
#define LANES 4
#define SUMS 8
#endif

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Keeps a block of rows x width vectors of c in registers for the whole of k. */
static inline __attribute__((always_inline)) void blocks(
    float *c, const float *a, long a_row, long a_step, const float *b, long m, long n, long k,
    const int rows, const int width) {
  for (long j = 0; j < n; j += width * LANES)
    for (long i = 0; i < m; i += rows) {
      vector sums[8][4];
      for (int r = 0; r < rows; r++)
        for (int v = 0; v < width; v++) sums[r][v] = ((vector *)(c + (i + r) * n + j))[v];
      for (long p = 0; p < k; p++)
        for (int r = 0; r < rows; r++) {
          float left = a[(i + r) * a_row + p * a_step];
          for (int v = 0; v < width; v++) sums[r][v] += left * ((const vector *)(b + p * n + j))[v];
        }
      for (int r = 0; r < rows; r++)
        for (int v = 0; v < width; v++) ((vector *)(c + (i + r) * n + j))[v] = sums[r][v];
    }
}

/* c += a b, where b and c are row-major and every size is a power of two. */
void tg_dot(float *c, const float *a, int a_row, int a_step, const float *b, int m, int n, int k) {
  if (m >= 4 && n >= SUMS / 4 * LANES) {
    blocks(c, a, a_row, a_step, b, m, n, k, 4, SUMS / 4);
  } else if (m >= 8 && n >= SUMS / 8 * LANES) {
    blocks(c, a, a_row, a_step, b, m, n, k, 8, SUMS / 8);
  } else if (m >= 8 && n >= LANES) {
    blocks(c, a, a_row, a_step, b, m, n, k, 8, 1);
  } else {
    for (int i = 0; i < m; i++)
      for (int p = 0; p < k; p++)
        for (int j = 0; j < n; j++) c[i * n + j] += a[i * a_row + p * a_step] * b[p * n + j];
  }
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
void tg_transpose(float *out, const float *in, int rows, int columns) {
  if (rows < LANES || columns < LANES) {
    for (int i = 0; i < rows; i++)
      for (int j = 0; j < columns; j++) out[j * rows + i] = in[i * columns + j];
    return;
  }
  for (long i = 0; i < rows; i += LANES)
    for (long j = 0; j < columns; j += LANES) {
      vector square[LANES], next[LANES];
      for (int r = 0; r < LANES; r++) square[r] = *(const vector *)(in + (i + r) * columns + j);
#pragma GCC unroll 4
      for (int bit = 1; bit < LANES; bit *= 2) {
        for (int r = 0; r < LANES / 2; r++) {
          next[2 * r] = INTERLEAVE(square[r], square[r + LANES / 2], 0);
          next[2 * r + 1] = INTERLEAVE(square[r], square[r + LANES / 2], LANES / 2);
        }
        for (int r = 0; r < LANES; r++) square[r] = next[r];
      }
      for (int r = 0; r < LANES; r++) *(vector *)(out + (j + r) * rows + i) = square[r];
    }
}
