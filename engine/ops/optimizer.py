"""The optimizers' update: an `assign` to many parameters and their state, fused with its rule."""

from collections.abc import Sequence
from typing import Any

from ...kernels.optimizer import Updated, plan_update
from ...kernels.plan import Buffer, Plan
from ..dispatch import Op, apply
from ..tensor import Tensor


class Update(Op):
    """Takes the settings, `skip`, the gradients, then each parameter with its state and steps."""

    rule: Any
    count: int
    states: int
    counts_steps: bool

    @property
    def writes(self) -> Sequence[int]:  # type: ignore[override]
        return range(2 + self.count, 2 + self.count * (2 + self.states + self.counts_steps))

    def plan(
        self, plan: Plan, settings: Buffer, skip: Buffer | None, *tensors: Buffer
    ) -> tuple[()]:
        rest = iter(tensors[self.count :])
        members = []
        for gradient in tensors[: self.count]:
            parameter, state = next(rest), tuple(next(rest) for _ in range(self.states))
            if gradient.shape != parameter.shape:
                raise ValueError(
                    f"a parameter of shape {parameter.shape} "
                    f"has a gradient of shape {gradient.shape}"
                )
            if any((x.shape, x.strides) != (parameter.shape, parameter.strides) for x in state):
                raise ValueError("an optimizer's state was replaced: write to it with set_value")
            step = next(rest) if self.counts_steps else None
            members.append(Updated(parameter, gradient, state, step))
        plan_update(plan, self.rule, settings, skip, members)
        return ()


def update(
    rule: Any,
    settings: Tensor | float,
    skip: Tensor | None,
    members: Sequence[Sequence[Tensor]],
    states: int,
    counts_steps: bool,
    gradients: Sequence[Tensor] | None = None,
) -> None:
    """Each member is a parameter, then its state, then its step count.

    The gradients are the parameters' own unless they are given.
    """
    gradients = gradients or [member[0].grad for member in members]
    op = Update(rule, len(members), states, counts_steps)
    apply(op, settings, skip, *gradients, *(x for m in members for x in m))
