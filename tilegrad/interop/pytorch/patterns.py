"""Finds our fused ops where a model has written out their formulas, as those of transformers do."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ... import functional as F
from ...engine.tensor import Tensor
from ...kernels.dtypes import float32
from .aten import TABLE
from .aten.arithmetic import add, pow
from .aten.shapes import convert
from .program import Slot, Step


def _rms_norm(x: Tensor, eps: Any, weight: Any = None) -> Tensor:
    if isinstance(eps, Tensor):
        y = x * F.rsqrt(F.mean(x * x, -1, True) + eps)
    elif isinstance(weight, Tensor) and weight.shape == x.shape[-1:]:
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    else:
        y = F.rms_norm(x, x.shape[-1:], None, eps)
    return y if weight is None else y * weight


def _gelu(x: Tensor) -> Tensor:
    return F.gelu(x, "tanh")


# A pattern is a function with the patterns of its arguments, a name to bind, or a value.
_MEAN_SQUARE = (TABLE["mean"], (pow, "x", 2), [-1], True)
_UNIT = (F.mul, "x", (F.rsqrt, (add, _MEAN_SQUARE, "eps")))
_CUBIC = (add, "x", (F.mul, (pow, "x", 3), 0.044715))
_PATTERNS: list[tuple[Any, Callable[..., Tensor]]] = [
    ((F.mul, "weight", (convert, _UNIT, float32)), _rms_norm),
    ((F.mul, "weight", _UNIT), _rms_norm),
    (_UNIT, _rms_norm),
    (
        (F.mul, (F.mul, "x", 0.5), (add, (F.tanh, (F.mul, _CUBIC, math.sqrt(2 / math.pi))), 1)),
        _gelu,
    ),
]


def _match(
    pattern: Any, value: Any, makers: dict[Slot, Step], bound: dict[str, Any]
) -> dict[str, Any] | None:
    """`bound` with the pattern's further names, or None if the value is not made that way."""
    if isinstance(pattern, str):
        return bound | {pattern: value} if bound.get(pattern, value) == value else None
    if not isinstance(pattern, tuple):
        return bound if not isinstance(value, Slot) and pattern == value else None
    function, *parts = pattern
    step = makers.get(value) if isinstance(value, Slot) else None
    if not step or step.function is not function or step.kwargs or len(step.args) != len(parts):
        return None
    for args in (step.args, step.args[::-1]) if function in (add, F.mul) else (step.args,):
        found: dict[str, Any] | None = bound
        for part, arg in zip(parts, args, strict=True):
            found = None if found is None else _match(part, arg, makers, found)
        if found is not None:
            return found
    return None


def fuse_formulas(steps: list[Step]) -> list[Step]:
    """A formula's last step becomes the fused op. The others stay, in case they have other uses."""
    makers: dict[Slot, Step] = {}  # of one module's call, since a hook may come between two
    fused, origin = [], None
    for step in steps:
        if (step.origin.calls, step.origin.recorded) != origin or step.has_effect:
            makers, origin = {}, (step.origin.calls, step.origin.recorded)
        makers[step.result] = step
        for pattern, function in _PATTERNS:
            if step.dtype is not None and (bound := _match(pattern, step.result, makers, {})):
                step = replace(step, function=function, args=[], kwargs=bound)
                break
        fused.append(step)
    return fused
