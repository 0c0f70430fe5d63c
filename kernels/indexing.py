"""Indexing by arrays.

The indexed axes come first, and count as one axis of rows. An index becomes a row number, or -1,
which reads zeros and writes nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from .dtypes import DType, int32, int64
from .joining import Joining, by_rows
from .layout import Ints, broadcast_shapes, merge_axes
from .plan import Buffer, Multiple, Plan, hint_strides, vector_width, writes
from .pointwise import plan_dense
from .target import TILE, cdiv, fit
from .tiles import block, offset, report_fault, tile_of, unravel


def index_dtype(count: int) -> DType:
    """The dtype that can number so many things."""
    return int32 if count < 2**31 else int64


@writes("out", "fault")
@triton.jit
def row_numbers(
    program: tl.tensor,
    out: tl.tensor,
    indices: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    bounds: tl.tuple,
    count: tl.tensor,
    fault: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """One program joins a block of indices, one for each axis, into row numbers."""
    place = block(program, BLOCK)
    inside = place < count
    coordinates = unravel(place, sizes)
    row, valid = tl.zeros((BLOCK,), tl.int64), inside
    for axis in tl.static_range(len(indices)):
        index = tl.load(indices[axis] + offset(coordinates, strides[axis]), inside, other=0)
        index = index.to(tl.int64) + tl.where(index < 0, bounds[axis], 0)
        valid = valid & (index >= 0) & (index < bounds[axis])
        row = row * bounds[axis] + index
    report_fault(fault, inside & ~valid)
    tl.store(out + place, tl.where(valid, row, -1), inside)


def plan_row_numbers(plan: Plan, *indices: Buffer, bounds: Ints, blamed: str) -> Buffer:
    """The rows that `indices` name in axes of the sizes `bounds`. Negative ones count back."""
    shape = broadcast_shapes(blamed, *(index.shape for index in indices))
    out = plan.empty(shape, index_dtype(math.prod(bounds)))
    spread = [index.broadcast(shape).strides for index in indices]
    sizes, strides = merge_axes(shape, spread, range(len(shape)))
    walk, fault = (tuple(strides), sizes, bounds, out.size), plan.fault_flag(blamed)
    plan.launch(row_numbers, cdiv(out.size, TILE), out, indices, *walk, fault, BLOCK=TILE)
    return out


@triton.jit
def load_rows(x: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Elements of `x`, which `as_rows` made."""
    start, row_sizes, row_strides, column_sizes, column_strides = x
    down = offset(unravel(row.to(column.dtype), row_sizes), row_strides)
    along = offset(unravel(column, column_sizes), column_strides)
    return tl.load(start + down + along, mask, other=0)


def as_rows(x: Buffer, axes: int) -> tuple[tuple[object, ...], Multiple]:
    """`x` for `load_rows`, with its first `axes` axes as the rows, and the number of columns."""
    row_sizes, (row_strides,) = merge_axes(x.shape, [x.strides], range(axes))
    column_sizes, (column_strides,) = merge_axes(x.shape, [x.strides], range(axes, x.ndim))
    width = vector_width(x.dtype, column_sizes[-1])
    hinted_sizes = (*column_sizes[:-1], Multiple(column_sizes[-1], width))
    rows = (row_sizes, hint_strides(row_strides, width))
    columns = (hinted_sizes, hint_strides(column_strides, width))
    return (x, *rows, *columns), Multiple(math.prod(column_sizes), width)


def tiling(rows: int, columns: int) -> tuple[int, dict[str, Any]]:
    """The number of programs for `tile_of`, and its constants."""
    width = fit(columns, (1, 8, 32))
    height = TILE // width
    return cdiv(rows, height) * cdiv(columns, width), {"ROWS": height, "COLUMNS": width}


