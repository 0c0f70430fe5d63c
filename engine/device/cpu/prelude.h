/* What every lowered kernel may use. All of it is free of branches, so that loops vectorise.
 *
 * It includes no header, since reading those takes as long as compiling a small kernel. */

#pragma once

#define INTEGERS(width)                        \
  typedef __INT##width##_TYPE__ int##width##_t; \
  typedef __UINT##width##_TYPE__ uint##width##_t;
INTEGERS(8) INTEGERS(16) INTEGERS(32) INTEGERS(64)

/* What TTIR's own ops need of the C library. A kernel that calls libdevice includes math.h. */
#define LIBM(T, f)                                                                           \
  T ceil##f(T), cos##f(T), erf##f(T), exp##f(T), exp2##f(T), fabs##f(T), floor##f(T),        \
      log##f(T), log2##f(T), rint##f(T), sin##f(T), sqrt##f(T), fmax##f(T, T), fmin##f(T, T), \
      fmod##f(T, T), fma##f(T, T, T);
LIBM(float, f) LIBM(double, )

typedef int64_t pointer; /* arithmetic on real pointers does not always vectorise */

#define INLINE static inline __attribute__((always_inline))

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* VECTOR is for a short body, which is worth unrolling. A long chain of operations waits on itself
 * unless several vectors go through it side by side. clang arranges that unasked, and GCC takes four
 * at a time if the loop also has an operation on bytes. */
#ifdef __clang__
#define VECTOR _Pragma("clang loop vectorize(assume_safety)")
#define ROLLED VECTOR
#define INTERLEAVED(i, n) VECTOR for (int64_t i = 0; i < n; i++)
#else
#define VECTOR ROLLED _Pragma("GCC unroll 4")
#define ROLLED _Pragma("GCC ivdep")
#define INTERLEAVED(i, n)                         \
  for (int64_t piece = 0; piece < n; piece += 64) \
    ROLLED for (int64_t lane = 0, i = piece; lane < 64; t->bytes[lane++] ^= 1, i++)
#endif

typedef void programs(const int64_t *parameters, const int32_t *grid, int64_t first, int64_t end);

int dprintf(int file, const char *format, ...);

/* From pool.c, stop.c and turns.c. */
int tg_stop(const char *kernel, const int32_t *grid, int64_t program, const char *source,
            const char *what);
int tg_poll(void), tg_wait(const char *source, int changed, int may_end);
void tg_take_turns(const char *name, programs *run, const int64_t *parameters, const int32_t *grid);
void *tg_scratch(uint64_t bytes);

/* From ahead.c. */
void tg_expect(int access, pointer low, pointer high, int bytes);

/* From rows.c. */
struct span {
  pointer low, high;
};
void tg_borrow(pointer *rows, float *own, int count, int n, const int32_t *first, const int32_t *end,
               float other);
struct span tg_own(pointer *rows, float *own, int count, int n);
void tg_point(pointer *rows, const float *first, int count, int stride);

/* From dot.c and exp.c. An operand is cut into bands of `run` columns, and `runs` has the addresses
 * of a band's rows, one band after the other. If it is `transposed`, swap rows and columns in that. */
struct operand {
  const pointer *runs;
  int run, transposed;
};
typedef void product(float *c, const struct operand *a, const struct operand *b, float *spare, int m,
                     int n, int k);
product tg_dot;
void tg_exp_in_place(float *tile, int count);

/* A few rows are looked at here, which is quicker than a call. */
INLINE void borrow(pointer *rows, float *own, int count, int n, const int32_t *first,
                   const int32_t *end, float other) {
  int32_t cut = count > 4;
  for (int i = 0; count <= 4 && i < count; i++) cut |= end[i] - first[i] < n;
  if (cut) tg_borrow(rows, own, count, n, first, end, other);
}

/* Where the rows lie that reach to their end, which are all that may be borrowed. */
INLINE struct span span_of(const pointer *rows, int count, int n, const int32_t *end) {
  pointer low = __INT64_MAX__, high = 0;
  for (int i = 0; i < count; i++) {
    pointer whole = -(pointer)(end[i] >= n), from = (rows[i] & whole) | (__INT64_MAX__ & ~whole);
    low = from < low ? from : low;
    high = (rows[i] & whole) > high ? rows[i] & whole : high;
  }
  return (struct span){low, high + 4 * n};
}

