"""A softmax, a matmul and a fused attention, as someone would write them for torch and a GPU."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(
    x: tl.tensor,
    out: tl.tensor,
    row_stride: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, j = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + j * step, j < width, other=-float("inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values))
    tl.store(out + row * width + j, weights / tl.sum(weights), j < width)


def softmax(x: Any) -> Any:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    softmax_kernel[(rows,)](x, out, *x.stride(), width, BLOCK=triton.next_power_of_2(width))
    return out


@triton.jit
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    k = tl.arange(0, DEPTH)
    left, right = a + i * K + k[None, :], b + k[:, None] * N + j
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, DEPTH):
        x = tl.load(left, (i < M) & (k[None, :] < K - start), other=0.0)
        y = tl.load(right, (k[:, None] < K - start) & (j < N), other=0.0)
        total = tl.dot(x, y, total)
        left += DEPTH
        right += DEPTH * N
    tl.store(c + i * N + j, total, (i < M) & (j < N))


def matmul(a: Any, b: Any) -> Any:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    matmul_kernel[triton.cdiv(m, 64), triton.cdiv(n, 64)](a, b, c, m, n, k, TILE=64, DEPTH=32)
    return c


@triton.jit
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for each tile of a head's queries, which meets the keys up to its own."""
    head, d = tl.program_id(1) * length * SIZE, tl.arange(0, SIZE)
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    queries = tl.load(q + head + i * SIZE + d, i < length, other=0.0)
    largest = tl.full((TILE,), -float("inf"), tl.float32)
    total, mixed = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, SIZE), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        j = tl.multiple_of(start, TILE) + tl.arange(0, TILE)
        places, inside = head + j[:, None] * SIZE + d, j[:, None] < length
        scores = tl.dot(queries, tl.load(k + places, inside, other=0.0).T) * scale
        scores = tl.where(j <= i, scores, -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - largest[:, None]), tl.exp(before - largest)
        total = total * shrink + tl.sum(weights, 1)
        values = tl.load(v + places, inside, other=0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None])
    tl.store(out + head + i * SIZE + d, mixed / total[:, None], i < length)


def attention(q: Any, k: Any, v: Any) -> Any:
    """Causal, on row-major `(heads, length, size)`."""
    (heads, length, size), out = q.shape, torch.empty_like(q)
    grid = triton.cdiv(length, 64), heads
    attention_kernel[grid](q, k, v, out, length, size**-0.5, SIZE=size, TILE=64)
    return out
