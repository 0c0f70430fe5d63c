"""Measures and rescales all of a network's gradients at once, for clipping and loss scaling."""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from . import scalar
from .dtypes import float32
from .many import batches, own_block, plan_like, select
from .plan import Buffer, Plan, writes
from .reduce import Total, combine_lanes, plan_reduce
from .rescaling import SMALL_SQUARES, scale_for, unscaled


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
    """One program finds the norm of one block: of order 2, or `power`, or by `COMBINE` alone."""
    index, size, is_whole = own_block(program, sizes, firsts, BLOCK)
    places = select(program, tensors, firsts) + index
    x = tl.load(places) if is_whole else tl.load(places, index < size, other=0)
    terms = tl.where(index < size, tl.abs(x.to(tl.float32)), NEUTRAL)
    if SQUARE:
        total = tl.sum(terms * terms)
        norm, scale = scalar.sqrt(total), scale_for(total, total < SMALL_SQUARES)
        if scale != 1:
            norm = unscaled(scalar.sqrt(tl.sum((terms * scale) * (terms * scale))), scale)
    elif power is None:
        norm = tl.sum(combine_lanes(terms, 0, COMBINE))
    elif power == 0:
        norm = tl.sum((terms != 0).to(tl.float32))
    else:  # in units of the value that counts most, no power leaves the range
        unit = tl.sum(combine_lanes(terms, 0, COMBINE))
        unit = tl.where((unit == 0) | (unit == float("inf")), 1.0, unit)
        total = tl.sum(scalar.pow(scalar.div(terms, unit), power))
        norm = scalar.pow(total, scalar.div(1.0, power)) * unit
    tl.store(partial + program, norm)


def plan_norm(plan: Plan, tensors: Sequence[Buffer], order: float) -> Buffer:
    """The norm of all the tensors as one vector, which is the norm of their blocks' norms."""
    combine = scalar.add if order in (0, 1, 2) else scalar.maximum if order > 0 else scalar.minimum
    power = None if math.isinf(order) or order in (1, 2) else float(order)
    rule = {"COMBINE": combine, "NEUTRAL": math.inf if order < 0 else 0, "SQUARE": order == 2}
    dense = [plan_like(plan, x, x) for x in tensors]
    launches = list(batches(dense))
    partial, done = plan.empty((sum(batch.programs for batch in launches),), float32), 0
    for batch in launches:
        own = partial.slice(0, range(done, done + batch.programs))
        batch.launch(plan, measure_blocks, batch.of(dense), partial=own, power=power, **rule)
        done += batch.programs
    if power:
        return plan_norm(plan, [partial], order) if done > 1 else partial.view((), ())
    total = Total(None, True, True) if order == 2 else None
    return plan_reduce(plan, combine, partial, [0], plan.empty((), float32), float32, total=total)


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
    PAD_TO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program stores FUNCTION(x, *numbers) for one block. A number may come by address.

    A target goes on to a multiple of `PAD_TO` elements, as if its source did with zeros.
    """
    values: tl.tuple = ()
    for i in tl.static_range(len(numbers)):
        number = numbers[i]
        if number.dtype.is_ptr():
            number = tl.load(number)
        values = values + (number,)
    index, size, is_whole = own_block(program, sizes, firsts, BLOCK)
    source = select(program, sources, firsts) + index
    target = select(program, targets, firsts) + index
    if is_whole:
        tl.store(target, FUNCTION(tl.load(source).to(tl.float32), *values))
    else:
        x = tl.load(source, index < size, other=0).to(tl.float32)
        tl.store(target, FUNCTION(x, *values), index < tl.cdiv(size, PAD_TO) * PAD_TO)


def plan_map(
    plan: Plan, function: Any, numbers: Sequence[Buffer | float], tensors: Sequence[Buffer]
) -> tuple[Buffer, ...]:
    """function(x, *numbers) for each tensor, in new buffers with the same order of axes."""
    dense = [plan_like(plan, x, x) for x in tensors]
    outs = tuple(plan.empty(x.shape, x.dtype, x.layout.order) for x in dense)
    for batch in batches(dense):
        ends = batch.of(dense), batch.of(outs)
        batch.launch(plan, map_blocks, *ends, numbers=tuple(numbers), FUNCTION=function, PAD_TO=1)
    return outs
