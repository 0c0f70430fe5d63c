"""C expressions for the functions of NVIDIA's libdevice and of MLIR's math dialect.

The placeholders are those of elementwise.py.
"""

import re

# The C library has these under the same names.
_LIBM = re.compile(
    r"a?(sin|cos|tan)h?|atan2|cbrt|ceil|copysign|erfc?|exp2|expm1|fabs|fdim|floor|fma|fmax|fmin"
    r"|fmod|hypot|ilogb|[jy][01n]|ldexp|[lt]gamma|llrint|llround|log(10|1p|2|b)?|nearbyint"
    r"|nextafter|pow|remainder|rint|round|scalbn|sqrt|trunc"
)

# In float32, each of these has an "f" at its end.
_OF_FLOATS = {
    "exp": "tg_exp{f}({0})",
    "exp10": "pow(10, {0})",
    "rsqrt": "1 / sqrt{f}({0})",
    "rcbrt": "1 / cbrt({0})",
    "rhypot": "1 / hypot({0}, {1})",
    "norm3d": "hypot(hypot({0}, {1}), {2})",
    "rnorm3d": "1 / hypot(hypot({0}, {1}), {2})",
    "norm4d": "hypot(hypot({0}, {1}), hypot({2}, {3}))",
    "rnorm4d": "1 / hypot(hypot({0}, {1}), hypot({2}, {3}))",
    "cospi": "cos(M_PI * fmod({0}, 2))",
    "sinpi": "sin(M_PI * fmod({0}, 2))",
    "powi": "pow({0}, {1})",
    "fdivide": "{0} / {1}",
    "normcdf": "erfc(-M_SQRT1_2 * {0}) / 2",
    "saturate": "fminf(fmaxf({0}, 0), 1)",
}

_BY_NAME = {
    **dict.fromkeys(("isnanf", "isnand"), "{0} != {0}"),
    **dict.fromkeys(("isinff", "isinfd"), "fabs{f}({0}) == INFINITY"),
    **dict.fromkeys(("finitef", "isfinited"), "fabs{f}({0}) < INFINITY"),
    **dict.fromkeys(("signbitf", "signbitd"), "copysign{f}(1, {0}) < 0"),
    **dict.fromkeys(("abs", "llabs"), "{0} < 0 ? -{0} : {0}"),
    **dict.fromkeys(("popc", "popcll"), "count_ones({u0})"),
    **dict.fromkeys(("ffs", "ffsll"), "__builtin_ffsll({u0})"),
    **dict.fromkeys(("clz", "clzll"), "{0} ? __builtin_clzll({u0}) - 64 + {bits} : {bits}"),
    **dict.fromkeys(("mulhi", "mul64hi"), "(__int128){0} * {1} >> {bits}"),
    **dict.fromkeys(("umulhi", "umul64hi"), "multiply_high{held}({0}, {1})"),
    **dict.fromkeys(("float_as_int", "float_as_uint"), "to_f32({0})"),
    **dict.fromkeys(("int_as_float", "uint_as_float"), "from_f32({0})"),
    "double_as_longlong": "to_f64({0})",
    "longlong_as_double": "from_f64({0})",
    "frsqrt_rn": "1 / sqrt({0})",
    "llrintf": "truncate64(rintf({0}))",
    "llrint": "truncate64(rint({0}))",
    "llroundf": "truncate64(roundf({0}))",
    "llround": "truncate64(round({0}))",
}

# By the suffix that names a way to round: the function that makes a whole number so, and C's mode.
_ROUNDINGS = {
    "rn": ("rint", "FE_TONEAREST"),
    "rz": ("trunc", "FE_TOWARDZERO"),
    "rd": ("floor", "FE_DOWNWARD"),
    "ru": ("ceil", "FE_UPWARD"),
}
_TO_INTEGER = {"int": "32", "uint": "_u32", "ll": "64", "ull": "_u64"}
_ARITHMETIC = {"add": "a + b", "sub": "a - b", "mul": "a * b", "div": "a / b", "rcp": "1 / a"}
_ARITHMETIC |= {"sqrt": "sqrt{f}(a)", "maf": "fmaf(a, b, c)"}


def _rounded(name: str, rounding: str, count: int, result: str) -> str | None:
    """Arithmetic and conversions such as `fadd_rz` and `float2int_rd`."""
    whole, mode = _ROUNDINGS[rounding]
    source, _, target = name.partition("2")
    if target in _TO_INTEGER:
        return f"truncate{_TO_INTEGER[target]}({whole}({{0}}))"
    formula = "a" if target else "fma(a, b, c)" if name == "fma" else _ARITHMETIC.get(name[1:])
    first = "{u0}" if source.startswith("u") else "{0}"
    operands = ", ".join([first, "{1}", "{2}"][:count] + ["0"] * (3 - count))
    return formula and f"ROUNDED({mode}, {result}, {formula}, {operands})"


def template(name: str, count: int, single: bool, result: str) -> str | None:
    """For a function of `count` operands. `single` says that its name ends with float32's "f"."""
    stem, _, rounding = name.rpartition("_")
    if name in _BY_NAME:
        return _BY_NAME[name]
    if rounding in _ROUNDINGS:
        return _rounded(stem, rounding, count, result)
    stem = name.removeprefix("fast_")
    stem = stem.removesuffix("f") if single else stem
    if _LIBM.fullmatch(stem):
        suffix = "f" if single else "{f}" if count == 1 or stem[1:] != "n" else ""
        return f"{stem}{suffix}({', '.join(f'{{{i}}}' for i in range(count))})"
    return _OF_FLOATS.get(stem)
