"""Draws indices in proportion to weights. One program takes a row, from its check to its draws."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import scalar
from .dtypes import float32, int32, int64
from .plan import Buffer, Plan, writes
from .random import unit, words
from .target import TILE, fit
from .tiles import report_fault

# Each pick without replacement is a pass over the row. Past this many blocks in all, a sort of the
# keys, which the whole chip shares, is worth its launches.
_MOST_BLOCKS = 2**13


@triton.jit
def load_weights(weights: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    x, strides, width = weights
    place = x + row * strides[0] + column * strides[1]
    return tl.load(place, column < width, other=0).to(tl.float32)


@triton.jit
def checked_peak(
    weights: tl.tuple, row: tl.tensor, needed: tl.tensor, fault: tl.tuple, BLOCK: tl.constexpr
) -> tl.tensor:
    """The row's largest weight. In units of that, no total overflows."""
    peaks, positive = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, weights[2], BLOCK):
        x = load_weights(weights, row, first + tl.arange(0, BLOCK))
        peaks = tl.maximum(peaks, tl.where(x >= 0, x, float("inf")))
        positive += (x > 0).to(tl.int32)
    report_fault(fault, (peaks == float("inf")) | (tl.sum(positive) < needed))
    return tl.max(peaks)


@triton.jit
def shares_of(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """From 0 to 1 even in a row that is at fault, whose draws must still be indices."""
    return tl.where((x > 0) & (peak < float("inf")), scalar.div(x, peak), 0)


@writes("drawn", "keys", "fault")
@triton.jit
def race(
    program: tl.tensor,
    weights: tl.tuple,
    drawn: tl.tensor,
    keys: tl.tensor,
    seed: tl.tensor,
    counter: tl.tensor,
    fault: tl.tuple,
    needed: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each index waits an exponential time, and the first to come are drawn. A key is 1 / that."""
    width, lanes = weights[2], tl.arange(0, BLOCK)
    peak = checked_peak(weights, program, needed, fault, BLOCK)
    keys += program * width
    for first in range(0, width, BLOCK):
        x = load_weights(weights, program, first + lanes)
        wait = -libdevice.log(1 - unit(words(seed, counter, program * width + first + lanes)[0]))
        key = tl.where(x > 0, scalar.div(shares_of(x, peak), tl.maximum(wait, 2.0**-25)), -1.0)
        tl.store(keys + first + lanes, key, first + lanes < width)
    tl.debug_barrier()
    last_key, last = float("inf"), width
    for pick in range(count):  # the next in the order of falling keys, and then of rising indices
        best, places = tl.full((BLOCK,), -2, tl.float32), lanes + width
        for first in range(0, width, BLOCK):
            column = first + lanes
            key = tl.load(keys + column, column < width, other=-2)
            better = (key > best) & ((key < last_key) | (key == last_key) & (column > last))
            best, places = tl.where(better, key, best), tl.where(better, column, places)
        last_key = tl.max(best)
        last = tl.min(tl.where(best == last_key, places, width))
        tl.store(drawn + program * count + pick, last)


@writes("drawn", "keys", "fault")
@triton.jit
def search_sums(
    program: tl.tensor,
    weights: tl.tuple,
    drawn: tl.tensor,
    keys: tl.tensor,
    seed: tl.tensor,
    counter: tl.tensor,
    fault: tl.tuple,
    count: tl.tensor,
    halvings: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Looks each draw up in the running sums. Those are integers, so a 0 is never drawn."""
    width, lanes = weights[2], tl.arange(0, BLOCK)
    peak, total = checked_peak(weights, program, 1, fault, BLOCK), tl.zeros((), tl.int64)
    keys += program * width
    for first in range(0, width, BLOCK):
        shares = shares_of(load_weights(weights, program, first + lanes), peak)
        terms = (shares * 2.0**31).to(tl.int64)
        tl.store(keys + first + lanes, total + tl.cumsum(terms), first + lanes < width)
        total += tl.sum(terms)
    tl.debug_barrier()
    for first in range(0, count, BLOCK):
        index, inside = program * count + first + lanes, first + lanes < count
        a, b, _, _ = words(seed, counter, index)
        bits = (a.to(tl.uint64) << 32) | b.to(tl.uint64)
        point = tl.umulhi(bits, total.to(tl.uint64) + tl.zeros_like(bits)).to(tl.int64)
        low, high = lanes * 0 + width * 0, lanes * 0 + width - 1
        for _step in range(halvings):
            middle = low + (high - low) // 2
            beyond = (tl.load(keys + middle, inside, other=0) <= point) & (low < high)
            low, high = tl.where(beyond, middle + 1, low), tl.where(beyond, high, middle)
        tl.store(drawn + index, low, inside)


def plan_multinomial(
    plan: Plan, seed: Buffer, counter: Buffer, weights: Buffer, count: int, replacement: bool
) -> tuple[Buffer, Buffer]:
    """The draws, and the running sums or the keys from which they were made.

    If draws without replacement are too many it makes none, and the caller takes the indices of the
    largest keys.
    """
    *rows, width = weights.shape
    block = fit(max(width, count), (128, TILE))
    picks = count if replacement or count <= max(16, _MOST_BLOCKS * block // width) else 0
    drawn = plan.empty((*rows, picks), int32)
    keys = plan.empty(weights.shape, int64 if replacement else float32)
    source, fault = (weights, (0, *weights.strides)[-2:], width), plan.fault_flag("multinomial")
    shared = math.prod(rows), source, drawn, keys, seed, counter, fault
    if replacement:
        plan.launch(search_sums, *shared, count=count, halvings=width.bit_length(), BLOCK=block)
    else:
        plan.launch(race, *shared, needed=count, count=picks, BLOCK=block)
    return drawn, keys
