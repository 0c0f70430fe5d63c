"""Transforms of samples. Images are NumPy arrays of (height, width, channels) or (height, width).

`order` names the fields of a sample, and is ("image",) by default. A "mask" and xyxy "boxes" or xy
"coords" move with the image. Other fields, and those past the end of `order`, pass through.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .arguments import at_least

__all__ = [
    "CenterCrop",
    "Compose",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomVerticalFlip",
    "ToMode",
    "Transform",
]

Order = Sequence[str] | None
Fields = dict[str, Callable[[np.ndarray], np.ndarray]]

_FIELDS = ("image", "mask", "boxes", "coords", "category", "image_category", "info")


class Transform:
    """A subclass defines `apply`, or `apply_batch` if it works on several samples together."""

    def apply(self, input: Any) -> Any:
        """One sample, transformed."""
        raise NotImplementedError(f"{type(self).__name__} does not define apply")

    def apply_batch(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The samples of a batch, transformed."""
        return tuple(self.apply(sample) for sample in inputs)


class _Function(Transform):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def apply(self, input: Any) -> Any:
        return self._function(input)


def as_transform(transform: Any) -> Transform:
    """A transform, from one or from a function of a sample."""
    if isinstance(transform, Transform):
        return transform
    if not callable(transform) or isinstance(transform, type):
        raise TypeError(
            f"needs a Transform or a function of a sample, got {transform!r:.60}: "
            "Compose joins several"
        )
    return _Function(transform)


class _Ordered(Transform):
    def __init__(self, order: Order) -> None:
        self.order = ("image",) if order is None else tuple(order)
        if "image" not in self.order or not set(self.order) <= set(_FIELDS):
            raise ValueError(
                f'{type(self).__name__}: order must list "image" and any of '
                f"{', '.join(_FIELDS[1:])}, got {order!r}"
            )


class _ImageTransform(_Ordered):
    def _changes(self, height: int, width: int) -> Fields:
        """What to do to each kind of field. Anything random is drawn here, once a sample."""
        raise NotImplementedError

    def apply(self, input: Any) -> Any:
        fields = list(input) if isinstance(input, tuple) else [input]
        shape = np.shape(fields[self.order.index("image")])
        if len(shape) not in (2, 3):
            raise ValueError(
                f"{type(self).__name__}: an image must be (height, width, channels) or "
                f"(height, width), got the shape {shape}"
            )
        changes = self._changes(*shape[:2])
        for i, kind in enumerate(self.order[: len(fields)]):
            if change := changes.get("coords" if kind == "boxes" else kind):
                field = np.asarray(fields[i])
                fields[i] = _moved_boxes(field, change) if kind == "boxes" else change(field)
        return getattr(input, "_make", tuple)(fields) if isinstance(input, tuple) else fields[0]


def _moved_boxes(boxes: np.ndarray, move: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    corners = move(boxes.reshape(-1, 2, 2))
    return np.sort(corners, axis=1).reshape(boxes.shape)  # a flip swaps the corners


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


class Pad(_ImageTransform):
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


class CenterCrop(_ImageTransform):
    """Cuts out the middle. `output_size` is one size or (height, width)."""

    def __init__(self, output_size: Any, order: Order = None) -> None:
        super().__init__(order)
        self._size = _pair(self, "output_size", output_size)

    def _changes(self, height: int, width: int) -> Fields:
        spare = height - self._size[0], width - self._size[1]
        if min(spare) < 0:
            raise ValueError(f"CenterCrop: cannot cut {self._size} from {(height, width)}")
        return _window(round(spare[0] / 2), round(spare[1] / 2), *self._size, 0, 0)


class RandomCrop(_ImageTransform):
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


class _RandomFlip(_ImageTransform):
    _axis: int

    def __init__(self, prob: float = 0.5, order: Order = None) -> None:
        super().__init__(order)
        if not 0 <= prob <= 1:
            raise ValueError(f"{type(self).__name__}: prob must be from 0 to 1, got {prob}")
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
    """Swaps left and right with probability `prob`."""

    _axis = 1


class RandomVerticalFlip(_RandomFlip):
    """Swaps top and bottom with probability `prob`."""

    _axis = 0


class Normalize(_ImageTransform):
    """(image - mean) / std, in float32. Each is one number, or one for each channel."""

    def __init__(self, mean: Any = 0.0, std: Any = 1.0, order: Order = None) -> None:
        super().__init__(order)
        self.mean, self.std = np.array(mean, np.float32), np.array(std, np.float32)
        if not (self.std > 0).all():
            raise ValueError(f"Normalize: std must be above 0, got {std}")

    def _changes(self, height: int, width: int) -> Fields:
        return {"image": self._normalized}

    def _normalized(self, image: np.ndarray) -> np.ndarray:
        channels = image.shape[2] if image.ndim == 3 else 1
        for values in (self.mean, self.std):
            if values.ndim == 1 and values.size not in (1, channels):
                raise ValueError(
                    f"Normalize: has {values.size} channels, and the image has the shape "
                    f"{image.shape}. Channels come last, so put ToMode after it"
                )
        return (image.astype(np.float32) - self.mean) / self.std


class ToMode(_ImageTransform):
    """Moves the channels to the front with "CHW", as layers take them, or back with "HWC"."""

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


class Compose(_Ordered):
    """Applies transforms, or functions of a sample, one after another.

    `order`, if given, holds for all of them. `shuffle_indices` lists groups of places, counted from
    1, whose transforms change places at random for each sample. With `batch_compose`, each
    transform's `apply_batch` gets the whole batch instead.
    """

    def __init__(
        self,
        transforms: Iterable[Any] = (),
        batch_compose: bool = False,
        shuffle_indices: Iterable[Sequence[int]] | None = None,
        order: Order = None,
    ) -> None:
        super().__init__(order)
        self.transforms = [as_transform(transform) for transform in transforms]
        if order is not None:
            self.transforms = [_with_order(transform, self.order) for transform in self.transforms]
        self.batch_compose = batch_compose
        self._groups = [np.array(group) - 1 for group in shuffle_indices or ()]
        if batch_compose and self._groups:
            raise ValueError("Compose: shuffle_indices cannot be used with batch_compose")
        for group in self._groups:
            if group.ndim != 1 or not set(group) <= set(range(len(self.transforms))):
                raise ValueError(
                    f"Compose: shuffle_indices must list groups of numbers from 1 to "
                    f"{len(self.transforms)}, got {shuffle_indices}"
                )

    def apply(self, input: Any) -> Any:
        places = np.arange(len(self.transforms))
        for group in self._groups:
            places[group] = np.random.permutation(places[group])
        for place in places:
            input = self.transforms[place].apply(input)
        return input

    def apply_batch(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if not self.batch_compose:
            return super().apply_batch(inputs)
        for transform in self.transforms:
            inputs = transform.apply_batch(inputs)
        return inputs


def _with_order(transform: Transform, order: tuple[str, ...]) -> Transform:
    """A copy, since the same transform may serve elsewhere with another order."""
    if not isinstance(transform, _Ordered):
        return transform
    twin = copy.copy(transform)
    twin.order = order
    if isinstance(twin, Compose):
        twin.transforms = [_with_order(inner, order) for inner in twin.transforms]
    return twin
