/* Watches each access of a checked kernel.
 *
 * A pointer carries its parameter's number in its top bits, so an access is judged against the
 * argument that it came from, even if it lands in another. Programs run one after another, and a
 * shadow cell for each element remembers which of them touched it. */

#include <setjmp.h>

#include "check.h"

#define TAG_SHIFT 48
#define SEVERAL UINT32_MAX

/* Programs are numbered from 1 here, so that fresh cells are zeros. */
struct cell {
  uint32_t writer, reader, atomic, barriers;
};

/* The arrays are indexed by the distance in elements from `first`, which may be negative. */
struct argument {
  char *first;
  int64_t low, high, itemsize;
  const uint8_t *member; /* null if every element from low to high belongs to it */
  uint8_t *written;      /* null if all are */
  struct cell *cells;    /* null if it is read-only */
};

enum kind { NONE, OUTSIDE, MISALIGNED, READ_ONLY, UNWRITTEN, RACE, READ_BACK };

struct fault {
  int64_t kind, access, parameter, element, program, other, other_access;
  const char *source;
};

static _Thread_local struct {
  const struct argument *arguments;
  int64_t count;
  uint32_t program, barriers;
  struct fault *fault;
  jmp_buf exit;
} watch;

static void fail(enum kind kind) {
  watch.fault->kind = kind;
  watch.fault->program = watch.program - 1;
  longjmp(watch.exit, 1);
}

static void exclude(uint32_t other, enum access access) {
  if (!other || other == watch.program) return;
  watch.fault->other = other == SEVERAL ? -1 : (int64_t)other - 1;
  watch.fault->other_access = access;
  fail(RACE);
}

static void join(uint32_t *programs) {
  *programs = !*programs || *programs == watch.program ? watch.program : SEVERAL;
}

static void touch(const struct argument *x, int64_t i, enum access access) {
  watch.fault->element = i;
  if (i < x->low || i >= x->high || (x->member && !x->member[i])) fail(OUTSIDE);
  if (!x->cells && access != READ) fail(READ_ONLY);
  if (x->written && !x->written[i] && access != WRITE) fail(UNWRITTEN);
  if (!x->cells) return;
  struct cell *cell = x->cells + i;
  exclude(cell->writer, WRITE);
  if (access != READ) exclude(cell->reader, READ);
  if (access != ATOMIC_ACCESS) exclude(cell->atomic, ATOMIC_ACCESS);
  if (access == READ) {
    /* On a GPU another thread of this program may have made the store, and not yet finished. */
    if ((cell->writer || cell->atomic) && cell->barriers == watch.barriers) fail(READ_BACK);
    join(&cell->reader);
    return;
  }
  join(access == WRITE ? &cell->writer : &cell->atomic);
  cell->barriers = watch.barriers;
  if (x->written) x->written[i] = 1;
}

char *tg_access(int64_t tagged, int bytes, enum access access, const char *source) {
  int64_t parameter = ((uint64_t)tagged >> TAG_SHIFT) - 1;
  char *address = (char *)((uint64_t)tagged & (((uint64_t)1 << TAG_SHIFT) - 1));
  int known = parameter >= 0 && parameter < watch.count && watch.arguments[parameter].itemsize;
  watch.fault->access = access, watch.fault->source = source;
  watch.fault->parameter = known ? parameter : -1;
  if (!known) fail(OUTSIDE);
  const struct argument *x = watch.arguments + parameter;
  /* A cast pointer may cover several elements, or a part of one. */
  int64_t start = address - x->first, shift = __builtin_ctz(x->itemsize);
  for (int64_t i = start >> shift; i <= (start + bytes - 1) >> shift; i++) touch(x, i, access);
  if ((uint64_t)address % bytes) fail(MISALIGNED);
  return address;
}

void tg_barrier(void) { watch.barriers++; }

/* Leaves `fault` with a kind other than NONE if the launch has one. */
void tg_check(kernel *run, int64_t *parameters, const int32_t *grid,
              const struct argument *arguments, int64_t count, struct fault *fault) {
  watch.arguments = arguments, watch.count = count, watch.fault = fault;
  for (int64_t i = 0; i < count; i++)
    if (arguments[i].itemsize) parameters[i] |= (i + 1) << TAG_SHIFT;
  if (setjmp(watch.exit)) return;
  for (int64_t i = 0; i < (int64_t)grid[0] * grid[1] * grid[2]; i++) {
    watch.program = i + 1, watch.barriers = 0;
    run(parameters, grid, i, i + 1);
  }
}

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
    float *left = malloc(sizeof(float) * (m + n) * k), *right = left + m * k;                \
    for (int i = 0; i < m * k; i++) left[i] = lose(a[i / k * a_row + i % k * a_step]);       \
    for (int i = 0; i < k * n; i++) right[i] = lose(b[i]);                                   \
    tg_dot(c, left, k, 1, right, m, n, k);                                                   \
    free(left);                                                                              \
  }
LOSSY_DOT(tf32)
LOSSY_DOT(tf32x3)

float tg_approximate(float exact) {
  uint32_t bits = bits_of(exact), magnitude = bits & 0x7fffffff;
  if (magnitude < 2 || magnitude >= 0x7f800000 - 2) return exact;
  return float_of(bits * 2654435761u >> 31 ? bits + 2 : bits - 2);
}

float tg_unless_poison(float a, float b, float result) {
  int poisoned = (bits_of(a) & 0x7fffffff) == POISON || (bits_of(b) & 0x7fffffff) == POISON;
  return poisoned ? float_of(POISON) : result;
}
