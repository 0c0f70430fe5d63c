/* Arithmetic that is as loose as a GPU's, for checked mode. */

/* An approximate instruction's result: 2 ulp off, to one side or the other, unless it is `exact`. */
INLINE float approximate(float x, int exact) {
  uint32_t bits = to_f32(x), magnitude = bits & 0x7fffffff;
  exact |= (magnitude < 2) | (magnitude >= 0x7f800000 - 2);
  return from_f32(exact ? bits : bits * 2654435761u >> 31 ? bits + 2 : bits - 2);
}

INLINE int is_power_of_two(float x) { return !(to_f32(x) & 0x7fffff); }

/* Poison is a NaN of its own. A maximum ignores other NaNs, but would not ignore garbage. */
#define POISON 0x7fdead00u
INLINE float unless_poison(float a, float b, float result) {
  int poisoned = ((to_f32(a) & 0x7fffffff) == POISON) | ((to_f32(b) & 0x7fffffff) == POISON);
  return poisoned ? from_f32(POISON) : result;
}
