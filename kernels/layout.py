"""Layouts: how the elements of a tensor lie in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from .dtypes import FLOATS, DType

Ints = tuple[int, ...]

VECTOR_BYTES = 16  # the widest load of a GPU thread


class Shape(tuple[int, ...]):
    """A tuple of sizes that also offers `numpy()`, as MegEngine's shapes do."""

    __slots__ = ()

    def numpy(self) -> np.ndarray:
        return np.array(self, np.int32)


class Layout:
    """A shape, strides in elements, a dtype, and whether the first element is on 16 bytes.

    Equal layouts are one object, so the plan cache hashes and compares them by address.
    """

    __slots__ = ("__weakref__", "aligned", "dtype", "is_float", "reach", "shape", "size", "strides")
    shape: Shape
    strides: Ints
    dtype: DType
    aligned: bool
    size: int
    is_float: bool
    reach: tuple[int, int]  # the lowest offset of an element, and one past the highest

    _known: ClassVar[WeakValueDictionary[tuple[Any, ...], Layout]] = WeakValueDictionary()

    def __new__(cls, shape: Ints, strides: Ints, dtype: DType, aligned: bool = True) -> Layout:
        # Nothing steps along an axis of one element, so its stride must not tell layouts apart.
        strides = tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))
        key = (shape, strides, dtype, aligned)
        self = cls._known.get(key)
        if self is None:
            if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:  # a kernel's would wrap
                raise MemoryError(f"the shape {shape} is past a tensor's limit of 2**63 bytes")
            self = super().__new__(cls)
            self.shape, self.strides, self.dtype = Shape(shape), strides, dtype
            self.aligned, self.size, self.is_float = aligned, math.prod(shape), dtype in FLOATS
            ends = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
            low, high = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + 1
            self.reach = (low, high) if self.size else (0, 0)
            self = cls._known.setdefault(key, self)  # only now may another thread see it
        return self

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {self.strides}, {self.dtype}, aligned={self.aligned})"

    @staticmethod
    def dense(shape: Ints, dtype: DType, order: Sequence[int] | None = None) -> Layout:
        """A layout with no gaps. `order` lists the axes from slowest to fastest."""
        strides = [0] * len(shape)
        step = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return Layout(shape, tuple(strides), dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def order(self) -> Ints:
        return axis_order(self.shape, [self.strides])

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a stretch of memory, in any order of the axes."""
        return self.strides == Layout.dense(self.shape, self.dtype, self.order).strides


def axis_order(shape: Ints, operands: Iterable[Ints]) -> Ints:
    """The axes from slowest to fastest, by the first operand that steps along the most of them.

    Axes that this operand does not step along keep their places.
    """
    leader = max(operands, key=lambda strides: sum(map(bool, strides)), default=(0,) * len(shape))
    moving = iter(sorted((a for a, s in enumerate(leader) if s), key=lambda a: -abs(leader[a])))
    return tuple(next(moving) if stride else axis for axis, stride in enumerate(leader))


def merge_axes(
    shape: Ints, operands: Sequence[Ints], axes: Iterable[int]
) -> tuple[Ints, list[Ints]]:
    """Walks `axes` with as few as possible: neighbours merge where every operand allows it.

    Returns the new sizes, of which there is at least one, and each operand's strides.
    """
    sizes: list[int] = []
    columns: list[list[int]] = []
    for axis in axes:
        if shape[axis] == 1:
            continue
        column = [strides[axis] for strides in operands]
        if sizes and columns[-1] == [stride * shape[axis] for stride in column]:
            sizes[-1] *= shape[axis]
            columns[-1] = column
        else:
            sizes.append(shape[axis])
            columns.append(column)
    if not sizes:
        return (1,), [(0,) for _ in operands]
    return tuple(sizes), list(zip(*columns, strict=True))


def reshaped_strides(layout: Layout, shape: Ints) -> Ints | None:
    """The strides that show `layout` in `shape` with no copy, or None if there are none."""
    if layout.size <= 1:
        return Layout.dense(shape, layout.dtype).strides
    sizes, (old,) = merge_axes(layout.shape, [layout.strides], range(layout.ndim))
    runs = list(zip(sizes, old, strict=True))
    strides = []
    left, step = runs.pop()
    for n in reversed(shape):
        if left == 1 and runs:
            left, step = runs.pop()
        if left % n:
            return None
        strides.append(step)
        left, step = left // n, step * n
    return tuple(reversed(strides))


def broadcast_shapes(name: str, *shapes: Ints) -> Ints:
    """NumPy's broadcasting rule. `name` is the op to blame."""
    result = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(sizes) > 1:
            listed = " and ".join(map(str, shapes))
            raise ValueError(f"{name}: the shapes do not broadcast: {listed}")
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)
