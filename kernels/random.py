"""Random numbers from Philox, keyed by a seed and a counter that live in device memory."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .dtypes import float32, int32
from .layout import Ints
from .plan import Buffer, Multiple, Plan, vector_width, writes
from .target import cdiv
from .tiles import block

# Which element gets which number depends on this, so it is the same for every target.
_BLOCK = 256


# Each round moves a place with odds of one half, and k rounds can reach 2 ** k others.
_SHUFFLE_ROUNDS = 64


@triton.jit
def words(seed: tl.tensor, counter: tl.tensor, lane: tl.tensor) -> tl.tuple:
    """Four random 32-bit words for each lane of the present draw."""
    lane = lane.to(tl.int64)
    call = tl.load(counter) + tl.zeros_like(lane)
    low, high = lane.to(tl.uint32), (lane >> 32).to(tl.uint32)
    return tl.philox(tl.load(seed), low, high, call.to(tl.uint32), (call >> 32).to(tl.uint32))


@triton.jit
def unit(bits: tl.tensor) -> tl.tensor:
    """Uniform on [0, 1), from the 24 bits that float32 holds exactly."""
    return (bits >> 8).to(tl.float32) * (1.0 / (1 << 24))


@triton.jit
def box_muller(u: tl.tensor, v: tl.tensor) -> tl.tuple:
    radius = tl.sqrt_rn(-2 * libdevice.log(1 - u))
    return radius * libdevice.cospi(2 * v), radius * libdevice.sinpi(2 * v)


@writes("out")
@triton.jit
def draw(
    program: tl.tensor,
    out: tl.tensor,
    seed: tl.tensor,
    counter: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    bounds: tl.tuple,
    size: tl.tensor,
    NORMAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Philox gives four words a lane, so one program fills four blocks."""
    a, b, c, d = words(seed, counter, block(program, BLOCK))
    if NORMAL:
        values = box_muller(unit(a), unit(b)) + box_muller(unit(c), unit(d))
    else:
        values = (unit(a), unit(b), unit(c), unit(d))
    for word in tl.static_range(4):
        index = block(4 * program + word, BLOCK)
        value = shift + scale * values[word]
        if len(bounds) > 0:
            value = tl.minimum(tl.maximum(value, bounds[0]), bounds[1])
        tl.store(out + index, value, index < size)


def plan_draw(
    plan: Plan,
    seed: Buffer,
    counter: Buffer,
    shift: Buffer,
    scale: Buffer,
    *bounds: Buffer,
    shape: Ints,
    normal: bool,
) -> Buffer:
    """shift + scale × uniform or normal numbers, held within two `bounds` if there are any.

    The caller advances the counter afterwards.
    """
    out = plan.empty(shape, float32)
    programs, size = cdiv(out.size, 4 * _BLOCK), Multiple(out.size, vector_width(float32, out.size))
    operands = out, seed, counter, shift, scale, bounds
    plan.launch(draw, programs, *operands, size, NORMAL=normal, BLOCK=_BLOCK, warps=2)
    return out


@writes("out")
@triton.jit
def draw_integers(
    program: tl.tensor,
    out: tl.tensor,
    seed: tl.tensor,
    counter: tl.tensor,
    low: tl.tensor,
    span: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Scales 64 random bits to a span of at most 32, so that no bias can be measured."""
    index = block(program, BLOCK)
    a, b, _, _ = words(seed, counter, index)
    span = span.to(tl.uint64)
    scaled = (a.to(tl.uint64) * span + (b.to(tl.uint64) * span >> 32)) >> 32
    tl.store(out + index, low + scaled.to(tl.int64), index < size)


def plan_integers(
    plan: Plan, seed: Buffer, counter: Buffer, low: Buffer, span: Buffer, shape: Ints
) -> Buffer:
    """Integers from `low` up to but not including `low + span`."""
    out = plan.empty(shape, int32)
    programs = cdiv(out.size, _BLOCK)
    plan.launch(draw_integers, programs, out, seed, counter, low, span, out.size, BLOCK=_BLOCK)
    return out


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's last step, in which each bit of a word reaches all the others."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@writes("out")
@triton.jit
def permute(
    program: tl.tensor,
    out: tl.tensor,
    seed: tl.tensor,
    counter: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
    ROUNDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Hoang, Morris and Rogaway's swap-or-not shuffle, which follows each place on its own.

    A round pairs every place with its mirror image about a random pivot, and one coin for each
    pair says whether the two swap. That is a bijection for any length, so nothing is sorted.
    """
    index = block(program, BLOCK)
    place, length = (start + index).to(tl.uint32), length.to(tl.uint32)
    for turn in range(ROUNDS):
        a, b, c, _ = words(seed, counter, turn)
        pivot = (((a.to(tl.uint64) << 32) | b.to(tl.uint64)) % length.to(tl.uint64)).to(tl.uint32)
        partner = tl.where(place <= pivot, pivot - place, pivot + length - place)
        coin = scramble(tl.maximum(place, partner) ^ c) >> 31
        place = tl.where(coin != 0, partner, place)
    tl.store(out + index, place.to(tl.int32), index < size)


def plan_permute(
    plan: Plan, seed: Buffer, counter: Buffer, start: Buffer, length: Buffer, size: int
) -> Buffer:
    """`size` items from `start` on, of a random order of range(length)."""
    out = plan.empty((size,), int32)
    operands = out, seed, counter, start, length
    plan.launch(permute, cdiv(size, _BLOCK), *operands, size, ROUNDS=_SHUFFLE_ROUNDS, BLOCK=_BLOCK)
    return out
