"""Checks of the arguments that data sets, samplers and loaders share."""

import numbers
from collections.abc import Sequence
from typing import Any


def at_least(least: int, owner: object, name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(
            f"{type(owner).__name__}: {name} must be an integer of at least {least}, got {value!r}"
        )
    return int(value)


def common_length(owner: object, arrays: Sequence[Any]) -> int:
    lengths = [len(array) for array in arrays]
    if len(set(lengths)) != 1:
        raise ValueError(
            f"{type(owner).__name__}: needs one or more arrays of one length, got lengths {lengths}"
        )
    return lengths[0]
