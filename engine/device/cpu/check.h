/* What a kernel calls in checked mode. See check.c. */

enum access { READ, WRITE, ATOMIC_ACCESS };

/* Returns the real address, or ends the launch with a fault. */
char *tg_access(int64_t tagged, int bytes, enum access access, const char *source);
void tg_barrier(void);

/* Dots whose operands have lost what TF32 loses, in one product or in three. */
void tg_dot_tf32(float *c, const float *a, int a_row, int a_step, const float *b, int m, int n, int k);
void tg_dot_tf32x3(float *c, const float *a, int a_row, int a_step, const float *b, int m, int n, int k);

/* An approximate instruction's result: 2 ulp off, to one side or the other. */
float tg_approximate(float exact);

/* Poison is a NaN of its own. A maximum ignores other NaNs, but would not ignore garbage. */
#define POISON 0x7fdead00u
float tg_unless_poison(float a, float b, float result);
