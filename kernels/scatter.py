"""Adds values into rows that may repeat, which is the gradient of `take`.

Float atomics would add in another order on every run. So the row numbers are sorted, and each row's
values are added in that order: O(n log² n) for n indices, however they repeat.
"""

import math

import triton
import triton.language as tl

from .dtypes import working_dtype
from .indexing import as_rows, load_rows, tiling
from .layout import Ints
from .plan import Buffer, Plan, writes
from .pointwise import plan_dense
from .sort import plan_merges, search
from .tiles import tile_of


@triton.jit
def add_in_row(row_a: tl.tensor, a: tl.tensor, row_b: tl.tensor, b: tl.tensor) -> tl.tuple:
    return row_b, tl.where(row_a == row_b, a + b, b)


@writes("sums")
@triton.jit
def sum_stretches(
    program: tl.tensor,
    sums: tl.tensor,
    values: tl.tuple,
    rows: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program sums each row's stretch of a tile of sorted values, into its last place."""
    place, column = tile_of(program, columns, ROWS, COLUMNS)
    row = tl.load(rows + place, place < count, other=-1)
    used = (row >= 0) & (column < columns)
    origin = tl.load(order + place, place < count, other=0)
    terms = load_rows(values, origin, column, used).to(sums.dtype.element_ty)
    _, running = tl.associative_scan((tl.broadcast_to(row, terms.shape), terms), 0, add_in_row)
    following = tl.load(rows + place + 1, (place + 1 < count) & ((place + 1) % ROWS != 0), other=-1)
    tl.store(sums + place * columns + column, running, used & (following != row))


@writes("out")
@triton.jit
def sum_rows(
    program: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program fills a tile of the result, adding the stretches of each row one by one."""
    row, column = tile_of(program, columns, ROWS, COLUMNS)
    zero = tl.zeros_like(row)
    begin = search(rows, zero, zero + count, row - 1, steps)
    end = search(rows, begin, zero + count, row, steps)
    stretches = tl.where(begin < end, (end - 1) // ROWS - begin // ROWS + 1, 0)
    total = tl.zeros((ROWS, COLUMNS), sums.dtype.element_ty)
    for i in range(tl.max(stretches)):
        last = tl.minimum((begin // ROWS + i + 1) * ROWS, end) - 1
        total += tl.load(sums + last * columns + column, (i < stretches) & (column < columns), 0)
    tl.store(out + row * columns + column, total, (row < size) & (column < columns))


def plan_scatter_add(plan: Plan, values: Buffer, rows: Buffer, shape: Ints) -> Buffer:
    """Zeros whose rows have `shape`, with out[rows[i]] += values[i] for each i."""
    out = plan.empty(shape + values.shape[rows.ndim :], values.dtype)
    source, columns = as_rows(values, rows.ndim)
    count, size, width = rows.size, math.prod(shape), math.prod(values.shape[rows.ndim :])
    rows, order = plan_merges(plan, plan_dense(plan, rows), None, 1, count)
    sums = plan.empty((count, width), working_dtype(values.dtype))
    programs, tile = tiling(count, width)
    plan.launch(sum_stretches, programs, sums, source, rows, order, count, columns, **tile)
    programs, tile = tiling(size, width)
    steps = count.bit_length()
    plan.launch(sum_rows, programs, out, sums, rows, size, count, columns, steps, **tile)
    return out
