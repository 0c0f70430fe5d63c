"""Adagrad, and Adadelta, which lets its sum of squares decay."""

from collections.abc import Iterable
from typing import Any

from ..kernels.optimizer import adadelta, adagrad
from .fused import FusedOptimizer
from .optimizer import Group


class Adagrad(FusedOptimizer):
    """g += weight_decay * p; s += g ** 2; p -= lr / (1 + t * lr_decay) * g / sqrt(s + eps).

    t counts the earlier steps. `eps` is under the root, as in MegEngine; PyTorch adds it after.
    """

    _rule, _state_keys = adagrad, ("square_avg",)
    _counts_steps = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.01,
        lr_decay: float = 0.0,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings)

    def _settings(self, group: Group) -> tuple[float, ...]:
        return self._not_negative(group, "lr", "weight_decay", "eps", "lr_decay")


class Adadelta(FusedOptimizer):
    """g += weight_decay * p; d = g * sqrt(u + eps) / sqrt(v + eps); p -= lr * d.

    v and u are moving means of g ** 2 and of d ** 2, in which `rho` weights the old value.
    """

    _rule, _state_keys = adadelta, ("square_avg", "acc_delta")
    _counts_steps = True  # the rule has no use for it, but saved states hold the count

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay})

    def _settings(self, group: Group) -> tuple[float, ...]:
        if not 0 <= group["rho"] <= 1:
            raise ValueError(f"Adadelta: rho must be from 0 to 1, got {group['rho']}")
        return *self._not_negative(group, "lr", "weight_decay", "eps"), float(1 - group["rho"])
