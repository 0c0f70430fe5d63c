"""The second stage of a split-K matmul, which adds up the parts and runs the epilogue.

It has the first stage's tiles, so that in a trace the last program to finish a tile can run it.
"""

import triton
import triton.language as tl

from .dtypes import TRITON_TYPES
from .joining import Joining
from .plan import Buffer, Multiple, Plan, vector_width, writes
from .pointwise import Epilogue, constant_steps, operand_strides, run_chain
from .reduce import add_compensated
from .target import cdiv
from .tiles import block, grouped_tile, repeat, unravel
from .tiling import BAND, Problem, Tiling, merge_batches

_LARGEST_SLICE = 2048  # of a tile, for one program


@triton.jit
def sum_in_turn(
    partial: tl.tensor, inside: tl.tensor, size: tl.tensor, parts: tl.tensor
) -> tl.tensor:
    """A loop, since `tl.sum` follows the tile's layout, which an epilogue's strides can change."""
    total, excess = tl.zeros(partial.shape, tl.float32), tl.zeros(partial.shape, tl.float32)
    for part in range(parts):
        term = tl.load(partial + part * size, inside, other=0)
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
    batch_sizes: tl.tuple,
    batches: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    parts: tl.tensor,
    RESULT: tl.constexpr,
    STEPS: tl.constexpr,
    BAND: tl.constexpr,
    SLICES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program per slice of a tile. The row sums are one more column of tiles."""
    down, across = tl.cdiv(M, SLICES * ROWS), tl.cdiv(N, BLOCK_N)
    if row_sums is not None:
        across += 1
    matrix, tile = unravel(program // SLICES, (0, down * across))
    tile_row, tile_column = grouped_tile(tile, down, across, BAND)
    row = block(tile_row * SLICES + program % SLICES, ROWS)[:, None]
    if row_sums is not None and tile_column == across - 1:
        sums = sum_in_turn(partial_row_sums + row, row < M, M, parts)
        tl.store(row_sums + row, sums.to(RESULT), row < M)
    else:
        column = block(tile_column, BLOCK_N)[None, :]
        index, exists = (matrix * M + row) * N + column, (row < M) & (column < N)
        total = sum_in_turn(partial + index, exists, batches * M * N, parts).to(RESULT)
        where = unravel(matrix, batch_sizes) + (row, column)
        inside = repeat(matrix < batches, len(where) - 2) + (row < M, column < N)
        tl.store(out + index, run_chain((total,), operands, strides, where, inside, STEPS), exists)


def plan_add_parts(
    plan: Plan,
    partials: tuple[Buffer, Buffer | None],
    outputs: tuple[Buffer, Buffer | None],
    problem: Problem,
    tiling: Tiling,
    epilogue: Epilogue,
) -> None:
    """Each pair is a product's and its row sums'. All are row-major, with the parts first."""
    out, row_sums = outputs
    operands = [x.broadcast(out.shape) for x in epilogue.operands]
    batch_sizes, (_, *strides) = merge_batches(out, *operands)
    width, tiles = vector_width(problem.dtype, problem.n), problem.tiles(tiling, bool(row_sums))
    slices = cdiv(tiling.m * tiling.n, _LARGEST_SLICE)
    plan.launch(
        add_parts,
        tiles * slices,
        joining=Joining(turns=tiling.parts, groups=tiles),
        partial=partials[0],
        out=out,
        partial_row_sums=partials[1],
        row_sums=row_sums,
        operands=epilogue.operands,
        strides=tuple(operand_strides(s, width) for s in strides),
        batch_sizes=batch_sizes,
        batches=problem.batches,
        M=problem.m,
        N=Multiple(problem.n, width),
        parts=tiling.parts,
        RESULT=TRITON_TYPES[problem.dtype],
        STEPS=constant_steps(epilogue.steps),
        BAND=BAND,
        SLICES=slices,
        ROWS=tiling.m // slices,
        BLOCK_N=tiling.n,
    )
