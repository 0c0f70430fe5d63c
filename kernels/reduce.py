"""Reductions over any axes."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import rescaling, scalar
from .dtypes import FLOATS, TRITON_TYPES, DType, bool_, float16, working_dtype
from .layout import Layout, merge_axes
from .plan import Buffer, Multiple, Plan, hint_strides, vector_width, writes
from .pointwise import NO_EPILOGUE, Epilogue, constant_steps, operand_strides, plan_dense, run_chain
from .rescaling import any_of, multiply_split, scale_for, scaled_by, split_exponent, unscaled
from .target import TILE, cdiv, fit
from .tiles import block, offset, repeat, unravel


@triton.jit
def combine_lanes(lanes: tl.tensor, AXIS: tl.constexpr, COMBINE: tl.constexpr) -> tl.tensor:
    """`tl.reduce` takes a function only by its own name, not through an argument."""
    if COMBINE == scalar.add:
        return tl.reduce(lanes, AXIS, scalar.add, keep_dims=True)
    elif COMBINE == scalar.mul:
        return tl.reduce(lanes, AXIS, scalar.mul, keep_dims=True)
    elif COMBINE == scalar.maximum:
        return tl.reduce(lanes, AXIS, scalar.maximum, keep_dims=True)
    else:
        return tl.reduce(lanes, AXIS, scalar.minimum, keep_dims=True)


@triton.jit
def add_compensated(total: tl.tensor, excess: tl.tensor, term: tl.tensor) -> tl.tuple:
    """Kahan's sum: the new total, and the excess that rounding left in it."""
    term -= excess
    rounded = total + term
    excess = (rounded - total) - term
    return rounded, tl.where(tl.abs(excess) < float("inf"), excess, 0)


@triton.jit
def add_block(total: tl.tensor, excess: tl.tensor, terms: tl.tensor) -> tl.tuple:
    """Adds each row of a block to its total. Within a block the sum is a tree."""
    term = tl.sum(terms, 1, keep_dims=True)
    if term.dtype.is_floating():
        return add_compensated(total, excess, term)
    else:
        return total + term, excess


@triton.jit
def load_terms(walk: tl.tuple, start: tl.tensor, NEUTRAL: tl.constexpr) -> tl.tensor:
    x, exists, lanes, length, sizes, strides = walk
    along = offset(unravel(start + lanes, sizes), strides)
    return tl.load(x + along, exists & (start + lanes < length), other=NEUTRAL)


@triton.jit
def combine_terms(
    walk: tl.tuple,
    chunk: tl.tuple,
    scale: tl.tensor | None,
    COMBINE: tl.constexpr,
    COMPENSATED: tl.constexpr,
    SQUARE: tl.constexpr,
    NEUTRAL: tl.constexpr,
    WORKING: tl.constexpr,
    AXIS: tl.constexpr,
) -> tl.tensor:
    """Each lane keeps a running value, and the lanes are combined once, at the end."""
    running = tl.full((walk[1] + walk[2]).shape, NEUTRAL, WORKING)
    excess = tl.zeros_like(running)
    for start in range(chunk[0], chunk[1], walk[2].numel):
        terms = scaled_by(load_terms(walk, start, NEUTRAL).to(WORKING), scale)
        if SQUARE:
            terms *= terms
        if COMPENSATED:
            running, excess = add_compensated(running, excess, terms)
        else:
            running = COMBINE(running, terms)
    return combine_lanes(running, AXIS, COMBINE)


@triton.jit
def finish(
    total: tl.tensor,
    divisor: tl.tensor | None,
    scale: tl.tensor | None,
    SQUARE: tl.constexpr,
    ROOT: tl.constexpr,
) -> tl.tensor:
    if divisor is not None:
        total = scalar.div(total, divisor)
    if ROOT:
        total = scalar.sqrt(total)
    elif SQUARE:
        total = unscaled(total, scale)
    return unscaled(total, scale)


@triton.jit
def has_zero(walk: tl.tuple, chunk: tl.tuple, AXIS: tl.constexpr) -> tl.tensor:
    least = tl.full((walk[1] + walk[2]).shape, 1, tl.float32)
    for start in range(chunk[0], chunk[1], walk[2].numel):
        least = tl.where(load_terms(walk, start, 1).to(tl.float32) == 0, 0, least)
    return combine_lanes(least, AXIS, scalar.mul) == 0


