"""Transforms that change an image's values."""

import math
from typing import Any

import numpy as np

from .base import Fields, ImageTransform, Order, in_dtype

_LUMA = np.array([0.114, 0.587, 0.299], np.float32)  # of blue, green and red, by ITU-R BT.601


class Normalize(ImageTransform):
    """(image - mean) / std, in float32. Each is one number, or one for each channel.

    A sample may also be a row of features, each of which counts as a channel.
    """

    def __init__(self, mean: Any = 0.0, std: Any = 1.0, order: Order = None) -> None:
        super().__init__(order)
        self.mean, self.std = np.array(mean, np.float32), np.array(std, np.float32)
        if not (self.std > 0).all():
            raise ValueError(f"Normalize: std must be above 0, got {std}")

    def _size_of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return super()._size_of(shape) if len(shape) > 1 else (1, 1)

    def _changes(self, height: int, width: int) -> Fields:
        return {"image": self._normalized}

    def _normalized(self, image: np.ndarray) -> np.ndarray:
        channels = image.shape[-1] if image.ndim in (1, 3) else 1
        for values in (self.mean, self.std):
            if values.ndim == 1 and values.size not in (1, channels):
                raise ValueError(
                    f"Normalize: has {values.size} channels, and the image has the shape "
                    f"{image.shape}. Channels come last, so put ToMode after it"
                )
        return (image.astype(np.float32) - self.mean) / self.std


def _gray(image: np.ndarray) -> np.ndarray:
    return (image @ _LUMA)[..., None] if image.shape[2:] == (3,) else image


def _turned(image: np.ndarray, turn: float) -> np.ndarray:
    """Moves the hue round the colour wheel, and keeps HSV's saturation and value."""
    if image.shape[2:] != (3,):
        return image
    value, chroma = image.max(2, keepdims=True), np.ptp(image, 2, keepdims=True)
    blue, green, red = np.dsplit(image / np.maximum(chroma, 1e-6), 3)
    sixths = np.choose(
        image.argmax(2, keepdims=True), [red - green + 4, blue - red + 2, green - blue]
    )
    phase = (sixths + 6 * turn + np.array([1, 3, 5], np.float32)) % 6
    return np.asarray(value - chroma * np.minimum(phase, 4 - phase).clip(0, 1))


_JITTERS = {
    "brightness": lambda image, factor: image * factor,
    "contrast": lambda image, factor: image * factor + _gray(image).mean() * (1 - factor),
    "saturation": lambda image, factor: image * factor + _gray(image) * (1 - factor),
    "hue": _turned,
}


class ColorJitter(ImageTransform):
    """Changes these four at random, in a random order, in a grey or BGR image from 0 to 255.

    The first three are multiplied by 1 - x to 1 + x, and the hue moves by up to `hue` of a full
    turn, which is 0.5 at most. Each may also be a range, as (least, most).
    """

    def __init__(
        self,
        brightness: Any = 0,
        contrast: Any = 0,
        saturation: Any = 0,
        hue: Any = 0,
        order: Order = None,
    ) -> None:
        super().__init__(order)
        self._ranges = []
        for name, x in zip(_JITTERS, (brightness, contrast, saturation, hue), strict=True):
            least, none, most = (-0.5, 0, 0.5) if name == "hue" else (0, 1, math.inf)
            ends = tuple(x) if np.iterable(x) else (max(none - x, least), none + x)
            if len(ends) != 2 or not least <= ends[0] <= ends[1] <= most:
                raise ValueError(
                    f"ColorJitter: {name} must be from 0 to {most}, or a range, got {x}"
                )
            if ends != (none, none):
                self._ranges.append((name, ends))

    def _changes(self, height: int, width: int) -> Fields:
        return {"image": self._jittered}

    def _jittered(self, image: np.ndarray) -> np.ndarray:
        out = image.astype(np.float32)
        for place in np.random.permutation(len(self._ranges)):
            name, ends = self._ranges[place]
            out = _JITTERS[name](out, np.random.uniform(*ends)).clip(0, 255)
        return in_dtype(out, image.dtype)
