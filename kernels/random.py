"""Random numbers from Philox, keyed by a seed and a counter that live in device memory."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .dtypes import float32
from .layout import Ints
from .plan import Buffer, Multiple, Plan, vector_width
from .target import cdiv
from .tiles import block, program

# Which element gets which number depends on this, so it is the same for every target.
_BLOCK = 256


@triton.jit
def unit(bits: tl.tensor) -> tl.tensor:
    """Uniform on [0, 1), from the 24 bits that float32 holds exactly."""
    return (bits >> 8).to(tl.float32) * (1.0 / (1 << 24))


@triton.jit
def box_muller(u: tl.tensor, v: tl.tensor) -> tl.tuple:
    radius = tl.sqrt_rn(-2 * libdevice.log(1 - u))
    return radius * libdevice.cospi(2 * v), radius * libdevice.sinpi(2 * v)


@triton.jit
def draw(
    out: tl.tensor,
    seed: tl.tensor,
    counter: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    size: tl.tensor,
    NORMAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Philox gives four words a lane, so one program fills four blocks."""
    lane = block(program(size), BLOCK).to(tl.int64)
    call = tl.load(counter) + tl.zeros_like(lane)
    low, high = lane.to(tl.uint32), (lane >> 32).to(tl.uint32)
    a, b, c, d = tl.philox(tl.load(seed), low, high, call.to(tl.uint32), (call >> 32).to(tl.uint32))
    if NORMAL:
        values = box_muller(unit(a), unit(b)) + box_muller(unit(c), unit(d))
    else:
        values = (unit(a), unit(b), unit(c), unit(d))
    for word in tl.static_range(4):
        index = block(4 * program(size) + word, BLOCK)
        tl.store(out + index, shift + scale * values[word], index < size)


def plan_draw(
    plan: Plan,
    seed: Buffer,
    counter: Buffer,
    shift: Buffer,
    scale: Buffer,
    shape: Ints,
    normal: bool,
) -> Buffer:
    """shift + scale × uniform or normal numbers. The caller advances the counter afterwards."""
    out = plan.empty(shape, float32)
    plan.launch(
        draw,
        cdiv(out.size, 4 * _BLOCK),
        warps=2,
        out=out,
        seed=seed,
        counter=counter,
        shift=shift,
        scale=scale,
        size=Multiple(out.size, vector_width(float32, out.size)),
        NORMAL=normal,
        BLOCK=_BLOCK,
    )
    return out
