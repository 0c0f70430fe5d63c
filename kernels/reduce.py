"""Reductions over any axes."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import triton
import triton.language as tl

from . import scalar
from .dtypes import FLOATS, TRITON_TYPES, DType, bool_, working_dtype
from .layout import Layout, merge_axes
from .plan import Buffer, Multiple, Plan, hint_strides, vector_width, writes
from .pointwise import NO_EPILOGUE, Epilogue, constant_steps, operand_strides, run_chain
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


@writes("out")
@triton.jit
def reduce(
    program: tl.tensor,
    x: tl.tensor,
    kept_strides: tl.tuple,
    reduced_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    operands: tl.tuple,
    strides: tl.tuple,
    kept_sizes: tl.tuple,
    reduced_sizes: tl.tuple,
    results: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    COMBINE: tl.constexpr,
    COMPENSATED: tl.constexpr,
    NEUTRAL: tl.constexpr,
    WORKING: tl.constexpr,
    RESULT: tl.constexpr,
    STEPS: tl.constexpr,
    AXIS: tl.constexpr,
    RESULTS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """One program combines one chunk of terms for a block of results.

    The terms lie along the tile's `AXIS`. Each lane keeps a running value, and the lanes are
    combined once, at the end.
    """
    blocks = tl.cdiv(results, RESULTS)
    part = program // blocks
    index = tl.expand_dims(block(program % blocks, RESULTS), AXIS)
    kept = unravel(index, kept_sizes)
    x += offset(kept, kept_strides)
    lanes = tl.expand_dims(tl.arange(0, TERMS), 1 - AXIS)
    running = tl.full((index + lanes).shape, NEUTRAL, WORKING)
    excess = tl.zeros_like(running)
    for start in range(part * chunk, tl.minimum(part * chunk + chunk, length), TERMS):
        along = offset(unravel(start + lanes, reduced_sizes), reduced_strides)
        terms = tl.load(x + along, (index < results) & (start + lanes < length), other=NEUTRAL)
        if COMPENSATED:
            running, excess = add_compensated(running, excess, terms.to(WORKING))
        else:
            running = COMBINE(running, terms.to(WORKING))
    total = combine_lanes(running, AXIS, COMBINE).to(RESULT)
    total = run_chain((total,), operands, strides, kept, repeat(index < results, len(kept)), STEPS)
    tl.store(out + offset((part,) + kept, out_strides), total, index < results)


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
) -> Buffer:
    """Combines `x` along `axes`, rounds to `dtype`, applies the epilogue and fills `out`.

    `out` and the epilogue's operands broadcast to the shape of `x`.
    """
    order = x.layout.order
    operands = [operand.broadcast(x.shape).strides for operand in epilogue.operands]
    kept_sizes, (kept_strides, out_strides, *operands) = merge_axes(
        x.shape,
        [x.strides, out.broadcast(x.shape).strides, *operands],
        [axis for axis in order if axis not in axes],
    )
    reduced_sizes, (reduced_strides,) = merge_axes(
        x.shape, [x.strides], [axis for axis in order if axis in axes]
    )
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
    plan.launch(
        reduce,
        parts * blocks,
        x=x,
        kept_strides=hint_strides(kept_strides, width),
        reduced_strides=hint_strides(reduced_strides, width),
        out=target,
        out_strides=hint_strides(target_strides, kept_width),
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
        NEUTRAL=neutral(combine, x.dtype),
        WORKING=TRITON_TYPES[working_dtype(x.dtype)],
        RESULT=TRITON_TYPES[dtype if parts == 1 else target.dtype],
        STEPS=constant_steps(inline.steps),
        AXIS=0 if across else 1,
        RESULTS=block_results,
        TERMS=block_terms,
    )
    if parts > 1:
        plan_reduce(plan, combine, partial, [0], out, dtype, epilogue, may_split=False)
    return out


def plan_sum_parts(
    plan: Plan, partial: Buffer, out: Buffer, dtype: DType, epilogue: Epilogue = NO_EPILOGUE
) -> Buffer:
    """Adds up the parts of a split sum, which lie along the first axis of `partial`."""
    return plan_reduce(plan, scalar.add, partial, [0], out, dtype, epilogue, may_split=False)
