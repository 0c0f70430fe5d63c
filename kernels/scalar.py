"""The scalar functions that chains are made of. Each gets float32, int32 or int64 operands.

Triton's `/`, `tl.sqrt` and `tl.exp` are approximate on a GPU, so these use the exact forms.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def identity(x: tl.tensor) -> tl.tensor:
    return x


# Arithmetic


@triton.jit
def add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x + y


@triton.jit
def sub(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x - y


@triton.jit
def mul(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@triton.jit
def div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, y)


@triton.jit
def safe_mul(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x × y, where 0 × inf is 0."""
    product = x * y
    return tl.where((product != product) & (x == x) & (y == y), 0, product)


@triton.jit
def safe_div(x: tl.tensor, norm: tl.tensor) -> tl.tensor:
    """x over a norm of it, which is 0 where the norm is 0, and ±1 for inf / inf."""
    quotient = tl.where((norm == float("inf")) & (tl.abs(x) == norm), sign(x), div(x, norm))
    return tl.where(norm == 0, 0, quotient)


@triton.jit
def safe_sub(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x - y, where equal infinities have no difference."""
    return tl.where(x == y, 0, x - y)


@triton.jit
def neg(x: tl.tensor) -> tl.tensor:
    return x * -1  # Triton's minus is 0 - x, which loses the sign of zero


@triton.jit
def _opposed(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * tl.where(y < 0, -1, 1) < 0


@triton.jit
def floor_div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Rounds down, as Python does. Integers divided by zero give 0."""
    if x.dtype.is_floating():
        # A quotient just below a whole number may round up to it, and then too much is taken.
        quotient = tl.floor(div(x, y))
        left = tl.fma(-quotient, tl.where(tl.abs(y) == float("inf"), 0, y), x)
        return quotient - tl.where(_opposed(left, y), 1.0, 0.0)
    else:
        divisor = tl.where(y == 0, 1, y)
        rounded_up = (x % divisor != 0) & ((x < 0) != (y < 0))
        return tl.where(y == 0, 0, x // divisor - rounded_up.to(x.dtype))


@triton.jit
def mod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Python's remainder for integers, and C's for floats."""
    if x.dtype.is_floating():
        return libdevice.fmod(x, y)
    else:
        return tl.where(y == 0, 0, x - floor_div(x, y) * y)


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Python's, which has the sign of y."""
    left = mod(x, y)
    return tl.where(_opposed(left, y), left + y, left)


@triton.jit
def pow(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Integers go by repeated squaring, and their negative powers round towards zero."""
    if x.dtype.is_floating():
        return libdevice.pow(x, y)
    else:
        square, left = x + y * 0, tl.abs(y) + x * 0
        result = tl.where((y < 0) & (tl.abs(x) != 1), 0, square * 0 + 1)
        for _ in range(x.dtype.primitive_bitwidth):
            result = tl.where(left & 1 != 0, result * square, result)
            square, left = square * square, left >> 1
        return result


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1, tl.where(x < 0, -1, x))


@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    return tl.floor(x) if x.dtype.is_floating() else x


@triton.jit
def ceil(x: tl.tensor) -> tl.tensor:
    return tl.ceil(x) if x.dtype.is_floating() else x


@triton.jit
def round(x: tl.tensor) -> tl.tensor:
    return libdevice.round(x) if x.dtype.is_floating() else x


# Transcendental functions


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return div(1.0, tl.sqrt_rn(x))


@triton.jit
def hypot(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return libdevice.hypot(x, y)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return libdevice.exp(x)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return libdevice.log(x)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    return libdevice.sin(x)


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return libdevice.cos(x)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


# Activations, and the parts of layers


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x)


@triton.jit
def relu_backward(y: tl.tensor, dy: tl.tensor) -> tl.tensor:
    return tl.where(y <= 0, 0, dy)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    small = libdevice.exp(-tl.abs(x))  # cannot overflow
    return div(tl.where(x < 0, small, 1.0), 1.0 + small)


@triton.jit
def normalize(x: tl.tensor, mean: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    # The mean comes off first: folded into the shift, a large one would cancel badly.
    return (x - mean) * scale + shift


# Comparisons and logic


@triton.jit
def equal(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x == y


@triton.jit
def not_equal(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x != y


@triton.jit
def less(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x < y


@triton.jit
def less_equal(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x <= y


@triton.jit
def same(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Equality in which NaN equals NaN, to find where a maximum came from."""
    return (x == y) | ((x != x) & (y != y))


@triton.jit
def logical_and(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x != 0) & (y != 0)


@triton.jit
def logical_or(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x != 0) | (y != 0)


@triton.jit
def logical_xor(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x != 0) != (y != 0)


@triton.jit
def where(mask: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(mask != 0, x, y)
