/* Dots that are as inexact as a GPU's tensor cores, for checked mode. */

static uint32_t bits_of(float x) { return (union { float x; uint32_t bits; }){x}.bits; }
static float float_of(uint32_t bits) { return (union { uint32_t bits; float x; }){bits}.x; }

/* Tensor cores ignore the last 13 bits. */
static float tf32(float x) { return x != x ? x : float_of(bits_of(x) & 0xffffe000); }

/* The sum of the two parts that tf32x3 splits a number into. The large one is rounded, so near
 * the largest float it is infinite, and a GPU's product is then that of an infinity. */
static float tf32x3(float x) {
  float large = float_of((bits_of(x) + 0x1000) & 0xffffe000);
  return x != x ? x : __builtin_isinf(large) ? large : large + tf32(x - large);
}

static void lossy_dot(float lose(float), float *c, const struct operand *a, const struct operand *b,
                      float *spare, int m, int n, int k) {
  pointer *rows = obtained(malloc(sizeof(pointer) * (m + k) + sizeof(float) * m * k));
  float *left = (float *)(rows + m + k);
  const float *right = packed(b, spare, k, n);
  for (int i = 0; i < m; i++)
    for (int j = 0; j < k; j++) left[i * k + j] = lose(element(a, m, k, i, j));
  for (int i = 0; i < k * n; i++) spare[i] = lose(right[i]);
  tg_point(rows, left, m, k), tg_point(rows + m, spare, k, n);
  tg_dot(c, &(struct operand){rows, k}, &(struct operand){rows + m, n}, 0, m, n, k);
  free(rows);
}

#define LOSSY_DOT(lose)                                                                        \
  void tg_dot_##lose(float *c, const struct operand *a, const struct operand *b, float *spare, \
                     int m, int n, int k) {                                                    \
    lossy_dot(lose, c, a, b, spare, m, n, k);                                                  \
  }
LOSSY_DOT(tf32)
LOSSY_DOT(tf32x3)
