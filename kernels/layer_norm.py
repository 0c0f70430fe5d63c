"""Normalisation over the last axes, which layer, RMS, group and instance norm come down to.

An operand is (pointer, strides): a stride for each axis of the rows, then for each of the columns.
A row is read once for each sum. If it fits one block, the compiler merges those loads.
"""

import math
from typing import Any

import triton
import triton.language as tl

from . import scalar
from .dtypes import float32
from .joining import Joining, Variant, by_rows
from .layout import merge_axes
from .plan import Buffer, Multiple, Plan, hint_strides, vector_width, writes
from .reduce import add_block, add_compensated, plan_sum_parts
from .rescaling import SMALL_SQUARES, any_of, scale_for, scaled_by, unscaled
from .target import TILE, cdiv, fit
from .tiles import block, offset, unravel

_LONGEST_BLOCK = 2048
_SUMMED_COLUMNS = 32  # of one program that sums the parameters' gradients


@triton.jit
def tile_at(row: tl.tensor, column: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """The coordinates of a tile, and the mask of those that exist."""
    rows, width, row_sizes, column_sizes = shape
    return unravel(row, row_sizes) + unravel(column, column_sizes), (row < rows) & (column < width)


@triton.jit
def load_tile(x: tl.tuple, tile: tl.tuple) -> tl.tensor:
    return tl.load(x[0] + offset(tile[0], x[1]), tile[1], other=0).to(tl.float32)


@triton.jit
def load_parameter(x: tl.tuple, column: tl.tensor, shape: tl.tuple) -> tl.tensor:
    along = offset(unravel(column, shape[3]), x[1][len(shape[2]) :])
    return tl.load(x[0] + along, column < shape[1], other=0).to(tl.float32)


@triton.jit
def add_rows(total: tl.tuple, terms: tl.tensor, LONG: tl.constexpr) -> tl.tuple:
    """A sum along rows, with its excess if they have several blocks."""
    if LONG:
        return add_block(total[0], total[1], terms)
    else:
        return tl.sum(terms, 1, keep_dims=True), total[1]


@triton.jit
def standardized(x: tl.tensor, mean: tl.tensor, rstd: tl.tensor) -> tl.tensor:
    """(x - mean) × rstd, in halves, since the distance itself may not fit."""
    return (x * 0.5 - mean * 0.5) * (rstd * 2)


@triton.jit
def row_moments(
    x: tl.tuple,
    row: tl.tensor,
    shape: tl.tuple,
    scale: tl.tensor | None,
    CENTER: tl.constexpr,
    LONG: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The mean and the variance of the scaled rows."""
    width, lanes = shape[1], tl.arange(0, BLOCK)[None, :]
    mean = tl.zeros(row.shape, tl.float32)
    sums, squares = (mean, mean), (mean, mean)
    if CENTER:
        # Summed about its first value, a flat row has an exact mean. Its 1 / deviation is so large
        # that a rounding error would show.
        pivot = scaled_by(load_tile(x, tile_at(row, tl.zeros((1, 1), row.dtype), shape)), scale)
        for first in range(0, width if LONG else 1, BLOCK):
            tile = tile_at(row, first + lanes, shape)
            distance = tl.where(tile[1], scaled_by(load_tile(x, tile), scale) - pivot, 0)
            sums = add_rows(sums, distance, LONG)
        mean = pivot + scalar.div(sums[0], width.to(tl.float32))
    for first in range(0, width if LONG else 1, BLOCK):
        tile = tile_at(row, first + lanes, shape)
        distance = tl.where(tile[1], scaled_by(load_tile(x, tile), scale) - mean, 0)
        squares = add_rows(squares, distance * distance, LONG)
    return mean, scalar.div(squares[0], width.to(tl.float32))


@writes("y", "statistics")
@triton.jit
def layer_norm(
    program: tl.tensor,
    x: tl.tuple,
    y: tl.tuple,
    weight: tl.tuple | None,
    bias: tl.tuple | None,
    statistics: tl.tensor,
    eps: tl.tensor,
    shape: tl.tuple,
    CENTER: tl.constexpr,
    LONG: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of rows. It leaves each row's mean and 1 / deviation."""
    rows, width = shape[0], shape[1]
    row, lanes = block(program, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    mean, variance = row_moments(x, row, shape, None, CENTER, LONG, BLOCK)
    rstd = scalar.rsqrt(variance + eps)
    if x[0].dtype.element_ty != tl.float16:  # whose squares all fit
        scale = scale_for(variance, (variance + eps < SMALL_SQUARES) & (tl.abs(mean) < 1))
        if any_of((row < rows) & (scale != 1)):
            # In short blocks, so that this rare path takes no more registers than the usual one.
            mean, variance = row_moments(x, row, shape, scale, CENTER, True, 32)
            mean, rstd = unscaled(mean, scale), scalar.rsqrt(variance + eps * scale * scale) * scale
    for first in range(0, width if LONG else 1, BLOCK):
        tile = tile_at(row, first + lanes, shape)
        result = standardized(load_tile(x, tile), mean, rstd)
        if weight is not None:
            result *= load_parameter(weight, first + lanes, shape)
        if bias is not None:
            result += load_parameter(bias, first + lanes, shape)
        tl.store(y[0] + offset(tile[0], y[1]), result, tile[1])
    tl.store(statistics + row, mean, row < rows)
    tl.store(statistics + rows + row, rstd, row < rows)


@triton.jit
def load_statistics(statistics: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tuple:
    place = statistics + row
    return tl.load(place, row < rows, other=0), tl.load(place + rows, row < rows, other=0)


@triton.jit
def input_gradient_rows(
    program: tl.tensor,
    operands: tl.tuple,
    weight: tl.tuple | None,
    statistics: tl.tensor,
    shape: tl.tuple,
    CENTER: tl.constexpr,
    LONG: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """(g - mean(g) - unit × mean(g × unit)) / deviation, where g is dy × weight."""
    x, dy, dx = operands
    rows, width = shape[0], shape[1]
    row = block(program, ROWS)[:, None]
    mean, rstd = load_statistics(statistics, row, rows)
    share = scalar.div(1.0, width.to(tl.float32))
    zero = tl.zeros((ROWS, 1), tl.float32)
    shift, tilt = (zero, zero), (zero, zero)
    for storing in tl.static_range(2):
        for first in range(0, width if LONG else 1, BLOCK):
            column = first + tl.arange(0, BLOCK)[None, :]
            tile = tile_at(row, column, shape)
            unit, gradient = standardized(load_tile(x, tile), mean, rstd), load_tile(dy, tile)
            if weight is not None:
                gradient *= load_parameter(weight, column, shape)
            if storing:
                result = (gradient - shift[0] * share - unit * (tilt[0] * share)) * rstd
                tl.store(dx[0] + offset(tile[0], dx[1]), result, tile[1])
            else:
                tilt = add_rows(tilt, gradient * unit, LONG)
                if CENTER:
                    shift = add_rows(shift, gradient, LONG)


@writes("dx", "partial")
@triton.jit
def layer_norm_backward(
    program: tl.tensor,
    x: tl.tuple,
    dy: tl.tuple,
    dx: tl.tuple | None,
    weight: tl.tuple | None,
    statistics: tl.tensor,
    partial: tl.tensor | None,
    shape: tl.tuple,
    chunk: tl.tensor,
    CENTER: tl.constexpr,
    LONG: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SIDE: tl.constexpr,
    COMPENSATED: tl.constexpr,
) -> None:
    """The first programs fill rows of dx. Each later one sums a chunk of rows for `partial`.

    That holds each chunk's share of the gradients of the weight and the bias.
    """
    rows, width = shape[0], shape[1]
    number = program if dx is None else program - tl.cdiv(rows, ROWS)
    if dx is not None and number < 0:
        input_gradient_rows(
            program, (x, dy, dx), weight, statistics, shape, CENTER, LONG, ROWS, BLOCK
        )
    elif partial is not None:
        part, column_block = unravel(number, (0, tl.cdiv(width, SIDE)))
        column = block(column_block, SIDE)[None, :]
        dweight, dbias = tl.zeros((SIDE, SIDE), tl.float32), tl.zeros((SIDE, SIDE), tl.float32)
        weight_excess, bias_excess = dweight, dbias
        for start in range(part * chunk, tl.minimum(part * chunk + chunk, rows), SIDE):
            row = start + tl.arange(0, SIDE)[:, None]
            mean, rstd = load_statistics(statistics, row, rows)
            tile = tile_at(row, column, shape)
            gradient = load_tile(dy, tile)
            weighted = gradient * standardized(load_tile(x, tile), mean, rstd)
            if COMPENSATED:
                dweight, weight_excess = add_compensated(dweight, weight_excess, weighted)
                dbias, bias_excess = add_compensated(dbias, bias_excess, gradient)
            else:
                dweight, dbias = dweight + weighted, dbias + gradient
        place = partial + 2 * part * width + column
        tl.store(place, tl.sum(dweight, 0, keep_dims=True), column < width)
        tl.store(place + width, tl.sum(dbias, 0, keep_dims=True), column < width)


def _row_axes(x: Buffer, axes: int) -> list[int]:
    return [axis for axis in x.layout.order if axis < x.ndim - axes]


def _arguments(axes: int, center: bool, **operands: Buffer | None) -> dict[str, Any]:
    """What both kernels take. Rows and columns are each numbered in the memory order of x."""
    given = {name: x for name, x in operands.items() if x}
    x = given["x"]
    strides = [y.broadcast(x.shape).strides for y in given.values()]
    first = x.ndim - axes
    row_sizes, down = merge_axes(x.shape, strides, _row_axes(x, axes))
    column_sizes, along = merge_axes(x.shape, strides, [a for a in x.layout.order if a >= first])
    width, vector = math.prod(column_sizes), vector_width(x.dtype, column_sizes[-1])
    hinted_sizes = (*column_sizes[:-1], Multiple(column_sizes[-1], vector))
    columns = fit(width, (32, 128, 256, 512, 1024, _LONGEST_BLOCK))
    hinted = {name: hint_strides(down[i] + along[i], vector) for i, name in enumerate(given)}
    return {name: y and (y, hinted[name]) for name, y in operands.items()} | {
        "shape": (math.prod(row_sizes), Multiple(width, vector), row_sizes, hinted_sizes),
        "CENTER": center,
        "LONG": width > _LONGEST_BLOCK,
        "ROWS": max(1, TILE // columns),
        "BLOCK": columns,
        "warps": 8 if columns == _LONGEST_BLOCK else 4,
    }


def plan_layer_norm(
    plan: Plan,
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    eps: Buffer,
    axes: int,
    center: bool,
) -> tuple[Buffer, Buffer]:
    """Normalises over the last `axes` axes. Returns the output and the statistics."""
    y = plan.empty(x.shape, x.dtype, x.layout.order)
    args = _arguments(axes, center, x=x, y=y, weight=weight, bias=bias)
    rows = args["shape"][0]
    statistics = plan.empty((2, rows), float32)
    args["joining"] = Joining(by_rows(_row_axes(x, axes), args["ROWS"], x=x, y=y))
    plan.launch(layer_norm, cdiv(rows, args["ROWS"]), statistics=statistics, eps=eps, **args)
    return y, statistics


def plan_layer_norm_backward(
    plan: Plan,
    dy: Buffer,
    x: Buffer,
    weight: Buffer | None,
    statistics: Buffer,
    axes: int,
    center: bool,
    parameters: bool,
) -> tuple[Buffer, ...]:
    """The gradient of x and, with `parameters`, those of the weight and the bias."""
    dx = plan.empty(x.shape, x.dtype, x.layout.order)
    args = _arguments(axes, center, x=x, dy=dy, dx=dx, weight=weight)
    first, rows = x.ndim - axes, args["shape"][0]
    shape, order = x.shape[first:], [a - first for a in x.layout.order if a >= first]
    across = cdiv(math.prod(shape), _SUMMED_COLUMNS) if parameters else 0
    chunk = plan.target.split(rows, across, _SUMMED_COLUMNS, least=4 * _SUMMED_COLUMNS)
    parts = max(1, cdiv(rows, chunk))

    def pairs(count: int) -> Buffer:
        return plan.empty((count, 2, *shape), float32, [0, 1, *(a + 2 for a in order)])

    partial = pairs(parts) if parameters else None
    blocks = cdiv(rows, args["ROWS"])
    of_rows = Joining(by_rows(_row_axes(x, axes), args["ROWS"], x=x, dy=dy, dx=dx))
    pieces = Variant(blocks, {"partial": None}, of_rows), Variant(parts * across, {"dx": None})
    plan.launch(
        layer_norm_backward,
        blocks + parts * across,
        joining=Joining(pieces=pieces) if across and blocks else of_rows,
        statistics=statistics,
        partial=partial,
        chunk=chunk,
        SIDE=_SUMMED_COLUMNS,
        COMPENSATED=parameters and chunk > 64 * _SUMMED_COLUMNS,
        **args,
    )
    if not partial:
        return (dx,)
    sums = plan_sum_parts(plan, partial, pairs(1), float32) if parts > 1 else partial
    return dx, *(sums.view(shape, sums.strides[2:], i * math.prod(shape)) for i in (0, 1))
