"""RMSprop."""

from collections.abc import Iterable
from typing import Any

from ..engine.ops.optimizer import update
from ..engine.tensor import Tensor
from ..kernels.optimizer import centered_rmsprop, rmsprop
from .fused import FusedOptimizer
from .optimizer import Group


class RMSprop(FusedOptimizer):
    """g += weight_decay * p; b = momentum * b + g / (sqrt(v) + eps); p -= lr * b.

    v is a moving mean of g ** 2, in which `alpha` weights the old value. With `centered`, the
    square of such a mean of g is taken off it.
    """

    _counts_steps = True  # the rule has no use for it, but PyTorch's saved states hold the count

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        settings = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"momentum": momentum, "centered": centered})

    def _settings(self, group: Group) -> tuple[float, ...]:
        if not 0 <= group["alpha"] <= 1:
            raise ValueError(f"RMSprop: alpha must be from 0 to 1, got {group['alpha']}")
        numbers = self._not_negative(group, "lr", "weight_decay", "eps", "momentum")
        return *numbers, float(1 - group["alpha"])

    def _state_names(self, group: Group) -> tuple[str, ...]:
        optional = {"grad_avg": group["centered"], "momentum_buffer": group["momentum"]}
        return "square_avg", *(name for name, wanted in optional.items() if wanted)

    def _launch(
        self, group: Group, settings: Tensor, skip: Tensor | None, members: list[list[Tensor]]
    ) -> None:
        rule = centered_rmsprop if group["centered"] else rmsprop
        update(rule, settings, skip, members, len(self._state_names(group)), self._counts_steps)
