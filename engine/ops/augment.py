"""Crops and flips of a batch on the device, with another draw for each image."""

from typing import Any

from ..tensor import Tensor
from .arguments import (
    as_axis,
    as_pair,
    check_images,
    check_integers,
    check_probability,
    tensor_argument,
)
from .arrange import flip
from .creation import arange
from .pointwise import where
from .random import Draw, DrawIntegers, global_rng
from .take import take_pixels


def crop(inp: Tensor, top: Any, left: Any, size: Any) -> Tensor:
    """A window of `size` from each image: (N, C, H, W) -> (N, C, *size), of any dtype.

    `top` and `left` are integers, one for all images or (N,). Beyond the image there are zeros.

    >>> F.crop(Tensor([[[[1.0, 2.0, 3.0]]]]), 0, 1, (1, 3)).tolist()
    [[[[2.0, 3.0, 0.0]]]]
    """
    x, size = tensor_argument(inp), as_pair("crop", "size", size)
    check_images("crop", x)
    count, _, height, width = x.shape
    places = []
    for name, start, length in zip(("top", "left"), (top, left), size, strict=True):
        start = tensor_argument(start, x)
        check_integers("crop", name, start)
        if start.shape not in ((), (count,)):
            raise ValueError(f"crop: {name} must be one integer or {count}, got {start.shape}")
        places.append(start.reshape(start.size, 1) + arange(length, device=x.device))
    h, w = places[0][:, :, None], places[1][:, None]
    inside = (h >= 0) & (h < height) & (w >= 0) & (w < width)
    return take_pixels(x, h, w, inside).transpose(0, 3, 1, 2)


def random_crop(inp: Tensor, size: Any, padding: Any = 0) -> Tensor:
    """A `crop` at a random place in each image, as if that had `padding` zeros on all sides.

    It takes (N, C, H, W) and gives (N, C, *size).
    """
    x, size = tensor_argument(inp), as_pair("random_crop", "size", size)
    check_images("random_crop", x)
    margins, starts = as_pair("random_crop", "padding", padding, least=0), []
    for side, length, margin in zip(x.shape[2:], size, margins, strict=True):
        choices = side + 2 * margin - length + 1
        if choices < 1:
            raise ValueError(f"random_crop: {size} does not fit {x.shape} with padding {padding}")
        starts.append(global_rng._draw(DrawIntegers((len(x),)), -margin, choices, device=x.device))
    return crop(x, starts[0], starts[1], size)


def random_flip(inp: Tensor, prob: float = 0.5, axis: int = -1) -> Tensor:
    """Reverses an axis of each sample of (N, ...) with this probability: by default, the width."""
    x = tensor_argument(inp)
    check_probability("random_flip", "prob", prob)
    if not as_axis("random_flip", axis, x.ndim):
        raise ValueError(f"random_flip: axis {axis} of the shape {x.shape} is that of the samples")
    shape = (len(x),) + (1,) * (x.ndim - 1)
    chances = global_rng._draw(Draw(shape, False), 0.0, 1.0, device=x.device)
    return where(chances < prob, flip(x, axis), x)
