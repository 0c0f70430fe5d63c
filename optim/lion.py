"""Lion, which steps by the sign of a moving mean."""

from collections.abc import Iterable
from typing import Any

from ..kernels.optimizer import lion
from .fused import FusedOptimizer
from .optimizer import Group


class Lion(FusedOptimizer):
    """p -= lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * p).

    m is a moving mean of the earlier gradients, in which beta2 weights the old value.
    """

    _rule, _state_keys = lion, ("exp_avg",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _settings(self, group: Group) -> tuple[float, ...]:
        return *self._not_negative(group, "lr", "weight_decay"), *self._rates(group)
