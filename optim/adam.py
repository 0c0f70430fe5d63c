"""Adam, with either kind of weight decay."""

from collections.abc import Iterable
from typing import Any

from ..kernels.optimizer import adam
from .fused import FusedOptimizer
from .optimizer import Group


class Adam(FusedOptimizer):
    """p -= lr * m / (sqrt(v) + eps), where m and v are unbiased moving means of g and g ** 2.

    The weight decay is added to the gradient: g += weight_decay * p.
    """

    _rule, _state_keys = adam, ("exp_avg", "exp_avg_sq")
    _counts_steps = True
    _decoupled = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings)

    def _settings(self, group: Group) -> tuple[float, ...]:
        lr, eps, decay = self._not_negative(group, "lr", "eps", "weight_decay")
        decays = (0.0, decay) if self._decoupled else (decay, 0.0)
        return lr, *decays, eps, *self._rates(group)


class AdamW(Adam):
    """Adam, with the weight decay applied to the weights: p -= lr * weight_decay * p."""

    _decoupled = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
