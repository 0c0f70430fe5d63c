"""Depthwise convolution, in which each channel has one filter of its own.

As a matrix product it would fill one column of each tile. So it runs on pixels × channels, with
no tensor cores. Buffers have the axes (n, h, w, channel), and weights (r, s, channel).
"""

import math
from typing import Any

import triton
import triton.language as tl

from .dtypes import TRITON_TYPES, DType, float32
from .plan import Buffer, Multiple, Plan, writes
from .pointwise import Epilogue, constant_steps, operand_strides, run_chain
from .pool import pixel_tile, pixel_tiling
from .reduce import plan_sum_parts
from .target import cdiv
from .tiles import at, block, repeat, unravel
from .window import Pair


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    return a.to(OPERAND).to(tl.float32) * b.to(OPERAND).to(tl.float32)


@triton.jit
def load_tap(
    x: tl.tuple, pixel: tl.tuple, r: tl.tensor, s: tl.tensor, walk: tl.tuple, inside: tl.tensor
) -> tl.tensor:
    """What the outputs (n, i, j, c) see through the tap (r, s). Padding reads as zero."""
    n, i, j, c = pixel
    image, origin, stride, dilation = walk
    h = origin[0] + i * stride[0] + r * dilation[0]
    w = origin[1] + j * stride[1] + s * dilation[1]
    inside = inside & ((h >= 0) & (h < image[0]) & (w >= 0) & (w < image[1]))
    return tl.load(at(x, (n, h, w, c)), inside, other=0)


@writes("out")
@triton.jit
def depthwise(
    program: tl.tensor,
    x: tl.tuple,
    w: tl.tuple,
    out: tl.tuple,
    operands: tl.tuple,
    strides: tl.tuple,
    walk: tl.tuple,
    pixel_sizes: tl.tuple,
    tap_sizes: tl.tuple,
    channels: tl.tensor,
    OPERAND: tl.constexpr,
    STEPS: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program per block of output pixels and channels."""
    n, i, j, c, exists = pixel_tile(program, pixel_sizes, channels, PIXELS, CHANNELS)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for r in range(tap_sizes[0]):
        for s in range(tap_sizes[1]):
            weight = tl.load(at(w, (r, s, c)), c < channels, other=0)
            total += multiply(load_tap(x, (n, i, j, c), r, s, walk, exists), weight, OPERAND)
    inside = repeat(n < pixel_sizes[0], 3) + (c < channels,)
    result = run_chain((total.to(OPERAND),), operands, strides, (n, i, j, c), inside, STEPS)
    tl.store(at(out, (n, i, j, c)), result, exists)


@writes("partial")
@triton.jit
def depthwise_weight_gradient(
    program: tl.tensor,
    x: tl.tuple,
    dy: tl.tuple,
    partial: tl.tensor,
    walk: tl.tuple,
    pixel_sizes: tl.tuple,
    tap_sizes: tl.tuple,
    pixels: tl.tensor,
    chunk: tl.tensor,
    channels: tl.tensor,
    OPERAND: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program sums one chunk of pixels for one tap and a block of channels."""
    across = tl.cdiv(channels, CHANNELS)
    part, r, s, column = unravel(program, (0,) + tap_sizes + (across,))
    c = block(column, CHANNELS)[None, :]
    lanes = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for start in range(part * chunk, tl.minimum(part * chunk + chunk, pixels), PIXELS):
        row = start + tl.arange(0, PIXELS)[:, None]
        pixel, inside = unravel(row, pixel_sizes) + (c,), (row < pixels) & (c < channels)
        gradient = tl.load(at(dy, pixel), inside, other=0)
        lanes += multiply(load_tap(x, pixel, r, s, walk, inside), gradient, OPERAND)
    partial += program // across * channels + c
    tl.store(partial, tl.sum(lanes, 0, keep_dims=True), c < channels)


def _walk(x: Buffer, w: Buffer, y: Buffer, walk: tuple[Pair, ...], dtype: DType) -> dict[str, Any]:
    sizes = {"pixel_sizes": y.shape[:3], "tap_sizes": w.shape[:2]}
    return {"walk": (x.shape[1:3], *walk), **sizes, "OPERAND": TRITON_TYPES[dtype]}


def plan_depthwise(
    plan: Plan,
    x: Buffer,
    w: Buffer,
    out: Buffer,
    walk: tuple[Pair, ...],
    epilogue: Epilogue,
    dtype: DType,
) -> None:
    """Fills `out`. `walk` is the first tap's place, the stride and the dilation."""
    programs, args = pixel_tiling(out, x=x, w=w, out=out)
    strides = tuple(operand_strides(y.strides, args["channels"].of) for y in epilogue.operands)
    args |= {"operands": epilogue.operands, "strides": strides} | _walk(x, w, out, walk, dtype)
    plan.launch(depthwise, programs, STEPS=constant_steps(epilogue.steps), **args)


def plan_depthwise_weight_gradient(
    plan: Plan, x: Buffer, dy: Buffer, dw: Buffer, walk: tuple[Pair, ...], dtype: DType
) -> None:
    """Fills `dw`."""
    _, tile = pixel_tiling(dy, x=x, dy=dy)
    pixels, programs = math.prod(dy.shape[:3]), math.prod(dw.shape[:2])
    programs *= cdiv(dy.shape[3], tile["CHANNELS"])
    chunk = plan.target.split(pixels, programs // 4, tile["PIXELS"], least=8 * tile["PIXELS"])
    partial = plan.empty((max(1, cdiv(pixels, chunk)), *dw.shape), float32)
    args = tile | _walk(x, dw, dy, walk, dtype)
    args |= {"partial": partial, "pixels": pixels, "chunk": Multiple(chunk, tile["PIXELS"])}
    plan.launch(depthwise_weight_gradient, partial.shape[0] * programs, **args)
    plan_sum_parts(plan, partial, dw, dtype)