@triton.jit
def multiply_apart(
    walk: tl.tuple, chunk: tl.tuple, divisor: tl.tensor | None, AXIS: tl.constexpr
) -> tl.tensor:
    """A product whose exponents are added up beside it. `divisor` is a power of two."""
    mantissa = tl.full((walk[1] + walk[2]).shape, 1, tl.float32)
    exponent = tl.zeros_like(mantissa)
    for start in range(chunk[0], chunk[1], walk[2].numel):
        factor = split_exponent(load_terms(walk, start, 1).to(tl.float32))
        mantissa, exponent = multiply_split(mantissa, exponent, factor[0], factor[1])
    mantissa, exponent = tl.reduce((mantissa, exponent), AXIS, multiply_split, keep_dims=True)
    if divisor is not None:
        exponent -= split_exponent(divisor)[1]
    return libdevice.ldexp(mantissa, tl.minimum(tl.maximum(exponent, -200), 200).to(tl.int32))


@writes("out")
@triton.jit
def reduce(
    program: tl.tensor,
    x: tl.tensor,
    kept_strides: tl.tuple,
    reduced_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    divisor: tl.tensor | None,
    operands: tl.tuple,
    strides: tl.tuple,
    kept_sizes: tl.tuple,
    reduced_sizes: tl.tuple,
    results: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    COMBINE: tl.constexpr,
    COMPENSATED: tl.constexpr,
    SQUARE: tl.constexpr,
    ROOT: tl.constexpr,
    RESCALE: tl.constexpr,
    NEUTRAL: tl.constexpr,
    WORKING: tl.constexpr,
    RESULT: tl.constexpr,
    STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    RESULTS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """One program combines one chunk of terms, along the tile's `AXIS`, for a block of results."""
    blocks = tl.cdiv(results, RESULTS)
    part = program // blocks
    index = tl.expand_dims(block(program % blocks, RESULTS), AXIS)
    kept, exists = unravel(index, kept_sizes), index < results
    lanes = tl.expand_dims(tl.arange(0, TERMS), 1 - AXIS)
    walk = x + offset(kept, kept_strides), exists, lanes, length, reduced_sizes, reduced_strides
    ends, place = (part * chunk, tl.minimum(part * chunk + chunk, length)), (part,) + kept
    if divisor is not None and divisor.dtype.is_ptr():
        divisor = tl.load(divisor + offset(place, out_strides), exists, other=1)
    total = combine_terms(walk, ends, None, COMBINE, COMPENSATED, SQUARE, NEUTRAL, WORKING, AXIS)
    result = finish(total, divisor, None, SQUARE, ROOT)
    if RESCALE and COMBINE == scalar.mul:
        lost = scale_for(total, tl.abs(total) < 2.0**-126) != 1
        if any_of(exists & lost):  # most often by a factor of 0, which is far cheaper to find
            lost &= (total != 0) | ~has_zero(walk, ends, AXIS)
        if any_of(exists & lost):
            result = tl.where(lost, multiply_apart(walk, ends, divisor, AXIS), result)
    elif RESCALE:
        scale = scale_for(total, (total < rescaling.SMALL_SQUARES) & ROOT)
        if any_of(exists & (scale != 1)):
            total = combine_terms(walk, ends, scale, COMBINE, COMPENSATED, SQUARE, 0, WORKING, AXIS)
            result = finish(total, divisor, scale, SQUARE, ROOT)
    inside = repeat(exists, len(kept))
    result = run_chain((result.to(RESULT),), operands, strides, kept, inside, STEPS)
    tl.store(out + offset(place, out_strides), result, exists)


class Total(NamedTuple):
    """A sum or a product of floats that must not overflow or underflow on its way to the result.

    That is Σ x / divisor, with `square` Σ x² / divisor, and with `root` too the root of that.
    A sum's divisor is a number. A product's is a power of two for each result.
    """

    divisor: Buffer | None = None
    square: bool = False
    root: bool = False


def neutral(combine: Any, dtype: DType) -> float:
    """The value that `combine` ignores."""
    if combine in (scalar.add, scalar.mul):
        return int(combine is scalar.mul)
    if dtype in FLOATS:
        low, high = -math.inf, math.inf
    else:
        low, high = (0, 1) if dtype == bool_ else (int(np.iinfo(dtype).min), np.iinfo(dtype).max)
    return low if combine is scalar.maximum else high


def plan_reduce(
    plan: Plan,
    combine: Any,
    x: Buffer,
    axes: Collection[int],
    out: Buffer,
    dtype: DType,
    epilogue: Epilogue = NO_EPILOGUE,
    *,
    may_split: bool = True,
    total: Total | None = None,
) -> Buffer:
    """Combines `x` along `axes`, rounds to `dtype`, applies the epilogue and fills `out`.

    `out` and the epilogue's operands broadcast to the shape of `x`.
    """
    order = x.layout.order
    operands = [operand.broadcast(x.shape).strides for operand in epilogue.operands]
    kept_axes, reduced_axes = [a for a in order if a not in axes], [a for a in order if a in axes]
    every = [x.strides, out.broadcast(x.shape).strides, *operands]
    kept_sizes, (kept_strides, out_strides, *operands) = merge_axes(x.shape, every, kept_axes)
    reduced_sizes, (reduced_strides,) = merge_axes(x.shape, [x.strides], reduced_axes)
    results, length = math.prod(kept_sizes), math.prod(reduced_sizes)

    # The tile's last axis is the one along which memory runs.
    across = results > 1 and 0 < abs(kept_strides[-1]) < (abs(reduced_strides[-1]) or math.inf)
    if across:
        block_results = fit(results, (16, 64, 256) if length <= 32 else (16, 64))
        block_terms = TILE // block_results
    else:
        block_terms = fit(length, (16, 128, 1024))
        block_results = TILE // block_terms
    width = vector_width(x.dtype, (kept_sizes if across else reduced_sizes)[-1])
    kept_width, reduced_width = (width, 1) if across else (1, width)

    blocks = cdiv(results, block_results)
    least = 16 * block_terms if may_split else max(length, 1)
    chunk = plan.target.split(length, blocks, block_terms, least)
    parts = max(1, cdiv(length, chunk))
    if parts > 1:
        # Partial results meet in a second launch, in a fixed order: atomics would not repeat.
        kept = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        partial = plan.empty((parts, *kept), working_dtype(x.dtype), [0, *(a + 1 for a in order)])
        target, target_strides = partial, Layout.dense((parts, *kept_sizes), dtype).strides
    else:
        target, target_strides = out, (0, *out_strides)
    inline = epilogue if parts == 1 else NO_EPILOGUE
    divisor, square, root = total or Total()
    # A mean's parts are divided at once, so that they fit. A product is divided at its end.
    last = None
    if divisor and not divisor.by_value:
        divisor = plan_dense(plan, divisor, out.layout.order)
        divisor, last = (divisor, None) if parts == 1 else (None, divisor)
    plan.launch(
        reduce,
        parts * blocks,
        x=x,
        kept_strides=hint_strides(kept_strides, width),
        reduced_strides=hint_strides(reduced_strides, width),
        out=target,
        out_strides=hint_strides(target_strides, kept_width),
        divisor=divisor,
        operands=inline.operands,
        strides=tuple(operand_strides(s, kept_width) for s in operands[: len(inline.operands)]),
        kept_sizes=(*kept_sizes[:-1], Multiple(kept_sizes[-1], kept_width)),
        reduced_sizes=(*reduced_sizes[:-1], Multiple(reduced_sizes[-1], reduced_width)),
        results=Multiple(results, kept_width),
        length=Multiple(length, reduced_width),
        chunk=Multiple(chunk, block_terms),
        COMBINE=combine,
        # Like terms all round the same way, so a long running sum would drift.
        COMPENSATED=combine is scalar.add and x.dtype in FLOATS and chunk > 16 * block_terms,
        SQUARE=square,
        ROOT=root,
        # No sum of float16 can leave the range of float32.
        RESCALE=bool(total) and (x.dtype != float16 or combine is scalar.mul),
        NEUTRAL=neutral(combine, x.dtype),
        WORKING=TRITON_TYPES[working_dtype(x.dtype)],
        RESULT=TRITON_TYPES[dtype if parts == 1 else target.dtype],
        STEPS=constant_steps(inline.steps),
        AXIS=0 if across else 1,
        RESULTS=block_results,
        TERMS=block_terms,
    )
    if parts > 1:
        total = total and Total(last, root, root)  # a norm is the norm of its parts' norms
        plan_reduce(plan, combine, partial, [0], out, dtype, epilogue, may_split=False, total=total)
    return out


def plan_sum_parts(
    plan: Plan, partial: Buffer, out: Buffer, dtype: DType, epilogue: Epilogue = NO_EPILOGUE
) -> Buffer:
    """Adds up the parts of a split sum, which lie along the first axis of `partial`."""
    return plan_reduce(plan, scalar.add, partial, [0], out, dtype, epilogue, may_split=False)
