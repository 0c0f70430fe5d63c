"""A stable sort of rows of any length.

Values become integer keys in the same order. Short runs are sorted by counting, and then merged.
"""

import math

import triton
import triton.language as tl

from .dtypes import FLOATS, int32, int64
from .indexing import index_dtype
from .layout import merge_axes
from .plan import Buffer, Plan
from .scatter import merge_runs
from .target import TILE, cdiv, fit
from .tiles import block, offset, program, unravel

_LONGEST_RUN = 256
_WAYS = 8  # the runs that one launch merges

# Above every key, also of 32-bit integers, whose keys have 64 bits.
_LAST = {int32: 2**31 - 1, int64: 2**62}


@triton.jit
def load_keys(
    x: tl.tensor, inside: tl.tensor, DESCENDING: tl.constexpr, LAST: tl.constexpr
) -> tl.tensor:
    """NaN is above infinity, the two zeros are equal, and padding goes last."""
    values = tl.load(x, inside, other=0)
    if values.dtype.is_floating():
        values = values.to(tl.float32)
        size = tl.where(values != values, 0x7FC00000, tl.abs(values).to(tl.int32, bitcast=True))
        keys = tl.where(values < 0, -size, size)
    else:
        keys = values.to(tl.int64)
    return tl.where(inside, -keys if DESCENDING else keys, LAST)


@triton.jit
def sort_runs(
    keys: tl.tensor,
    order: tl.tensor,
    x: tl.tensor,
    row_sizes: tl.tuple,
    strides: tl.tuple,
    length: tl.tensor,
    run: tl.tensor,
    runs_in_row: tl.tensor,
    runs: tl.tensor,
    DESCENDING: tl.constexpr,
    LAST: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """One program per block of runs. A key's place is the number of keys that go before it."""
    number, lane = block(program(runs), RUNS)[:, None], tl.arange(0, RUN)[None, :]
    first, exists = number % runs_in_row * run, number < runs
    x += offset(unravel(number // runs_in_row, row_sizes), strides[1:]) + first * strides[0]
    inside = exists & (lane < run)
    own = load_keys(x + lane * strides[0], inside & (first + lane < length), DESCENDING, LAST)
    place = tl.zeros((RUNS, RUN), tl.int32)
    for i in range(run):
        other = load_keys(x + i * strides[0], exists & (first + i < length), DESCENDING, LAST)
        place += ((other < own) | ((other == own) & (i < lane))).to(tl.int32)
    tl.store(keys + number * run + place, own, inside)
    tl.store(order + number * run + place, first + lane, inside)


def plan_argsort(plan: Plan, x: Buffer, descending: bool) -> Buffer:
    """The places along the last axis in sorted order. Integers must lie within ±2 ** 62."""
    length, runs_in_row = x.shape[-1], 1
    while runs_in_row * _LONGEST_RUN < length:
        runs_in_row *= _WAYS
    # Rows are padded to a whole tree of runs, so that no merge reaches into the next row.
    run = cdiv(length, runs_in_row)
    padded = (*x.shape[:-1], run * runs_in_row)
    runs, count = math.prod(x.shape[:-1]) * runs_in_row, math.prod(padded)
    dtypes = int32 if x.dtype in FLOATS else int64, index_dtype(length)
    keys, order = (plan.empty(padded, dtype) for dtype in dtypes)
    row_sizes, (strides,) = merge_axes(x.shape, [x.strides], range(x.ndim - 1))
    lanes = fit(run, (32, _LONGEST_RUN))
    plan.launch(
        sort_runs,
        cdiv(runs, _LONGEST_RUN // lanes) if length else 0,
        keys=keys,
        order=order,
        x=x,
        row_sizes=row_sizes,
        strides=(x.strides[-1], *strides),
        length=length,
        run=run,
        runs_in_row=runs_in_row,
        runs=runs,
        DESCENDING=descending,
        LAST=_LAST[keys.dtype],
        RUNS=_LONGEST_RUN // lanes,
        RUN=lanes,
    )
    while run < length:
        merged = [plan.empty(padded, dtype) for dtype in dtypes]
        plan.launch(
            merge_runs,
            cdiv(count, TILE // _WAYS),
            merged_keys=merged[0],
            merged_order=merged[1],
            keys=keys,
            order=order,
            count=count,
            run=run,
            steps=run.bit_length(),
            WAYS=_WAYS,
            BLOCK=TILE // _WAYS,
        )
        (keys, order), run = merged, run * _WAYS
    return order.slice(x.ndim - 1, range(length))
