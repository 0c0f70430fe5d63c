"""Softmax and its logarithm, along one axis."""

import math
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import scalar
from .joining import Joining, by_rows
from .layout import merge_axes
from .plan import Buffer, Multiple, Plan, hint_strides, vector_width, writes
from .target import TILE, cdiv, fit
from .tiles import block, offset, unravel


@triton.jit
def row_start(x: tl.tensor, strides: tl.tuple, row: tl.tensor, row_sizes: tl.tuple) -> tl.tensor:
    """Pointers to the first elements of some rows. `strides[0]` is the step along a row."""
    return x + offset(unravel(row, row_sizes), strides[1:])


@triton.jit
def load_block(
    start: tl.tensor, strides: tl.tuple, column: tl.tensor, inside: tl.tensor, OTHER: tl.constexpr
) -> tl.tensor:
    return tl.load(start + column * strides[0], inside, other=OTHER).to(tl.float32)


@triton.jit
def from_peak(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """x - peak. Values of +inf are the peak, and so share all of their row's weight."""
    return tl.where(x == float("inf"), 0, x - peak)


@triton.jit
def peak_and_total(
    start: tl.tensor, strides: tl.tuple, exists: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """Each row's maximum, and its sum of exp(x - maximum), in one pass over rows of any length."""
    peak = tl.full(exists.shape, -float("inf"), tl.float32)
    total = tl.zeros(exists.shape, tl.float32)
    for first in range(0, width, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        x = load_block(start, strides, column, exists & (column < width), -float("inf"))
        higher = tl.maximum(peak, tl.max(x, 1, keep_dims=True))
        shift = tl.where(higher == -float("inf"), 0, higher)  # a row may begin with -inf alone
        total *= libdevice.exp(from_peak(peak, shift))
        total += tl.sum(libdevice.exp(from_peak(x, shift)), 1, keep_dims=True)
        peak = higher
    return peak, total


@writes("y")
@triton.jit
def softmax(
    program: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    strides: tl.tuple,
    row_sizes: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    LOG: tl.constexpr,
    LONG: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of rows. Rows that fit stay in registers between the two reductions."""
    row = block(program, ROWS)[:, None]
    x, y = row_start(x, strides[0], row, row_sizes), row_start(y, strides[1], row, row_sizes)
    if LONG:
        peak, total = peak_and_total(x, strides[0], row < rows, width, BLOCK)
    for first in range(0, width if LONG else 1, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        inside = (row < rows) & (column < width)
        shifted = load_block(x, strides[0], column, inside, -float("inf"))
        shifted = from_peak(shifted, peak if LONG else tl.max(shifted, 1, keep_dims=True))
        weights = libdevice.exp(shifted)
        norm = total if LONG else tl.sum(weights, 1, keep_dims=True)
        result = shifted - libdevice.log(norm) if LOG else weights * scalar.div(1.0, norm)
        tl.store(y + column * strides[1][0], result, inside)


@writes("dx")
@triton.jit
def softmax_backward(
    program: tl.tensor,
    y: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
    strides: tl.tuple,
    row_sizes: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    LOG: tl.constexpr,
    LONG: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """y (dy - Σ y dy), or dy - exp(y) Σ dy for the logarithm."""
    row = block(program, ROWS)[:, None]
    y, dy = row_start(y, strides[0], row, row_sizes), row_start(dy, strides[1], row, row_sizes)
    dx = row_start(dx, strides[2], row, row_sizes)
    long_total = tl.zeros((ROWS, 1), tl.float32)
    for storing in tl.static_range(0 if LONG else 1, 2):
        for first in range(0, width if LONG else 1, BLOCK):
            column = first + tl.arange(0, BLOCK)[None, :]
            inside = (row < rows) & (column < width)
            value = load_block(y, strides[0], column, inside, 0)
            gradient = load_block(dy, strides[1], column, inside, 0)
            block_total = tl.sum(gradient if LOG else gradient * value, 1, keep_dims=True)
            if storing:
                total = long_total if LONG else block_total
                result = (
                    gradient - libdevice.exp(value) * total if LOG else value * (gradient - total)
                )
                tl.store(dx + column * strides[2][0], result, inside)
            else:
                long_total += block_total


LONGEST_BLOCK = 4096


def row_arguments(buffers: list[Buffer], axis: int, row_axes: list[int]) -> dict[str, Any]:
    """The arguments of a kernel that walks rows along `axis` of equally shaped buffers."""
    x = buffers[0]
    row_sizes, strides = merge_axes(x.shape, [y.strides for y in buffers], row_axes)
    width = x.shape[axis]
    vector = vector_width(x.dtype, width)
    columns = fit(width, (4, 16, 64, 256, 1024, LONGEST_BLOCK))
    return {
        "strides": tuple(
            hint_strides((y.strides[axis], *s), vector)
            for y, s in zip(buffers, strides, strict=True)
        ),
        "row_sizes": row_sizes,
        "rows": math.prod(row_sizes),
        "width": Multiple(width, vector),
        "ROWS": min(64, max(1, TILE // columns)),
        "BLOCK": columns,
        "warps": 8 if columns == LONGEST_BLOCK else 4,
    }


def _plan_rows(plan: Plan, kernel: Any, axis: int, log: bool, **buffers: Buffer) -> None:
    x = next(iter(buffers.values()))
    row_axes = [a for a in x.layout.order if a != axis]
    args = row_arguments([*buffers.values()], axis, row_axes)
    programs = cdiv(args["rows"], args["ROWS"]) if x.size else 0
    args.update(buffers, LOG=log, LONG=x.shape[axis] > LONGEST_BLOCK)
    rows = by_rows(row_axes, args["ROWS"], 1, **buffers)
    plan.launch(kernel, programs, joining=Joining(rows), **args)


def plan_softmax(plan: Plan, x: Buffer, axis: int, log: bool) -> Buffer:
    y = plan.empty(x.shape, x.dtype, x.layout.order)
    _plan_rows(plan, softmax, axis, log, x=x, y=y)
    return y


def plan_softmax_backward(plan: Plan, y: Buffer, dy: Buffer, axis: int, log: bool) -> Buffer:
    dx = plan.empty(y.shape, y.dtype, y.layout.order)
    _plan_rows(plan, softmax_backward, axis, log, y=y, dy=dy, dx=dx)
    return dx
