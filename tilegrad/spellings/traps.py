"""Calls that mean one thing here and another in PyTorch. They warn, and keep their meaning."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import nn
from ..engine.caller import warn_user
from ..engine.tensor import Tensor
from .tools import Function, wrap_function

Advice = Callable[..., str | None]  # takes a call's arguments, and says what is wrong with them


def _warning(advise: Advice, f: Function) -> Function:
    @functools.wraps(f)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = f(*args, **kwargs)
        if advice := advise(*args, **kwargs):
            warn_user(advice)
        return result

    return checked


def _axis_for_descending(name: str, before: str) -> Advice:
    def advise(*args: Any, **kwargs: Any) -> str | None:
        given = args[before.count(",") + 1 :][:1]
        if not given or isinstance(given[0], bool) or not isinstance(given[0], int | np.integer):
            return None
        return (
            f"{name}: {given[0]} is taken for `descending`, and not for the axis as in PyTorch. "
            f"Write F.{name}({before}, axis={given[0]}), or descending={bool(given[0])}"
        )

    return advise


def _no_swap(x: Tensor, *axes: Any) -> str | None:
    if x.ndim != 2 or len(axes) != 2 or axes[0] % 2:
        return None
    return (
        f"transpose{axes} gives the new order of all axes, and so swaps nothing. "
        f"To swap two as PyTorch does, write x.swapaxes{axes}"
    )


def _no_probability(layer: Any, *args: Any, **kwargs: Any) -> str | None:
    if args or "drop_prob" in kwargs:
        return None
    return "Dropout() drops nothing. Write Dropout(0.5) for PyTorch's default, or Dropout(0.0)"


def _string_for_name(layer: Any, *args: Any, **kwargs: Any) -> str | None:
    if args[:1] != ("tanh",):
        return None
    return 'GELU("tanh") only names the layer. Write GELU(approximate="tanh")'


def _no_axis(inp: Any, ord: Any = None, axis: Any = None, eps: Any = None) -> str | None:
    if axis is not None or (ndim := np.ndim(inp)) < 2:
        return None
    return (
        "normalize with no axis divides by the norm of the whole tensor, and not of each row as in "
        f"PyTorch. Write F.normalize(x, axis=1), or axis={tuple(range(ndim))} for the whole"
    )


def install() -> None:
    for name, before in {"argsort": "x", "sort": "x", "topk": "x, k"}.items():
        wrap_function(name, functools.partial(_warning, _axis_for_descending(name, before)))
    wrap_function("normalize", functools.partial(_warning, _no_axis))
    for owner, name, advise in (
        (Tensor, "transpose", _no_swap),
        (nn.Dropout, "__init__", _no_probability),
        (nn.GELU, "__init__", _string_for_name),
    ):
        setattr(owner, name, _warning(advise, getattr(owner, name)))
