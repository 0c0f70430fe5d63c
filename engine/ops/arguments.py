"""Reads and checks the arguments that many ops share."""

import operator
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ...kernels.dtypes import FLOATS
from ...kernels.layout import Ints
from ...kernels.window import Pair
from ..dispatch import is_recorded, observers
from ..nested import leaves
from ..tensor import Axes, Tensor


def check_constant(data: Any) -> None:
    """Raises if making a tensor of `data` would cut off the gradient of a tensor in it."""
    if observers.tapes and isinstance(data, list | tuple) and is_recorded(*leaves(data)):
        raise TypeError(
            "no gradient would reach the tensors in this list: join them with F.stack, "
            "or detach them"
        )


def tensor_argument(x: Any, like: Any = None) -> Tensor:
    """`x` if it is a tensor, or else a tensor of its data on the device of `like`."""
    if isinstance(x, Tensor):
        return x
    check_constant(x)
    return Tensor(x, device=like.device if isinstance(like, Tensor) else None)


def tensor_list(op: str, tensors: Any) -> list[Tensor]:
    many = isinstance(tensors, Iterable) and not isinstance(tensors, Tensor)
    listed = list(tensors) if many else [tensors]
    for x in listed:
        if not isinstance(x, Tensor):
            raise TypeError(f"{op}: expected tensors, got {type(x).__name__}")
    return listed


def as_integer(op: str, what: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {what} must be an integer, got {value!r}") from None


def as_ints(op: str, what: str, values: Any) -> Ints:
    """Integers from one, or from a sequence or tensor of them."""
    values = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    try:
        return tuple(map(operator.index, values if np.iterable(values) else [values]))
    except TypeError:
        raise TypeError(f"{op}: {what} must be integers, got {values!r}") from None


def as_shape(op: str, shape: Any) -> Ints:
    sizes = as_ints(op, "a shape", shape)
    if min(sizes, default=0) < 0:
        raise ValueError(f"{op}: a size cannot be negative: {sizes}")
    return sizes


def as_pair(op: str, what: str, value: Any, least: int = 1) -> Pair:
    """(height, width) from one integer or two."""
    values = (value,) if type(value) is int else as_ints(op, what, value)
    if len(values) not in (1, 2) or min(values) < least:
        raise ValueError(
            f"{op}: {what} must be one or two integers of at least {least}, got {value}"
        )
    return values[0], values[-1]


def as_axis(op: str, axis: int, ndim: int) -> int:
    if not -ndim <= operator.index(axis) < ndim:
        raise ValueError(f"{op}: there is no axis {axis} in a tensor of {ndim} dimensions")
    return operator.index(axis) % ndim


def as_axes(op: str, axes: Axes, ndim: int) -> Ints:
    """Distinct axes in rising order. None means all."""
    if axes is None:
        return tuple(range(ndim))
    found = sorted(as_axis(op, axis, ndim) for axis in as_ints(op, "axes", axes))
    if len(set(found)) < len(found):
        raise ValueError(f"{op}: an axis is repeated in {axes}")
    return tuple(found)


def check_floats(op: str, **operands: Any) -> None:
    """Raises unless the operands that are there have one and the same float dtype."""
    dtypes = {name: x.dtype for name, x in operands.items() if x is not None}
    if len(set(dtypes.values())) > 1 or not FLOATS.issuperset(dtypes.values()):
        found = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        needs = "one float dtype" if len(dtypes) > 1 else "a float dtype"
        raise TypeError(f"{op}: needs {needs}, but {found}: convert with x.astype(dtype)")


def check_axes(op: str, what: str, x: Any, axes: str) -> None:
    """Raises unless `x` has as many axes as are named, as in "N, C"."""
    if x.ndim != axes.count(",") + 1:
        raise ValueError(f"{op}: {what} must have the shape ({axes}), got {x.shape}")


def check_images(op: str, x: Any) -> None:
    check_axes(op, "the input", x, "N, C, H, W")


def check_shape(op: str, what: str, x: Any, shape: Ints) -> None:
    """Raises if `x` is there, and has another shape."""
    if x is not None and x.shape != shape:
        raise ValueError(f"{op}: {what} must have the shape {shape}, got {x.shape}")


def check_integers(op: str, what: str, x: Any) -> None:
    if x.dtype.kind not in "iu":
        raise TypeError(f"{op}: {what} must be integers, got {x.dtype}")


def check_probability(op: str, what: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{op}: {what} must be from 0 to 1, got {value}")


def as_count(op: str, what: str, value: Any, least: int = 0) -> int:
    values = as_ints(op, what, value)
    if len(values) != 1 or values[0] < least:
        raise ValueError(f"{op}: {what} must be an integer of at least {least}, got {value}")
    return values[0]


def as_choice(op: str, what: str, value: Any, choices: Collection[str]) -> str:
    """One of `choices`, from its name in any letter case."""
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{op}: {what} must be one of {', '.join(choices)}, got {value!r}")
    return value.lower()