INLINE int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }
INLINE int32_t greatest(int32_t a, int32_t b) { return a > b ? a : b; }

/* high - low + extra, kept within 0 to run. As unsigned, the difference cannot overflow. */
#define GAP(width)                                                                          \
  INLINE int32_t gap##width(int##width##_t high, int##width##_t low, int extra, int run) { \
    uint##width##_t gap = (uint##width##_t)high - low;                                      \
    return -(high >= low) & least((gap < run ? gap : run) + extra, run);                    \
  }
GAP(32)
GAP(64)

/* For each type T, `bits_T` is its form in memory, and `from_T` and `to_T` convert that to and
 * from the type that holds it in a kernel. A kernel may see the same memory under several types. */

typedef uint8_t __attribute__((may_alias)) bits_i1, bits_i8, bits_f8E4M3FN, bits_f8E5M2;
typedef uint16_t __attribute__((may_alias)) bits_i16, bits_f16, bits_bf16;
typedef uint32_t __attribute__((may_alias)) bits_i32, bits_f32;
typedef uint64_t __attribute__((may_alias)) bits_i64, bits_f64;

#define FLOAT_BITS(T, Held, Bits)                                                 \
  INLINE Held from_##T(Bits b) { return (union { Bits b; Held x; }){.b = b}.x; }  \
  INLINE Bits to_##T(Held x) { return (union { Bits b; Held x; }){.x = x}.b; }
FLOAT_BITS(f32, float, uint32_t)
FLOAT_BITS(f64, double, uint64_t)

/* `first ? a : b`, for 0 or 1. GCC turns nested conditionals into branches, which do not vectorise. */
INLINE float pickf(int32_t first, float a, float b) {
  return from_f32((to_f32(a) & -first) | (to_f32(b) & (first - 1)));
}
INLINE double pick(int32_t first, double a, double b) { return first ? a : b; }

#define INTEGER_BITS(T, Held, width)                                     \
  INLINE Held from_##T(uint##width##_t b) { return (int##width##_t)b; }  \
  INLINE uint##width##_t to_##T(Held x) { return x; }
INTEGER_BITS(i1, int32_t, 8)
INTEGER_BITS(i8, int32_t, 8)
INTEGER_BITS(i16, int32_t, 16)
INTEGER_BITS(i32, int32_t, 32)
INTEGER_BITS(i64, int64_t, 64)

/* Ties go to even. A NaN keeps its bits, since kernels pass integers around as floats. */

INLINE float from_bf16(uint32_t b) { return from_f32(b << 16); }

INLINE uint32_t to_bf16(float x) {
  uint32_t b = to_f32(x);
  return x != x ? b >> 16 | !(b & 0x7f0000) << 6 : (b + 0x7fff + (b >> 16 & 1)) >> 16;
}

INLINE float from_f16(uint32_t b) {
  uint32_t magnitude = b & 0x7fff;
  uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  uint32_t tiny = to_f32((float)(int32_t)magnitude * 0x1p-24f);
  return from_f32((magnitude < 0x400 ? tiny : normal) | (b & 0x8000) << 16);
}

/* The magnitude of x in a format with `kept` bits of fraction, if its exponent had no limit. */
INLINE uint32_t narrowed(float x, int kept, int bias) {
  uint32_t magnitude = to_f32(x) & 0x7fffffff, lost = 23 - kept;
  uint32_t normal = magnitude - ((127 - bias) << 23) + (1 << (lost - 1)) - 1 + (magnitude >> lost & 1);
  /* Floats near this one are as far apart as the format's subnormals, so the sum rounds for us. */
  float spaced = from_f32((151 - bias - kept) << 23);
  uint32_t tiny = to_f32(from_f32(magnitude) + spaced) - to_f32(spaced);
  return magnitude < (128u - bias) << 23 ? tiny : normal >> lost;
}

/* For a format with five bits of exponent. */
INLINE uint32_t to_e5(float x, int kept) {
  uint32_t b = to_f32(x), infinity = 31 << kept, payload = (b & 0x7fffff) >> (23 - kept);
  uint32_t nan = infinity | payload | !payload << (kept - 1);
  return (x != x ? nan : least(narrowed(x, kept, 15), infinity)) | b >> 31 << (kept + 5);
}
INLINE uint32_t to_f16(float x) { return to_e5(x, 10); }
INLINE uint32_t to_f8E5M2(float x) { return to_e5(x, 2); }
INLINE float from_f8E5M2(uint32_t b) { return from_f16(b << 8); }

