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
from .aten.shapes import convert, expand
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
_TANH = (F.tanh, (F.mul, _CUBIC, math.sqrt(2 / math.pi)))
_REPEATED = (F.reshape, (expand, (TABLE["unsqueeze"], "x", 2), "size"), "shape")
_PATTERNS: list[tuple[Any, Callable[..., Tensor]]] = [
    ((F.mul, "weight", (convert, _UNIT, float32)), _rms_norm),
    ((F.mul, "weight", _UNIT), _rms_norm),
    (_UNIT, _rms_norm),
    ((F.mul, (F.mul, "x", 0.5), (add, _TANH, 1)), _gelu),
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


def _grouped_attention(
    repeats: list[Any], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """`repeats` has the sizes that k and then v were to be expanded to, and their final shapes."""
    wide = [expand(F.expand_dims(x, 2), size) for x, size in zip((k, v), repeats[::2], strict=True)]
    only_heads = q.ndim == 4 and all(
        y.shape == (*x.shape[:2], q.shape[1] // k.shape[1], *x.shape[2:])
        and shape == [len(x), q.shape[1], *x.shape[2:]]
        for x, y, shape in zip((k, v), wide, repeats[1::2], strict=True)
    )
    if only_heads:
        kwargs["enable_gqa"] = True
    else:
        k, v = map(F.reshape, wide, repeats[1::2])
    return F.scaled_dot_product_attention(q, k, v, *args, **kwargs)


def share_heads(steps: list[Step]) -> list[Step]:
    """Keys and values that are repeated for groups of queries can be read where they are."""
    makers = {step.result: step for step in steps if step.origin.recorded}
    for step in steps:
        if step.function is F.scaled_dot_product_attention:
            k, v = (_match(_REPEATED, x, makers, {}) for x in step.args[1:3])
            if k and v and all(x["x"].flows for x in (k, v)):
                repeats = [k["size"], k["shape"], v["size"], v["shape"]]
                step.function = _grouped_attention
                step.args = [repeats, step.args[0], k["x"], v["x"], *step.args[3:]]
    return steps
