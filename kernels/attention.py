"""Flash attention: the scores are made a tile at a time, and never stored.

An operand is (pointer, rows, width, strides): a batch of matrices with any strides. `dropout` is
None, or (two random words, the threshold, the boost).
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import scalar
from .dropout import keeps_weight
from .dtypes import float32
from .layout import Ints
from .plan import Buffer, Choice, Multiple, Plan, buffers_in, hint_strides, vector_width, writes
from .target import cdiv, fit
from .tiles import at_least_one, block, offset, unravel
from .tiling import dot_precision, merge_batches

LARGEST_HEAD = 128


@triton.jit
def locate(x: tl.tuple, batch: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tuple:
    """The pointers to a tile, and the mask of those that exist."""
    return x[0] + offset(batch + (row, column), x[3]), (row < x[1]) & (column < x[2])


@triton.jit
def load_heads(x: tl.tuple, batch: tl.tuple, row: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    pointers, inside = locate(x, batch, row[:, None], tl.arange(0, HEAD)[None, :])
    return tl.load(pointers, inside, other=0)


@triton.jit
def store_heads(x: tl.tuple, batch: tl.tuple, row: tl.tensor, values: tl.tensor) -> None:
    pointers, inside = locate(x, batch, row[:, None], tl.arange(0, values.shape[1])[None, :])
    tl.store(pointers, values, inside)


@triton.jit
def masked(
    scores: tl.tensor,
    mask: tl.tuple | None,
    batch: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    keys: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """The scores, with -inf where a query may not look."""
    seen = key < keys
    if CAUSAL:
        seen = seen & (key <= query)
    if mask is not None:
        pointers, inside = locate(mask, batch, query, key)
        values = tl.load(pointers, inside, other=0)
        if values.dtype.is_floating():
            scores += values.to(tl.float32)
        else:
            seen = seen & (values != 0)
    return tl.where(seen, scores, -float("inf"))


@triton.jit
def keys_seen(keys: tl.tensor, queries: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    """How many keys a loop must pass for this many first queries."""
    return at_least_one(tl.minimum(keys, queries) if CAUSAL else keys)


@triton.jit
def dropped(
    x: tl.tensor, dropout: tl.tuple | None, matrix: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    if dropout is not None:
        words, threshold, boost = dropout
        keep = keeps_weight(tl.load(words), tl.load(words + 1), threshold, matrix, query, key)
        x = tl.where(keep, x * boost, 0)
    return x


@triton.jit
def exp_for(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The hardware's approximate exp is exact enough for a result in 16 bits."""
    return libdevice.exp(x) if like.dtype == tl.float32 else tl.exp(x)


