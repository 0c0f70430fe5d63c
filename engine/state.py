"""Fits saved values to the tensors that they are loaded into."""

import math
from collections.abc import Mapping
from typing import Any

from ..kernels.layout import Ints
from .tensor import Tensor


def _is_other_spelling(saved: Ints, own: Ints) -> bool:
    """Whether MegEngine gives this tensor the shape `saved`, or we do if it has MegEngine's."""
    if saved == (math.prod(own),):  # a norm's tensors are saved flat
        return True
    short, long = sorted((saved, own), key=len)
    if len(short) >= 3:  # a grouped convolution's weight
        return short == (long[0] * long[1], *long[2:])
    return len(short) <= 1 and [n for n in long if n != 1] == [n for n in short if n != 1]


def check_keys(whose: str, state: Any, *keys: str) -> None:
    """Raises unless `state` is a dict with these keys."""
    if missing := [key for key in keys if not isinstance(state, Mapping) or key not in state]:
        raise KeyError(f"this is not {whose} state: it lacks {', '.join(missing)}")


def fitted(key: str, value: Any, target: Tensor) -> Tensor:
    """`value` with the shape, dtype and device of `target`. An error names `key`."""
    try:
        if isinstance(value, Tensor) and value.dtype != target.dtype:
            value = value.numpy()  # only the host checks that the values fit
        tensor = Tensor(value, target.dtype, target.device)
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(f"load_state_dict: {key}: {error}") from None
    if tensor.shape == target.shape:
        return tensor
    if not _is_other_spelling(tensor.shape, target.shape):
        raise ValueError(
            f"load_state_dict: {key} needs the shape {target.shape}, got {tensor.shape}"
        )
    return tensor.reshape(target.shape)
