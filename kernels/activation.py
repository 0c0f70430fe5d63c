"""Activations and the gradients that are worth fusing, as scalar functions for chains."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import scalar

PEAK_DENSITY = tl.constexpr(0.3989422804014327)  # of the normal distribution: 1 / sqrt(2 pi)

# A minimax fit of the normal tail over exp(-x² / 2), as a ratio of polynomials. Its relative error
# is 2e-8 up to TAIL_END, beyond which the tail is 0 in float32.
TAIL_ABOVE = tl.constexpr((0.004121991, 0.04068718, 0.18341817, 0.4385778, 0.5))
TAIL_BELOW = tl.constexpr((0.010332185, 0.10199388, 0.4699468, 1.2033211, 1.6750405, 1.0))
TAIL_END = tl.constexpr(15.0)

# GELU's tanh form is x sigmoid(LINEAR x + CUBIC x³).
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(0.044715 * 1.5957691216057308)

# Beyond ± this every gate is 0 or 1, so x is held there and no infinity meets a 0.
SATURATED = tl.constexpr(1e4)


@triton.jit
def held_below(x: tl.tensor) -> tl.tensor:
    return tl.where(x < -SATURATED, -SATURATED, x)


@triton.jit
def held(x: tl.tensor) -> tl.tensor:
    return tl.where(x > SATURATED, SATURATED, held_below(x))


@triton.jit
def bell(x: tl.tensor) -> tl.tensor:
    return libdevice.exp(-0.5 * x * x)


@triton.jit
def polynomial(x: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    """By Horner's rule, from the highest power down."""
    total = COEFFICIENTS[0]
    for i in tl.static_range(1, len(COEFFICIENTS)):
        total = tl.fma(total, x, COEFFICIENTS[i])
    return total


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """(1 + erf) / 2 would cancel the lower tail. The gradient shares this one exponential."""
    distance = tl.where(tl.abs(x) < TAIL_END, tl.abs(x), TAIL_END)
    tail = scalar.div(polynomial(distance, TAIL_ABOVE), polynomial(distance, TAIL_BELOW)) * bell(x)
    return tl.where(x < 0, tail, 1.0 - tail)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return held_below(x) * normal_cdf(x)


@triton.jit
def gelu_backward(x: tl.tensor, dy: tl.tensor) -> tl.tensor:
    return dy * (normal_cdf(x) + held(x) * PEAK_DENSITY * bell(x))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    return held_below(x) * scalar.sigmoid(x * (x * x * CUBIC + LINEAR))


@triton.jit
def gelu_tanh_backward(x: tl.tensor, dy: tl.tensor) -> tl.tensor:
    x = held(x)
    gate = scalar.sigmoid(x * (x * x * CUBIC + LINEAR))
    return dy * (gate + gate * (1.0 - gate) * x * (x * x * 3 * CUBIC + LINEAR))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return held_below(x) * scalar.sigmoid(x)


@triton.jit
def silu_backward(x: tl.tensor, dy: tl.tensor) -> tl.tensor:
    gate = scalar.sigmoid(x)
    return dy * gate * (1.0 + held(x) * (1.0 - gate))


@triton.jit
def prelu(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, scalar.safe_mul(x, slope))


@triton.jit
def prelu_backward(x: tl.tensor, slope: tl.tensor, dy: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, dy, dy * slope)


@triton.jit
def relu6(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, tl.where(x > 6, 6, x))


@triton.jit
def hsigmoid(x: tl.tensor) -> tl.tensor:
    return scalar.div(relu6(x + 3), 6.0)


@triton.jit
def hswish(x: tl.tensor) -> tl.tensor:
    return held_below(x) * hsigmoid(x)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return scalar.relu(x) + libdevice.log1p(libdevice.exp(-tl.abs(x)))


@triton.jit
def logsigmoid(x: tl.tensor) -> tl.tensor:
    return -softplus(-x)