INLINE uint32_t to_f8E4M3FN(float x) {
  return (x != x ? 0x7f : least(narrowed(x, 3, 7), 0x7e)) | to_f32(x) >> 31 << 7;
}
INLINE float from_f8E4M3FN(uint32_t b) {
  float magnitude = (b & 0x7f) == 0x7f ? __builtin_nanf("") : from_f16((b & 0x7f) << 7) * 256;
  return from_f32(to_f32(magnitude) | b >> 7 << 31);
}

/* Runs `statement` for each j in [first, end). Before AVX-512 masked moves are slow, so the last
 * vector overlaps the one before it instead. */
#define EACH(first, end, statement)                                          \
  if (end - first >= 8) {                                                    \
    for (int32_t at = first; at < end; at += 8) {                            \
      int32_t from = least(at, end - 8);                                     \
      VECTOR for (int64_t i = 0, j = from; i < 8; i++, j++) statement; \
    }                                                                        \
  } else {                                                                   \
    for (int64_t j = first; j < end && j < first + 7; j++) statement;        \
  }

/* Moves a run of n elements, of which the mask lets [first, end) through. */
#define RUNS(T, Held)                                                                          \
  INLINE void load_##T(Held *restrict out, pointer address, int n, int32_t first, int32_t end, \
                       Held other) {                                                           \
    const bits_##T *restrict in = (const bits_##T *)address;                                   \
    if (first <= 0 && end >= n) {                                                              \
      VECTOR for (int64_t j = 0; j < n; j++) out[j] = from_##T(in[j]);                         \
    } else {                                                                                   \
      VECTOR for (int64_t j = 0; j < n; j++) out[j] = other;                                   \
      EACH(first, end, out[j] = from_##T(in[j]))                                               \
    }                                                                                          \
  }                                                                                            \
  INLINE void store_##T(pointer address, const Held *restrict in, int n, int32_t first,        \
                        int32_t end) {                                                         \
    bits_##T *restrict out = (bits_##T *)address;                                              \
    if (first <= 0 && end >= n) {                                                              \
      VECTOR for (int64_t j = 0; j < n; j++) out[j] = to_##T(in[j]);                           \
    } else {                                                                                   \
      EACH(first, end, out[j] = to_##T(in[j]))                                                 \
    }                                                                                          \
  }
RUNS(i1, int32_t)
RUNS(i8, int32_t)
RUNS(i16, int32_t)
RUNS(i32, int32_t)
RUNS(i64, int64_t)
RUNS(f8E4M3FN, float)
RUNS(f8E5M2, float)
RUNS(f16, float)
RUNS(bf16, float)
RUNS(f64, double)

#ifdef __AVX512F__
/* Of the 16 lanes from `at` on, those within [first, end). */
INLINE uint16_t lanes(int32_t at, int32_t first, int32_t end) {
  return 0xffff << least(greatest(first - at, 0), 16) & ~(0xffff << least(greatest(end - at, 0), 16));
}

INLINE void load_f32(float *restrict out, pointer address, int n, int32_t first, int32_t end,
                     float other) {
  if (first <= 0 && end >= n) {
    VECTOR for (int64_t j = 0; j < n; j++) out[j] = from_f32(((const bits_f32 *)address)[j]);
    return;
  }
  for (int32_t at = 0; at < n; at += 16) {
    uint16_t inside = lanes(at, first, end);
    vector x = __builtin_ia32_loadups512_mask((float *)address + at, other - (vector){}, inside);
    if (n < 16) __builtin_memcpy(out, &x, 4 * n);
    else *(vector *)(out + at) = x;
  }
}

INLINE void store_f32(pointer address, const float *restrict in, int n, int32_t first, int32_t end) {
  for (int32_t at = 0; at < end; at += 16) {
    uint16_t inside = lanes(at, first, end);
    vector x = __builtin_ia32_loadups512_mask(in + at, (vector){}, inside);
    __builtin_ia32_storeups512_mask((float *)address + at, x, inside);
  }
}
#else
RUNS(f32, float)
#endif

/* `new` is an expression of `old`. */
#define ATOMIC(T, address, new, result)                                                      \
  do {                                                                                       \
    bits_##T *place = (bits_##T *)(address), old = __atomic_load_n(place, __ATOMIC_SEQ_CST); \
    while (!__atomic_compare_exchange_n(place, &old, to_##T(new), 0, __ATOMIC_SEQ_CST,       \
                                        __ATOMIC_SEQ_CST)) {                                 \
    }                                                                                        \
    result = from_##T(old);                                                                  \
  } while (0)

/* A masked lane may divide by zero, which must not trap. Doubles divide int32 exactly, and unlike
 * integers they do so in vectors. */
INLINE int32_t divide32(int32_t a, int32_t b) {
  return b == -1 ? -a : (int32_t)((double)a / (double)(b ? b : 1));
}
INLINE int64_t divide64(int64_t a, int64_t b) { return b == -1 ? -a : a / (b ? b : 1); }

/* GCC 12 vectorises its own builtin wrongly. */
INLINE int32_t count_ones(uint64_t x) {
  int32_t count = 0;
  for (; x; x >>= 1) count += x & 1;
  return count;
}

INLINE int32_t multiply_high32(uint32_t a, uint32_t b) { return (uint64_t)a * b >> 32; }
INLINE int64_t multiply_high64(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }

/* As on a GPU, NaN becomes 0 and a value out of range the nearest integer. */
INLINE int32_t truncate32(double x) {
  return x != x ? 0 : (int32_t)(x < -0x1p31 ? -0x1p31 : x > 0x1p31 - 1 ? 0x1p31 - 1 : x);
}
INLINE int64_t truncate64(double x) {
  return x != x ? 0 : x >= 0x1p63 ? __INT64_MAX__ : (int64_t)(x < -0x1p63 ? -0x1p63 : x);
}

INLINE uint32_t truncate_u32(double x) { return x > 0 ? x < 0x1p32 ? (int64_t)x : -1 : 0; }
INLINE uint64_t truncate_u64(double x) { return x > 0 ? x < 0x1p64 ? (uint64_t)x : -1 : 0; }

/* A formula of a, b and c under one of C's rounding modes. Being volatile keeps it in its place. */
#define ROUNDED(mode, Result, formula, x, y, z) \
  ({                                            \
    volatile __typeof__(x) a = x, b = y, c = z; \
    fesetround(mode);                           \
    volatile Result result = formula;           \
    fesetround(FE_TONEAREST);                   \
    result;                                     \
  })

#if defined(__FMA__) || defined(__aarch64__)
#define MULTIPLY_ADD fmaf
#else
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif

/* exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, and Taylor's series for exp(r). Within 1 ulp. */
INLINE float exp_fraction(float x, int32_t *exponent) {
  float shifted = MULTIPLY_ADD(x, 1.44269504f, 0x1.8p23f), n = shifted - 0x1.8p23f;
  float r = MULTIPLY_ADD(n, -0x1.7f7d1cp-20f, MULTIPLY_ADD(n, -0x1.62e4p-1f, x)), square = r * r;
  float series = MULTIPLY_ADD(r, 1.0f / 5040, 1.0f / 720);
  series = MULTIPLY_ADD(square, series, MULTIPLY_ADD(r, 1.0f / 120, 1.0f / 24));
  series = MULTIPLY_ADD(square, series, MULTIPLY_ADD(r, 1.0f / 6, 0.5f));
  *exponent = to_f32(shifted) - to_f32(0x1.8p23f);
  return 1.0f + MULTIPLY_ADD(square, series, r);
}

INLINE float tg_expf(float x) {
  int32_t exponent;
  /* Results that underflow are slow to compute on x86, and every masked lane would be one. */
  float fraction = exp_fraction(x < -104.0f ? 0.0f : x > 89.0f ? 89.0f : x, &exponent);
  /* 2^n goes on in two halves, since by itself it may be out of range. */
  int32_t half = exponent >> 1;
  float result = fraction * from_f32((127 + half) << 23) * from_f32((127 + exponent - half) << 23);
  return x < -104.0f ? 0.0f : result;
}
INLINE double tg_exp(double x) { return exp(x); }
