"""Matrix multiplication: batched, with any strides, and with an epilogue."""

import math
from functools import partial

import triton
import triton.language as tl

from .dtypes import TRITON_TYPES, DType, float32
from .joining import Joining, Variant, by_rows
from .layout import Ints
from .plan import Buffer, Choice, Multiple, Plan, hint_strides, vector_width, writes
from .pointwise import (
    NO_EPILOGUE,
    Epilogue,
    constant_steps,
    operand_strides,
    run_chain,
    takes_epilogue,
)
from .split_k import plan_add_parts
from .target import cdiv
from .tiles import at_least_one, block, grouped_tile, offset, repeat, unravel
from .tiling import BAND, Problem, Tiling, merge_batches


@triton.jit
def sum_by_pairs(lanes: tl.tensor) -> tl.tensor:
    """The sums of the rows. Unlike `tl.sum`, their order does not follow the tile's layout."""
    for _ in tl.static_range(8):
        if lanes.shape[1] > 1:
            lanes = tl.sum(tl.reshape(lanes, (lanes.shape[0], lanes.shape[1] // 2, 2)), 2)
    return lanes


@writes("out", "row_sums")
@triton.jit
def matmul(
    program: tl.tensor,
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
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    RESULT: tl.constexpr,
    STEPS: tl.constexpr,
    BAND: tl.constexpr,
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
    part, matrix, tile = unravel(program, (0, batches, down * across))
    tile_row, tile_column = grouped_tile(tile, down, across, BAND)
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
            terms = tl.load(a + k * a_step, (row < M) & (k < K), other=0)
            lanes += terms.to(OPERAND).to(tl.float32)
        tl.store(row_sums + part * M + row, sum_by_pairs(lanes).to(RESULT), row < M)
    else:
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, at_least_one(end - first), BLOCK_K):
            ks = first + start + tl.arange(0, BLOCK_K)
            left = tl.load(a + ks[None, :] * a_step, (row < M) & (ks[None, :] < K), other=0)
            right = tl.load(b + ks[:, None] * b_step, (ks[:, None] < K) & (column < N), other=0)
            total = tl.dot(left.to(OPERAND), right.to(OPERAND), total, PRECISION)
        where = batch + (row, column)
        inside = repeat(matrix < batches, len(batch)) + (row < M, column < N)
        result = run_chain((total.to(RESULT),), operands, strides, where, inside, STEPS)
        tl.store(out + offset((part,) + where, out_strides), result, (row < M) & (column < N))


@takes_epilogue
def plan_matmul(
    plan: Plan,
    a: Buffer,
    b: Buffer,
    batch: Ints,
    tf32: bool,
    epilogue: Epilogue = NO_EPILOGUE,
    row_sums: Buffer | None = None,
    dtype: DType | None = None,
) -> Buffer:
    """`a @ b`, where the leading axes of both broadcast to `batch`.

    The operands and the result are rounded to `dtype`, which is by default that of `a`.
    `row_sums` is filled with the sum of each row of `a`, which must then be one matrix.
    """
    (m, k), n = a.shape[-2:], b.shape[-1]
    problem = Problem(plan.target, dtype or a.dtype, tf32, m, n, k, math.prod(batch))
    default = problem.default()
    if plan.target.arch == 90 and problem.dtype != float32:
        # A join folds a loop of one turn, and ptxas serialises a lone `wgmma` onto zeros (C7514).
        default = default._replace(k=max(default.k, 32))
    # Two programs share one of a GPU's multiprocessors, and a core runs one.
    programs = problem.tiles(default, bool(row_sums)) * (1 if plan.target.is_gpu else 2)
    candidates = problem.candidates(problem.split(default, programs), splits=True)

    order = "".join("T" if x.strides[-2] == 1 else "N" for x in (a, b))
    name = f"matmul {problem} {order}{' with row sums' if row_sums else ''}"
    a = problem.operand(plan, a, default).broadcast((*batch, m, k))
    b = problem.operand(plan, b, default).broadcast((*batch, k, n))
    out = plan.empty((*batch, m, n), epilogue.dtype(problem.dtype))
    fill = partial(_plan_tiled, problem, a, b, out, epilogue, row_sums)
    outputs = (out, row_sums) if row_sums else (out,)
    plan.choose(Choice(name, candidates, fill, outputs, problem.dtype))
    return out


def _plan_tiled(
    problem: Problem,
    a: Buffer,
    b: Buffer,
    out: Buffer,
    epilogue: Epilogue,
    row_sums: Buffer | None,
    plan: Plan,
    tiling: Tiling,
) -> None:
    m, n, k, parts, shape = problem.m, problem.n, problem.k, tiling.parts, out.shape
    if parts == 1:
        target, target_sums, inline = out.broadcast((1, *shape)), row_sums, epilogue
    else:
        target, inline = plan.empty((parts, *shape), float32), NO_EPILOGUE
        target_sums = row_sums and plan.empty((parts, m), float32)

    operands = [x.broadcast(shape) for x in inline.operands]
    batch_sizes, (a_strides, b_strides, out_strides, *strides) = merge_batches(a, b, out, *operands)
    m_width = vector_width(problem.dtype, m) if a_strides[-2] == 1 else 1
    n_width, k_width = vector_width(problem.dtype, n), vector_width(problem.dtype, k)
    whole_rows = parts == problem.batches == 1 and not row_sums
    turns = tiling.chunk(k) // tiling.k
    joining = _joining(problem, tiling, a, b, out, operands) if whole_rows else Joining(turns=turns)
    plan.launch(
        matmul,
        parts * problem.tiles(tiling, bool(row_sums)),
        joining=joining,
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
        batches=problem.batches,
        M=Multiple(m, m_width),
        N=Multiple(n, n_width),
        K=Multiple(k, k_width if 1 in (a_strides[-1], b_strides[-2]) else 1),
        chunk=Multiple(tiling.chunk(k), tiling.k),
        RESULT=TRITON_TYPES[problem.dtype if parts == 1 else float32],
        STEPS=constant_steps(inline.steps),
        BAND=BAND,
        **problem.arguments(tiling, a, b),
    )
    if parts > 1:
        plan_add_parts(plan, (target, target_sums), (out, row_sums), problem, tiling, epilogue)


def _joining(
    problem: Problem, tiling: Tiling, a: Buffer, b: Buffer, out: Buffer, operands: list[Buffer]
) -> Joining:
    def cut(tiling: Tiling, band: int) -> Joining:
        across = cdiv(problem.n, tiling.n)
        band = band if across > 1 else 1
        walk = [out.ndim - 2], band * tiling.m, band * across
        return Joining(by_rows(*walk, a=a, out=out, operands=operands), cdiv(problem.k, tiling.k))

    if not (strip := problem.strip(tiling)):
        return cut(tiling, BAND)
    changes = problem.arguments(strip, a, b)
    changes |= {"BAND": 1, "num_warps": strip.warps, "num_stages": changes["stages"]}
    changes["chunk"] = Multiple(strip.chunk(problem.k), strip.k)
    strips = Variant(strip.tiles(problem.m, problem.n), changes, cut(strip, 1))
    return cut(tiling, BAND)._replace(strips=strips)