@writes("out")
@triton.jit
def take(
    program: tl.tensor,
    out: tl.tensor,
    x: tl.tuple,
    rows: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program fills a tile of out[i] = x[rows[i]]."""
    place, column = tile_of(program, columns, ROWS, COLUMNS)
    row = tl.load(rows + place, place < count, other=-1)
    values = load_rows(x, row, column, (row >= 0) & (column < columns))
    tl.store(out + place * columns + column, values, (place < count) & (column < columns))


def plan_take(plan: Plan, x: Buffer, rows: Buffer, axes: int) -> Buffer:
    """x[rows], where the first `axes` axes of `x` are its rows."""
    out = plan.empty(rows.shape + x.shape[axes:], x.dtype)
    source, columns = as_rows(x, axes)
    programs, tile = tiling(rows.size, math.prod(x.shape[axes:]))
    rows = plan_dense(plan, rows)
    across = cdiv(math.prod(x.shape[axes:]), tile["COLUMNS"])
    joining = Joining(by_rows(range(rows.ndim), tile["ROWS"], across, out=out, rows=rows))
    plan.launch(take, programs, out, source, rows, rows.size, columns, joining=joining, **tile)
    return out


@writes("out", "fault")
@triton.jit
def put_row(
    program: tl.tensor,
    out: tl.tuple,
    value: tl.tuple,
    indices: tl.tuple,
    sizes: tl.tuple,
    count: tl.tensor,
    fault: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """One program copies a block of the row. An index comes with its axis's size and stride."""
    place = block(program, BLOCK)
    inside, target = place < count, out[0]
    valid = inside
    for axis in tl.static_range(len(indices)):
        source, bound, stride = indices[axis]
        index = tl.load(source).to(tl.int64)
        index += tl.where(index < 0, bound, 0)
        valid = valid & (index >= 0) & (index < bound)
        target += index * stride
    report_fault(fault, inside & ~valid)
    coordinates = unravel(place, sizes)
    row = tl.load(value[0] + offset(coordinates, value[1]), inside)
    tl.store(target + offset(coordinates, out[1]), row, valid)


def plan_put_row(plan: Plan, x: Buffer, indices: Sequence[Buffer], value: Buffer) -> None:
    """x[indices] = value, with an index for each leading axis. `value` ends in the row's axes."""
    axes = len(indices)
    strides = x.strides[axes:], value.strides[value.ndim - (x.ndim - axes) :]
    sizes, (out_strides, value_strides) = merge_axes(x.shape[axes:], strides, range(x.ndim - axes))
    out, source = (x, hint_strides(out_strides, 1)), (value, hint_strides(value_strides, 1))
    picks = tuple(zip(indices, x.shape, x.strides, strict=False))
    programs, fault = cdiv(value.size, TILE), plan.fault_flag("indexing")
    plan.launch(put_row, programs, out, source, picks, sizes, value.size, fault, BLOCK=TILE)


@writes("places")
@triton.jit
def clear_places(
    program: tl.tensor, places: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = block(program, BLOCK)
    tl.store(places + row, -1, row < size)


@writes("places")
@triton.jit
def note_places(
    program: tl.tensor, places: tl.tensor, rows: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A maximum of integers is the same in any order, so this atomic repeats exactly."""
    place = block(program, BLOCK)
    row = tl.load(rows + place, place < count, other=-1)
    tl.atomic_max(places + row, place.to(places.dtype.element_ty), row >= 0, sem="relaxed")


def plan_last_places(plan: Plan, rows: Buffer, shape: Ints) -> Buffer:
    """For each row of `shape`, the last place in `rows` that names it, or -1."""
    out, rows = plan.empty(shape, index_dtype(rows.size)), plan_dense(plan, rows)
    plan.launch(clear_places, cdiv(out.size, TILE), places=out, size=out.size, BLOCK=TILE)
    plan.launch(note_places, cdiv(rows.size, TILE), out, rows, rows.size, BLOCK=TILE)
    return out


@writes("counts")
@triton.jit
def count_set(
    program: tl.tensor, counts: tl.tensor, mask: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = block(program, BLOCK)
    is_set = tl.load(mask + row, row < size, other=0).to(tl.int32)
    tl.store(counts + program, tl.sum(is_set))


@writes("rows", "places")
@triton.jit
def list_set(
    program: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    mask: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program lists a block's set elements, after those of the blocks before it."""
    before = tl.zeros((BLOCK,), size.dtype)
    for start in range(0, program, BLOCK):
        earlier = start + tl.arange(0, BLOCK)
        before += tl.load(counts + earlier, earlier < program, other=0)
    row = block(program, BLOCK)
    is_set = tl.load(mask + row, row < size, other=0).to(tl.int32)
    place = tl.sum(before) + tl.cumsum(is_set) - 1
    listed = (is_set != 0) & (place < count)  # the tuner runs it on a mask that nobody has counted
    tl.store(rows + place, row, listed)
    tl.store(places + row, tl.where(listed, place, -1), row < size)


def plan_nonzero(plan: Plan, mask: Buffer, count: int) -> tuple[Buffer, Buffer]:
    """The `count` rows where `mask` is set, and for each row its place among them, or -1."""
    dtype, blocks = index_dtype(mask.size), cdiv(mask.size, TILE)
    rows, places = plan.empty((count,), dtype), plan.empty(mask.shape, dtype)
    counts, mask = plan.empty((blocks,), int32), plan_dense(plan, mask)
    plan.launch(count_set, blocks, counts, mask, mask.size, BLOCK=TILE)
    plan.launch(list_set, blocks, rows, places, counts, mask, mask.size, count, BLOCK=TILE)
    return rows, places
