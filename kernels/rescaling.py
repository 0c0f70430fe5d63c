"""Keeps what a reduction passes through within float32's range, at no cost to ordinary values.

A kernel reduces as usual and looks at the totals. Only if one has left the range does it reduce
again, with that row's terms scaled by a power of two, which is exact.
"""

import triton
import triton.language as tl

from . import scalar

# Squares that sum to less than this may have lost bits as subnormal numbers.
SMALL_SQUARES = tl.constexpr(2.0**-80)
# Takes the terms of any sum of squares that is out of range to where their squares are in it.
_SCALE = tl.constexpr(2.0**90)
_HEADROOM = tl.constexpr(2.0**20)


@triton.jit
def scale_for(total: tl.tensor, underflowed: tl.tensor) -> tl.tensor:
    """The factor for each row's terms, which is 1 where the total is good."""
    return tl.where(tl.abs(total) < float("inf"), tl.where(underflowed, _SCALE, 1.0), 1 / _SCALE)


@triton.jit
def any_of(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) != 0


@triton.jit
def scaled_by(x: tl.tensor, scale: tl.tensor | None) -> tl.tensor:
    """The first attempt has no scale."""
    if scale is not None:
        x *= scale
    return x


@triton.jit
def unscaled(x: tl.tensor, scale: tl.tensor | None) -> tl.tensor:
    if scale is not None:
        x = scalar.div(x, scale)
    return x


@triton.jit
def add_twice(sums: tl.tuple, term: tl.tensor) -> tl.tuple:
    """For a sum too short to be worth a branch: it is kept both as it is and scaled down."""
    return sums[0] + term, sums[1] + term * (1 / _HEADROOM)


@triton.jit
def mean_of(sums: tl.tuple, count: tl.tensor) -> tl.tensor:
    fits = tl.abs(sums[0]) < float("inf")
    divisor = tl.where(fits, count, count * (1 / _HEADROOM))
    return scalar.div(tl.where(fits, sums[0], sums[1]), divisor)


@triton.jit
def split_exponent(x: tl.tensor) -> tl.tuple:
    """m and e, where x = m × 2 ** e and 1 <= |m| < 2. Zero and what is not finite stay whole."""
    subnormal = tl.abs(x) < 2.0**-126
    bits = tl.where(subnormal, x * 2.0**32, x).to(tl.int32, bitcast=True)
    field = (bits >> 23) & 255
    whole = (field == 0) | (field == 255)
    mantissa = (bits + ((127 - field) << 23)).to(tl.float32, bitcast=True)
    exponent = field - tl.where(subnormal, 127 + 32, 127)
    return tl.where(whole, x, mantissa), tl.where(whole, 0, exponent).to(tl.float32)


@triton.jit
def multiply_split(m: tl.tensor, e: tl.tensor, other_m: tl.tensor, other_e: tl.tensor) -> tl.tuple:
    """The product of two numbers as `split_exponent` gives them, which has no range to leave."""
    product = m * other_m
    carry = tl.abs(product) >= 2
    return tl.where(carry, product * 0.5, product), e + other_e + carry.to(tl.float32)
