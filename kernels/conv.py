"""2-D convolution as an implicit GEMM, on channels-last memory.

The product has a row for each output pixel, a column for each filter, and a term for each
(tap, input channel). Patches are gathered as they are needed, so no im2col buffer exists.
"""

import itertools
import math

import triton
import triton.language as tl

from .depthwise import plan_depthwise, plan_depthwise_weight_gradient
from .dtypes import TRITON_TYPES, DType, float32
from .joining import Joining, by_rows
from .layout import Ints
from .plan import Buffer, Choice, Multiple, Plan, hint_strides, vector_width, writes
from .pointwise import (
    NO_EPILOGUE,
    Epilogue,
    constant_steps,
    operand_strides,
    plan_copy,
    run_chain,
    takes_epilogue,
)
from .reduce import plan_sum_parts
from .target import cdiv
from .tiles import at_least_one, block, offset, repeat, unravel
from .tiling import Problem, Tiling
from .window import CHANNELS_LAST, Pair, Window

_PIXELS = 1, 2, 3  # of the five axes


@triton.jit
def load_patches(
    x: tl.tensor,
    strides: tl.tuple,
    pixel: tl.tuple,
    tap: tl.tuple,
    walk: tl.tuple,
    inside: tl.tensor,
) -> tl.tensor:
    """What the output pixels (n, i, j) see through the taps (r, s, c). Padding reads as zero."""
    n, i, j = pixel
    r, s, c = tap
    image, origin, stride, dilation = walk
    top, left = origin[0] + i * stride[0], origin[1] + j * stride[1]
    down, right = r * dilation[0], s * dilation[1]
    inside = inside & (top + down >= 0) & (top + down < image[0])
    inside = inside & (left + right >= 0) & (left + right < image[1])
    corner = x + (n * strides[1] + top * strides[2] + left * strides[3])
    return tl.load(
        corner + (down * strides[2] + right * strides[3] + c * strides[4]), inside, other=0
    )


@triton.jit
def taps(start: tl.tensor, lanes: tl.tensor, sizes: tl.tuple, ONE_TAP: tl.constexpr) -> tl.tuple:
    """(r, s, c) of a block of terms. If it lies within one tap, only its start is divided."""
    if ONE_TAP:
        r, s, c = unravel(start, sizes)
        # That changes no value, but tells Triton that the block is aligned.
        return r, s, c // lanes.numel * lanes.numel + lanes
    else:
        return unravel(start + lanes, sizes)


@writes("out")
@triton.jit
def convolve(
    program: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    w: tl.tensor,
    w_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    operands: tl.tuple,
    strides: tl.tuple,
    walk: tl.tuple,
    pixel_sizes: tl.tuple,
    tap_sizes: tl.tuple,
    pixels: tl.tensor,
    filters: tl.tensor,
    terms: tl.tensor,
    ONE_TAP: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    RESULT: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program per block of pixels and block of one group's filters."""
    tiles = (0, tl.cdiv(pixels, BLOCK_M), tl.cdiv(filters, BLOCK_N))
    group, tile_row, tile_column = unravel(program, tiles)
    row, column = block(tile_row, BLOCK_M)[:, None], block(tile_column, BLOCK_N)[None, :]
    pixel = unravel(row, pixel_sizes)
    x += group * x_strides[0]
    w += group * w_strides[0] + column * w_strides[1]
    across, down = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, at_least_one(terms), BLOCK_K):
        x_inside, w_inside = row < pixels, column < filters
        if not ONE_TAP:
            x_inside = x_inside & (start + across < terms)
            w_inside = w_inside & (start + down < terms)
        tap = taps(start, across, tap_sizes, ONE_TAP)
        patches = load_patches(x, x_strides, pixel, tap, walk, x_inside)
        along = offset(taps(start, down, tap_sizes, ONE_TAP), w_strides[2:])
        weights = tl.load(w + along, w_inside, other=0)
        total = tl.dot(patches.to(OPERAND), weights.to(OPERAND), total, PRECISION)
    where = (group,) + pixel + (column,)
    inside = (group >= 0,) + repeat(row < pixels, 3) + (column < filters,)
    result = run_chain((total.to(RESULT),), operands, strides, where, inside, STEPS)
    tl.store(out + offset(where, out_strides), result, (row < pixels) & (column < filters))