@writes("out", "statistics")
@triton.jit
def attend(
    program: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    mask: tl.tuple | None,
    dropout: tl.tuple | None,
    statistics: tl.tensor,
    scale: tl.tensor,
    batch_sizes: tl.tuple,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """One program takes a block of queries past the keys, with a running softmax.

    It leaves each query's peak and 1 / total. Joined in a logarithm, a peak of -1e9 from a mask
    would round the total away.
    """
    queries, keys = q[1], k[1]
    matrix, number = unravel(program, (0, tl.cdiv(queries, OWN)))
    batch, query = unravel(matrix, batch_sizes), block(number, OWN)
    q_tile = load_heads(q, batch, query, HEAD)
    peak = tl.full((OWN,), -float("inf"), tl.float32)
    total, result = tl.zeros((OWN,), tl.float32), tl.zeros((OWN, HEAD), tl.float32)
    for start in range(0, keys_seen(keys, number * OWN + OWN, CAUSAL), OTHER):
        key = start + tl.arange(0, OTHER)
        scores = tl.dot(q_tile, tl.trans(load_heads(k, batch, key, HEAD)), None, PRECISION) * scale
        scores = masked(scores, mask, batch, query[:, None], key[None, :], keys, CAUSAL)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(higher == -float("inf"), 0, higher)  # all so far may be masked
        weights, rescale = exp_for(scores - shift[:, None], q_tile), exp_for(peak - shift, q_tile)
        peak, total = higher, total * rescale + tl.sum(weights, 1)
        weights = dropped(weights, dropout, matrix, query[:, None], key[None, :]).to(q_tile.dtype)
        result = tl.dot(
            weights, load_heads(v, batch, key, HEAD), result * rescale[:, None], PRECISION
        )
    share = tl.where(total == 0, 0, scalar.div(1.0, total))  # a query that sees nothing gives 0
    store_heads(out, batch, query, result * share[:, None])
    statistics += 2 * matrix * queries + query
    tl.store(statistics, tl.where(total == 0, 0, peak), query < queries)
    tl.store(statistics + queries, share, query < queries)


@triton.jit
def load_queries(
    q: tl.tuple,
    out: tl.tuple,
    dout: tl.tuple,
    statistics: tl.tensor,
    batch: tl.tuple,
    query: tl.tensor,
    HEAD: tl.constexpr,
) -> tl.tuple:
    """What backward needs of some queries. The last is Σ weight × its gradient, or out · dout."""
    peak = tl.load(statistics + query, query < q[1], other=0)
    share = tl.load(statistics + q[1] + query, query < q[1], other=0)
    dout_tile = load_heads(dout, batch, query, HEAD)
    products = load_heads(out, batch, query, HEAD).to(tl.float32) * dout_tile.to(tl.float32)
    return load_heads(q, batch, query, HEAD), dout_tile, peak, share, tl.sum(products, 1)


@writes("dq", "dk", "dv")
@triton.jit
def attend_backward(
    program: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    dout: tl.tuple,
    dq: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    mask: tl.tuple | None,
    dropout: tl.tuple | None,
    statistics: tl.tensor,
    scale: tl.tensor,
    batch_sizes: tl.tuple,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    ONE_TILE: tl.constexpr,
) -> None:
    """A program owns a block of keys, for dk and dv, or a block of queries, for dq.

    Both kinds make the weights again. That is the price of having no atomics. Keys that fit in
    ONE_TILE do not pay it: their program sees all that dq needs, and there is no second kind.
    """
    queries, keys = q[1], k[1]
    key_blocks, matrix, number = tl.cdiv(keys, OWN), program, 0
    if not ONE_TILE:
        matrix, number = unravel(program, (0, key_blocks + tl.cdiv(queries, OWN)))
    batch = unravel(matrix, batch_sizes)
    statistics += 2 * matrix * queries
    if ONE_TILE or number < key_blocks:
        own, first = block(number, OWN), number * OWN if CAUSAL else 0
        seen = own + tl.where(first < queries, 0, keys)  # or a NaN that no query sees would spread
        own_k, own_v = load_heads(k, batch, seen, HEAD), load_heads(v, batch, seen, HEAD)
        dk_sum, dv_sum = tl.zeros((OWN, HEAD), tl.float32), tl.zeros((OWN, HEAD), tl.float32)
        for start in range(0, at_least_one(queries - first), OTHER):
            other = first + start + tl.arange(0, OTHER)
            qs, douts, peak, share, mean = load_queries(
                q, out, dout, statistics, batch, other, HEAD
            )
            query, key = other[None, :], own[:, None]
            scores = tl.dot(own_k, tl.trans(qs), None, PRECISION) * scale
            scores = masked(scores, mask, batch, query, key, keys, CAUSAL)
            weights = exp_for(scores - peak[None, :], qs) * share[None, :]
            kept = dropped(weights, dropout, matrix, query, key)
            dv_sum = tl.dot(kept.to(qs.dtype), douts, dv_sum, PRECISION)
            dkept = tl.dot(own_v, tl.trans(douts), None, PRECISION)
            dscores = (kept * dkept - weights * mean[None, :]).to(qs.dtype)
            dk_sum = tl.dot(dscores, qs, dk_sum, PRECISION)
            # Chained dots share one layout of warps. In a branch, this one gets its own.
            if ONE_TILE and start < queries:
                dq_sum = tl.dot(tl.trans(dscores), own_k, None, PRECISION)
                store_heads(dq, batch, other, dq_sum * scale)
        store_heads(dk, batch, own, dk_sum * scale)
        store_heads(dv, batch, own, dv_sum)
    else:
        number -= key_blocks
        own = block(number, OWN)
        qs, douts, peak, share, mean = load_queries(q, out, dout, statistics, batch, own, HEAD)
        dq_sum = tl.zeros((OWN, HEAD), tl.float32)
        for start in range(0, keys_seen(keys, number * OWN + OWN, CAUSAL), OTHER):
            other = start + tl.arange(0, OTHER)
            ks, vs = load_heads(k, batch, other, HEAD), load_heads(v, batch, other, HEAD)
            query, key = own[:, None], other[None, :]
            scores = tl.dot(qs, tl.trans(ks), None, PRECISION) * scale
            scores = masked(scores, mask, batch, query, key, keys, CAUSAL)
            weights = exp_for(scores - peak[:, None], qs) * share[:, None]
            dkept = tl.dot(douts, tl.trans(vs), None, PRECISION)
            dscores = weights * (dropped(dkept, dropout, matrix, query, key) - mean[:, None])
            dq_sum = tl.dot(dscores.to(qs.dtype), ks, dq_sum, PRECISION)
        store_heads(dq, batch, own, dq_sum * scale)


class Blocks(NamedTuple):
    """A program's own rows, and the rows that it takes of the other side in a step."""

    own: int
    other: int
    warps: int = 4
    stages: int = 1


# By (bytes of an element, head size). They are the largest that spill no registers, and whose
# warps do not repeat each other's MMAs. No blocks manage both for the last.
_FORWARD_BLOCKS = {
    (2, 32): Blocks(64, 64, 4, 2),
    (2, 64): Blocks(64, 64, 4, 2),
    (2, 128): Blocks(64, 32, 4, 2),
    (4, 32): Blocks(64, 32),
    (4, 64): Blocks(32, 32),
    (4, 128): Blocks(16, 32),
}
_BACKWARD_BLOCKS = {
    (2, 32): Blocks(64, 32, 4, 2),
    (2, 64): Blocks(64, 32, 4, 2),
    (2, 128): Blocks(64, 16, 4, 2),
    (4, 32): Blocks(64, 16),
    (4, 64): Blocks(16, 32),
    (4, 128): Blocks(16, 16, 8),
}


def _candidates(default: Blocks, on_gpu: bool) -> list[Blocks]:
    own, other, warps, stages = default
    found = [default._replace(other=x) for x in (other, 2 * other, max(other // 2, 16))]
    for rows in (2 * own, max(own // 2, 16)):
        found.append(Blocks(rows, other, max(1, warps * rows // own) if on_gpu else warps, stages))
    found.append(default._replace(stages=3 - stages) if on_gpu else Blocks(2 * own, 2 * other))
    return list(dict.fromkeys(found))


def _launch(
    plan: Plan, kernel: Any, operands: dict[str, Buffer | None], tf32: bool, **args: Any
) -> None:
    given = {name: x for name, x in operands.items() if x}
    q, v = given["q"], given["v"]
    batch, queries, keys = q.shape[:-2], q.shape[-2], v.shape[-2]
    batch_sizes, strides = merge_batches(*given.values())
    args |= operands
    for (name, x), steps in zip(given.items(), strides, strict=True):
        rows, columns = x.shape[-2:]
        width = vector_width(x.dtype, columns)
        # Triton 3.6 loses the constants of an inner tuple unless it comes last.
        args[name] = x, rows, Multiple(columns, width), hint_strides(steps, width)

    head = fit(max(q.shape[-1], v.shape[-1]), (32, 64, LARGEST_HEAD))
    precision, on_gpu = dot_precision(plan.target, q.dtype, tf32), plan.target.is_gpu
    forward = kernel is attend
    args |= {"batch_sizes": batch_sizes, "PRECISION": precision, "HEAD": head}

    def fill(plan: Plan, blocks: Blocks) -> None:
        own, other, warps, stages = blocks
        each, sizes = cdiv(queries, own), dict[str, Any](OWN=own, OTHER=other)
        if not forward:
            sizes["ONE_TILE"] = 0 < keys <= own
            each = 1 if sizes["ONE_TILE"] else each + cdiv(keys, own)
        plan.launch(kernel, math.prod(batch) * each, warps=warps, stages=stages, **sizes, **args)

    table = _FORWARD_BLOCKS if forward else _BACKWARD_BLOCKS
    default = table[q.dtype.itemsize, head] if on_gpu else Blocks(32, 32)
    if not forward and default.own == 64 < head and plan.target.arch not in (90, 100):
        default = default._replace(own=32, other=32)  # without `wgmma`, warps lie along the head
    kind = precision if precision.startswith("tf32") else q.dtype.name
    name = f"{kernel.__name__} {kind} {math.prod(batch)}x{queries}x{keys}x{head}"
    name += "".join(f", {x.lower()}" for x in ("CAUSAL", "mask", "dropout") if args[x])
    outputs = tuple(buffers_in(x for name, x in args.items() if name in kernel.writes))
    plan.choose(Choice(name, _candidates(default, on_gpu), fill, outputs, q.dtype))


def empty_like(plan: Plan, x: Buffer, shape: Ints) -> Buffer:
    """With its axes in the order of `x`, so that heads that a view has split merge by a view."""
    last = x.ndim - 1
    return plan.empty(shape, x.dtype, [*(a for a in x.layout.order if a != last), last])


def plan_attention(
    plan: Plan, qkv: Sequence[Buffer], mask: Buffer | None, tf32: bool, **settings: Any
) -> tuple[Buffer, Buffer]:
    """The output and the statistics. `settings` are `scale`, `dropout` and `CAUSAL`."""
    q, k, v = qkv
    out = empty_like(plan, q, q.shape[:-1] + v.shape[-1:])
    statistics = plan.empty((*q.shape[:-2], 2, q.shape[-2]), float32)
    operands = {"q": q, "k": k, "v": v, "out": out, "mask": mask}
    _launch(plan, attend, operands, tf32, statistics=statistics, **settings)
    return out, statistics


def plan_attention_backward(
    plan: Plan, buffers: Sequence[Buffer | None], tf32: bool, **settings: Any
) -> None:
    """Fills the gradients, which are the last three of `buffers`."""
    names = ("q", "k", "v", "mask", "out", "dout", "dq", "dk", "dv")
    _launch(plan, attend_backward, dict(zip(names, buffers, strict=True)), tf32, **settings)
