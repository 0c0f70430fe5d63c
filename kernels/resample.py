"""Resizing images: an output pixel is a weighted sum of the input pixels near it.

The gradient is the same sum with the two roles swapped, so it too gathers and needs no atomics.
A filter gives the weight between the output place `o` and the input place `i` of one axis, which
is (inputs, outputs, scale, shift): `o` lies over the input position o × scale + shift.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import scalar
from .plan import Buffer, Plan, writes
from .pool import channels_last, pixel_tile, pixel_tiling
from .tiles import at
from .window import CHANNELS_LAST


class Axis(NamedTuple):
    inputs: int
    outputs: int
    scale: float
    shift: float


@triton.jit
def nearest(o: tl.tensor, i: tl.tensor, axis: tl.tuple) -> tl.tensor:
    return (tl.minimum((o.to(tl.float32) * axis[2]).to(i.dtype), axis[0] - 1) == i).to(tl.float32)


@triton.jit
def linear(o: tl.tensor, i: tl.tensor, axis: tl.tuple) -> tl.tensor:
    position = tl.maximum(o.to(tl.float32) * axis[2] + axis[3], 0)
    return tl.maximum(1 - tl.abs(tl.minimum(position, (axis[0] - 1).to(tl.float32)) - i), 0)


@triton.jit
def cubic(o: tl.tensor, i: tl.tensor, axis: tl.tuple) -> tl.tensor:
    """Keys' filter with a = -3/4. A tap beyond an edge counts for the pixel on that edge."""
    position = o.to(tl.float32) * axis[2] + axis[3]
    total = tl.zeros_like(position)
    for step in tl.static_range(-1, 3):
        tap = tl.floor(position) + step
        d = tl.abs(position - tap)
        weight = (d - 1) * tl.where(d <= 1, (1.25 * d - 1) * d - 1, -0.75 * (d - 2) * (d - 2))
        total += tl.where(tl.minimum(tl.maximum(tap.to(i.dtype), 0), axis[0] - 1) == i, weight, 0)
    return total


@triton.jit
def area(o: tl.tensor, i: tl.tensor, axis: tl.tuple) -> tl.tensor:
    """The windows of adaptive pooling."""
    start = o.to(tl.int64) * axis[0]
    first, end = start // axis[1], tl.cdiv(start + axis[0], axis[1])
    return tl.where((i >= first) & (i < end), scalar.div(1.0, (end - first).to(tl.float32)), 0)


@triton.jit
def weigh(
    own: tl.tensor,
    step: tl.tensor,
    axis: tl.tuple,
    band: tl.tuple,
    FILTER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    """The place that is `step` into the band of places that `own` may draw on, and its weight."""
    other = tl.maximum(tl.ceil(own.to(tl.float32) * band[0] + band[1]), 0).to(own.dtype) + step
    if TRANSPOSED:
        return other, tl.where(other < axis[1], FILTER(other, own, axis), 0)
    else:
        return other, tl.where(other < axis[0], FILTER(own, other, axis), 0)


@writes("y")
@triton.jit
def resample(
    program: tl.tensor,
    x: tl.tuple,
    y: tl.tuple,
    sizes: tl.tuple,
    axes: tl.tuple,
    bands: tl.tuple,
    channels: tl.tensor,
    FILTER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program per block of pixels and channels of `y`."""
    n, i, j, c, exists = pixel_tile(program, sizes, channels, PIXELS, CHANNELS)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for down in range(bands[0][2]):
        h, row_weight = weigh(i, down, axes[0], bands[0], FILTER, TRANSPOSED)
        for across in range(bands[1][2]):
            w, weight = weigh(j, across, axes[1], bands[1], FILTER, TRANSPOSED)
            weight *= row_weight
            value = tl.load(at(x, (n, h, w, c)), exists & (weight != 0), other=0)
            total += weight * value.to(tl.float32)
    tl.store(at(y, (n, i, j, c)), total, exists)


def _band(filter: Any, axis: Axis, transposed: bool) -> tuple[float, float, int]:
    """The slope and the intercept of the first place that a place may draw on, and how many."""
    inputs, outputs, scale, shift = axis
    # How far before and after an output's position its inputs may lie.
    before, after = {nearest: (1, 0), linear: (1, 1), cubic: (2, 2), area: (1, scale)}[filter]
    margin = 0.01 + 1e-6 * max(inputs, outputs)  # for the rounding of positions in float32
    reach = before + after + 2 * margin
    if not transposed:
        return scale, shift - before - margin, min(inputs, math.floor(reach) + 1)
    if not scale:
        return 0.0, 0.0, outputs
    return 1 / scale, -(shift + after + margin) / scale, min(outputs, math.floor(reach / scale) + 1)


def plan_resample(
    plan: Plan, x: Buffer, filter: Any, axes: tuple[Axis, ...], transposed: bool
) -> Buffer:
    """Resizes (N, C, H, W) from the axes' inputs to their outputs, or back if `transposed`."""
    size = [axis.inputs if transposed else axis.outputs for axis in axes]
    y = plan.empty((*x.shape[:2], *size), x.dtype, CHANNELS_LAST)
    programs, args = pixel_tiling(y.permute(CHANNELS_LAST), **channels_last(x=x, y=y))
    args |= {"sizes": (x.shape[0], *size), "axes": tuple(map(tuple, axes))}
    bands = tuple(_band(filter, axis, transposed) for axis in axes)
    plan.launch(resample, programs, bands=bands, FILTER=filter, TRANSPOSED=transposed, **args)
    return y
