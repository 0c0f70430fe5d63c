"""The sums over all alignments on which the CTC loss rests, as logarithms.

The states of a sample are its labels with a blank before, between and after them. In each frame a
path stays in its state, moves to the next, or skips a blank between two different labels.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .dtypes import float32
from .plan import Buffer, Plan, writes
from .pointwise import plan_dense
from .tiles import report_fault

NEVER = tl.constexpr(-float("inf"))


@triton.jit
def log_sum(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    peak = tl.maximum(tl.maximum(a, b), c)
    peak = tl.where(peak == NEVER, 0, peak)
    total = libdevice.exp(a - peak) + libdevice.exp(b - peak) + libdevice.exp(c - peak)
    return peak + libdevice.log(total)


@writes("sums", "losses", "fault")
@triton.jit
def sum_paths(
    program: tl.tensor,
    sums: tl.tuple,
    losses: tl.tensor,
    scores: tl.tensor,
    classes: tl.tensor,
    lengths: tl.tuple,
    states: tl.tensor,
    frames: tl.tensor,
    fault: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """One program walks the frames of one sample forwards, and another walks them backwards.

    A frame's sums go through memory, since the gradient needs them, so labels have no limit.
    """
    n, backwards = program // 2, program % 2 == 1
    duration, labels = tl.load(lengths[0] + n), tl.load(lengths[1] + n)
    valid = (duration >= 0) & (duration <= frames) & (labels >= 0) & (labels <= states // 2)
    report_fault(fault, ~valid[None])
    duration, own = tl.where(valid, duration, 0), tl.where(valid, 2 * labels + 1, 1)
    scores, classes = scores + n * states * frames, classes + n * states
    table = tl.where(backwards, sums[1], sums[0]) + n * frames * states
    way = tl.where(backwards, -1, 1)
    for turn in range(frames):
        frame = tl.where(backwards & (turn < duration), duration - 1 - turn, turn)
        earlier = table + (frame - way) * states
        for start in range(0, states, BLOCK):
            state = start + tl.arange(0, BLOCK)
            live = (state < own) & (turn < duration)
            passed = tl.where(backwards, own - 1 - state, state)  # the states before this one
            skipped = tl.load(classes + state - 2 * way, live & (passed >= 2), other=0)
            skips = (passed >= 2) & (skipped != tl.load(classes + state, live, other=0))
            follows = live & (turn > 0)
            total = log_sum(
                tl.load(earlier + state, follows, other=NEVER),
                tl.load(earlier + state - way, follows & (passed >= 1), other=NEVER),
                tl.load(earlier + state - 2 * way, follows & skips, other=NEVER),
            )
            total = tl.where((turn == 0) & (passed < 2), 0, total)
            total += tl.load(scores + state * frames + frame, live, other=NEVER)
            tl.store(table + frame * states + state, total, state < states)
        tl.debug_barrier()
    if not backwards:
        end = table + (duration - 1) * states + own - 1
        blank = tl.load(end, duration > 0, other=NEVER)
        label = tl.load(end - 1, (duration > 0) & (own > 1), other=NEVER)
        nothing = tl.where((duration == 0) & (own == 1), 0, NEVER)
        tl.store(losses + n, -log_sum(blank, label, nothing))


def plan_ctc(
    plan: Plan, scores: Buffer, classes: Buffer, *lengths: Buffer
) -> tuple[Buffer, Buffer, Buffer]:
    """Takes log-probabilities as (N, states, T), each state's class, and the frames and labels.

    Gives each sample's loss, and as (N, states, T) the sums of the paths that end and that start
    in each state and frame. Both include that frame's score.
    """
    samples, states, frames = scores.shape
    losses = plan.empty((samples,), float32)
    ending, starting = (plan.empty(scores.shape, float32, (0, 2, 1)) for _ in range(2))
    scores, classes, *counts = (plan_dense(plan, x) for x in (scores, classes, *lengths))
    operands = (ending, starting), losses, scores, classes, tuple(counts)
    fault = plan.fault_flag("ctc_loss")
    plan.launch(sum_paths, 2 * samples, *operands, states, frames, fault, BLOCK=128)
    return losses, ending, starting
