"""Dropout's masks."""

import triton
import triton.language as tl

from .dtypes import bool_
from .layout import Ints
from .plan import Buffer, Multiple, Plan, vector_width, writes
from .random import scramble, words
from .target import cdiv
from .tiles import block

# A value is dropped if a random integer below this falls short of a threshold.
RESOLUTION = 1 << 24

# Which element gets which number depends on this, so it is the same for every target.
_BLOCK = 256


@triton.jit
def dropout(x: tl.tensor, keep: tl.tensor, boost: tl.tensor) -> tl.tensor:
    return tl.where(keep != 0, x * boost, 0)


@triton.jit
def keeps_weight(
    first_word: tl.tensor,
    second_word: tl.tensor,
    threshold: tl.tensor,
    matrix: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
) -> tl.tensor:
    """Attention's mask, from two random words. It is hashed where needed, and never stored."""
    row = scramble(scramble(first_word.to(tl.uint32) ^ matrix.to(tl.uint32)) + query.to(tl.uint32))
    column = scramble(second_word.to(tl.uint32) + key.to(tl.uint32))
    return (scramble(row ^ column) >> 8).to(tl.int32) >= threshold.to(tl.int32)


@writes("out")
@triton.jit
def draw_mask(
    program: tl.tensor,
    out: tl.tensor,
    seed: tl.tensor,
    counter: tl.tensor,
    threshold: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Philox gives four words a lane, so one program fills four blocks."""
    bits = words(seed, counter, block(program, BLOCK))
    for word in tl.static_range(4):
        index = block(4 * program + word, BLOCK)
        tl.store(out + index, (bits[word] >> 8).to(tl.int32) >= threshold, index < size)


def plan_mask(
    plan: Plan, seed: Buffer, counter: Buffer, threshold: Buffer, shape: Ints, order: Ints
) -> Buffer:
    """Bools that are set for the values to keep. The caller advances the counter afterwards."""
    out = plan.empty(shape, bool_, order)
    size = Multiple(out.size, vector_width(bool_, 4, out.size))
    programs = cdiv(out.size, 4 * _BLOCK)
    plan.launch(draw_mask, programs, out, seed, counter, threshold, size, BLOCK=_BLOCK, warps=2)
    return out
