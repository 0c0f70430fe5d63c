"""Sampling an image through a matrix or a map, and the rules for what lies beyond an edge."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import scalar
from .plan import Buffer, Plan, writes
from .pool import channels_last, pixel_tile, pixel_tiling
from .tiles import at, offset
from .window import CHANNELS_LAST, Pair

FARTHEST = tl.constexpr(2.0**30)  # coordinates stop here, so that they fit in int32


# Each rule gives the place within range(n) that stands for the place i, or -1 for none.


@triton.jit
def constant(i: tl.tensor, n: tl.tensor) -> tl.tensor:
    return tl.where((i >= 0) & (i < n), i, -1)


@triton.jit
def replicate(i: tl.tensor, n: tl.tensor) -> tl.tensor:
    """a a | a b c | c c"""
    return tl.minimum(tl.maximum(i, 0), n - 1)


@triton.jit
def wrap(i: tl.tensor, n: tl.tensor) -> tl.tensor:
    """b c | a b c | a b"""
    return scalar.mod(i, n)


@triton.jit
def reflect(i: tl.tensor, n: tl.tensor) -> tl.tensor:
    """b a | a b c | c b"""
    place = scalar.mod(i, 2 * n)
    return tl.minimum(place, 2 * n - 1 - place)


@triton.jit
def reflect_101(i: tl.tensor, n: tl.tensor) -> tl.tensor:
    """c b | a b c | b a"""
    place = scalar.mod(i, 2 * n - 2)
    return tl.minimum(place, 2 * n - 2 - place)


@triton.jit
def projected(matrix: tl.tuple, ROW: tl.constexpr, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """One row of the matrix times (j, i, 1)."""
    start, strides, inside = matrix
    terms: tl.tuple = ()
    for column in tl.static_range(3):
        term = tl.load(start + ROW * strides[1] + column * strides[2], inside, other=0)
        terms = terms + (term.to(tl.float32),)
    return terms[0] * j.to(tl.float32) + terms[1] * i.to(tl.float32) + terms[2]


@triton.jit
def corner(position: tl.tensor, LINEAR: tl.constexpr) -> tl.tuple:
    """The first pixel to sample, and how far past it the position is."""
    position = scalar.minimum(scalar.maximum(position, -FARTHEST), FARTHEST)
    whole = tl.floor(position if LINEAR else position + 0.5)
    return whole.to(tl.int32), position - whole


@triton.jit
def as_pixel(value: tl.tensor, out: tl.tensor) -> tl.tensor:
    """Rounds and saturates if `out` holds integers."""
    kind: tl.constexpr = out.dtype.element_ty
    if not kind.is_floating():
        least, most = float(kind.get_int_min_value()), float(kind.get_int_max_value())
        value = tl.minimum(tl.maximum(scalar.round(value), least), most)
    return value


@writes("y")
@triton.jit
def warp(
    program: tl.tensor,
    x: tl.tuple,
    y: tl.tuple,
    matrices: tl.tensor,
    matrix_strides: tl.tuple,
    fill: tl.tensor,
    image: tl.tuple,
    warped: tl.tuple,
    channels: tl.tensor,
    BORDER: tl.constexpr,
    AFFINE: tl.constexpr,
    LINEAR: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program per block of output pixels and channels."""
    n, i, j, c, exists = pixel_tile(program, warped, channels, PIXELS, CHANNELS)
    if len(matrix_strides) == 4:  # a map, which lists the point of each pixel
        point = matrices + offset((n, i, j), matrix_strides)
        across = tl.load(point, n < warped[0], other=0).to(tl.float32)
        down = tl.load(point + matrix_strides[3], n < warped[0], other=0).to(tl.float32)
        if not LINEAR:
            across, down = libdevice.rint(across), libdevice.rint(down)
    else:
        matrix = (matrices + n * matrix_strides[0], matrix_strides, n < warped[0])
        across, down = projected(matrix, 0, i, j), projected(matrix, 1, i, j)
        if not AFFINE:
            depth = projected(matrix, 2, i, j)
            across, down = scalar.div(across, depth), scalar.div(down, depth)
    top, low_share = corner(down, LINEAR)
    left, right_share = corner(across, LINEAR)
    result = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for tap in tl.static_range(4 if LINEAR else 1):
        h, w = BORDER(top + tap // 2, image[0]), BORDER(left + tap % 2, image[1])
        seen = (h >= 0) & (w >= 0)
        value = tl.load(at(x, (n, h, w, c)), exists & seen, other=0)
        value = tl.where(seen, value.to(tl.float32), fill)
        if LINEAR:
            value *= low_share if tap // 2 else 1 - low_share
            value *= right_share if tap % 2 else 1 - right_share
        result += value
    tl.store(at(y, (n, i, j, c)), as_pixel(result, y[0]), exists)


def plan_warp(
    plan: Plan, x: Buffer, matrices: Buffer, fill: Buffer, size: Pair, border: object, linear: bool
) -> Buffer:
    """Warps (N, C, H, W) by (N, 3, 3) or (N, 2, 3), or by a map of (N, *size, 2)."""
    y = plan.empty((*x.shape[:2], *size), x.dtype, CHANNELS_LAST)
    programs, args = pixel_tiling(y.permute(CHANNELS_LAST), **channels_last(x=x, y=y))
    args |= {"matrices": matrices, "matrix_strides": matrices.strides, "fill": fill}
    args |= {"image": x.shape[2:], "warped": (x.shape[0], *size)}
    affine = matrices.shape[1:] == (2, 3)
    plan.launch(warp, programs, **args, BORDER=border, AFFINE=affine, LINEAR=linear)
    return y
