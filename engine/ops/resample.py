"""Interpolation and adaptive pooling, which bring an image to a given size."""

import math
from typing import Any

import numpy as np

from ...kernels import resample as kernels
from ...kernels.layout import Ints
from ...kernels.resample import Axis
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Tensor
from .arguments import as_choice, as_ints, as_pair, check_floats, check_images, tensor_argument
from .creation import arange
from .pointwise import minimum
from .pool import avg_pool2d, max_pool2d
from .reduce import mean
from .take import take
from .views import expand_dims, squeeze

_FILTERS = {
    "nearest": kernels.nearest,
    "linear": kernels.linear,
    "bilinear": kernels.linear,
    "bicubic": kernels.cubic,
}


class Resample(Op):
    filter: Any
    axes: tuple[Axis, ...]
    transposed: bool = False

    planner = kernels.plan_resample

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (apply(Resample(self.filter, self.axes, not self.transposed), dy),)


def _sizes_and_scales(sides: Ints, size: Any, scale_factor: Any) -> list[tuple[int, int, float]]:
    """For each side: its old and its new size, and the input pixels that an output pixel spans."""
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: needs either size or scale_factor")
    given = (
        np.ravel(scale_factor).tolist() if size is None else as_ints("interpolate", "size", size)
    )
    if not all(isinstance(x, int | float) and math.isfinite(x) for x in given):
        raise ValueError(f"interpolate: scale_factor must be finite numbers, got {scale_factor!r}")
    given = given * len(sides) if len(given) == 1 else given
    sizes = [math.floor(x * n) if size is None else x for x, n in zip(given, sides, strict=False)]
    if len(given) != len(sides) or min(*sizes, *sides) < 1:
        asked = f"size={size}" if scale_factor is None else f"scale_factor={scale_factor}"
        raise ValueError(f"interpolate: cannot resize the sides {sides} with {asked}")
    return [
        (old, new, 1 / x if size is None else old / new)
        for x, old, new in zip(given, sides, sizes, strict=True)
    ]


def interpolate(
    inp: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "bilinear",
    align_corners: bool | None = None,
) -> Tensor:
    """Resizes (N, C, H, W), or (N, C, L), to `size` or by `scale_factor`, as PyTorch does.

    `mode` is "nearest", "bilinear" or "bicubic", and "nearest" or "linear" for (N, C, L). With
    `align_corners`, the centres of the corner pixels stay in place, and otherwise the edges do.

    >>> F.interpolate(Tensor([[[0.0, 4.0]]]), 3, mode="linear", align_corners=True).tolist()
    [[[0.0, 2.0, 4.0]]]
    """
    x = tensor_argument(inp)
    check_floats("interpolate", inp=x)
    mode = as_choice("interpolate", "the mode", mode, _FILTERS)
    if x.ndim not in {"nearest": (3, 4), "linear": (3,)}.get(mode, (4,)):
        needs = "(N, C, L)" if mode == "linear" else "(N, C, H, W)"
        raise ValueError(f"interpolate: the mode {mode} needs the shape {needs}, got {x.shape}")
    if align_corners and mode == "nearest":
        raise ValueError("interpolate: align_corners does not apply to the mode nearest")
    axes = []
    for old, new, scale in _sizes_and_scales(x.shape[2:], size, scale_factor):
        if align_corners:
            axes.append(Axis(old, new, (old - 1) / (new - 1) if new > 1 else 0.0, 0.0))
        else:
            axes.append(Axis(old, new, scale, 0.0 if mode == "nearest" else (scale - 1) / 2))
    if x.ndim == 4:
        return apply(Resample(_FILTERS[mode], tuple(axes)), x)
    along_width = Resample(_FILTERS[mode], (Axis(1, 1, 1.0, 0.0), *axes))
    return squeeze(apply(along_width, expand_dims(x, 2)), 2)


def _sides(op: str, x: Tensor, oshp: Any) -> list[tuple[int, int]]:
    """The old and the new size of the height and the width."""
    check_floats(op, inp=x)
    check_images(op, x)
    if 0 in x.shape[2:]:
        raise ValueError(f"{op}: the input {x.shape} has no pixel to pool")
    if isinstance(oshp, tuple | list) and len(oshp) == 2:
        oshp = [old if new is None else new for old, new in zip(x.shape[2:], oshp, strict=True)]
    return list(zip(x.shape[2:], as_pair(op, "oshp", oshp), strict=True))


def adaptive_avg_pool2d(inp: Tensor, oshp: Any) -> Tensor:
    """Averages (N, C, H, W) down to (N, C, *oshp). A size of None keeps that side.

    Output i of m covers the inputs from floor(i * n / m) up to ceil((i + 1) * n / m).
    """
    x = tensor_argument(inp)
    sides = _sides("adaptive_avg_pool2d", x, oshp)
    if all(new == 1 for _, new in sides):
        return mean(x, (2, 3), True)
    if all(old % new == 0 for old, new in sides):
        return avg_pool2d(x, [old // new for old, new in sides])
    return apply(Resample(kernels.area, tuple(Axis(n, m, n / m, 0.0) for n, m in sides)), x)


def adaptive_max_pool2d(inp: Tensor, oshp: Any) -> Tensor:
    """The maxima of the windows of `adaptive_avg_pool2d`: (N, C, H, W) -> (N, C, *oshp)."""
    x = tensor_argument(inp)
    window = []
    for axis, (old, new) in enumerate(_sides("adaptive_max_pool2d", x, oshp), 2):
        window.append(max(-(-(i + 1) * old // new) - i * old // new for i in range(new)))
        if old % new:  # the windows are laid side by side, and a short one repeats its last pixel
            start = arange(0, old * new, old, device=x.device)[:, None]
            rows = start // new + arange(window[-1], device=x.device)
            rows = minimum(rows, (start + (old - 1)) // new).flatten()
            x = take(x.swapaxes(0, axis), rows).swapaxes(0, axis)
    return max_pool2d(x, window)
