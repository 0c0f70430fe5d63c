"""Cross-entropy of logits against class numbers. The classes lie along the last axis."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import scalar
from .dtypes import float32
from .joining import Joining, by_rows
from .plan import Buffer, Plan, writes
from .softmax import from_peak, load_block, peak_and_total, row_arguments, row_start
from .target import cdiv
from .tiles import block, report_fault, tile_of

# Losses are counted in these units, so that no mean overflows. None is so small as to lose a bit.
_UNIT = tl.constexpr(2.0**40)


@triton.jit
def store_loss(
    loss: tl.tensor, scale: tl.tensor, total: tl.tensor, count: tl.tensor, MEAN: tl.constexpr
) -> None:
    """Stores the loss and each row's weight in it. With every label ignored, the mean is 0."""
    divisor = tl.maximum(count, 1.0) if MEAN else 1.0
    tl.store(loss, scalar.div(total, divisor) * _UNIT)
    tl.store(scale, scalar.div(1.0, divisor))


@writes("loss", "statistics", "scale", "partial", "fault")
@triton.jit
def cross_entropy(
    program: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    loss: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    partial: tl.tensor,
    smoothing: tl.tensor,
    ignored: tl.tensor,
    fault: tl.tuple,
    strides: tl.tuple,
    row_sizes: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    REDUCTION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of rows. It keeps two statistics a row, from which backward starts."""
    row = block(program, ROWS)[:, None]
    logits = row_start(logits, strides[0], row, row_sizes)
    label = tl.load(row_start(labels, strides[1], row, row_sizes), row < rows, other=0).to(tl.int64)
    counted = (row < rows) & (label != ignored)
    known = (label >= 0) & (label < width)
    report_fault(fault, counted & ~known)

    peak, total = peak_and_total(logits, strides[0], row < rows, width, BLOCK)
    log_total = libdevice.log(total)
    tl.store(statistics + row, peak, row < rows)
    tl.store(statistics + rows + row, log_total, row < rows)
    top = peak * (1 / _UNIT)
    gap = -from_peak(load_block(logits, strides[0], label, counted & known, 0) * (1 / _UNIT), top)
    if smoothing is not None:
        gap = tl.where(smoothing == 1, 0, gap * (1 - smoothing))
        share = scalar.div(smoothing, width.to(tl.float32))
        for first in range(0, width, BLOCK):
            column = first + tl.arange(0, BLOCK)[None, :]
            x = load_block(logits, strides[0], column, (row < rows) & (column < width), 0)
            gaps = tl.where(column < width, from_peak(x * (1 / _UNIT), top) * share, 0)
            gap -= tl.sum(gaps, 1, keep_dims=True)
    losses = tl.where(counted, gap + log_total * (1 / _UNIT), 0)

    if REDUCTION == "none":
        tl.store(loss + row, losses * _UNIT, row < rows)
        if program == 0:
            tl.store(scale, 1.0)
    else:
        units, count = tl.sum(losses), tl.sum(counted.to(tl.float32))
        if partial is None:
            store_loss(loss, scale, units, count, REDUCTION == "mean")
        else:
            tl.store(partial + 2 * program, units)
            tl.store(partial + 2 * program + 1, count)


@writes("loss", "scale")
@triton.jit
def sum_losses(
    program: tl.tensor,
    partial: tl.tensor,
    loss: tl.tensor,
    scale: tl.tensor,
    parts: tl.tensor,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds up what those of `cross_entropy` left."""
    totals, counts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, parts, BLOCK):
        part = first + tl.arange(0, BLOCK)
        totals += tl.load(partial + 2 * part, part < parts, other=0)
        counts += tl.load(partial + 2 * part + 1, part < parts, other=0)
    store_loss(loss, scale, tl.sum(totals), tl.sum(counts), MEAN)


