"""The less common elementary functions, as scalar functions for chains."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import scalar


@triton.jit
def acos(x: tl.tensor) -> tl.tensor:
    return libdevice.acos(x)


@triton.jit
def acosh(x: tl.tensor) -> tl.tensor:
    return libdevice.acosh(x)


@triton.jit
def asin(x: tl.tensor) -> tl.tensor:
    return libdevice.asin(x)


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    return libdevice.asinh(x)


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    return libdevice.atan(x)


@triton.jit
def atanh(x: tl.tensor) -> tl.tensor:
    return libdevice.atanh(x)


@triton.jit
def cosh(x: tl.tensor) -> tl.tensor:
    return libdevice.cosh(x)


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    return libdevice.erf(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return libdevice.expm1(x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return libdevice.log1p(x)


@triton.jit
def sinh(x: tl.tensor) -> tl.tensor:
    return libdevice.sinh(x)


@triton.jit
def tan(x: tl.tensor) -> tl.tensor:
    return libdevice.tan(x)


@triton.jit
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    return libdevice.atan2(y, x)


@triton.jit
def logaddexp(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return scalar.maximum(x, y) + libdevice.log1p(libdevice.exp(-tl.abs(scalar.safe_sub(x, y))))


@triton.jit
def erf_inverse(y: tl.tensor) -> tl.tensor:
    """By halving, and near 0 by its series. Beyond 4, erf is 1 in float32."""
    x, step = y * 0, 2.0
    for _ in range(26):
        x += tl.where(libdevice.erf(x) < y, step, -step)
        step *= 0.5
    return tl.where(tl.abs(y) < 0.01, y * (0.886226925452758 + 0.2320136665346545 * y * y), x)


@triton.jit
def left_shift(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The hardware's result for a count beyond the width differs between chips."""
    return tl.where((y < 0) | (y >= x.dtype.primitive_bitwidth), 0, x << y)


@triton.jit
def right_shift(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    last: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return x >> tl.where((y < 0) | (y > last), last, y)


@triton.jit
def bitwise_and(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x & y


@triton.jit
def bitwise_or(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x | y


@triton.jit
def bitwise_xor(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x ^ y
