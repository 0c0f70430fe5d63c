"""The base of the built-in optimizers, whose whole update is one kernel."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..engine.device.base import Device
from ..engine.ops.optimizer import update
from ..engine.tensor import Tensor
from .optimizer import Group, Optimizer


class FusedOptimizer(Optimizer):
    """A subclass names its rule in kernels/optimizer.py, the rule's settings, and its state."""

    _rule: Any
    _counts_steps = False

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        # By a group's first parameter on each device: its settings as last sent, and their tensor.
        self._sent: dict[Tensor, tuple[tuple[float, ...], Tensor]] = {}
        super().__init__(params, defaults)

    def _settings(self, group: Group) -> tuple[float, ...]:
        """The group's numbers in the order that the rule reads them. Raises if one is invalid."""
        raise NotImplementedError

    def _state_names(self, group: Group) -> tuple[str, ...]:
        raise NotImplementedError

    def _check_not_negative(self, group: Group, *names: str) -> None:
        for name in names:
            if not group[name] >= 0:
                raise ValueError(
                    f"{type(self).__name__}: {name} must be 0 or more, got {group[name]}"
                )

    def _create_state(self, group: Group) -> None:
        self._settings(group)
        for p in group["params"]:
            for name in self._state_names(group):
                if name not in self._state.get(p, ()):
                    self._add_state(p, name)
            if self._counts_steps and "step" not in self._state[p]:
                self._add_state(p, "step", 0.0)

    def _updates(self, group: Group) -> None:
        settings = self._settings(group)
        names = self._state_names(group)
        by_device: dict[Device, list[Tensor]] = {}
        for p in group["params"]:
            by_device.setdefault(p.device, []).append(p)
        for params in by_device.values():
            if self._sent.get(params[0], [None])[0] != settings:
                self._create_state(group)  # momentum may just have been turned on
                self._send(params[0], settings)
            tensors = (*names, "step") if self._counts_steps else names
            members = [
                [p, *(self._state[p][n] for n in tensors)] for p in params if p.grad is not None
            ]
            if members:
                update(
                    self._rule, self._sent[params[0]][1], members, len(names), self._counts_steps
                )

    def _send(self, first: Tensor, settings: tuple[float, ...]) -> None:
        values = Tensor(settings, "float32", first.device)
        if first in self._sent:
            self._sent[first][1].set_value(values)
            values = self._sent[first][1]
        values._claim()
        self._sent[first] = settings, values