@writes("out")
@triton.jit
def convolve_weight_gradient(
    program: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    dy: tl.tensor,
    dy_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    walk: tl.tuple,
    pixel_sizes: tl.tuple,
    tap_sizes: tl.tuple,
    groups: tl.tensor,
    pixels: tl.tensor,
    filters: tl.tensor,
    terms: tl.tensor,
    chunk: tl.tensor,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    RESULT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program sums one chunk of pixels for a block of taps and a block of filters."""
    tiles = (0, groups, tl.cdiv(terms, BLOCK_M), tl.cdiv(filters, BLOCK_N))
    part, group, tile_row, tile_column = unravel(program, tiles)
    term, column = block(tile_row, BLOCK_M), block(tile_column, BLOCK_N)[None, :]
    tap = unravel(term[None, :], tap_sizes)
    x += group * x_strides[0]
    dy += group * dy_strides[0] + column * dy_strides[4]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, at_least_one(tl.minimum(chunk, pixels - part * chunk)), BLOCK_K):
        row = part * chunk + start + tl.arange(0, BLOCK_K)[:, None]
        pixel = unravel(row, pixel_sizes)
        inside = (row < pixels) & (term[None, :] < terms)
        patches = load_patches(x, x_strides, pixel, tap, walk, inside)
        along = offset(pixel, dy_strides[1:])
        gradients = tl.load(dy + along, (row < pixels) & (column < filters), other=0)
        total = tl.dot(tl.trans(patches.to(OPERAND)), gradients.to(OPERAND), total, PRECISION)
    out += offset((part, group, column), out_strides)
    out += offset(unravel(term[:, None], tap_sizes), out_strides[3:])
    tl.store(out, total.to(RESULT), (term[:, None] < terms) & (column < filters))


def _channels_last(plan: Plan, x: Buffer, dtype: DType) -> Buffer:
    return plan_copy(plan, x, plan.empty(x.shape, dtype, CHANNELS_LAST))


def _images(plan: Plan, x: Buffer, groups: int, dtype: DType) -> Buffer:
    """An NCHW buffer as (group, n, h, w, channel). It is copied if that would load much better."""
    if x.strides[1] != 1 and (x.shape[1] // groups >= 8 or x.shape[1] == groups >= 8):
        x = _channels_last(plan, x, dtype)
    return _grouped(x, groups)


def _weights(plan: Plan, w: Buffer, groups: int, dtype: DType) -> Buffer:
    """`_filters`, of a copy if they would be loaded 16 bits at a time, which `cp.async` cannot."""
    if w.strides[1] != 1 and w.shape[1] >= 8 and w.dtype.itemsize == 2:
        w = _channels_last(plan, w, dtype)
    return _filters(w, groups)


def _grouped(x: Buffer, groups: int) -> Buffer:
    return x.split_axis(1, groups).permute((1, 0, 3, 4, 2))


def _filters(w: Buffer, groups: int) -> Buffer:
    """Weights as (group, filter, r, s, channel)."""
    return w.split_axis(0, groups).permute((0, 1, 3, 4, 2))


def _is_depthwise(w: Buffer) -> bool:
    return w.shape[0] > 1 and w.shape[1] == w.shape[4] == 1


def _by_group(x: Buffer, axes: Ints = (1, 2, 3)) -> Buffer:
    """A five-axis view as depthwise convolution takes it: these axes, and then the groups."""
    return x.permute((*axes, 0))  # the axes that are left out have size 1


def _tap_sizes(rows: int, columns: int, channels: int, factor: int) -> tuple[int, int, Multiple]:
    # With no taps there are no terms, but the kernels divide before they find that out.
    channels = max(channels, 1)
    return rows, max(columns, 1), Multiple(channels, math.gcd(channels, factor))


def _name(kind: str, problem: Problem, x: Buffer, taps: Ints, stride: Pair) -> str:
    channels, height, width = x.shape[4], *x.shape[2:4]
    window = f"{taps[0]}x{taps[1]} taps, stride {stride[0]}x{stride[1]}"
    return f"{kind} {problem}, {window}, over {channels}x{height}x{width}"


def _plan_convolve(
    plan: Plan,
    x: Buffer,
    w: Buffer,
    out: Buffer,
    walk: tuple[Pair, Pair, Pair],
    tf32: bool,
    epilogue: Epilogue,
    dtype: DType,
) -> None:
    """Takes the five-axis views. `walk` is the first tap's place, the stride and the dilation."""
    if _is_depthwise(w):
        views = _by_group(x), _by_group(w, (2, 3)), _by_group(out)
        plan_depthwise(plan, *views, walk, epilogue.map(_by_group), dtype)
        return
    groups, filters, rows, columns, channels = w.shape
    pixels, terms = math.prod(out.shape[1:4]), rows * columns * channels
    problem = Problem(plan.target, dtype, tf32, pixels, filters, terms, groups)
    default = problem.default()
    if channels % 16 == 0 and channels > 0:  # then a block of terms can lie within one tap
        default = default._replace(k=math.gcd(default.k, channels))
    kind = "convolve transposed" if walk[2][0] < 0 else "convolve"
    name = _name(kind, problem, x, (rows, columns), walk[1])
    x, w = problem.operand(plan, x, default), problem.operand(plan, w, default)
    channel_width, filter_width = (vector_width(dtype, n) for n in (channels, filters))

    def fill(plan: Plan, tiling: Tiling) -> None:
        strip = _PIXELS, tiling.m, cdiv(filters, tiling.n)
        strips = by_rows(*strip, out=out, operands=epilogue.operands) if groups == 1 else None
        plan.launch(
            convolve,
            groups * tiling.tiles(pixels, filters),
            joining=Joining(strips, cdiv(terms, tiling.k)),
            x=x,
            x_strides=hint_strides(x.strides, channel_width),
            w=w,
            w_strides=hint_strides(w.strides, filter_width if w.strides[1] == 1 else channel_width),
            out=out,
            out_strides=hint_strides(out.strides, filter_width),
            operands=epilogue.operands,
            strides=tuple(operand_strides(y.strides, filter_width) for y in epilogue.operands),
            walk=(x.shape[2:4], *walk),
            pixel_sizes=out.shape[1:4],
            tap_sizes=_tap_sizes(rows, columns, channels, tiling.k),
            pixels=pixels,
            filters=Multiple(filters, filter_width),
            terms=Multiple(terms, math.gcd(channels, 16)),
            ONE_TAP=channels % tiling.k == 0 and terms > 0,
            RESULT=TRITON_TYPES[dtype],
            STEPS=constant_steps(epilogue.steps),
            **problem.arguments(tiling, x, w),
        )

    plan.choose(Choice(name, problem.candidates(default, splits=False), fill, (out,), dtype))


def _walk(window: Window) -> tuple[Pair, Pair, Pair]:
    return (-window.padding[0], -window.padding[1]), window.stride, window.dilation


@takes_epilogue
def plan_conv(
    plan: Plan,
    x: Buffer,
    w: Buffer,
    window: Window,
    groups: int,
    tf32: bool,
    epilogue: Epilogue = NO_EPILOGUE,
    dtype: DType | None = None,
) -> Buffer:
    """Convolves (N, C, H, W) with (O, C / groups, kh, kw). For `dtype`, see `plan_matmul`."""
    dtype = dtype or x.dtype
    shape = (x.shape[0], w.shape[0], *window.positions(*x.shape[2:]))
    out = plan.empty(shape, epilogue.dtype(dtype), CHANNELS_LAST)
    epilogue = epilogue.map(lambda operand: _grouped(operand.broadcast(shape), groups))
    x, w = _images(plan, x, groups, dtype), _weights(plan, w, groups, dtype)
    _plan_convolve(plan, x, w, _grouped(out, groups), _walk(window), tf32, epilogue, dtype)
    return out


@takes_epilogue
def plan_conv_input_gradient(
    plan: Plan,
    dy: Buffer,
    w: Buffer,
    shape: Ints,
    window: Window,
    groups: int,
    tf32: bool,
    epilogue: Epilogue = NO_EPILOGUE,
    dtype: DType | None = None,
) -> Buffer:
    """The gradient for an input of this shape.

    Input pixels that are a whole number of strides apart are seen by the same taps. Each such
    phase is a dense convolution of `dy` with those taps, so no zeros are inserted or multiplied.
    """
    dtype = dtype or dy.dtype
    dx = plan.empty(shape, epilogue.dtype(dtype), CHANNELS_LAST)
    whole = [_grouped(x.broadcast(shape), groups) for x in (dx, *epilogue.operands)]
    dy = _images(plan, dy, groups, dtype)
    w = _weights(plan, w, groups, dtype).permute((0, 4, 2, 3, 1))
    for phase in itertools.product(*map(range, window.stride)):
        views, phase_taps = whole, w
        origin, dilation = [0, 0], [0, 0]
        for axis, (size, stride, padding, spacing) in enumerate(zip(*window, strict=True)):
            reach = phase[axis] + padding
            first = next((r for r in range(size) if (reach - r * spacing) % stride == 0), size)
            step = stride // math.gcd(stride, spacing)
            views = [x.slice(2 + axis, range(phase[axis], shape[2 + axis], stride)) for x in views]
            phase_taps = phase_taps.slice(2 + axis, range(first, size, step))
            origin[axis] = (reach - first * spacing) // stride
            dilation[axis] = -step * spacing // stride
        walk = (origin[0], origin[1]), (1, 1), (dilation[0], dilation[1])
        phase_epilogue = Epilogue(epilogue.steps, tuple(views[1:]))
        _plan_convolve(plan, dy, phase_taps, views[0], walk, tf32, phase_epilogue, dtype)
    return dx


def plan_conv_weight_gradient(
    plan: Plan,
    x: Buffer,
    dy: Buffer,
    window: Window,
    groups: int,
    tf32: bool,
    dtype: DType,
    stored: DType,
) -> Buffer:
    """The gradient for the weights, channels-last like those of `nn.Conv2d`.

    The operands and the result are rounded to `dtype`, and that is stored as `stored`.
    """
    filters, channels = dy.shape[1] // groups, x.shape[1] // groups
    shape = (dy.shape[1], channels, *window.size)
    x, dy = _images(plan, x, groups, dtype), _images(plan, dy, groups, dtype)
    dw = plan.empty(shape, stored, CHANNELS_LAST)
    out = _filters(dw, groups)
    if _is_depthwise(out):
        views = _by_group(x), _by_group(dy), _by_group(out, (2, 3))
        plan_depthwise_weight_gradient(plan, *views, _walk(window), dtype)
        return dw
    pixels, terms = math.prod(dy.shape[1:4]), math.prod(shape[1:])
    problem = Problem(plan.target, dtype, tf32, terms, filters, pixels, groups)
    # The sum is long, so it is split-K that fills the chip, and not small tiles.
    large = problem._replace(batches=groups * pixels // 256).default()
    default = problem.tiling(min(large.m, 64), min(large.n, 128), large.k)
    default = problem.split(default, groups * default.tiles(terms, filters) // 2)
    name = _name("convolve for weights", problem, x, window.size, window.stride)
    channel_width, filter_width = (vector_width(dtype, n) for n in (channels, filters))

    def fill(plan: Plan, tiling: Tiling) -> None:
        parts, split = (tiling.parts, *out.shape), tiling.parts > 1
        target = plan.empty(parts, float32) if split else out.broadcast(parts)
        chunk, tiles = tiling.chunk(pixels), groups * tiling.tiles(terms, filters)
        plan.launch(
            convolve_weight_gradient,
            tiling.parts * tiles,
            joining=Joining(by_rows(_PIXELS, chunk, tiles, dy=dy), chunk // tiling.k),
            x=x,
            x_strides=hint_strides(x.strides, channel_width),
            dy=dy,
            dy_strides=hint_strides(dy.strides, filter_width),
            out=target,
            out_strides=hint_strides(target.strides, channel_width),
            walk=(x.shape[2:4], *_walk(window)),
            pixel_sizes=tuple(max(n, 1) for n in dy.shape[1:4]),
            tap_sizes=_tap_sizes(*window.size, channels, tiling.m),
            groups=groups,
            pixels=pixels,
            filters=Multiple(filters, filter_width),
            terms=Multiple(terms, math.gcd(channels, tiling.m)),
            chunk=Multiple(chunk, tiling.k),
            RESULT=TRITON_TYPES[float32 if split else dtype],
            **problem.arguments(tiling, x, dy),
        )
        if split:
            plan_sum_parts(plan, target, out, dtype)

    plan.choose(Choice(name, problem.candidates(default, splits=True), fill, (out,), dtype))
    return dw
