/* The product of two tiles. It is built once, not with every kernel. */

/* Six rows of WIDTH vectors fit in registers beside their operands. */
#if defined(__AVX512F__)
#define LANES 16
#define WIDTH 4
#elif defined(__AVX__)
#define LANES 8
#define WIDTH 2
#elif defined(__aarch64__)
#define LANES 4
#define WIDTH 4
#else
#define LANES 4
#define WIDTH 2
#endif

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))

/* Keeps rows x width vectors of c in registers for the whole of k. Unrolled, GCC spills them. */
INLINE void block(float *c, const float *a, long a_row, long a_step, const float *b, long n, long k,
                  const int rows, const int width) {
  vector sums[8][4];
  for (int r = 0; r < rows; r++)
    for (int v = 0; v < width; v++) sums[r][v] = ((vector *)(c + r * n))[v];
  for (long p = 0; p < k; p++, a += a_step, b += n) {
    vector right[4];
    for (int v = 0; v < width; v++) right[v] = ((const vector *)b)[v];
    for (int r = 0; r < rows; r++)
      for (int v = 0; v < width; v++) sums[r][v] += a[r * a_row] * right[v];
  }
  for (int r = 0; r < rows; r++)
    for (int v = 0; v < width; v++) ((vector *)(c + r * n))[v] = sums[r][v];
}

INLINE void blocks(float *c, const float *a, long a_row, long a_step, const float *b, long m,
                   long n, long k, const int width) {
  for (long j = 0; j < n; j += width * LANES) {
    long i = 0; /* a power of two is some sixes, and then one four or two */
    /* It takes eight sums to keep two multipliers busy. */
    for (; width * 8 <= WIDTH * 6 && m - i >= 8; i += 8)
      block(c + i * n + j, a + i * a_row, a_row, a_step, b + j, n, k, 8, width);
    for (; m - i > 8; i += 6) block(c + i * n + j, a + i * a_row, a_row, a_step, b + j, n, k, 6, width);
    for (; i < m; i += 4) block(c + i * n + j, a + i * a_row, a_row, a_step, b + j, n, k, 4, width);
  }
}

/* c += a b, where b and c are row-major and every size is a power of two. */
void tg_dot(float *c, const float *a, int a_row, int a_step, const float *b, int m, int n, int k) {
  if (m >= 4 && n >= WIDTH * LANES) {
    blocks(c, a, a_row, a_step, b, m, n, k, WIDTH);
  } else if (m >= 4 && n >= 2 * LANES) {
    blocks(c, a, a_row, a_step, b, m, n, k, 2);
  } else if (m >= 4 && n == LANES && a_row == 1) {
    /* One vector wide, a product is bound by its loads, which are quicker at known offsets. */
    blocks(c, a, 1, a_step, b, m, LANES, k, 1);
  } else if (m >= 4 && n == LANES && a_row == 16 && a_step == 1 && k == 16) {
    blocks(c, a, 16, 1, b, m, LANES, 16, 1);
  } else if (m >= 4 && n >= LANES) {
    blocks(c, a, a_row, a_step, b, m, n, k, 1);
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
