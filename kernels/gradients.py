"""Measures and rescales all of a network's gradients at once, for clipping and loss scaling."""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from . import scalar
from .dtypes import float32
from .many import batches, is_whole, own_block, plan_like, select
from .plan import Buffer, Plan, writes
from .reduce import combine_lanes, neutral, plan_reduce


@writes("partial")
@triton.jit
def measure_blocks(
    program: tl.tensor,
    tensors: tl.tuple,
    sizes: tl.tuple,
    firsts: tl.tuple,
    partial: tl.tensor,
    power: tl.tensor,
    COMBINE: tl.constexpr,
    NEUTRAL: tl.constexpr,
    SQUARE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program combines the magnitudes in one block, squared or raised to `power` if asked."""
    index, size = own_block(program, sizes, firsts, BLOCK)
    places = select(program, tensors, firsts) + index
    if is_whole(program, sizes, firsts, BLOCK):
        x = tl.load(places)
    else:
        x = tl.load(places, index < size, other=0)
    terms = tl.abs(x.to(tl.float32))
    if SQUARE:
        terms = terms * terms
    elif power is not None:
        terms = tl.where(power == 0, tl.where(terms == 0, 0.0, 1.0), scalar.pow(terms, power))
    total = combine_lanes(tl.where(index < size, terms, NEUTRAL), 0, COMBINE)
    tl.store(partial + program + tl.arange(0, 1), total)


def plan_measure(plan: Plan, tensors: Sequence[Buffer], order: float) -> Buffer:
    """Σ |x| ** order over all the tensors, or for an infinite order the largest or least |x|."""
    combine = {math.inf: scalar.maximum, -math.inf: scalar.minimum}.get(order, scalar.add)
    dense = [plan_like(plan, x, x) for x in tensors]
    launches = list(batches(dense))
    partial, done = plan.empty((sum(batch.programs for batch in launches),), float32), 0
    for batch in launches:
        batch.launch(
            plan,
            measure_blocks,
            tensors=batch.of(dense),
            partial=partial.slice(0, range(done, done + batch.programs)),
            power=None if math.isinf(order) or order in (1, 2) else float(order),
            COMBINE=combine,
            NEUTRAL=neutral(combine, float32),
            SQUARE=order == 2,
        )
        done += batch.programs
    return plan_reduce(plan, combine, partial, [0], plan.empty((), float32), float32)


@triton.jit
def scaled(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """A factor of 0 also clears infinities and NaN."""
    return tl.where(factor == 0, 0.0, x * factor)


@triton.jit
def clamped(x: tl.tensor, lower: tl.tensor, upper: tl.tensor) -> tl.tensor:
    return tl.where(x < lower, lower, tl.where(x > upper, upper, x))


@writes("targets")
@triton.jit
def map_blocks(
    program: tl.tensor,
    sources: tl.tuple,
    targets: tl.tuple,
    sizes: tl.tuple,
    firsts: tl.tuple,
    numbers: tl.tuple,
    FUNCTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program stores FUNCTION(x, *numbers) for one block. A number may come by address."""
    values: tl.tuple = ()
    for i in tl.static_range(len(numbers)):
        number = numbers[i]
        if number.dtype.is_ptr():
            number = tl.load(number)
        values = values + (number,)
    index, size = own_block(program, sizes, firsts, BLOCK)
    source, target = (
        select(program, sources, firsts) + index,
        select(program, targets, firsts) + index,
    )
    if is_whole(program, sizes, firsts, BLOCK):
        tl.store(target, FUNCTION(tl.load(source).to(tl.float32), *values))
    else:
        x = tl.load(source, index < size, other=0).to(tl.float32)
        tl.store(target, FUNCTION(x, *values), index < size)


def plan_map(
    plan: Plan, function: Any, numbers: Sequence[Buffer], tensors: Sequence[Buffer]
) -> tuple[Buffer, ...]:
    """function(x, *numbers) for each tensor, in new buffers with the same order of axes."""
    dense = [plan_like(plan, x, x) for x in tensors]
    outs = tuple(plan.empty(x.shape, x.dtype, x.layout.order) for x in dense)
    for batch in batches(dense):
        batch.launch(
            plan,
            map_blocks,
            sources=batch.of(dense),
            targets=batch.of(outs),
            numbers=tuple(numbers),
            FUNCTION=function,
        )
    return outs
