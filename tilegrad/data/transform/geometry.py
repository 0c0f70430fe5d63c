"""Transforms that move an image's pixels."""

import math
from typing import Any

import numpy as np
from PIL import Image

from ...engine.ops.arguments import check_probability
from ..arguments import at_least
from .base import Fields, ImageTransform, Order, Transform, in_dtype

_FILTERS: dict[int | str, Image.Resampling] = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "area": Image.Resampling.BOX,
    "lanczos": Image.Resampling.LANCZOS,
}
_FILTERS.update(enumerate([*_FILTERS.values()]))  # by OpenCV's numbers, which MegEngine takes


def _shifted(coords: np.ndarray, right: int, down: int) -> np.ndarray:
    return coords + np.array([right, down], np.result_type(coords, np.int16))


def _pair(owner: Transform, name: str, size: Any) -> tuple[int, int]:
    sizes = list(size) if np.iterable(size) else [size, size]
    if len(sizes) != 2:
        raise ValueError(f"{type(owner).__name__}: {name} must be one size or two, got {size}")
    return at_least(1, owner, name, sizes[0]), at_least(1, owner, name, sizes[1])


def _sides(owner: Transform, name: str, size: Any) -> list[int]:
    sizes = list(size) if np.iterable(size) else [size] * 4
    sizes = [0, sizes[0], 0, sizes[1]] if len(sizes) == 2 else sizes
    if len(sizes) != 4:
        raise ValueError(f"{type(owner).__name__}: {name} must be 1, 2 or 4 sizes, got {size}")
    return [at_least(0, owner, name, side) for side in sizes]


def _window(top: int, left: int, height: int, width: int, fill: Any, mask_fill: Any) -> Fields:
    """Cuts out a rectangle, which may reach past the image. That is both cropping and padding."""

    def cut(image: np.ndarray, value: Any) -> np.ndarray:
        out = np.full((height, width, *image.shape[2:]), value, image.dtype)
        part = image[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
        out[max(-top, 0) :, max(-left, 0) :][: part.shape[0], : part.shape[1]] = part
        return out

    return {
        "image": lambda image: cut(image, fill),
        "mask": lambda mask: cut(mask, mask_fill),
        "coords": lambda coords: _shifted(coords, -left, -top),
    }


class Pad(ImageTransform):
    """Adds a border of `value`, which may be one number a channel.

    `size` is for all sides, or is (bottom, right), or (top, bottom, left, right).
    """

    def __init__(
        self, size: Any = 0, value: Any = 0, mask_value: Any = 0, order: Order = None
    ) -> None:
        super().__init__(order)
        self._sides, self._fills = _sides(self, "size", size), (value, mask_value)

    def _changes(self, height: int, width: int) -> Fields:
        top, bottom, left, right = self._sides
        return _window(-top, -left, top + height + bottom, left + width + right, *self._fills)


class CenterCrop(ImageTransform):
    """Cuts out the middle: (H, W, C) -> (h, w, C). `output_size` is one size or (h, w)."""

    def __init__(self, output_size: Any, order: Order = None) -> None:
        super().__init__(order)
        self._size = _pair(self, "output_size", output_size)

    def _changes(self, height: int, width: int) -> Fields:
        spare = height - self._size[0], width - self._size[1]
        if min(spare) < 0:
            raise ValueError(f"CenterCrop: cannot cut {self._size} from {(height, width)}")
        return _window(round(spare[0] / 2), round(spare[1] / 2), *self._size, 0, 0)


class RandomCrop(ImageTransform):
    """Pads as `Pad` does, and cuts out `output_size` at a random place.

    An image that is still too small is padded further, at the bottom and the right.
    """

    def __init__(
        self,
        output_size: Any,
        padding_size: Any = 0,
        padding_value: Any = 0,
        padding_maskvalue: Any = 0,
        order: Order = None,
    ) -> None:
        super().__init__(order)
        self._size = _pair(self, "output_size", output_size)
        self._sides = _sides(self, "padding_size", padding_size)
        self._fills = padding_value, padding_maskvalue

    def _changes(self, height: int, width: int) -> Fields:
        top, bottom, left, right = self._sides
        down = np.random.randint(max(top + height + bottom - self._size[0], 0) + 1)
        across = np.random.randint(max(left + width + right - self._size[1], 0) + 1)
        return _window(down - top, across - left, *self._size, *self._fills)


class Resizing(ImageTransform):
    def __init__(self, interpolation: int | str, order: Order) -> None:
        super().__init__(order)
        if interpolation not in _FILTERS:
            raise ValueError(
                f"{type(self).__name__}: interpolation must be OpenCV's number, from 0 to 4, "
                f"or nearest, bilinear, bicubic, area or lanczos, got {interpolation!r}"
            )
        self._filter = _FILTERS[interpolation]

    def _scaled(self, height: int, width: int, factor: float) -> Fields:
        size = max(round(height * factor), 1), max(round(width * factor), 1)
        return self._zoom(0, 0, (height, width), size)

    def _zoom(self, top: int, left: int, part: tuple[int, int], size: tuple[int, int]) -> Fields:
        """Brings the rectangle of the size `part` at (top, left) to `size`."""

        def resized(image: np.ndarray) -> np.ndarray:
            planes = np.atleast_3d(image[top : top + part[0], left : left + part[1]])
            planes = planes.astype(np.uint8 if image.dtype == np.uint8 else np.float32)
            images = map(Image.fromarray, planes.transpose(2, 0, 1))
            out = np.dstack([np.asarray(x.resize(size[::-1], self._filter)) for x in images])
            return in_dtype(out.reshape(size + image.shape[2:]), image.dtype)

        def nearest(mask: np.ndarray) -> np.ndarray:
            sides = zip(part, size, strict=True)
            rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sides)
            return mask[top + rows][:, left + columns]

        zoom = np.array([size[1] / part[1], size[0] / part[0]], np.float32)
        return {
            "image": resized,
            "mask": nearest,
            "coords": lambda coords: _shifted(coords, -left, -top) * zoom,
        }


