"""Matrix multiplication: batched, with any strides, and with an epilogue."""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from .dtypes import TRITON_TYPES, DType, float32
from .layout import Ints, merge_axes
from .plan import Buffer, Multiple, Plan, hint_strides, vector_width
from .pointwise import (
    NO_EPILOGUE,
    Epilogue,
    constant_steps,
    operand_strides,
    run_chain,
    takes_epilogue,
)
from .reduce import plan_sum_parts
from .target import Target, cdiv, fit
from .tiles import block, offset, program, repeat, unravel


@triton.jit
def grouped_tile(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """Walks the tiles in bands of eight rows, so that programs which run together share loads."""
    first_row = tile // (8 * across) * 8
    height = tl.minimum(down - first_row, 8)
    within = tile % (8 * across)
    return first_row + within % height, within // height


@triton.jit
def matmul(
    a: tl.tensor,
    a_strides: tl.tuple,
    b: tl.tensor,
    b_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    row_sums: tl.tensor,
    operands: tl.tuple,
    strides: tl.tuple,
    batch_sizes: tl.tuple,
    batches: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    chunk: tl.tensor,
    PRECISION: tl.constexpr,
    RESULT: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program multiplies one chunk of K for one tile of one matrix.

    With `row_sums`, one more column of programs adds up the rows of `a`. For a weight gradient
    that is the bias gradient, at no cost to the loop of the others.
    """
    down, across = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    if row_sums is not None:
        across += 1
    part, matrix, tile = unravel(program(M), (0, batches, down * across))
    tile_row, tile_column = grouped_tile(tile, down, across)
    row, column = block(tile_row, BLOCK_M)[:, None], block(tile_column, BLOCK_N)[None, :]
    batch = unravel(matrix, batch_sizes)
    a += offset(batch, a_strides) + row * a_strides[len(batch)]
    b += offset(batch, b_strides) + column * b_strides[len(batch) + 1]
    a_step, b_step = a_strides[len(batch) + 1], b_strides[len(batch)]
    first, end = part * chunk, tl.minimum(part * chunk + chunk, K)

    if row_sums is not None and tile_column == across - 1:
        lanes = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        for start in range(first, end, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)[None, :]
            lanes += tl.load(a + k * a_step, (row < M) & (k < K), other=0).to(tl.float32)
        tl.store(row_sums + part * M + row, tl.sum(lanes, 1, keep_dims=True), row < M)
    else:
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(first, end, BLOCK_K):
            ks = start + tl.arange(0, BLOCK_K)
            left = tl.load(a + ks[None, :] * a_step, (row < M) & (ks[None, :] < K), other=0)
            right = tl.load(b + ks[:, None] * b_step, (ks[:, None] < K) & (column < N), other=0)
            total = tl.dot(left, right, total, input_precision=PRECISION)
        where = batch + (row, column)
        inside = repeat(matrix < batches, len(batch)) + (row < M, column < N)
        result = run_chain((total.to(RESULT),), operands, strides, where, inside, STEPS)
        tl.store(out + offset((part,) + where, out_strides), result, (row < M) & (column < N))


@dataclass(frozen=True)
class Tiling:
    """How a product is cut up, for matmul and convolution alike."""

    m: int
    n: int
    k: int
    precision: str
    warps: int = 4
    stages: int = 1

    def count(self, m: int, n: int) -> int:
        return cdiv(m, self.m) * cdiv(n, self.n)

    def arguments(self) -> dict[str, Any]:
        blocks = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}
        return {**blocks, "PRECISION": self.precision, "warps": self.warps, "stages": self.stages}


def choose_tiling(
    target: Target, dtype: DType, tf32: bool, m: int, n: int, k: int, batches: int = 1
) -> Tiling:
    """The largest tile that still gives every multiprocessor a program."""
    # Three TF32 products beat float32 arithmetic only on the chips with fast TF32 tensor cores.
    exact = "tf32x3" if target.arch in (80, 90, 100) else "ieee"
    precision = "ieee" if dtype != float32 else "tf32" if tf32 else exact
    ladder: tuple[tuple[int, int], ...]
    if not target.is_gpu:
        ladder, depth = ((128, 64), (64, 64)), fit(k, (16, 32, 64))
    elif dtype == float32:  # larger float32 tiles spill registers
        ladder, depth = ((64, 64), (64, 32), (32, 32)), fit(k, (16, 32))
    else:  # Hopper's warpgroup instructions need 64 rows
        ladder, depth = (
            ((128, 256), (128, 128), (128, 64), (64, 64), (64, 32)),
            fit(k, (16, 32, 64)),
        )
        ladder = ladder if target.arch in (90, 100) else ladder[1:]
    for rows, columns in ladder:
        rows, columns = (
            min(rows, fit(m, (16, 64, 128))),
            min(columns, fit(n, (16, 32, 64, 128, 256))),
        )
        if batches * cdiv(m, rows) * cdiv(n, columns) >= target.multiprocessors:
            break
    if not target.is_gpu:
        return Tiling(rows, columns, depth, precision)
    if precision == "tf32x3" and target.arch == 80 and rows == columns == 64:
        depth = 16  # both halves of both operands sit in registers, and an epilogue needs some too
    stages = min(3, target.shared_bytes // ((rows + columns) * depth * dtype.itemsize))
    return Tiling(rows, columns, depth, precision, 8 if rows * columns > 8192 else 4, stages)


@takes_epilogue
def plan_matmul(
    plan: Plan,
    a: Buffer,
    b: Buffer,
    batch: Ints,
    tf32: bool,
    epilogue: Epilogue = NO_EPILOGUE,
    row_sums: Buffer | None = None,
) -> Buffer:
    """`a @ b`, where the leading axes of both broadcast to `batch`.

    `row_sums` is filled with the sum of each row of `a`, which must then be one matrix.
    """
    (m, k), n = a.shape[-2:], b.shape[-1]
    shape, batches = (*batch, m, n), math.prod(batch)
    tiling = choose_tiling(plan.target, a.dtype, tf32, m, n, k, batches)
    tiles = batches * tiling.count(m, n + (tiling.n if row_sums else 0))
    chunk = plan.target.split(k, 2 * tiles, tiling.k, least=256)
    parts = max(1, cdiv(k, chunk))

    out = plan.empty(shape, epilogue.dtype(a.dtype))
    if parts == 1:
        target, target_sums, inline = out.broadcast((1, *shape)), row_sums, epilogue
    else:
        target, inline = plan.empty((parts, *shape), float32), NO_EPILOGUE
        target_sums = row_sums and plan.empty((parts, m), float32)

    a, b = a.broadcast((*batch, m, k)), b.broadcast((*batch, k, n))
    every = [a.strides, b.strides, target.strides[1:]]
    every += [x.broadcast(shape).strides for x in inline.operands]
    batch_sizes, merged = merge_axes(batch, every, range(len(batch)))
    a_strides, b_strides, out_strides, *strides = (
        (*outer, *full[-2:]) for outer, full in zip(merged, every, strict=True)
    )
    m_width = vector_width(a.dtype, m) if a_strides[-2] == 1 else 1
    n_width, k_width = vector_width(a.dtype, n), vector_width(a.dtype, k)
    plan.launch(
        matmul,
        parts * tiles,
        a=a,
        a_strides=hint_strides(a_strides, m_width if a_strides[-2] == 1 else k_width),
        b=b,
        b_strides=hint_strides(b_strides, k_width if b_strides[-2] == 1 else n_width),
        out=target,
        out_strides=hint_strides((target.strides[0], *out_strides), n_width),
        row_sums=target_sums,
        operands=inline.operands,
        strides=tuple(operand_strides(s, n_width) for s in strides),
        batch_sizes=batch_sizes,
        batches=batches,
        M=Multiple(m, m_width),
        N=Multiple(n, n_width),
        K=Multiple(k, k_width if 1 in (a_strides[-1], b_strides[-2]) else 1),
        chunk=Multiple(chunk, tiling.k),
        RESULT=TRITON_TYPES[a.dtype if parts == 1 else float32],
        STEPS=constant_steps(inline.steps),
        **tiling.arguments(),
    )
    if parts > 1:
        plan_sum_parts(plan, target, out, a.dtype, epilogue)
        if row_sums and target_sums:
            plan_sum_parts(plan, target_sums, row_sums, row_sums.dtype)
    return out
