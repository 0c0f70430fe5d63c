"""Copies the patches that a sliding window sees, and adds them back into an image."""

from typing import Any

import triton
import triton.language as tl

from .dtypes import TRITON_TYPES, working_dtype
from .plan import Buffer, Plan, writes
from .pool import pixel_tile, pixel_tiling
from .tiles import at
from .window import CHANNELS_LAST, Pair, Window

_PATCH_ORDER = (0, 2, 3, 4, 5, 1)  # of (N, C, H', W', kh, kw): a patch's taps, then its channels


@writes("patches")
@triton.jit
def unfold(
    program: tl.tensor,
    x: tl.tuple,
    patches: tl.tuple,
    image: tl.tuple,
    positions: tl.tuple,
    window: tl.tuple,
    channels: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program per block of windows and channels, which walks their taps."""
    size, stride, padding, dilation = window
    n, i, j, c, exists = pixel_tile(program, positions, channels, PIXELS, CHANNELS)
    for r in range(size[0]):
        for s in range(size[1]):
            h = i * stride[0] - padding[0] + r * dilation[0]
            w = j * stride[1] - padding[1] + s * dilation[1]
            inside = exists & ((h >= 0) & (h < image[1]) & (w >= 0) & (w < image[2]))
            value = tl.load(at(x, (n, h, w, c)), inside, other=0)
            tl.store(at(patches, (n, i, j, r, s, c)), value, exists)


@triton.jit
def window_at(place: tl.tensor, stride: tl.tensor, count: tl.tensor) -> tl.tuple:
    """The window that starts at this place of a padded axis, and whether there is one."""
    number = place // stride
    return number, (place >= 0) & (number * stride == place) & (number < count)


@writes("x")
@triton.jit
def fold(
    program: tl.tensor,
    x: tl.tuple,
    patches: tl.tuple,
    image: tl.tuple,
    positions: tl.tuple,
    window: tl.tuple,
    channels: tl.tensor,
    WORKING: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One program per block of pixels and channels, which gather, so overlaps need no atomics."""
    size, stride, padding, dilation = window
    n, h, w, c, exists = pixel_tile(program, image, channels, PIXELS, CHANNELS)
    total = tl.zeros((PIXELS, CHANNELS), WORKING)
    for r in range(size[0]):
        i, in_column = window_at(h + padding[0] - r * dilation[0], stride[0], positions[1])
        for s in range(size[1]):
            j, in_row = window_at(w + padding[1] - s * dilation[1], stride[1], positions[2])
            place = at(patches, (n, i, j, r, s, c))
            total += tl.load(place, exists & (in_column & in_row), other=0).to(WORKING)
    tl.store(at(x, (n, h, w, c)), total, exists)


def _launch(
    plan: Plan, kernel: Any, x: Buffer, patches: Buffer, window: Window, **more: Any
) -> None:
    x, patches = x.permute(CHANNELS_LAST), patches.permute(_PATCH_ORDER)
    corners = patches.permute((0, 1, 2, 5))
    programs, args = pixel_tiling(corners if kernel is unfold else x, x=x, patches=patches)
    args |= {"image": x.shape[:3], "positions": patches.shape[:3], "window": tuple(window)}
    plan.launch(kernel, programs, **args, **more)


def plan_unfold(plan: Plan, x: Buffer, window: Window) -> Buffer:
    """(N, C, H, W) -> (N, C, H', W', kh, kw)."""
    shape = (*x.shape[:2], *window.positions(*x.shape[2:]), *window.size)
    patches = plan.empty(shape, x.dtype, _PATCH_ORDER)
    _launch(plan, unfold, x, patches, window)
    return patches


def plan_fold(plan: Plan, patches: Buffer, window: Window, size: Pair) -> Buffer:
    """The transpose of `plan_unfold`, for images of this size."""
    x = plan.empty((*patches.shape[:2], *size), patches.dtype, CHANNELS_LAST)
    _launch(plan, fold, x, patches, window, WORKING=TRITON_TYPES[working_dtype(x.dtype)])
    return x
