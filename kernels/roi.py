"""Pooling over regions of interest, each of which is cut into a grid of bins.

Along each axis a bin has samples at `first + step × (0, 1, …)`, which are read bilinearly. Those
of RoI pooling are the bin's own pixels, so it and RoI align differ only in where the samples lie.
"""

from typing import Any

import triton
import triton.language as tl

from . import scalar
from .dtypes import int32
from .layout import Ints
from .plan import Buffer, Plan, writes
from .pool import AVERAGE, MAX, PICK, channels_last, pixel_tile, pixel_tiling
from .rescaling import add_twice, mean_of
from .target import cdiv
from .tiles import at, block, report_fault, unravel
from .warp import FARTHEST, corner
from .window import CHANNELS_LAST, Pair

_SIDE = 4  # of the square of pixels whose gradient one program gathers


@triton.jit
def image_of(rois: tl.tuple, k: tl.tensor, exists: tl.tensor, images: tl.tensor) -> tl.tensor:
    """The image of each region, or -1 if there is none such."""
    number = tl.load(rois[0] + k * rois[1][0], exists, other=-1).to(tl.float32)
    return tl.where((number >= 0) & (number < images), number, -1).to(tl.int32)


@triton.jit
def edges(
    rois: tl.tuple, k: tl.tensor, exists: tl.tensor, AXIS: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tuple:
    """Where each region starts along an axis of the image, and its length, in pixels."""
    start, strides, scale, shift = rois
    ends: tl.tuple = ()
    for end in tl.static_range(2):  # a row is (image, left, top, right, bottom)
        column = start + k * strides[0] + (2 * end + 2 - AXIS) * strides[1]
        place = tl.load(column, exists, other=0).to(tl.float32) * scale - shift
        place = tl.minimum(tl.maximum(place, -FARTHEST / 4), FARTHEST / 4)
        ends = ends + (place if ALIGN else scalar.round(place),)
    return ends[0], tl.maximum(ends[1] - ends[0], 0) + (0 if ALIGN else 1)


@triton.jit
def samples(span: tl.tuple, number: tl.tensor, axis: tl.tuple, ALIGN: tl.constexpr) -> tl.tuple:
    """The first sample of a bin along an axis, the step to the next, and how many there are."""
    start, length = span
    pixels, bins, asked = axis
    size, place = scalar.div(length, bins.to(tl.float32)), number.to(tl.float32)
    if ALIGN:
        dense = tl.minimum(tl.maximum(tl.ceil(size), 1), pixels.to(tl.float32))
        count = tl.where(asked > 0, asked.to(tl.float32), dense)
        step = scalar.div(size, count)
        return start + size * place + step * 0.5, step, count.to(tl.int32)
    else:
        first = tl.maximum(start + tl.floor(place * size), 0)
        end = tl.minimum(start + tl.ceil((place + 1) * size), pixels.to(tl.float32))
        return first, tl.full(first.shape, 1, tl.float32), tl.maximum(end - first, 0).to(tl.int32)


@writes("y", "winners", "fault")
@triton.jit
def pool_regions(
    program: tl.tensor,
    x: tl.tuple,
    y: tl.tuple,
    winners: tl.tuple | None,
    rois: tl.tuple,
    images: tl.tensor,
    regions: tl.tensor,
    axes: tl.tuple,
    channels: tl.tensor,
    fault: tl.tuple,
    MODE: tl.constexpr,
    ALIGN: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program per block of bins and channels, which walks their samples."""
    bins = (regions, axes[0][1], axes[1][1])
    k, i, j, c, exists = pixel_tile(program, bins, channels, PIXELS, CHANNELS)
    n = image_of(rois, k, k < regions, images)
    report_fault(fault, (k < regions) & (n < 0))
    top, down, rows = samples(edges(rois, k, n >= 0, 0, ALIGN), i, axes[0], ALIGN)
    left, across, columns = samples(edges(rois, k, n >= 0, 1, ALIGN), j, axes[1], ALIGN)
    result = tl.zeros((PIXELS, CHANNELS), tl.float32)
    winner, reduced = tl.full((PIXELS, CHANNELS), -1, tl.int32), result
    if MODE == PICK:
        winner = tl.load(at(winners, (k, i, j, c)), exists, other=-1)
    for r in range(tl.max(rows)):
        above, low_share = corner(top + r * down, True)
        for s in range(tl.max(columns)):
            before, right_share = corner(left + s * across, True)
            counts = (n >= 0) & (r < rows) & (s < columns)
            value = tl.zeros((PIXELS, CHANNELS), tl.float32)
            for tap in tl.static_range(4 if ALIGN else 1):
                h, w = above + tap // 2, before + tap % 2
                share = low_share if tap // 2 else 1 - low_share
                share *= right_share if tap % 2 else 1 - right_share
                seen = (h >= 0) & (h < axes[0][0]) & (w >= 0) & (w < axes[1][0]) & (share != 0)
                place = at(x, (n, h, w, c))
                value += share * tl.load(place, exists & (counts & seen), other=0).to(tl.float32)
            if MODE == MAX:
                better = counts & ((winner < 0) | (value > result) | (value != value))
                result = tl.where(better, value, result)
                winner = tl.where(better, r * columns + s, winner)
            elif MODE == PICK:
                result = tl.where(counts & (winner == r * columns + s), value, result)
            else:
                result, reduced = add_twice((result, reduced), value)
    if MODE == MAX:
        tl.store(at(winners, (k, i, j, c)), winner, exists)
    elif MODE != PICK:
        result = mean_of((result, reduced), tl.maximum(rows * columns, 1).to(tl.float32))
    tl.store(at(y, (k, i, j, c)), result, exists)


@triton.jit
def share_of(pixel: tl.tensor, position: tl.tensor) -> tl.tensor:
    return tl.maximum(1 - tl.abs(position - pixel.to(tl.float32)), 0)


@triton.jit
def mean_share(pixel: tl.tensor, bin: tl.tuple, ALIGN: tl.constexpr) -> tl.tensor:
    """A pixel's weight in the mean of a bin's samples along one axis."""
    first, step, count = bin
    if ALIGN:
        total = tl.zeros(pixel.shape, tl.float32)
        for sample in range(count):
            total += share_of(pixel, first + sample * step)
    else:
        total = ((pixel >= first) & (pixel < first + count)).to(tl.float32)
    return scalar.div(total, tl.maximum(count, 1).to(tl.float32))


@triton.jit
def reaches(start: tl.tensor, length: tl.tensor, first: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """Whether samples within a span may draw on the pixels from `first` on."""
    return (start < first + SIDE) & (start + length + 1 > first)


@writes("x")
@triton.jit
def unpool_regions(
    program: tl.tensor,
    x: tl.tuple,
    y: tl.tuple,
    winners: tl.tuple | None,
    rois: tl.tuple,
    images: tl.tensor,
    regions: tl.tensor,
    axes: tl.tuple,
    channels: tl.tensor,
    MODE: tl.constexpr,
    ALIGN: tl.constexpr,
    SIDE: tl.constexpr,
    REGIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Fills `x` with the gradient, given that of `y`.

    One program per square of pixels and block of channels. It tests a block of regions at a time,
    and gathers from the bins that reach it in their order, so overlaps need no atomics.
    """
    tiles = (0, tl.cdiv(axes[0][0], SIDE), tl.cdiv(axes[1][0], SIDE), tl.cdiv(channels, CHANNELS))
    n, tile_row, tile_column, part = unravel(program, tiles)
    top, left, c = tile_row * SIDE, tile_column * SIDE, block(part, CHANNELS)[None, :]
    pixel = tl.arange(0, SIDE * SIDE)[:, None]
    h, w = top + pixel // SIDE, left + pixel % SIDE
    total = tl.zeros((SIDE * SIDE, CHANNELS), tl.float32)
    for start in range(0, regions, REGIONS):
        ks = start + tl.arange(0, REGIONS)
        near = image_of(rois, ks, ks < regions, images) == n
        near &= reaches(*edges(rois, ks, near, 0, ALIGN), top, SIDE)
        near &= reaches(*edges(rois, ks, near, 1, ALIGN), left, SIDE)
        waiting = tl.where(near, ks, regions)
        for _ in range(tl.sum(near.to(tl.int32))):
            k = tl.min(waiting)
            waiting = tl.where(ks == k, regions, waiting)
            tall = edges(rois, k, k < regions, 0, ALIGN)
            wide = edges(rois, k, k < regions, 1, ALIGN)
            for i in range(axes[0][1]):
                rows = samples(tall, i, axes[0], ALIGN)
                in_reach = reaches(rows[0], rows[1] * rows[2], top, SIDE)
                for j in range(tl.where(in_reach, axes[1][1], 0)):
                    columns = samples(wide, j, axes[1], ALIGN)
                    if reaches(columns[0], columns[1] * columns[2], left, SIDE):
                        if MODE == PICK:
                            place = at(winners, (k, i, j, c))
                            winner = tl.load(place, c < channels, other=-1)
                            across = tl.maximum(columns[2], 1)
                            share = share_of(h, rows[0] + winner // across * rows[1])
                            share *= share_of(w, columns[0] + winner % across * columns[1])
                            share = tl.where(winner < 0, 0, share)
                        else:
                            share = mean_share(h, rows, ALIGN) * mean_share(w, columns, ALIGN)
                        dy = tl.load(at(y, (k, i, j, c)), c < channels, other=0)
                        total += tl.where(share != 0, share * dy.to(tl.float32), 0)
    inside = (h < axes[0][0]) & (w < axes[1][0]) & (c < channels)
    tl.store(at(x, (n, h, w, c)), total, inside)


def _arguments(
    x: Buffer, y: Buffer, winners: Buffer | None, rois: tuple[Buffer, ...], points: Pair | None
) -> tuple[int, dict[str, Any]]:
    """The programs of `pool_regions`, and what both kernels take.

    `rois` is the (K, 5) regions, their scale and their shift. `points` counts the samples of a bin,
    with 0 for one a pixel, and is None for RoI pooling.
    """
    images = channels_last(x=x, y=y, winners=winners)
    programs, args = pixel_tiling(images["y"], **images)
    return programs, args | {
        "rois": (rois[0], rois[0].strides, *rois[1:]),
        "images": x.shape[0],
        "regions": y.shape[0],
        "axes": tuple(zip(x.shape[2:], y.shape[2:], points or (0, 0), strict=True)),
        "MODE": (PICK if winners else AVERAGE).value,
        "ALIGN": points is not None,
    }


def _fault(plan: Plan, points: Pair | None) -> tuple[Buffer, int]:
    return plan.fault_flag("roi_align" if points else "roi_pooling")


def plan_roi_max(
    plan: Plan, x: Buffer, *rois: Buffer, size: Pair, points: Pair | None
) -> tuple[Buffer, Buffer]:
    """(N, C, H, W) -> (K, C, *size): the maximum of each bin, and the sample that won."""
    shape = (rois[0].shape[0], x.shape[1], *size)
    y, winners = (plan.empty(shape, dtype, CHANNELS_LAST) for dtype in (x.dtype, int32))
    programs, args = _arguments(x, y, winners, rois, points)
    plan.launch(pool_regions, programs, fault=_fault(plan, points), **args | {"MODE": MAX.value})
    return y, winners


def plan_roi_pool(
    plan: Plan, x: Buffer, winners: Buffer | None, *rois: Buffer, size: Pair, points: Pair | None
) -> Buffer:
    """(N, C, H, W) -> (K, C, *size): the mean of each bin, or the sample that `winners` names."""
    y = plan.empty((rois[0].shape[0], x.shape[1], *size), x.dtype, CHANNELS_LAST)
    programs, args = _arguments(x, y, winners, rois, points)
    plan.launch(pool_regions, programs, fault=_fault(plan, points), **args)
    return y


def plan_roi_unpool(
    plan: Plan, dy: Buffer, winners: Buffer | None, *rois: Buffer, shape: Ints, points: Pair | None
) -> Buffer:
    """The gradient of `plan_roi_pool` for an input of this shape."""
    dx = plan.empty(shape, dy.dtype, CHANNELS_LAST)
    _, args = _arguments(dx, dy, winners, rois, points)
    del args["PIXELS"]
    squares = shape[0] * cdiv(shape[2], _SIDE) * cdiv(shape[3], _SIDE)
    programs = squares * cdiv(shape[1], args["CHANNELS"])
    # With one warp, finding the next region needs no barrier.
    plan.launch(unpool_regions, programs, SIDE=_SIDE, REGIONS=64, warps=1, **args)
    return dx
