"""Max and average pooling."""

import math
from functools import partial
from typing import Any

import triton
import triton.language as tl

from . import scalar
from .dtypes import int32, uint8
from .joining import Joining, by_rows
from .layout import Ints
from .plan import Buffer, Multiple, Plan, hint_strides, vector_width, writes
from .pointwise import (
    NO_EPILOGUE,
    Chain,
    Epilogue,
    Reader,
    constant_steps,
    operand_strides,
    run_chain,
    takes_epilogue,
)
from .rescaling import add_twice, mean_of
from .target import TILE, cdiv, fit
from .tiles import at, repeat, tile_of, unravel
from .window import CHANNELS_LAST, Window

# What is taken from a window. PICK takes the tap that won an earlier MAX.
MAX, PICK, AVERAGE, AVERAGE_WITH_PADDING = map(tl.constexpr, range(4))


@triton.jit
def pixel_tile(
    program: tl.tensor,
    sizes: tl.tuple,
    channels: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """This program's (n, h, w, c), and the mask of those that exist."""
    pixel, c = tile_of(program, channels, PIXELS, CHANNELS)
    n, h, w = unravel(pixel, sizes)
    return n, h, w, c, (n < sizes[0]) & (c < channels)


@triton.jit
def divisor(
    top: tl.tensor, left: tl.tensor, image: tl.tuple, size: tl.tuple, MODE: tl.constexpr
) -> tl.tensor:
    """How many taps the average of the window with this corner counts."""
    if MODE == AVERAGE:
        rows = tl.minimum(top + size[0], image[0]) - tl.maximum(top, 0)
        columns = tl.minimum(left + size[1], image[1]) - tl.maximum(left, 0)
        return tl.maximum(rows * columns, 1).to(tl.float32)
    else:
        return (size[0] * size[1]).to(tl.float32)


@writes("y", "winners")
@triton.jit
def pool(
    program: tl.tensor,
    operands: tl.tuple,
    strides: tl.tuple,
    y: tl.tuple,
    winners: tl.tuple | None,
    image: tl.tuple,
    pooled: tl.tuple,
    window: tl.tuple,
    channels: tl.tensor,
    MODE: tl.constexpr,
    STEPS: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program per block of output pixels and channels, which walks their windows.

    The image is a chain of the operands, so that a norm and an activation need not store it.
    """
    size, stride, padding = window
    n, i, j, c, exists = pixel_tile(program, pooled, channels, PIXELS, CHANNELS)
    top, left = i * stride[0] - padding[0], j * stride[1] - padding[1]
    result = tl.full((PIXELS, CHANNELS), -float("inf") if MODE == MAX else 0, tl.float32)
    reduced = result
    if MODE == PICK:
        winner = tl.load(at(winners, (n, i, j, c)), exists, other=0)
    else:  # the first tap on the image wins if all are -inf
        first = tl.maximum(-top, 0) * size[1] + tl.maximum(-left, 0)
        winner = tl.broadcast_to(first.to(tl.int32), (PIXELS, CHANNELS))
    for tap in range(size[0] * size[1]):
        h, w = top + tap // size[1], left + tap % size[1]
        seen = (n < pooled[0]) & (h >= 0) & (h < image[1]) & (w >= 0) & (w < image[2])
        inside = repeat(seen, 3) + (c < channels,)
        value = run_chain((), operands, strides, (n, h, w, c), inside, STEPS).to(tl.float32)
        value = tl.where(seen, value, -float("inf") if MODE == MAX else 0)
        if MODE == MAX:
            better = (value > result) | (value != value)
            result = tl.where(better, value, result)
            winner = tl.where(better, tl.cast(tap, tl.int32), winner)
        elif MODE == PICK:
            result = tl.where(winner == tap, value, result)
        else:
            result, reduced = add_twice((result, reduced), value)
    if MODE == MAX:
        tl.store(at(winners, (n, i, j, c)), winner, exists)
    elif MODE != PICK:
        result = mean_of((result, reduced), divisor(top, left, image[1:], size, MODE))
    tl.store(at(y, (n, i, j, c)), result, exists)


@writes("x")
@triton.jit
def unpool(
    program: tl.tensor,
    x: tl.tuple,
    operands: tl.tuple,
    strides: tl.tuple,
    y: tl.tuple,
    winners: tl.tuple | None,
    image: tl.tuple,
    pooled: tl.tuple,
    window: tl.tuple,
    channels: tl.tensor,
    MODE: tl.constexpr,
    STEPS: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Fills `x` with the gradient, given that of `y`.

    Each input pixel gathers from the windows that cover it, so overlaps need no atomics.
    """
    size, stride, padding = window
    n, h, w, c, exists = pixel_tile(program, image, channels, PIXELS, CHANNELS)
    last_i, last_j = (h + padding[0]) // stride[0], (w + padding[1]) // stride[1]
    across = tl.cdiv(size[1], stride[1])
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for back in range(tl.cdiv(size[0], stride[0]) * across):
        i, j = last_i - back // across, last_j - back % across
        top, left = i * stride[0] - padding[0], j * stride[1] - padding[1]
        covers = (i >= 0) & (i < pooled[1]) & (h - top < size[0])
        covers = exists & (covers & (j >= 0) & (j < pooled[2]) & (w - left < size[1]))
        share = tl.load(at(y, (n, i, j, c)), covers, other=0).to(tl.float32)
        if MODE == PICK:
            winner = tl.load(at(winners, (n, i, j, c)), covers, other=0)
            total += tl.where(winner == (h - top) * size[1] + (w - left), share, 0)
        else:
            total += scalar.div(share, divisor(top, left, image[1:], size, MODE))
    where, inside = (n, h, w, c), repeat(n < image[0], 3) + (c < channels,)
    result = run_chain((total.to(y[0].dtype.element_ty),), operands, strides, where, inside, STEPS)
    tl.store(at(x, where), result, exists)


def pixel_tiling(tiled: Buffer, **operands: Buffer | None) -> tuple[int, dict[str, Any]]:
    """The programs and the arguments for `pixel_tile` over the (n, h, w, c) of `tiled`.

    Each operand joins the arguments as (pointer, strides), or as None.
    """
    *pixels, channels = tiled.shape
    width, across = vector_width(tiled.dtype, channels), fit(channels, (4, 16, 32, 64))
    args = {"channels": Multiple(channels, width), "PIXELS": TILE // across, "CHANNELS": across}
    args |= {name: x and (x, hint_strides(x.strides, width)) for name, x in operands.items()}
    return cdiv(math.prod(pixels), TILE // across) * cdiv(channels, across), args


def channels_last(**images: Buffer | None) -> dict[str, Any]:
    """Each (N, C, H, W) as (n, h, w, c)."""
    return {name: x and x.permute(CHANNELS_LAST) for name, x in images.items()}


def _arguments(
    mode: Any, x: Buffer, y: Buffer, window: Window, chain: Chain | Epilogue
) -> dict[str, Any]:
    """What both kernels take. `x` is the larger image, to which the chain's operands broadcast."""
    width = vector_width(y.dtype, y.shape[1])
    return {
        "operands": chain.operands,
        "strides": tuple(operand_strides(z.strides, width) for z in _pixels(x, chain)),
        "image": x.permute(CHANNELS_LAST).shape[:3],
        "pooled": y.permute(CHANNELS_LAST).shape[:3],
        "window": window[:3],
        "MODE": mode.value,
        "STEPS": constant_steps(chain.steps),
    }


def _pixels(x: Buffer, chain: Chain | Epilogue) -> list[Buffer]:
    return [z.broadcast(x.shape).permute(CHANNELS_LAST) for z in chain.operands]


def _launch_pool(
    mode: Any, y: Buffer, winners: Buffer | None, window: Window, plan: Plan, prologue: Chain
) -> None:
    programs, tile = pixel_tiling(y.permute(CHANNELS_LAST), **channels_last(y=y, winners=winners))
    plan.launch(pool, programs, **_arguments(mode, prologue.out, y, window, prologue), **tile)


def plan_pool(plan: Plan, x: Buffer, winners: Buffer | None, window: Window, mode: Any) -> Buffer:
    """Pools (N, C, H, W). MAX fills `winners` and PICK reads it."""
    y = plan.empty((*x.shape[:2], *window.positions(*x.shape[2:])), x.dtype, CHANNELS_LAST)
    first, launch = len(plan.launches), partial(_launch_pool, mode, y, winners, window)
    launch(plan, Chain((), (x,), x))
    plan.mark_fusible(first, Reader(launch, x))
    return y


def plan_max_pool(plan: Plan, x: Buffer, window: Window) -> tuple[Buffer, Buffer]:
    """The maxima, and the tap at which each was found."""
    shape = (*x.shape[:2], *window.positions(*x.shape[2:]))
    winners = plan.empty(shape, uint8 if math.prod(window.size) <= 256 else int32, CHANNELS_LAST)
    return plan_pool(plan, x, winners, window, MAX), winners


@takes_epilogue
def plan_unpool(
    plan: Plan,
    dy: Buffer,
    winners: Buffer | None,
    window: Window,
    mode: Any,
    shape: Ints,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Buffer:
    """The gradient of `plan_pool` for an input of this shape."""
    dx = plan.empty(shape, epilogue.dtype(dy.dtype), CHANNELS_LAST)
    x = dx.permute(CHANNELS_LAST)
    programs, tile = pixel_tiling(x, **channels_last(x=dx, y=dy, winners=winners))
    strip = range(3), tile["PIXELS"], cdiv(shape[1], tile["CHANNELS"])
    joining = Joining(by_rows(*strip, x=x, operands=_pixels(dx, epilogue)))
    args = _arguments(mode, dx, dy, window, epilogue)
    plan.launch(unpool, programs, joining=joining, **args, **tile)
    return dx
