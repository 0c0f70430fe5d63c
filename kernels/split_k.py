"""The second launch of a split-K matmul, which adds up the parts and runs the epilogue."""

import triton
import triton.language as tl

from .dtypes import TRITON_TYPES, DType
from .layout import merge_axes
from .plan import Buffer, Multiple, Plan, vector_width, writes
from .pointwise import Epilogue, constant_steps, operand_strides, run_chain
from .reduce import add_compensated
from .target import cdiv
from .tiles import block, repeat, unravel

_BLOCK = 512


@triton.jit
def sum_in_turn(
    partial: tl.tensor, index: tl.tensor, size: tl.tensor, parts: tl.tensor
) -> tl.tensor:
    """A loop, since `tl.sum` follows the tile's layout, which an epilogue's strides can change."""
    total, excess = tl.zeros(index.shape, tl.float32), tl.zeros(index.shape, tl.float32)
    for part in range(parts):
        term = tl.load(partial + part * size + index, index < size, other=0)
        total, excess = add_compensated(total, excess, term)
    return total


@writes("out", "row_sums")
@triton.jit
def add_parts(
    program: tl.tensor,
    partial: tl.tensor,
    out: tl.tensor,
    partial_row_sums: tl.tensor,
    row_sums: tl.tensor,
    operands: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    results: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    RESULT: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of results, and after those one per block of the row sums."""
    number, blocks = program, tl.cdiv(results, BLOCK)
    if row_sums is not None and number >= blocks:
        row = block(number - blocks, BLOCK)
        sums = sum_in_turn(partial_row_sums, row, rows, parts)
        tl.store(row_sums + row, sums.to(RESULT), row < rows)
    else:
        index = block(number, BLOCK)
        total, inside = sum_in_turn(partial, index, results, parts).to(RESULT), index < results
        where = unravel(index, sizes)
        result = run_chain((total,), operands, strides, where, repeat(inside, len(sizes)), STEPS)
        tl.store(out + index, result, inside)


def plan_add_parts(
    plan: Plan,
    partials: tuple[Buffer, Buffer | None],
    outputs: tuple[Buffer, Buffer | None],
    dtype: DType,
    epilogue: Epilogue,
) -> None:
    """Each pair is a product's and its row sums'. All are row-major, with the parts first."""
    out, row_sums = outputs
    every = [out.strides, *(x.broadcast(out.shape).strides for x in epilogue.operands)]
    sizes, (_, *strides) = merge_axes(out.shape, every, range(out.ndim))
    width, rows = vector_width(dtype, sizes[-1]), row_sums.size if row_sums else 0
    plan.launch(
        add_parts,
        cdiv(out.size, _BLOCK) + cdiv(rows, _BLOCK),
        partial=partials[0],
        out=out,
        partial_row_sums=partials[1],
        row_sums=row_sums,
        operands=epilogue.operands,
        strides=tuple(operand_strides(s, width) for s in strides),
        sizes=(*sizes[:-1], Multiple(sizes[-1], width)),
        results=Multiple(out.size, width),
        rows=rows,
        parts=partials[0].shape[0],
        RESULT=TRITON_TYPES[dtype],
        STEPS=constant_steps(epilogue.steps),
        BLOCK=_BLOCK,
    )
