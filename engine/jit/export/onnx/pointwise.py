"""The table's rules for pointwise ops, whose operands all come in the op's working dtype."""

import math
from collections.abc import Callable
from typing import Any

from .....kernels.dtypes import FLOATS, bool_, float32
from ..table import OPS
from .writer import Value, Writer

Rule = Callable[..., Any]

# Our name in lower case is ONNX's.
_ALIKE = """Abs Acos Acosh Add Asin Asinh Atan Atanh Cos Cosh Div Equal Erf Exp Less Log Mul Neg
    Pow Sigmoid Sign Sin Sinh Softplus Sqrt Sub Tan Tanh"""
_RENAMED = {
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "hswish": "HardSwish",
    "less_equal": "LessOrEqual",
    "maximum": "Max",
    "minimum": "Min",
}


def _node(kind: str) -> Rule:
    return lambda w, *operands: w(kind, *operands)


def _logic(kind: str) -> Rule:
    return lambda w, *operands: w(kind, *(w.cast(x, bool_) for x in operands))


def _rounding(rule: Rule) -> Rule:
    return lambda w, x: rule(w, x) if w.dtype in FLOATS else x


def where(w: Writer, mask: Value, x: Any, y: Any) -> Value:
    return w("Where", w.cast(mask, bool_), x, y)


def _same(w: Writer, x: Value, y: Value) -> Value:
    if w.dtype not in FLOATS:
        return w("Equal", x, y)
    return w("Or", w("Equal", x, y), w("And", w("IsNaN", x), w("IsNaN", y)))


def _mod(w: Writer, x: Value, y: Any) -> Value:
    return w("Mod", x, y, fmod=int(w.dtype in FLOATS))


def _opposed(w: Writer, x: Value, y: Value) -> Value:
    return w("Less", w("Mul", w("Sign", x), w("Sign", y)), 0)


def _remainder(w: Writer, x: Value, y: Value) -> Value:
    left = _mod(w, x, y)
    return w("Where", _opposed(w, left, y), w("Add", left, y), left) if w.dtype in FLOATS else left


def _floor_div(w: Writer, x: Value, y: Value) -> Value:
    left = _mod(w, x, y)
    whole = w("Div", w("Sub", x, left), y)
    if w.dtype not in FLOATS:
        return whole
    return w("Sub", w("Round", whole), w.cast(_opposed(w, left, y), w.dtype))


def _safe_mul(w: Writer, x: Value, y: Value) -> Value:
    return w("Where", w("Or", w("Equal", x, 0), w("Equal", y, 0)), 0, w("Mul", x, y))


def _round(w: Writer, x: Value) -> Value:
    """Halves go away from zero. ONNX would take them to an even number."""
    is_half = w("Equal", w("Abs", w("Sub", x, w("Round", x))), 0.5)
    return w("Where", is_half, w("Add", x, w("Mul", w("Sign", x), 0.5)), w("Round", x))


def _gelu(w: Writer, x: Value) -> Value:
    return w("Mul", w("Mul", x, w("Add", w("Erf", w("Div", x, math.sqrt(2))), 1)), 0.5)


def _gelu_tanh(w: Writer, x: Value) -> Value:
    inner = w("Mul", w("Add", x, w("Mul", w("Pow", x, 3), 0.044715)), math.sqrt(2 / math.pi))
    return w("Mul", w("Mul", x, w("Add", w("Tanh", inner), 1)), 0.5)


def _logaddexp(w: Writer, x: Value, y: Value) -> Value:
    gap = w("Where", w("Equal", x, y), 0, w("Neg", w("Abs", w("Sub", x, y))))
    return w("Add", w("Max", x, y), w("Softplus", gap))


def _atan2(w: Writer, y: Value, x: Value) -> Value:
    half_turn = w("Where", w("Less", y, 0), -math.pi, math.pi)
    angle = w("Where", w("Equal", y, 0), 0, w("Atan", w("Div", y, x)))
    return w("Where", w("Less", x, 0), w("Add", angle, half_turn), angle)


def _mirrored(w: Writer, i: Value, n: Value, shorter: int, skip: int) -> Value:
    period = w("Sub", w("Mul", n, 2), shorter)
    place = _mod(w, i, period)
    return w("Min", place, w("Sub", w("Sub", period, skip), place))


_BY_FUNCTION: dict[str, Rule] = {
    **{kind.lower(): _node(kind) for kind in _ALIKE.split()},
    **{name: _node(kind) for name, kind in _RENAMED.items()},
    **{f"logical_{kind.lower()}": _logic(kind) for kind in ("And", "Or", "Xor")},
    "atan2": _atan2,
    "ceil": _rounding(_node("Ceil")),
    "expm1": lambda w, x: w("Sub", w("Exp", x), 1),
    "floor": _rounding(_node("Floor")),
    "floor_div": _floor_div,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "hsigmoid": lambda w, x: w("HardSigmoid", x, alpha=1 / 6),
    "hypot": lambda w, x, y: w("Sqrt", w("Add", w("Mul", x, x), w("Mul", y, y))),
    "log1p": lambda w, x: w("Log", w("Add", x, 1)),
    "logaddexp": _logaddexp,
    "logsigmoid": lambda w, x: w("Neg", w("Softplus", w("Neg", x))),
    "mod": _mod,
    "normalize": lambda w, x, mean, scale, b: w("Add", w("Mul", w("Sub", x, mean), scale), b),
    "not_equal": lambda w, x, y: w("Not", w("Equal", x, y)),
    "prelu": lambda w, x, slope: w("Where", w("Less", 0, x), x, w("Mul", x, slope)),
    "reflect": lambda w, i, n: _mirrored(w, i, n, 0, 1),
    "reflect_101": lambda w, i, n: _mirrored(w, i, n, 2, 0),
    "relu": lambda w, x: w("Relu", x) if w.dtype == float32 else w("Max", x, 0),
    "relu6": lambda w, x: w("Clip", x, 0, 6),
    "remainder": _remainder,
    "replicate": lambda w, i, n: w("Min", w("Max", i, 0), w("Sub", n, 1)),
    "round": _rounding(_round),
    "rsqrt": lambda w, x: w("Reciprocal", w("Sqrt", x)),
    "safe_div": lambda w, x, norm: w("Where", w("Equal", norm, 0), 0, w("Div", x, norm)),
    "safe_mul": _safe_mul,
    "safe_sub": lambda w, x, y: w("Where", w("Equal", x, y), 0, w("Sub", x, y)),
    "same": _same,
    "silu": lambda w, x: w("Mul", x, w("Sigmoid", x)),
    "where": where,
    "wrap": _mod,
}

POINTWISE = {
    name: _BY_FUNCTION[function] for name in OPS if (function := name.split("/")[0]) in _BY_FUNCTION
}
