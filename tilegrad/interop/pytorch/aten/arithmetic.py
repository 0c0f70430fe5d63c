"""Elementwise ops and products."""

import math
from typing import Any

import ml_dtypes

from .... import functional as F
from ....engine.ops.creation import as_number
from ....engine.ops.elementary import bitwise_and, bitwise_or, bitwise_xor
from ....engine.ops.pointwise import hypot, round_half_even
from ....engine.tensor import Tensor
from ....kernels.dtypes import FLOATS, DType, bool_
from .table import TABLE, maps

_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh cos cosh dot erf exp expm1 gelu isinf isnan
    leaky_relu linear log log1p logaddexp maximum minimum mul neg prelu relu relu6 remainder rsqrt
    sigmoid sign silu sin sinh sqrt square tan tanh
"""
TABLE |= {name: getattr(F, name) for name in _SAME_NAME.split()}
maps("bmm", "matmul", "mm", "mv")(F.matmul)
TABLE |= {
    "__lshift__": F.left_shift,
    "__rshift__": F.right_shift,
    "eq": F.equal,
    "floor_divide": F.floor_div,
    "ge": F.greater_equal,
    "gt": F.greater,
    "hardsigmoid": F.hsigmoid,
    "hardswish": F.hswish,
    "le": F.less_equal,
    "log_sigmoid": F.logsigmoid,
    "lt": F.less,
    "max.other": F.maximum,
    "min.other": F.minimum,
    "multiply": F.mul,
    "ne": F.not_equal,
    "sgn": F.sign,
    "true_divide": F.div,
}


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _truth(x: Tensor) -> Tensor:
    return x if x.dtype == bool_ else x != 0


@maps("add")
def add(x: Tensor, other: Any, alpha: float = 1) -> Tensor:
    return F.add(x, _times(other, alpha))


@maps("sub")
def sub(x: Tensor, other: Any, alpha: float = 1) -> Tensor:
    return F.sub(x, _times(other, alpha))


@maps("rsub")
def rsub(x: Tensor, other: Any, alpha: float = 1) -> Tensor:
    return F.sub(other, _times(x, alpha))


@maps("div")
def div(x: Tensor, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc":
        x = x - fmod(x, other)
    return F.floor_div(x, other) if rounding_mode else F.div(x, other)


@maps("fmod")
def fmod(x: Tensor, other: Any) -> Tensor:
    """With the sign of the dividend."""
    left = F.mod(x, other)
    if left.dtype in FLOATS:
        return left
    return F.where((left != 0) & ((left < 0) ^ (x < 0)), left - other, left)


@maps("pow")
def pow(x: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or exponent not in (2, 3) or x.dtype not in FLOATS:
        return F.pow(x, exponent)
    return x * x if exponent == 2 else x * x * x


@maps("round")
def round(x: Tensor, *, decimals: int = 0) -> Tensor:
    if x.dtype not in FLOATS:
        return +x
    return round_half_even(x * 10.0**decimals) / 10.0**decimals if decimals else round_half_even(x)


@maps("trunc")
def trunc(x: Tensor) -> Tensor:
    return F.where(x < 0, F.ceil(x), F.floor(x)) if x.dtype in FLOATS else +x


@maps("clamp", "clip")
def clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return F.clip(x, min, max)


@maps("nan_to_num")
def nan_to_num(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if x.dtype not in FLOATS:
        return +x
    largest = float(ml_dtypes.finfo(x.dtype).max)
    y = F.where(F.isnan(x), nan or 0.0, x)
    y = F.where(x == math.inf, largest if posinf is None else posinf, y)
    return F.where(x == -math.inf, -largest if neginf is None else neginf, y)


def saturated(value: Any, dtype: DType) -> Any:
    """A filler for a tensor of `dtype`, which stays finite if it is.

    Models mask with `finfo(x.dtype).min`. That is captured for float32, and autocast may then
    narrow `x`. As -inf it would turn the softmax of a row that is all masked into NaN.
    """
    if dtype not in FLOATS:
        return value
    largest = float(ml_dtypes.finfo(dtype).max)
    if not isinstance(value, Tensor):
        return math.copysign(largest, value) if largest < abs(value) < math.inf else value
    if value.dtype == dtype or value.dtype not in FLOATS:
        return value
    return F.where(F.isinf(value), value, F.clip(value, -largest, largest))


@maps("where")
def where(mask: Tensor, x: Any, y: Any) -> Tensor:
    if isinstance(x, Tensor) != isinstance(y, Tensor):
        x, y = (x, saturated(y, x.dtype)) if isinstance(x, Tensor) else (saturated(x, y.dtype), y)
    return F.where(mask, x, y)


@maps("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    value = saturated(value, x.dtype)
    if isinstance(value, Tensor):
        return F.where(mask, value.astype(x.dtype), x)
    value = bool(value) if x.dtype == bool_ else as_number("masked_fill", value, x.dtype)
    return F.where(mask, value, x)


for _name, _function in {"and": bitwise_and, "or": bitwise_or, "xor": bitwise_xor}.items():
    maps(f"__{_name}__", f"bitwise_{_name}")(_function)


@maps("bitwise_not")
def bitwise_not(x: Tensor) -> Tensor:
    return ~x if x.dtype == bool_ else bitwise_xor(x, 255 if x.dtype.kind == "u" else -1)


@maps("hardtanh")
def hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    if (min_val, max_val) == (0, 6):
        return F.relu6(x)
    return F.where(x <= min_val, min_val, F.where(x >= max_val, max_val, x))


@maps("elu")
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    below = F.expm1(_times(F.where(x > 0, 0.0, x), input_scale))
    return _times(F.where(x > 0, x, _times(below, alpha)), scale)


@maps("celu")
def celu(x: Tensor, alpha: float = 1) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


@maps("softplus")
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    y = _times(F.softplus(_times(x, beta)), 1 / beta)
    return y if threshold >= 20 else F.where(x * beta > threshold, x, y)  # from 20 on, y is x


@maps("mish")
def mish(x: Tensor) -> Tensor:
    near = F.clip(x, -200.0, 20.0)  # beyond, the gate is 0 or 1, and must meet no infinity
    return F.where(x > 20, x, near * F.tanh(F.softplus(near)))


@maps("glu")
def glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = F.split(x, 2, dim)
    return value * F.sigmoid(gate)


@maps("addmm", "addmv", "baddbmm")
def addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1 and b.ndim == 2 and x.shape == b.shape[1:]:
        return F.linear(a, b.mT, x)
    return _times(a @ b, alpha) + _times(x, beta) if beta else _times(a @ b, alpha)


@maps("bilinear")
def bilinear(x1: Tensor, x2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = F.einsum("...i,oij,...j->...o", x1, weight, x2)
    return y if bias is None else y + bias


@maps("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_mm(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows times its own matrix. All are tried on all, so the host reads nothing."""
    rows = F.arange(len(x), device=x.device)
    groups = (rows[:, None] >= ends).sum(1)
    products = (x @ weights)[F.minimum(groups, len(weights) - 1), rows]
    return F.where((groups < len(weights))[:, None], products, 0.0)


