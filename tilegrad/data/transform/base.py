"""What transforms share, and `Compose`."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

Order = Sequence[str] | None
Fields = dict[str, Callable[[np.ndarray], np.ndarray]]

_POINTS = ("boxes", "coords", "keypoints", "polygons")
_UNCHANGED = ("category", "info")  # and any name that ends in one of these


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


class Ordered(Transform):
    def __init__(self, order: Order) -> None:
        self.order = ("image",) if order is None else tuple(order)
        changed = {kind for kind in self.order if not str(kind).endswith(_UNCHANGED)}
        if "image" not in changed or not changed <= {"image", "mask", *_POINTS}:
            raise ValueError(
                f'{type(self).__name__}: order must list "image" and any of '
                f"mask, {', '.join(_POINTS + _UNCHANGED)}, got {order!r}"
            )


class ImageTransform(Ordered):
    def _changes(self, height: int, width: int) -> Fields:
        """What to do to each kind of field. Anything random is drawn here, once a sample."""
        raise NotImplementedError

    def _size_of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) not in (2, 3):
            raise ValueError(
                f"{type(self).__name__}: an image must be (height, width, channels) or "
                f"(height, width), got the shape {shape}"
            )
        return shape[:2]

    def apply(self, input: Any) -> Any:
        fields = list(input) if isinstance(input, tuple) else [input]
        changes = self._changes(*self._size_of(np.shape(fields[self.order.index("image")])))
        for i, kind in enumerate(self.order[: len(fields)]):
            if change := changes.get("coords" if kind in _POINTS else kind):
                fields[i] = moved(kind, fields[i], change)
        return getattr(input, "_make", tuple)(fields) if isinstance(input, tuple) else fields[0]


def in_dtype(image: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds and clips where the dtype is one of integers."""
    if dtype.kind in "iu" and image.dtype != dtype:
        image = image.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return image.astype(dtype, copy=False)


def moved(kind: str, field: Any, move: Callable[[np.ndarray], np.ndarray]) -> Any:
    """A field after `move`, which takes it as it is, or else its points as (K, 2)."""
    if kind == "polygons":
        return [[move(np.asarray(ring)) for ring in instance] for instance in field]
    field = np.asarray(field)
    if kind == "boxes":  # all four corners, since a flip swaps them and a turn moves them apart
        corners = field.reshape(-1, 4)[:, [0, 1, 2, 1, 0, 3, 2, 3]]
        corners = move(corners.reshape(-1, 2)).reshape(-1, 4, 2)
        return np.hstack([corners.min(1), corners.max(1)]).reshape(field.shape)
    if kind == "keypoints":
        points = move(field[..., :2].reshape(-1, 2).copy()).reshape(*field.shape[:-1], 2)
        return np.concatenate([points, field[..., 2:]], -1)
    return move(field)


class Compose(Ordered):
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
    if not isinstance(transform, Ordered):
        return transform
    twin = copy.copy(transform)
    twin.order = order
    if isinstance(twin, Compose):
        twin.transforms = [_with_order(inner, order) for inner in twin.transforms]
    return twin
