"""Kernels of the kind that Triton's first tutorials teach, written as a user would."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(axis=0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)


@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["width"])})
@triton.jit
def softmax(out, x, rows, width, BLOCK: tl.constexpr, num_stages: tl.constexpr = 2):
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=num_stages):
        j = tl.arange(0, BLOCK)
        values = tl.load(x + row * width + j, mask=j < width, other=-float("inf"))
        weights = tl.exp(values - tl.max(values, axis=0))
        tl.store(out + row * width + j, weights / tl.sum(weights, axis=0), mask=j < width)


@triton.autotune(
    [triton.Config({"TILE": n, "DEPTH": 32}, num_warps=4, num_stages=2) for n in (64, 32)],
    key=["M", "N", "K"],
)
@triton.jit
def matmul(
    a, b, c, M, N, K, a_row, a_step, b_step, b_column,
    TILE: tl.constexpr, DEPTH: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    tl.assume(a_row > 0)
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    j = tl.program_id(1) * TILE + tl.arange(0, TILE)
    k = tl.arange(0, DEPTH)
    left = a + (i % M)[:, None] * a_row + k[None, :] * a_step
    right = b + k[:, None] * b_step + (j % N)[None, :] * b_column
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(tl.cdiv(K, DEPTH)):
        x = tl.load(left, mask=k[None, :] < K - step * DEPTH, other=0.0)
        y = tl.load(right, mask=k[:, None] < K - step * DEPTH, other=0.0)
        total = tl.dot(x, y, total)
        left += DEPTH * a_step
        right += DEPTH * b_step
    if ACTIVATION == "leaky_relu":
        total = tl.where(total >= 0, total, 0.01 * total)
    inside = (i[:, None] < M) & (j[None, :] < N)
    tl.store(c + i[:, None] * N + j[None, :], total.to(tl.float16), mask=inside)


@triton.jit
def dropout(x, out, n, p, seed, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    kept = tl.rand(seed, i) > p
    tl.store(out + i, tl.where(kept, tl.load(x + i, mask=i < n) / (1 - p), 0.0), mask=i < n)


@triton.jit
def layer_norm(x, y, weight, bias, means, rstds, width, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    x += row * width
    y += row * width
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        sums += tl.load(x + j, mask=j < width, other=0.0).to(tl.float32)
    mean = tl.sum(sums, axis=0) / width
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        distance = tl.where(j < width, tl.load(x + j, mask=j < width, other=0.0) - mean, 0.0)
        squares += distance * distance
    rstd = 1 / tl.sqrt(tl.sum(squares, axis=0) / width + eps)
    tl.store(means + row, mean)
    tl.store(rstds + row, rstd)
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        unit = (tl.load(x + j, mask=j < width, other=0.0) - mean) * rstd
        scaled = unit * tl.load(weight + j, mask=j < width) + tl.load(bias + j, mask=j < width)
        tl.store(y + j, scaled, mask=j < width)


@triton.jit
def layer_norm_backward(
    x, dy, dx, weight, partials, locks, width, eps, GROUPS: tl.constexpr, BLOCK: tl.constexpr
):
    """One program a row. The rows of a group add to one partial of the weight's gradient."""
    j = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * width + j, j < width
    values, grads = tl.load(x + places, inside, other=0), tl.load(dy + places, inside, other=0)
    centred = tl.where(inside, values - tl.sum(values) / width, 0)
    rstd = tl.rsqrt(tl.sum(centred * centred) / width + eps)
    unit, scaled = centred * rstd, grads * tl.load(weight + j, inside, other=0)
    explained = (unit * tl.sum(unit * scaled) + tl.sum(scaled)) / width
    tl.store(dx + places, (scaled - explained) * rstd, inside)
    group = tl.program_id(0) % GROUPS
    lock, begun, partial = locks + group, locks + GROUPS + group, partials + group * width + j
    share = grads * unit
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    if tl.load(begun) == 0:
        tl.atomic_xchg(begun, 1)
    else:
        share += tl.load(partial, inside)
    tl.store(partial, share, inside)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def attention_backward(
    q, k, v, dy, log_sums, deltas, dq, dk, dv, length, SIZE: tl.constexpr, TILE: tl.constexpr
):
    """One program for each tile of a head's keys, which meets the queries from its own on."""
    head, d = tl.program_id(1) * length, tl.arange(0, SIZE)
    j = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    own = (head + j) * SIZE + d
    keys, values = tl.load(k + own, j < length, other=0), tl.load(v + own, j < length, other=0)
    to_keys, to_values = tl.zeros((TILE, SIZE), tl.float32), tl.zeros((TILE, SIZE), tl.float32)
    for start in range(tl.program_id(0) * TILE, length, TILE):
        i = start + tl.arange(0, TILE)
        rows, inside = (head + i[:, None]) * SIZE + d, i[:, None] < length
        queries, grads = tl.load(q + rows, inside, other=0), tl.load(dy + rows, inside, other=0)
        scores = tl.dot(keys, queries.T) * SIZE**-0.5 - tl.load(log_sums + head + i, i < length)
        seen = (j <= i) & (i < length)
        weights = tl.where(seen, tl.exp(scores), 0)
        slopes = tl.dot(values, grads.T) - tl.load(deltas + head + i, i < length, other=0)
        slopes *= weights * SIZE**-0.5
        to_values, to_keys = tl.dot(weights, grads, to_values), tl.dot(slopes, queries, to_keys)
        tl.atomic_add(dq + rows, tl.dot(slopes.T, keys), inside)
    tl.store(dk + own, to_keys, j < length)
    tl.store(dv + own, to_values, j < length)