TABLE |= {
    "addcdiv": lambda x, a, b, value=1: x + _times(a / b, value),
    "addcmul": lambda x, a, b, value=1: x + _times(a * b, value),
    "ceil": lambda x: F.ceil(x) if x.dtype in FLOATS else +x,
    "clamp_max": lambda x, max: clamp(x, None, max),
    "clamp_min": lambda x, min: clamp(x, min),
    "einsum": lambda equation, tensors, path=None: F.einsum(equation, *tensors),
    "erfc": lambda x: 1.0 - F.erf(x),
    "exp2": lambda x: F.pow(2.0, x),
    "floor": lambda x: F.floor(x) if x.dtype in FLOATS else +x,
    "hypot": hypot,
    "isfinite": lambda x: F.abs(x) < math.inf,
    "lerp": lambda x, end, weight: x + (end - x) * weight,
    "log10": lambda x: F.log(x) / math.log(10),
    "log2": lambda x: F.log(x) / math.log(2),
    "logical_and": lambda x, other: _truth(x) & _truth(other),
    "logical_not": lambda x: ~_truth(x),
    "logical_or": lambda x, other: _truth(x) | _truth(other),
    "logical_xor": lambda x, other: _truth(x) ^ _truth(other),
    "outer": lambda x, vec2: x[:, None] * vec2,
    "reciprocal": lambda x: 1.0 / x,
    "selu": lambda x: elu(x, 1.6732632423543772, 1.0507009873554805),
    "threshold": lambda x, threshold, value: F.where(x <= threshold, value, x),
}
