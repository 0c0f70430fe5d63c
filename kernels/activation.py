"""Activations and the gradients that are worth fusing, as scalar functions for chains."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import scalar

PEAK_DENSITY = tl.constexpr(0.3989422804014327)  # of the normal distribution: 1 / sqrt(2 pi)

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
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """By a Chebyshev fit of erfc, good to 1.2e-7. (1 + erf) / 2 would cancel the lower tail."""
    t = scalar.div(1.0, 1.0 + 0.3535533905932738 * tl.abs(x))
    fit = 0.27886807 + t * (-1.13520398 + t * (1.48851587 + t * (-0.82215223 + t * 0.17087277)))
    fit = 1.00002368 + t * (0.37409196 + t * (0.09678418 + t * (-0.18628806 + t * fit)))
    tail = 0.5 * t * libdevice.exp(t * fit - 1.26551223 - 0.5 * x * x)
    return tl.where(x < 0, tail, 1.0 - tail)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return held_below(x) * normal_cdf(x)


@triton.jit
def gelu_backward(x: tl.tensor, dy: tl.tensor) -> tl.tensor:
    return dy * (normal_cdf(x) + held(x) * PEAK_DENSITY * libdevice.exp(-0.5 * x * x))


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
