"""Ops on the `.grad` of many tensors at once. None of them waits for the device."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ...kernels import scalar
from ...kernels.dtypes import float32
from ...kernels.gradients import plan_map, plan_norm
from ...kernels.plan import Buffer, Plan
from ..device.base import Device
from ..dispatch import Op, apply
from ..tensor import Tensor
from .arguments import tensor_list
from .copies import as_tensor
from .creation import zeros
from .join import stack


class MeasureGradients(Op):
    """Their norm as one vector. Graphs that were saved without `root` take its power."""

    order: float
    root: bool = False

    def plan(self, plan: Plan, *grads: Buffer) -> Buffer:
        norm = plan_norm(plan, grads, self.order)
        if self.root or self.order == 0 or math.isinf(self.order):
            return norm
        return plan_map(plan, scalar.pow, [self.order], [norm])[0]


class MapGradients(Op):
    """Takes the function's numbers, and then the gradients."""

    function: Any
    numbers: int

    def plan(self, plan: Plan, *inputs: Buffer) -> tuple[Buffer, ...]:
        return plan_map(plan, self.function, inputs[: self.numbers], inputs[self.numbers :])


def with_gradients(op: str, tensors: Tensor | Iterable[Tensor | None]) -> list[Tensor]:
    """Those of the tensors that have a gradient, each once."""
    listed = [tensors] if isinstance(tensors, Tensor) else [x for x in tensors if x is not None]
    return [x for x in dict.fromkeys(tensor_list(op, listed)) if x.grad is not None]


def _by_device(tensors: Iterable[Tensor]) -> dict[Device, list[Tensor]]:
    groups: dict[Device, list[Tensor]] = {}
    for x in tensors:
        groups.setdefault(x.device, []).append(x)
    return groups


def gradient_norm(tensors: Sequence[Tensor], order: float) -> Tensor:
    """The float32 norm of all the gradients as one vector, on the device of the first."""
    groups = _by_device(x for x in tensors if x.size)
    if not groups:
        return zeros(())
    parts = [apply(MeasureGradients(order, True), *(x.grad for x in xs)) for xs in groups.values()]
    if len(parts) == 1:
        return parts[0]
    together = stack([as_tensor(part, float32, parts[0].device) for part in parts])
    return apply(MeasureGradients(order or 1.0, True), together)


def map_gradients(tensors: Sequence[Tensor], function: Any, *numbers: Tensor | float) -> None:
    """Replaces each gradient with function(gradient, *numbers)."""
    for device, group in _by_device(tensors).items():
        here = [as_tensor(n, float32, device) if isinstance(n, Tensor) else n for n in numbers]
        grads = apply(MapGradients(function, len(here)), *here, *(x.grad for x in group))
        for x, grad in zip(group, grads, strict=True):
            x.grad = grad