@writes("dlogits")
@triton.jit
def cross_entropy_backward(
    program: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    dloss: tl.tensor,
    dlogits: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    smoothing: tl.tensor,
    ignored: tl.tensor,
    strides: tl.tuple,
    row_sizes: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Softmax less the target, one tile a program."""
    row, column = tile_of(program, width, ROWS, BLOCK)
    inside = (row < rows) & (column < width)
    label = tl.load(row_start(labels, strides[1], row, row_sizes), row < rows, other=0).to(tl.int64)
    weight = tl.load(row_start(dloss, strides[2], row, row_sizes), row < rows, other=0)
    peak = tl.load(statistics + row, row < rows, other=0)
    log_total = tl.load(statistics + rows + row, row < rows, other=0)
    x = load_block(row_start(logits, strides[0], row, row_sizes), strides[0], column, inside, 0)
    target = (column == label).to(tl.float32)
    if smoothing is not None:
        target = target * (1 - smoothing) + scalar.div(smoothing, width.to(tl.float32))
    gradient = libdevice.exp(from_peak(x, peak) - log_total) - target
    gradient *= weight.to(tl.float32) * tl.load(scale)
    place = row_start(dlogits, strides[3], row, row_sizes) + column * strides[3][0]
    tl.store(place, tl.where(label == ignored, 0, gradient), inside)


def _row_arguments(logits: Buffer, *others: Buffer) -> dict[str, Any]:
    """Rows go in row-major order. Those of `others` that have one value a row are repeated."""
    axis = logits.ndim - 1
    buffers = [logits]
    for x in others:
        if x.ndim < logits.ndim:
            x = x.view(logits.shape, (*x.broadcast(logits.shape[:-1]).strides, 0))
        buffers.append(x)
    return row_arguments(buffers, axis, [*range(axis)])


def plan_cross_entropy(
    plan: Plan,
    logits: Buffer,
    labels: Buffer,
    smoothing: Buffer | None,
    ignored: Buffer,
    reduction: str,
) -> tuple[Buffer, Buffer, Buffer]:
    """Returns the loss, the rows' statistics, and the weight of one row in the loss."""
    args = _row_arguments(logits, labels)
    programs = max(1, cdiv(args["rows"], args["ROWS"]))
    args["row_sizes"] = tuple(max(n, 1) for n in args["row_sizes"])
    loss = plan.empty(labels.shape if reduction == "none" else (), logits.dtype)
    statistics, scale = plan.empty((2, labels.size), float32), plan.empty((), float32)
    partial = plan.empty((programs, 2), float32) if programs > 1 and reduction != "none" else None
    args["joining"] = Joining(by_rows(range(logits.ndim - 1), args["ROWS"], logits=logits))
    operands = logits, labels, loss, statistics, scale, partial, smoothing, ignored
    fault = plan.fault_flag("cross_entropy")
    plan.launch(cross_entropy, programs, *operands, fault, REDUCTION=reduction, **args)
    if partial:
        mean = reduction == "mean"
        plan.launch(sum_losses, 1, partial, loss, scale, parts=programs, MEAN=mean, BLOCK=256)
    return loss, statistics, scale


def plan_cross_entropy_backward(
    plan: Plan,
    dloss: Buffer,
    logits: Buffer,
    labels: Buffer,
    smoothing: Buffer | None,
    ignored: Buffer,
    statistics: Buffer,
    scale: Buffer,
) -> Buffer:
    dlogits = plan.empty(logits.shape, logits.dtype, logits.layout.order)
    args = _row_arguments(logits, labels, dloss, dlogits)
    across = cdiv(logits.shape[-1], args["BLOCK"])
    rows = by_rows(range(logits.ndim - 1), args["ROWS"], across, dlogits=dlogits)
    operands = logits, labels, dloss, dlogits, statistics, scale, smoothing, ignored
    programs = cdiv(args["rows"], args["ROWS"]) * across
    plan.launch(cross_entropy_backward, programs, *operands, joining=Joining(rows), **args)
    return dlogits
