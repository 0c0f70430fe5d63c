"""Batch normalisation over every axis but the second.

A channel's statistics need all programs to meet, so each direction is three launches: sums over
chunks of rows, their merging, and a pointwise pass. A trace joins the first two with the
convolution before them. Across ranks, a fourth launch merges their statistics.
"""

import math
from typing import Any

import triton
import triton.language as tl

from . import scalar
from .dtypes import float32
from .joining import Joining, by_rows
from .layout import merge_axes
from .plan import Buffer, Multiple, Plan, hint_strides, vector_width, writes
from .pointwise import Step, plan_copy, plan_pointwise
from .reduce import plan_sum_parts
from .rescaling import any_of, scale_for, scaled_by, unscaled
from .target import TILE, cdiv, fit
from .tiles import at, block, unravel

_MOST_PARTIALS = 16_384  # parts × channels, since in a trace one program merges them all
_ROW_UNIT = 64  # the height of a convolution's tile


@triton.jit
def chunk_of_rows(program: tl.tensor, sizes: tl.tuple, CHANNELS: tl.constexpr) -> tl.tuple:
    """This program's part, its channels, and the bounds of its rows."""
    rows, channels, chunk = sizes
    across = tl.cdiv(channels, CHANNELS)
    part = program // across
    c = block(program % across, CHANNELS)[None, :]
    return part, c, part * chunk, tl.minimum(part * chunk + chunk, rows)


