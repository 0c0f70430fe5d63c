"""Stochastic gradient descent."""

from collections.abc import Iterable
from typing import Any

from ..kernels.optimizer import sgd
from .fused import FusedOptimizer
from .optimizer import Group


class SGD(FusedOptimizer):
    """g += weight_decay * p; v = momentum * v + g; p -= lr * v.

    With `nesterov`, the step is along g + momentum * v instead.

    >>> p = Parameter([1.0, 2.0, 3.0])
    >>> p.grad = F.ones(3)
    >>> _ = optim.SGD([p], lr=0.5).step()
    >>> p.tolist()
    [0.5, 1.5, 2.5]
    """

    _rule = sgd

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        if nesterov and not momentum:
            raise ValueError("SGD: nesterov=True needs a momentum")
        settings = {"momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr} | settings)

    def _settings(self, group: Group) -> tuple[float, ...]:
        return self._not_negative(group, "lr", "weight_decay", "momentum", "nesterov")

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()
