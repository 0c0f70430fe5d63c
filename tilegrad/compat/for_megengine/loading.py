"""MegEngine's `data` package: the loader, `Infinite`, and the transforms that tilegrad lacks."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import Tensor, data
from ...data.transform import ColorJitter, Transform
from ...data.transform.base import Fields, ImageTransform, Order, Ordered, in_dtype, moved
from ...data.transform.geometry import Resizing
from ...engine.nested import map_leaves
from ...engine.ops.arguments import as_choice
from ..mirror import defined_in


class DataLoader(data.DataLoader):
    """tilegrad's. With `preload`, the arrays of a batch come as tensors."""

    def __init__(self, *args: Any, preload: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.preload = preload

    def __iter__(self) -> Iterator[Any]:
        def uploaded(x: Any) -> Any:
            return Tensor(x) if isinstance(x, np.ndarray) else x

        batches = super().__iter__()
        return (map_leaves(uploaded, batch) for batch in batches) if self.preload else batches


class Infinite(data.Infinite):
    """tilegrad's, which also takes `next` and `len`, and shows its sampler's attributes."""

    @functools.cached_property
    def _batches(self) -> Iterator[list[int]]:
        return iter(self)

    def __next__(self) -> list[int]:
        return next(self._batches)

    def __len__(self) -> int:
        return sys.maxsize

    def __getattr__(self, name: str) -> Any:
        if name == "sampler" or name.startswith("__"):  # which copying asks for before it is set
            raise AttributeError(name)
        return getattr(self.sampler, name)


class PseudoTransform(Transform):
    """Leaves a sample as it is."""

    def apply(self, input: Any) -> Any:
        return input


class VisionTransform(Ordered):
    """A subclass defines `_apply_image`, `_apply_coords` and so on, for the fields in `order`."""

    def __init__(self, order: Order = None) -> None:
        self.order = ("image",) if order is None else tuple(order)

    def _get_apply(self, key: str) -> Any:
        return getattr(self, f"_apply_{key}", None)

    def _get_image(self, input: Any) -> Any:
        return input[self.order.index("image")] if isinstance(input, tuple) else input

    def apply(self, input: Any) -> Any:
        fields = list(input) if isinstance(input, tuple) else [input]
        for i, kind in enumerate(self.order[: len(fields)]):
            if change := self._get_apply(kind):
                fields[i] = change(fields[i])
        return tuple(fields) if len(fields) > 1 else fields[0]

    def _apply_image(self, image: np.ndarray) -> np.ndarray:
        raise NotImplementedError(f"{type(self).__name__} does not define _apply_image")

    def _apply_mask(self, mask: np.ndarray) -> np.ndarray:
        raise NotImplementedError(f"{type(self).__name__} does not define _apply_mask")

    def _apply_coords(self, coords: np.ndarray) -> np.ndarray:
        raise NotImplementedError(f"{type(self).__name__} does not define _apply_coords")

    def _apply_boxes(self, boxes: Any) -> Any:
        return moved("boxes", boxes, self._apply_coords)

    def _apply_keypoints(self, keypoints: Any) -> Any:
        return moved("keypoints", keypoints, self._apply_coords)

    def _apply_polygons(self, polygons: Any) -> Any:
        return moved("polygons", polygons, self._apply_coords)


class ShortestEdgeResize(Resizing):
    """Draws the shorter side from `min_size`, and keeps the longer within `max_size`."""

    def __init__(
        self,
        min_size: Any,
        max_size: int,
        sample_style: str = "range",
        interpolation: int | str = "bilinear",
        order: Order = None,
    ) -> None:
        super().__init__(interpolation, order)
        style = as_choice("ShortestEdgeResize", "sample_style", sample_style, ("range", "choice"))
        sizes = np.ravel(min_size)
        self._sizes = sizes if style == "choice" else np.arange(sizes[0], sizes[-1] + 1)
        self.max_size = max_size

    def _changes(self, height: int, width: int) -> Fields:
        zoom = np.random.choice(self._sizes) / min(height, width)
        return self._scaled(height, width, min(zoom, self.max_size / max(height, width)))


class RandomResize(Resizing):
    """Resizes by a factor that is drawn from `scale_range`."""

    def __init__(
        self, scale_range: Any, interpolation: int | str = "bilinear", order: Order = None
    ) -> None:
        super().__init__(interpolation, order)
        self.scale_range = scale_range

    def _changes(self, height: int, width: int) -> Fields:
        return self._scaled(height, width, np.random.uniform(*self.scale_range))


class _Noise(VisionTransform):
    def _noise(self, shape: tuple[int, ...]) -> np.ndarray:
        """For an image from 0 to 1."""
        raise NotImplementedError

    def _apply_image(self, image: np.ndarray) -> np.ndarray:
        return in_dtype((image + 255 * self._noise(image.shape)).clip(0, 255), image.dtype)

    def _get_apply(self, key: str) -> Any:
        return self._apply_image if key == "image" else None


class GaussianNoise(_Noise):
    """Adds normal noise, in units of 255."""

    def __init__(self, mean: Any = 0.0, std: Any = 1.0, order: Order = None) -> None:
        super().__init__(order)
        self.mean, self.std = mean, std

    def _noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.random.normal(self.mean, self.std, shape)


class Lighting(_Noise):
    """AlexNet's change of colour, along the principal components of ImageNet's BGR pixels."""

    _VALUES = 0.2175, 0.0188, 0.0045
    _VECTORS = (-0.5836, -0.6948, 0.4203), (-0.5808, -0.0045, -0.814), (-0.5675, 0.7192, 0.4009)

    def __init__(self, scale: float, order: Order = None) -> None:
        super().__init__(order)
        self.scale = scale

    def _noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.dot(self._VECTORS, np.random.normal(0, self.scale, 3) * self._VALUES)


@functools.cache
def transform(name: str, base: Any) -> Any:
    """tilegrad's transforms have no `_apply_image` and its kin, so a subclass's would never run."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if hooks := [x for x in dir(self) if x.startswith("_apply_")]:
            raise NotImplementedError(
                f"{type(self).__name__}.{hooks[0]} is not supported by tilegrad in a subclass of "
                f"{name}: subclass VisionTransform, or define apply"
            )
        base.__init__(self, *args, **kwargs)

    if not issubclass(base, ImageTransform):
        return base
    members = {"__module__": "megengine.data.transform", "__doc__": base.__doc__}
    return type(name, (base,), members | {"__init__": functools.wraps(base.__init__)(__init__)})


def _jitter(what: str) -> type:
    def __init__(self: Any, value: float, order: Order = None) -> None:
        ColorJitter.__init__(self, order=order, **{what: value})

    members = {"__module__": "megengine.data.transform", "__doc__": f"`ColorJitter` of the {what}."}
    return type(f"{what.title()}Transform", (ColorJitter,), members | {"__init__": __init__})


_OWN: list[Any] = [x for x in defined_in(__name__).values() if isinstance(x, type)]
_OWN += map(_jitter, ("brightness", "contrast", "saturation", "hue"))
TRANSFORMS = {x.__name__: transform(x.__name__, x) for x in _OWN if issubclass(x, Transform)}
