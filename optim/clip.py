"""Gradient clipping."""

import math
from collections.abc import Iterable

from ..engine.ops.gradients import gradient_norm, map_gradients, with_gradients
from ..engine.ops.pointwise import minimum
from ..engine.tensor import Tensor
from ..kernels.gradients import clamped, scaled


def clip_grad_norm(tensors: Tensor | Iterable[Tensor], max_norm: float, ord: float = 2.0) -> Tensor:
    """Scales the tensors' gradients down so that their norm, as one vector, is at most `max_norm`.

    That is g *= min(1, max_norm / (norm + 1e-6)).
    Returns the norm before clipping, as a float32 tensor: nothing here waits for the device.

    >>> p = Parameter([0.0, 0.0, 0.0])
    >>> p.grad = Tensor([2.0, 3.0, 6.0])
    >>> optim.clip_grad_norm([p], 1.0).item()
    7.0
    """
    order = float(ord)
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm: max_norm must be 0 or more, got {max_norm}")
    if math.isnan(order):
        raise ValueError("clip_grad_norm: ord cannot be nan")
    owners = with_gradients("clip_grad_norm", tensors)
    norm = gradient_norm(owners, order)
    map_gradients(owners, scaled, minimum(float(max_norm) / (norm + 1e-6), 1.0))
    return norm


def clip_grad_value(tensors: Tensor | Iterable[Tensor], lower: float, upper: float) -> None:
    """Limits each element of the tensors' gradients to [lower, upper]. NaN passes through."""
    if not lower <= upper:
        raise ValueError(f"clip_grad_value: lower must not be above upper, got {lower} and {upper}")
    map_gradients(with_gradients("clip_grad_value", tensors), clamped, float(lower), float(upper))
