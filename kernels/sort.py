"""A stable sort of rows of any length.

Values become integer keys in the same order. Short runs are sorted by counting, and then merged.
"""

import math
from typing import Any

import triton
import triton.language as tl

from .dtypes import FLOATS, int32, int64
from .indexing import index_dtype
from .layout import merge_axes
from .plan import Buffer, Plan, writes
from .target import TILE, cdiv, fit
from .tiles import block, offset, unravel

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


@writes("keys", "order")
@triton.jit
def sort_runs(
    program: tl.tensor,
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
    number, lane = block(program, RUNS)[:, None], tl.arange(0, RUN)[None, :]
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


@triton.jit
def search(
    keys: tl.tensor, low: tl.tensor, high: tl.tensor, key: tl.tensor, steps: tl.tensor
) -> tl.tensor:
    """The first place in the sorted keys[low:high] that holds more than `key`, by halving."""
    for _ in range(steps):
        middle = low + ((high - low) >> 1)
        above = tl.load(keys + middle, low < high, other=0) > key
        low, high = tl.where(above | (low >= high), low, middle + 1), tl.where(above, middle, high)
    return low


@writes("merged_keys", "merged_order")
@triton.jit
def merge_runs(
    program: tl.tensor,
    merged_keys: tl.tensor,
    merged_order: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor | None,
    count: tl.tensor,
    run: tl.tensor,
    steps: tl.tensor,
    WAYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merges `WAYS` runs into one: a key's new place is the number of keys that go before it."""
    place = block(program, BLOCK)
    inside = place < count
    key = tl.load(keys + place, inside, other=0)
    own, way = (place // run)[:, None], tl.arange(0, WAYS)[None, :]
    first = own // WAYS * WAYS
    low = tl.minimum((first + way).to(tl.int64) * run, count).to(count.dtype)
    high = low + tl.minimum(run, count - low)
    # Equal keys of earlier runs go first, which keeps the sort stable.
    bound = tl.where(first + way < own, key[:, None], key[:, None] - 1)
    end = tl.where(first + way == own, place[:, None], search(keys, low, high, bound, steps))
    new_place = place // run // WAYS * WAYS * run + tl.sum(end - low, 1)
    origin = place if order is None else tl.load(order + place, inside, other=0)
    tl.store(merged_keys + new_place, key, inside)
    tl.store(merged_order + new_place, origin, inside)


def plan_merges(
    plan: Plan, keys: Buffer, order: Buffer | None, run: int, length: int
) -> tuple[Buffer, Buffer]:
    """Merges sorted runs of `run` keys into runs of `length`, and moves `order` along with them.

    With no `order`, the second result is the place that each key came from.
    """
    dtypes, each = (keys.dtype, index_dtype(length)), TILE // _WAYS
    while order is None or run < length:
        merged = [plan.empty(keys.shape, dtype) for dtype in dtypes]
        programs, sizes = cdiv(keys.size, each), (keys.size, run, run.bit_length())
        plan.launch(merge_runs, programs, *merged, keys, order, *sizes, WAYS=_WAYS, BLOCK=each)
        (keys, order), run = merged, run * _WAYS
    return keys, order


def plan_argsort(plan: Plan, x: Buffer, descending: bool) -> Buffer:
    """The places along the last axis in sorted order. Integers must lie within ±2 ** 62."""
    length, runs_in_row = x.shape[-1], 1
    while runs_in_row * _LONGEST_RUN < length:
        runs_in_row *= _WAYS
    # Rows are padded to a whole tree of runs, so that no merge reaches into the next row.
    run = cdiv(length, runs_in_row)
    padded = (*x.shape[:-1], run * runs_in_row)
    runs = math.prod(x.shape[:-1]) * runs_in_row
    dtypes = int32 if x.dtype in FLOATS else int64, index_dtype(length)
    keys, order = (plan.empty(padded, dtype) for dtype in dtypes)
    row_sizes, (strides,) = merge_axes(x.shape, [x.strides], range(x.ndim - 1))
    lanes = fit(run, (32, _LONGEST_RUN))
    each = _LONGEST_RUN // lanes
    source, sizes = (x, row_sizes, (x.strides[-1], *strides)), (length, run, runs_in_row, runs)
    keyed: dict[str, Any] = {"DESCENDING": descending, "LAST": _LAST[keys.dtype]}
    programs = cdiv(runs, each) if length else 0
    plan.launch(sort_runs, programs, keys, order, *source, *sizes, **keyed, RUNS=each, RUN=lanes)
    _, order = plan_merges(plan, keys, order, run, length)
    return order.slice(x.ndim - 1, range(length))