@triton.jit
def load_rows(source: tl.tuple, row: tl.tensor, c: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x, row_sizes = source
    return tl.load(at(x, unravel(row, row_sizes) + (c,)), inside, other=0).to(tl.float32)


@triton.jit
def chunk_moments(
    source: tl.tuple,
    chunk: tl.tuple,
    channels: tl.tensor,
    scale: tl.tensor | None,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """The mean and the deviation of the scaled rows.

    Sums are taken about the mean of the first tile. About zero, a large mean would cancel the
    variance away.
    """
    c, first, end = chunk
    lanes = tl.arange(0, ROWS)[:, None]
    tile = load_rows(source, first + lanes, c, (first + lanes < end) & (c < channels))
    pivot = tl.sum(scaled_by(tile, scale), 0, keep_dims=True)
    pivot /= tl.minimum(end - first, ROWS).to(tl.float32)
    sums, squares = tl.zeros_like(tile), tl.zeros_like(tile)
    for start in range(first, end, ROWS):
        row = start + lanes
        tile = load_rows(source, row, c, (row < end) & (c < channels))
        distance = tl.where(row < end, scaled_by(tile, scale) - pivot, 0)
        sums += distance
        squares += distance * distance
    total, count = tl.sum(sums, 0, keep_dims=True), (end - first).to(tl.float32)
    shift = scalar.div(total, count)
    spread = tl.sum(squares, 0, keep_dims=True) - total * shift
    # Only an overflow in the product gives -inf, and must not pass for a rounding error.
    spread = tl.where((spread < 0) & (spread > -float("inf")), 0, spread)
    return pivot + shift, scalar.sqrt(scalar.div(spread, count))


@writes("partial")
@triton.jit
def batch_moments(
    program: tl.tensor,
    x: tl.tuple,
    partial: tl.tensor,
    row_sizes: tl.tuple,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The mean and the deviation of a chunk of rows, which fit where the variance does not."""
    part, c, first, end = chunk_of_rows(program, sizes, CHANNELS)
    source, channels = (x, row_sizes), sizes[1]
    mean, deviation = chunk_moments(source, (c, first, end), channels, None, ROWS)
    if x[0].dtype.element_ty != tl.float16:  # whose squares all fit
        scale = scale_for(deviation, False)
        if any_of(scale != 1):
            mean, deviation = chunk_moments(source, (c, first, end), channels, scale, ROWS)
            mean, deviation = unscaled(mean, scale), unscaled(deviation, scale)
    partial += part * 2 * channels + c
    tl.store(partial, mean, c < channels)
    tl.store(partial + channels, deviation, c < channels)


@triton.jit
def blend(running: tl.tensor, value: tl.tensor, weight: tl.tensor, inside: tl.tensor) -> None:
    old = tl.load(running, inside, other=0).to(tl.float32)
    tl.store(running, old * (1 - weight) + value * weight, inside)


@triton.jit
def merge_chunks(
    partial: tl.tensor, c: tl.tensor, sizes: tl.tuple, scale: tl.tensor | None, PARTS: tl.constexpr
) -> tl.tuple:
    """The mean of all the scaled rows, and their squared distances from it."""
    rows, channels, chunk = sizes
    center = scaled_by(tl.load(partial + c, c < channels, other=0), scale)
    for spread_pass in tl.static_range(2):
        lanes = tl.zeros((PARTS, c.shape[1]), tl.float32)
        for start in range(0, tl.cdiv(rows, chunk), PARTS):
            part = start + tl.arange(0, PARTS)[:, None]
            size = tl.minimum(rows - tl.minimum(part, rows // chunk + 1) * chunk, chunk)
            inside = (size > 0) & (c < channels)
            place = partial + part * 2 * channels + c
            terms = tl.where(inside, scaled_by(tl.load(place, inside, other=0), scale) - center, 0)
            if spread_pass:
                deviation = scaled_by(tl.load(place + channels, inside, other=0), scale)
                terms = terms * terms + deviation * deviation
            lanes += size * terms
        total = tl.sum(lanes, 0, keep_dims=True)
        if not spread_pass:
            center += scalar.div(total, rows.to(tl.float32))
    return center, total


@writes("mean", "rstd", "running")
@triton.jit
def merge_moments(
    program: tl.tensor,
    partial: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    running: tl.tuple,
    running_strides: tl.tuple,
    rate: tl.tensor,
    eps: tl.tensor,
    sizes: tl.tuple,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Merges the chunks of a block of channels, and moves the running statistics."""
    c, channels = block(program, CHANNELS)[None, :], sizes[1]
    count, scale = sizes[0].to(tl.float32), tl.full((1, CHANNELS), 1, tl.float32)
    center, spread = merge_chunks(partial, c, sizes, None, PARTS)
    if any_of(scale_for(spread, False) != 1):
        scale = scale_for(spread, False)
        center, spread = merge_chunks(partial, c, sizes, scale, 32)
        center = unscaled(center, scale)
    tl.store(mean + c, center, c < channels)
    padded = scalar.div(spread, count) + eps * scale * scale
    tl.store(rstd + c, scalar.rsqrt(padded) * scale, c < channels)
    if len(running) > 0:
        unbiased = unscaled(scalar.div(spread, tl.maximum(count - 1, 1.0) * scale), scale)
        blend(running[0] + c * running_strides[0], center, rate, c < channels)
        blend(running[1] + c * running_strides[1], unbiased, rate, c < channels)
    if len(running) > 2:  # noqa: SIM102, since only this test is made when the kernel is compiled
        if program == 0:
            tl.store(running[2], tl.load(running[2]) + 1)


@writes("merged", "running")
@triton.jit
def merge_ranks(
    program: tl.tensor,
    moments: tl.tensor,
    merged: tl.tuple,
    running: tl.tuple,
    running_strides: tl.tuple,
    rate: tl.tensor,
    eps: tl.tensor,
    ranks: tl.tensor,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of channels, which adds the ranks one by one to a running mean."""
    c = block(program, BLOCK)
    count = tl.zeros((BLOCK,), tl.float32)
    mean, deviation = count, count  # squares would overflow long before these do
    for rank in range(ranks):
        place = moments + rank * 3 * channels + c
        size = tl.load(place, c < channels, other=0)
        distance = tl.load(place + channels, size > 0, other=0) - mean
        total = tl.maximum(count + size, 1.0)
        old, new = scalar.sqrt(scalar.div(count, total)), scalar.sqrt(scalar.div(size, total))
        own = scalar.div(new, tl.load(place + 2 * channels, size > 0, other=1))
        deviation = scalar.hypot(scalar.hypot(deviation * old, own), distance * (old * new))
        mean += scalar.div(size, total) * distance
        count += size
    tl.store(merged[0] + c, mean, c < channels)
    # Each rank's variance came with `eps` in it, and so does their mean.
    tl.store(merged[1] + c, tl.where(count > 0, scalar.div(1.0, deviation), 0), c < channels)
    tl.store(merged[2] + c, scalar.div(1.0, tl.maximum(count, 1.0)), c < channels)
    if len(running) > 0:
        variance = scalar.maximum(deviation * deviation - eps, 0.0)
        unbiased = variance * scalar.div(count, tl.maximum(count - 1, 1.0))
        blend(running[0] + c * running_strides[0], mean, rate, count > 0)
        blend(running[1] + c * running_strides[1], unbiased, rate, count > 0)


@writes("partial")
@triton.jit
def batch_gradient_sums(
    program: tl.tensor,
    x: tl.tuple,
    dy: tl.tuple,
    mean: tl.tensor,
    rstd: tl.tensor,
    partial: tl.tensor,
    row_sizes: tl.tuple,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A chunk's share of the gradients of the weight and the bias."""
    part, c, first, end = chunk_of_rows(program, sizes, CHANNELS)
    channels = sizes[1]
    center = tl.load(mean + c, c < channels, other=0)
    scale = tl.load(rstd + c, c < channels, other=0)
    weight_lanes = tl.zeros((ROWS, CHANNELS), tl.float32)
    bias_lanes = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        inside = (row < end) & (c < channels)
        gradient = load_rows((dy, row_sizes), row, c, inside)
        distance = load_rows((x, row_sizes), row, c, inside) - center
        weight_lanes += gradient * scale * distance
        bias_lanes += gradient
    partial += part * 2 * channels + c
    tl.store(partial, tl.sum(weight_lanes, 0, keep_dims=True), c < channels)
    tl.store(partial + channels, tl.sum(bias_lanes, 0, keep_dims=True), c < channels)


@triton.jit
def input_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    share: tl.tensor,
) -> tl.tensor:
    return (dy - dbias * share - (x - mean) * (rstd * dweight * share)) * (rstd * weight)


def _plan_chunks(
    plan: Plan, kernel: Any, walked: dict[str, Buffer], **args: Any
) -> tuple[Buffer, int]:
    """Launches a kernel that leaves two sums for each chunk and channel. Also returns the chunk."""
    x = walked["x"]
    channels = x.shape[1]
    row_axes = [axis for axis in x.layout.order if axis != 1]
    row_sizes, strides = merge_axes(x.shape, [y.strides for y in walked.values()], row_axes)
    rows = math.prod(row_sizes)
    channels_fast = x.strides[1] == 1
    block_channels = fit(channels, (16, 32, 64)) if channels_fast else 4
    height = TILE // block_channels
    across = cdiv(channels, block_channels)
    parts = min(4 * plan.target.multiprocessors // across, _MOST_PARTIALS // channels)
    unit = max(height, _ROW_UNIT)
    chunk = cdiv(max(cdiv(rows, max(parts, 1)), 4 * height), unit) * unit
    chunk = min(chunk, 256 * height)  # the first tile must stay a fair sample of its chunk
    partial = plan.empty((cdiv(rows, chunk), 2, channels), float32)
    width = vector_width(x.dtype, channels if channels_fast else row_sizes[-1])
    row_width, channel_width = (1, width) if channels_fast else (width, 1)
    # The operands share these, so that a row's coordinates are divided out only once.
    args["row_sizes"] = (*row_sizes[:-1], Multiple(row_sizes[-1], row_width))
    for (name, y), down in zip(walked.items(), strides, strict=True):
        args[name] = y, hint_strides((*down, y.strides[1]), width)
    sizes = Multiple(rows, row_width), Multiple(channels, channel_width), Multiple(chunk, height)
    args |= {"partial": partial, "sizes": sizes, "ROWS": height, "CHANNELS": block_channels}
    joining = Joining(by_rows(row_axes, chunk, across, **walked), chunk // height)
    plan.launch(kernel, partial.shape[0] * across, joining=joining, **args)
    return partial, chunk


def _per_channel(vector: Buffer, x: Buffer) -> Buffer:
    """Shows one value a channel, or one number, so that it broadcasts against `x`."""
    if not vector.ndim:
        return vector
    ones = x.ndim - 2
    return vector.view((x.shape[1],) + (1,) * ones, vector.strides + (0,) * ones)


def _running(running: tuple[Buffer, ...]) -> tuple[Any, ...]:
    """The running statistics, and their strides."""
    return running, tuple(max(vector.strides) for vector in running[:2])


def plan_moments(
    plan: Plan, x: Buffer, mean: Buffer, rstd: Buffer, eps: Buffer, rate: Buffer, *running: Buffer
) -> None:
    """Fills `mean`, and `rstd` with 1 / deviation. For the rest, see `plan_batch_norm`."""
    channels = x.shape[1]
    partial, chunk = _plan_chunks(plan, batch_moments, {"x": x})
    sizes = x.size // channels, Multiple(channels, vector_width(float32, channels)), chunk
    operands = partial, mean, rstd, *_running(running), rate, eps
    plan.launch(merge_moments, cdiv(channels, 16), *operands, sizes, PARTS=256, CHANNELS=16)


def plan_normalize(
    plan: Plan, x: Buffer, mean: Buffer, rstd: Buffer, weight: Buffer, bias: Buffer
) -> Buffer:
    steps = [
        Step(scalar.mul, (2, 3), float32, float32),
        Step(scalar.normalize, (0, 1, 5, 4), float32, x.dtype),
    ]
    operands = [x, *(_per_channel(vector, x) for vector in (mean, rstd, weight, bias))]
    return plan_pointwise(plan, steps, operands, x.shape)


def plan_batch_norm(
    plan: Plan, x: Buffer, weight: Buffer, bias: Buffer, eps: Buffer, rate: Buffer, *running: Buffer
) -> tuple[Buffer, Buffer, Buffer]:
    """Returns the output, the mean and 1 / deviation.

    `running` is empty, or a mean and a variance, which move towards the batch's by `rate`.
    A third member counts the batches.
    """
    mean, rstd = (plan.empty(x.shape[1:2], float32) for _ in range(2))
    plan_moments(plan, x, mean, rstd, eps, rate, *running)
    return plan_normalize(plan, x, mean, rstd, weight, bias), mean, rstd


def plan_local_moments(plan: Plan, x: Buffer, count: Buffer, eps: Buffer) -> Buffer:
    """One rank's count of values, their mean and 1 / deviation, as (3, channels)."""
    out = plan_copy(plan, count, plan.empty((3, x.shape[1]), float32))
    if x.size:
        mean, rstd = (out.view(x.shape[1:2], (1,), row * x.shape[1]) for row in (1, 2))
        plan_moments(plan, x, mean, rstd, eps, eps)
    return out


def plan_merged_batch_norm(
    plan: Plan,
    x: Buffer,
    moments: Buffer,
    weight: Buffer,
    bias: Buffer,
    eps: Buffer,
    rate: Buffer,
    *running: Buffer,
) -> tuple[Buffer, ...]:
    """Normalises by all the ranks' local moments, as a row-major (ranks, 3, channels).

    The rest is as in `plan_batch_norm`, but a fourth result is 1 / the count of all.
    """
    ranks, _, channels = moments.shape
    mean, rstd, share = merged = tuple(plan.empty((channels,), float32) for _ in range(3))
    operands = moments, merged, *_running(running), rate, eps
    plan.launch(merge_ranks, cdiv(channels, 128), *operands, ranks, channels, BLOCK=128)
    return plan_normalize(plan, x, mean, rstd, weight, bias), mean, rstd, share


def plan_gradient_sums(plan: Plan, dy: Buffer, x: Buffer, mean: Buffer, rstd: Buffer) -> Buffer:
    """The gradients of the weight and the bias, as (2, channels)."""
    partial, _ = _plan_chunks(plan, batch_gradient_sums, {"x": x, "dy": dy}, mean=mean, rstd=rstd)
    return plan_sum_parts(plan, partial, plan.empty((2, x.shape[1]), float32), float32)


def plan_input_gradient(plan: Plan, dy: Buffer, x: Buffer, *vectors: Buffer) -> Buffer:
    """Takes the operands of `input_gradient`."""
    step = Step(input_gradient, tuple(range(8)), float32, x.dtype)
    return plan_pointwise(plan, [step], [dy, x, *(_per_channel(v, x) for v in vectors)], x.shape)


def plan_batch_norm_backward(
    plan: Plan, dy: Buffer, x: Buffer, weight: Buffer, mean: Buffer, rstd: Buffer, share: Buffer
) -> tuple[Buffer, Buffer, Buffer]:
    """The gradients of x, the weight and the bias. `share` is 1 / the values a channel has."""
    sums = plan_gradient_sums(plan, dy, x, mean, rstd)
    dweight, dbias = (sums.view(x.shape[1:2], (1,), skip) for skip in (0, x.shape[1]))
    dx = plan_input_gradient(plan, dy, x, mean, rstd, weight, dweight, dbias, share)
    return dx, dweight, dbias
