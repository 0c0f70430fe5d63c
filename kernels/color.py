"""A small affine map of each pixel's channels, which is what a change of colour space is."""

import math

import triton
import triton.language as tl

from .layout import merge_axes
from .plan import Buffer, Plan, hint_strides, writes
from .target import cdiv
from .tiles import block, offset, unravel
from .warp import as_pixel

Matrix = tuple[tuple[float, ...], ...]

_PIXELS = 512


@writes("y")
@triton.jit
def mix_channels(
    program: tl.tensor,
    x: tl.tensor,
    strides: tl.tuple,
    y: tl.tensor,
    sizes: tl.tuple,
    pixels: tl.tensor,
    matrix: tl.tuple,
    shifts: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of pixels. Three channels would leave a product's tile nearly empty."""
    pixel = block(program, BLOCK)
    x += offset(unravel(pixel, sizes), strides[1:])
    values: tl.tuple = ()
    for c in tl.static_range(len(matrix[0])):
        values = values + (tl.load(x + c * strides[0], pixel < pixels, other=0).to(tl.float32),)
    for o in tl.static_range(len(matrix)):
        total = offset(values, matrix[o]) + shifts[o]
        tl.store(y + pixel * len(matrix) + o, as_pixel(total, y), pixel < pixels)


def plan_mix_channels(plan: Plan, x: Buffer, matrix: Matrix, shifts: tuple[float, ...]) -> Buffer:
    """`x @ matrix.T + shifts`, for channels that come last."""
    y, pixels = plan.empty((*x.shape[:-1], len(matrix)), x.dtype), math.prod(x.shape[:-1])
    sizes, (strides,) = merge_axes(x.shape, [x.strides], range(x.ndim - 1))
    source, programs = (x, hint_strides((x.strides[-1], *strides), 1)), cdiv(pixels, _PIXELS)
    plan.launch(mix_channels, programs, *source, y, sizes, pixels, matrix, shifts, BLOCK=_PIXELS)
    return y
