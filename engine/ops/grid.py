"""Sampling images at points that a grid gives, from -1 to 1 across and down."""

from typing import Any

from ...kernels.dtypes import float32, int32
from ...kernels.warp import FARTHEST
from ..tensor import Tensor
from .arguments import as_choice, as_shape, check_floats, check_images, tensor_argument
from .copies import astype
from .creation import arange
from .pointwise import abs, clip, floor, mod, round_half_even, where
from .take import take_pixels
from .warp import BORDERS

_TAPS = {"nearest": range(1), "bilinear": range(2), "bicubic": range(-1, 3)}
_CUBIC = -0.75  # the slope of the cubic filter at 1


def _inside(x: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    """Positions in pixels, brought within the image unless it is padded with zeros."""
    if padding_mode == "zeros":
        return clip(x, -FARTHEST.value, FARTHEST.value)
    if padding_mode == "reflection" and size > 1:
        low, span = (0.0, size - 1.0) if align_corners else (-0.5, float(size))
        x = mod(abs(x - low), 2 * span)
        x = where(x > span, 2 * span - x, x) + low
    return where(x <= 0, 0.0, where(x >= size - 1, size - 1.0, x))


def _taps(
    points: Tensor, size: int, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """Along one side, the pixels to read, or -1, and their shares. Both gain a leading axis."""
    x = (points + 1.0) * ((size - align_corners) / 2) - (0.0 if align_corners else 0.5)
    x = _inside(x, size, "zeros" if mode == "bicubic" else padding_mode, align_corners)
    tap = arange(_TAPS[mode].start, _TAPS[mode].stop, dtype=float32, device=x.device)
    tap = tap.reshape(-1, 1, 1, 1)
    whole = round_half_even(x.detach()) if mode == "nearest" else floor(x.detach())
    places, past = whole + tap, x - whole
    distance = where(tap > 0, tap - past, past - tap)
    if mode == "bicubic":
        near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1.0
        far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * _CUBIC
        shares = where((tap == 0) | (tap == 1), near, far)
        places = _inside(places, size, padding_mode, align_corners)
    else:
        shares = 1.0 - distance * float(mode == "bilinear")
    return BORDERS["constant"](astype(places, int32), size), shares


def grid_sample(
    inp: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = False,
) -> Tensor:
    """Samples (N, C, H, W) at the points (x, y) of (N, H', W', 2) -> (N, C, H', W').

    -1 and 1 are the image's edges, or with `align_corners` the centres of its outer pixels. `mode`
    is "bilinear", "nearest" or "bicubic", and `padding_mode` "zeros", "border" or "reflection".

    >>> F.grid_sample(Tensor([[[[2.0, 4.0]]]]), Tensor([[[[0.5, 0.0]]]]), "nearest").tolist()
    [[[[4.0]]]]
    """
    op, x, grid = "grid_sample", tensor_argument(inp, grid), tensor_argument(grid, inp)
    check_floats(op, inp=x)
    check_floats(op, grid=grid)
    check_images(op, x)
    count, _, height, width = x.shape
    if grid.ndim != 4 or (len(grid), grid.shape[3]) != (count, 2):
        raise ValueError(f"{op}: the grid must have the shape ({count}, H, W, 2), got {grid.shape}")
    if not height * width:
        raise ValueError(f"{op}: the input {x.shape} has no pixel to sample")
    settings = (
        as_choice(op, "the mode", mode, _TAPS),
        as_choice(op, "padding_mode", padding_mode, ("zeros", "border", "reflection")),
        bool(align_corners),
    )
    grid = astype(grid, float32)
    w, across = _taps(grid[..., 0], width, *settings)
    h, down = (y[:, None] for y in _taps(grid[..., 1], height, *settings))
    values = take_pixels(x, h, w, (h >= 0) & (w >= 0)) * (down * across)[..., None]
    return astype(values.sum((0, 1)), x.dtype).transpose(0, 3, 1, 2)


def affine_grid(theta: Tensor, size: Any, align_corners: bool | None = False) -> Tensor:
    """The grid that (N, 2, 3) matrices make of images of `size` (N, C, H, W) -> (N, H, W, 2)."""
    theta, shape = tensor_argument(theta), as_shape("affine_grid", size)
    check_floats("affine_grid", theta=theta)
    if len(shape) != 4 or theta.shape != (shape[0], 2, 3):
        raise ValueError(
            f"affine_grid: needs theta as (N, 2, 3) and the size (N, C, H, W), "
            f"got {theta.shape} and {shape}"
        )
    y, x = (
        (arange(n, device=theta.device) * 2.0 - (n - 1)) / max(n - bool(align_corners), 1)
        for n in shape[2:]
    )
    terms = theta[:, None, None]
    grid = terms[..., 0] * x[:, None] + terms[..., 1] * y[:, None, None] + terms[..., 2]
    return astype(grid, theta.dtype)
