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

#define LOSSY_DOT(lose)                                                                      \
  void tg_dot_##lose(float *c, const float *a, int a_row, int a_step, const float *b, int m, \
                     int n, int k) {                                                         \
    float *left = obtained(malloc(sizeof(float) * (m + n) * k)), *right = left + m * k;      \
    for (int i = 0; i < m; i++)                                                              \
      for (int j = 0; j < k; j++) left[i * k + j] = lose(a[i * a_row + j * a_step]);         \
    for (int i = 0; i < k * n; i++) right[i] = lose(b[i]);                                   \
    tg_dot(c, left, k, 1, right, m, n, k);                                                   \
    free(left);                                                                              \
  }
LOSSY_DOT(tf32)
LOSSY_DOT(tf32x3)
