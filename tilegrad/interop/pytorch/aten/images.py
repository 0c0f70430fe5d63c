"""Convolution, pooling and resizing, over one to three sides and with or without a batch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from .... import functional as F
from ....engine.ops.join import unstack
from ....engine.tensor import Tensor
from ....kernels.layout import Ints
from .shapes import along, part
from .table import TABLE, FirstOnly, maps


def _each(values: Any, sides: int) -> list[Any]:
    values = list(values) if isinstance(values, list | tuple) else [values]
    return values * sides if len(values) == 1 else values


def _planar(values: Any, sides: int, filler: int) -> list[Any]:
    """A setting for the height and the width. A signal is an image of one row."""
    return [filler, *_each(values, sides)][-2:]


def _on_images(f: Callable[[Tensor], Tensor], x: Tensor, sides: int) -> Tensor:
    """Gives `f` the axes that `x` lacks to be (N, C, H, W)."""
    added = [0] * (x.ndim == sides + 1) + [-2] * (sides == 1)
    return F.squeeze(f(F.expand_dims(x, added)), added) if added else f(x)


def _slices(x: Tensor, size: int, stride: int, dilation: int = 1) -> list[Tensor]:
    """What each tap of a window sees of the depth of (N, C, D, H, W): (N * D', C, H, W)."""
    last = x.shape[2] - dilation * (size - 1)
    taps = (part(x, 2, i * dilation, i * dilation + last, stride) for i in range(size))
    return [tap.swapaxes(1, 2).flatten(0, 1) for tap in taps]


def _as_volumes(images: Tensor, count: int) -> Tensor:
    return images.reshape(count, -1, *images.shape[1:]).swapaxes(1, 2)


@maps("conv1d", "conv2d", "conv3d")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    sides, named = weight.ndim - 2, isinstance(padding, str)
    convolve = partial(
        F.conv2d,
        stride=_planar(stride, sides, 1),
        padding=padding if named else _planar(padding, sides, 0),
        dilation=_planar(dilation, sides, 1),
        groups=groups,
    )
    if sides < 3:
        weight = weight if sides == 2 else F.expand_dims(weight, 2)
        return _on_images(partial(convolve, weight=weight, bias=bias), x, sides)
    if x.ndim == 4:
        return conv(x[None], weight, bias, stride, padding, dilation, groups)[0]
    # The taps along the depth become channels, beside each other within their groups.
    size, step, gap = weight.shape[2], _each(stride, 3)[0], _each(dilation, 3)[0]
    total = (padding == "same") * gap * (size - 1) if named else 2 * _each(padding, 3)[0]
    x = _padded(x, (total // 2, 0, 0), (total - total // 2, 0, 0), 0.0) if total else x
    images = F.stack(_slices(x, size, step, gap), 2).flatten(1, 2)
    return _as_volumes(convolve(images, weight.flatten(1, 2), bias), len(x))


@maps("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    sides = weight.ndim - 2
    settings = (stride, 1), (padding, 0), (output_padding, 0), (dilation, 1)
    window = [_planar(values, sides, filler) for values, filler in settings]

    def planes(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        step, margin, extra, gap = window
        return F.conv_transpose2d(x, weight, bias, step, margin, extra, gap, groups)

    if sides < 3:
        weight = weight if sides == 2 else F.expand_dims(weight, 2)
        return _on_images(partial(planes, weight=weight, bias=bias), x, sides)
    # Each tap along the depth makes its own images, which are added into their layers.
    step, margin, extra, gap = (_each(values, 3)[0] for values, _ in settings)
    volumes = x if x.ndim == 5 else x[None]
    count, depth, size = len(volumes), volumes.shape[2], weight.shape[2]
    taps = [planes(volumes.swapaxes(1, 2).flatten(0, 1), tap) for tap in unstack(weight, 2)]
    terms = F.concat([_as_volumes(tap, count) for tap in taps], 2)
    starts = F.arange(size, device=x.device)[:, None] * gap
    layers = starts + F.arange(depth, device=x.device) * step
    total = (depth - 1) * step + (size - 1) * gap + extra + 1
    y = F.zeros((*terms.shape[:2], total, *terms.shape[3:]), terms.dtype, x.device)
    y = part(F.index_add(y, 2, layers.flatten(), terms), 2, margin, total - margin)
    y = y if bias is None else y + bias.reshape(-1, 1, 1, 1)
    return y if x.ndim == 5 else y[0]


@maps("convolution")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = settings
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(x, weight, bias, stride, padding, dilation, groups)


def _overhang(side: int, size: int, stride: int, padding: int, ceil_mode: bool) -> int:
    """How far past the padding a last, partial window reaches. It must start within the image."""
    room = side + 2 * padding - size
    last = -(-room // stride) * stride
    return last - room if ceil_mode and last < side + padding else 0


def _padded(x: Tensor, before: Ints, after: Ints, value: float) -> Tensor:
    return F.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_value=value)


def _max_pool(x: Tensor, window: list[list[int]], dilation: list[int], ceil_mode: bool) -> Tensor:
    size, stride, padding = window
    spans = [gap * (n - 1) + 1 for n, gap in zip(size, dilation, strict=True)]
    extra = list(map(_overhang, x.shape[2:], spans, stride, padding, [ceil_mode] * 2))
    if spans == size and not any(extra):
        return F.max_pool2d(x, *window)
    x = _padded(x, tuple(padding), tuple(map(int.__add__, padding, extra)), -math.inf)
    if spans == size:
        return F.max_pool2d(x, size, stride)
    for axis, span, step, gap in zip((2, 3), spans, stride, dilation, strict=True):
        starts = F.arange(0, x.shape[axis] - span + 1, step, device=x.device)[:, None]
        x = x[along(x, axis, (starts + F.arange(0, span, gap, device=x.device)).flatten())]
    return F.max_pool2d(x, size)  # of windows that now lie side by side


def _avg_pool(
    x: Tensor, window: list[list[int]], ceil_mode: bool, with_padding: bool, divisor: int | None
) -> Tensor:
    size, stride, padding = window
    extra = tuple(map(_overhang, x.shape[2:], *window, [ceil_mode] * 2))
    if not any(extra) and divisor is None:
        mode = "average" if with_padding else "average_count_exclude_padding"
        return F.avg_pool2d(x, size, stride, padding, mode)

    def means(x: Tensor, border: float) -> Tensor:
        x = _padded(_padded(x, tuple(padding), tuple(padding), border), (0, 0), extra, 0.0)
        return F.avg_pool2d(x, size, stride)

    if divisor is not None:
        return means(x, 0.0) * (math.prod(size) / divisor)
    return means(x, 0.0) / means(F.ones((1, 1, *x.shape[2:]), x.dtype, x.device), with_padding)


def _pool(
    pool: Callable[[Tensor, list[list[int]], slice], Tensor], x: Tensor, sides: int, *window: Any
) -> Tensor:
    """Three sides are pooled as the last two and then the first. `pool` is told which."""
    size, stride, padding = window
    given = (size, 1), (stride or size, 1), (padding, 0)
    settings = [[filler, *_each(values, sides)] for values, filler in given]

    def over(sides: slice) -> Callable[[Tensor], Tensor]:
        return lambda x: pool(x, [values[sides] for values in settings], sides)

    if sides < 3:
        return _on_images(over(slice(-2, None)), x, sides)
    *batch, depth, height, width = x.shape
    planes = over(slice(-2, None))(x.reshape(-1, depth, height, width))
    columns = planes.flatten(2).mT[:, :, None]
    return over(slice(2))(columns)[:, :, 0].mT.reshape(*batch, -1, *planes.shape[2:])


def max_pool(
    sides: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    gaps = [1, *_each(dilation, sides)]

    def pool(x: Tensor, window: list[list[int]], which: slice) -> Tensor:
        return _max_pool(x, window, gaps[which], ceil_mode)

    return _pool(pool, x, sides, kernel_size, stride, padding)


def avg_pool(
    sides: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    def pool(x: Tensor, window: list[list[int]], which: slice) -> Tensor:
        divisor = divisor_override if which.stop is None else divisor_override and 1
        return _avg_pool(x, window, ceil_mode, count_include_pad, divisor)

    return _pool(pool, x, sides, kernel_size, stride, padding)


def _adaptive(pool: Callable[..., Tensor], sides: int, x: Tensor, output_size: Any) -> Tensor:
    sizes = _each(output_size, sides)
    if sides < 3:
        return _on_images(lambda x: pool(x, _planar(sizes, sides, 1)), x, sides)
    planes = pool(x.reshape(-1, *x.shape[-3:]), sizes[1:])
    return pool(planes.flatten(2)[:, None], (sizes[0], None)).reshape(*x.shape[:-3], *sizes)


def _adaptive_max_pool(sides: int, x: Tensor, output_size: Any) -> FirstOnly:
    return FirstOnly(_adaptive(F.adaptive_max_pool2d, sides, x, output_size))


@maps("max_pool2d_with_indices")
def max_pool_with_indices(
    x: Tensor, size: Any, stride: Any = (), padding: Any = 0, *settings: Any
) -> tuple[Tensor, Tensor]:
    """A pixel's rank in its image stands for it, and of equal ones the first ranks highest."""
    pixels = x.flatten(-2)
    if pixels.shape[-1] > 2**24:
        raise NotImplementedError(f"max_pool2d: cannot give indices into images of {x.shape[-2:]}")
    order = F.argsort(pixels, descending=True)
    ranks = -F.argsort(order).astype("float32").reshape(x.shape)
    best = -max_pool(2, ranks, size, stride, padding, *settings).astype("int32")
    indices = F.gather(order, -1, best.flatten(-2))
    return F.gather(pixels, -1, indices).reshape(best.shape), indices.reshape(best.shape)


for _sides in (1, 2, 3):
    TABLE[f"max_pool{_sides}d"] = partial(max_pool, _sides)
    TABLE[f"avg_pool{_sides}d"] = partial(avg_pool, _sides)
    TABLE[f"adaptive_avg_pool{_sides}d"] = partial(_adaptive, F.adaptive_avg_pool2d, _sides)
    TABLE[f"adaptive_max_pool{_sides}d"] = partial(_adaptive_max_pool, _sides)


def _resize(mode: str, x: Tensor, size: Any, align_corners: bool, factors: Any) -> Tensor:
    return F.interpolate(x, size, factors, mode, align_corners)


TABLE |= {
    "affine_grid_generator": F.affine_grid,
    "upsample_bicubic2d.vec": partial(_resize, "bicubic"),
    "upsample_bilinear2d.vec": partial(_resize, "bilinear"),
    "upsample_linear1d.vec": partial(_resize, "linear"),
}


@maps("upsample_nearest1d.vec", "upsample_nearest2d.vec")
def upsample_nearest(x: Tensor, size: Any, factors: Any) -> Tensor:
    if x.dtype.kind in "biu":
        return upsample_nearest(x.astype("float32"), size, factors).astype(x.dtype)
    return F.interpolate(x, size, factors, "nearest")


@maps("grid_sampler", "grid_sampler_2d")
def grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return F.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)
