"""The loss scaler's bookkeeping. Each kernel is one program, in place of a dozen tiny launches."""

import triton
import triton.language as tl

from . import scalar
from .dtypes import float32
from .plan import Buffer, Plan, writes

# Between these, neither the scale nor its inverse can reach 0 or infinity, and then stay there.
LEAST_SCALE, MOST_SCALE = 2.0**-64, 2.0**64


@writes("skip", "overflowed", "factor")
@triton.jit
def judge(
    program: tl.tensor,
    skip: tl.tensor,
    overflowed: tl.tensor,
    scale: tl.tensor,
    largest: tl.tensor,
    stands: tl.tensor,
    factor: tl.tensor,
) -> None:
    """Decides on a step by its `largest` gradient. An earlier decision to skip it may stand."""
    finite = tl.load(largest) < float("inf")
    bad = ~finite | ((stands != 0) & (tl.load(skip) != 0))
    tl.store(factor, tl.where(bad, 0.0, scalar.div(1.0, tl.load(scale))))
    tl.store(overflowed, ~finite | (tl.load(overflowed) != 0))
    tl.store(skip, bad)


def plan_judge(
    plan: Plan, skip: Buffer, overflowed: Buffer, scale: Buffer, largest: Buffer, stands: Buffer
) -> Buffer:
    """Sets the two flags, and returns what unscales the gradients: 0 if they are of no use."""
    factor = plan.empty((), float32)
    plan.launch(judge, 1, skip, overflowed, scale, largest, stands, factor, warps=1)
    return factor


@writes("state")
@triton.jit
def adjust(
    program: tl.tensor, state: tl.tuple, settings: tl.tuple, least: tl.tensor, most: tl.tensor
) -> None:
    scale, good_steps, overflowed = state
    growth, backoff, interval = settings
    bad = tl.load(overflowed) != 0
    good = tl.where(bad, 0, tl.load(good_steps) + 1)
    grows = good >= interval
    new = tl.load(scale) * tl.where(bad, backoff, tl.where(grows, growth, 1.0))
    tl.store(scale, tl.minimum(tl.maximum(new, least), most))
    tl.store(good_steps, tl.where(grows, 0, good))
    tl.store(overflowed, tl.zeros_like(bad))


def plan_adjust(plan: Plan, *inputs: Buffer) -> tuple[()]:
    """Moves (scale, good steps, overflowed) on by a step, given (growth, backoff, interval)."""
    plan.launch(adjust, 1, inputs[:3], inputs[3:], LEAST_SCALE, MOST_SCALE, warps=1)
    return ()