class Resize(Resizing):
    """Resizes to (height, width), or so that the shorter side has the one `output_size`.

    `interpolation` is OpenCV's number, or "nearest", "bilinear", "bicubic", "area" or "lanczos".
    """

    def __init__(
        self, output_size: Any, interpolation: int | str = "bilinear", order: Order = None
    ) -> None:
        super().__init__(interpolation, order)
        self._size, self._exact = _pair(self, "output_size", output_size), np.iterable(output_size)

    def _changes(self, height: int, width: int) -> Fields:
        side, shorter = self._size[0], min(height, width)
        size = self._size if self._exact else (side * height // shorter, side * width // shorter)
        return self._zoom(0, 0, (height, width), size)


class RandomResizedCrop(Resizing):
    """Resizes a random rectangle to `output_size`, which is one size or (height, width).

    Its share of the area is drawn from `scale_range`, and its width over height from `ratio_range`.
    """

    def __init__(
        self,
        output_size: Any,
        scale_range: tuple[float, float] = (0.08, 1.0),
        ratio_range: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: int | str = "bilinear",
        order: Order = None,
    ) -> None:
        super().__init__(interpolation, order)
        for name, ends in {"scale_range": scale_range, "ratio_range": ratio_range}.items():
            if np.shape(ends) != (2,) or not 0 < ends[0] <= ends[1] < math.inf:
                raise ValueError(
                    f"RandomResizedCrop: {name} must be (least, most), above 0, got {ends}"
                )
        self._size = _pair(self, "output_size", output_size)
        self._scales, self._ratios = scale_range, ratio_range

    def _changes(self, height: int, width: int) -> Fields:
        areas = np.random.uniform(*self._scales, 10) * height * width
        ratios = np.exp(np.random.uniform(np.log(self._ratios[0]), np.log(self._ratios[1]), 10))
        for rows, columns in np.sqrt([areas / ratios, areas * ratios]).T.round().astype(int):
            if 0 < rows <= height and 0 < columns <= width:
                top, left = np.random.randint([height - rows + 1, width - columns + 1])
                return self._zoom(top, left, (rows, columns), self._size)
        # None fits a very long image, which gives its middle.
        rows = max(1, min(height, round(width / self._ratios[0])))
        columns = max(1, min(width, round(height * self._ratios[1])))
        return self._zoom((height - rows) // 2, (width - columns) // 2, (rows, columns), self._size)


class _RandomFlip(ImageTransform):
    _axis: int

    def __init__(self, prob: float = 0.5, order: Order = None) -> None:
        super().__init__(order)
        check_probability(type(self).__name__, "prob", prob)
        self.prob = prob

    def _changes(self, height: int, width: int) -> Fields:
        def flip(image: np.ndarray) -> np.ndarray:
            return np.flip(image, self._axis)

        def mirror(coords: np.ndarray) -> np.ndarray:
            out, column = coords.copy(), 1 - self._axis
            out[..., column] = (height, width)[self._axis] - coords[..., column]
            return out

        flips = np.random.random() < self.prob
        return {"image": flip, "mask": flip, "coords": mirror} if flips else {}


class RandomHorizontalFlip(_RandomFlip):
    """Swaps left and right in (H, W, C), with probability `prob`."""

    _axis = 1


class RandomVerticalFlip(_RandomFlip):
    """Swaps top and bottom in (H, W, C), with probability `prob`."""

    _axis = 0


class ToMode(ImageTransform):
    """(H, W, C) -> (C, H, W) with "CHW", as layers take images, and back again with "HWC"."""

    def __init__(self, mode: str = "CHW", order: Order = None) -> None:
        super().__init__(order)
        if mode not in ("CHW", "HWC"):
            raise ValueError(f'ToMode: the mode must be "CHW" or "HWC", got {mode!r}')
        self.mode = mode

    def _changes(self, height: int, width: int) -> Fields:
        return {"image": self._moved, "mask": lambda x: self._moved(x) if x.ndim == 3 else x}

    def _moved(self, image: np.ndarray) -> np.ndarray:
        if image.ndim == 2:
            return image[None] if self.mode == "CHW" else image[..., None]
        return np.ascontiguousarray(image.transpose((2, 0, 1) if self.mode == "CHW" else (1, 2, 0)))
