"""Merges the statistics of several ranks' batches. The other launches are batch norm's own."""

import triton
import triton.language as tl

from . import scalar
from .batch_norm import blend
from .dtypes import float32
from .plan import Buffer, Plan, writes
from .target import cdiv
from .tiles import block

_BLOCK = 128


@writes("merged", "running")
@triton.jit
def merge_ranks(
    program: tl.tensor,
    moments: tl.tensor,
    merged: tl.tuple,
    running: tl.tuple,
    running_strides: tl.tuple,
    new_weight: tl.tensor,
    eps: tl.tensor,
    ranks: tl.tensor,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of channels, which adds the ranks one by one to a running mean."""
    c = block(program, BLOCK)
    count = tl.zeros((BLOCK,), tl.float32)
    mean, deviation = count, count  # squares would overflow long before these do
    for rank in range(ranks):
        place = moments + rank * 3 * channels + c
        size = tl.load(place, c < channels, other=0)
        distance = tl.load(place + channels, size > 0, other=0) - mean
        total = tl.maximum(count + size, 1.0)
        old, new = scalar.sqrt(scalar.div(count, total)), scalar.sqrt(scalar.div(size, total))
        own = scalar.div(new, tl.load(place + 2 * channels, size > 0, other=1))
        deviation = scalar.hypot(scalar.hypot(deviation * old, own), distance * (old * new))
        mean += scalar.div(size, total) * distance
        count += size
    tl.store(merged[0] + c, mean, c < channels)
    # Each rank's variance came with `eps` in it, and so does their mean.
    tl.store(merged[1] + c, tl.where(count > 0, scalar.div(1.0, deviation), 0), c < channels)
    tl.store(merged[2] + c, scalar.div(1.0, tl.maximum(count, 1.0)), c < channels)
    if len(running) > 0:
        variance = scalar.maximum(deviation * deviation - eps, 0.0)
        unbiased = variance * scalar.div(count, tl.maximum(count - 1, 1.0))
        blend(running[0] + c * running_strides[0], mean, new_weight, count > 0)
        blend(running[1] + c * running_strides[1], unbiased, new_weight, count > 0)


def plan_merge_ranks(
    plan: Plan, moments: Buffer, new_weight: Buffer, eps: Buffer, running: tuple[Buffer, ...]
) -> tuple[Buffer, ...]:
    """From each rank's count, mean and 1 / deviation, as a row-major (ranks, 3, channels).

    Gives the mean, 1 / deviation and 1 / count of all, and moves the `running` statistics.
    """
    ranks, _, channels = moments.shape
    merged = tuple(plan.empty((channels,), float32) for _ in range(3))
    plan.launch(
        merge_ranks,
        cdiv(channels, _BLOCK),
        moments=moments,
        merged=merged,
        running=running,
        running_strides=tuple(max(vector.strides) for vector in running),
        new_weight=new_weight,
        eps=eps,
        ranks=ranks,
        channels=channels,
        BLOCK=_BLOCK,
    )
    return merged
