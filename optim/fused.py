"""The base of the built-in optimizers, whose whole update is one kernel."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..engine.device.base import Device
from ..engine.jit.static.numbers import as_sent
from ..engine.mutation import make_state, upload_into, will_set
from ..engine.observers import observers
from ..engine.ops.copies import as_tensor
from ..engine.ops.optimizer import update
from ..engine.tensor import Tensor
from ..kernels.dtypes import bool_
from .optimizer import Group, Optimizer, found_inf

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class FusedOptimizer(Optimizer):
    """A subclass names its rule in kernels/optimizer.py, the rule's settings, and its state."""

    _rule: Any
    _state_keys: tuple[str, ...]  # their names, unless those depend on a group's settings
    _counts_steps = False

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        # By a group's first parameter on each device: its settings as last sent, and their tensor.
        self._sent: dict[Tensor, tuple[tuple[float, ...], Tensor]] = {}
        super().__init__(params, defaults)

    def _settings(self, group: Group) -> tuple[float, ...]:
        """The group's numbers as the rule reads them, the rate first. Raises if one is invalid."""
        raise NotImplementedError

    def _host_settings(self, group: Group) -> tuple[float, ...]:
        """A rate that is a tensor is left to the device, and shows here as NaN."""
        if not isinstance(lr := group["lr"], Tensor):
            return self._settings(group)
        if lr.size != 1:
            raise ValueError(f"{type(self).__name__}: lr must be one number, got {lr.shape}")
        return math.nan, *self._settings(group | {"lr": 0.0})[1:]

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return self._state_keys

    def _form(self, group: Group) -> Any:
        """What decides the launches, and so cannot change under a replay as the settings can."""
        return self._state_names(group)

    def _not_negative(self, group: Group, *names: str) -> tuple[float, ...]:
        kind = type(self).__name__
        for name in names:
            if not hasattr(value := group[name], "__float__"):
                raise TypeError(f"{kind}: {name} must be a number, got {value!r:.60}")
            if not value >= 0:
                raise ValueError(f"{kind}: {name} must be 0 or more, got {value}")
            if value > _FLOAT32_MAX:
                raise ValueError(f"{kind}: {name} is past float32's limit of {_FLOAT32_MAX:.2g}")
        return tuple(float(group[name]) for name in names)

    def _rates(self, group: Group) -> tuple[float, float]:
        """The distances of the two betas from 1."""
        kind, betas = type(self).__name__, group["betas"]
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{kind}: betas must be two numbers in [0, 1), got {betas}")
        return float(1 - betas[0]), float(1 - betas[1])

    def _create_state(self, group: Group) -> None:
        self._host_settings(group)
        for p in group["params"]:
            for name in self._state_names(group):
                if name not in self._state.get(p, ()):
                    self._add_state(p, name)
            if self._counts_steps and "step" not in self._state[p]:
                self._add_state(p, "step", 0.0)

    def _send_settings(self, group: Group) -> dict[Device, Tensor]:
        """Brings the group's numbers up to date on its devices, where the kernels read them."""
        settings = self._host_settings(group if observers.recorder is None else as_sent(group))
        firsts = {p.device: p for p in reversed(group["params"])}
        for device, first in firsts.items():
            sent, tensor = self._sent.get(first, (None, None))
            if tensor is None or tensor.device is not device:
                tensor = make_state(Tensor(settings, "float32", device))
            elif sent == settings:
                continue
            elif observers.tracer is None:
                upload_into(tensor, np.array(settings, np.float32))
            else:
                tensor.set_value(settings)
            will_set(self._sent, first)
            self._sent[first] = settings, tensor
        return {device: self._sent[first][1] for device, first in firsts.items()}

    def _follower(self, group: Group) -> tuple[Callable[[], Iterable[Any]], Callable[[], bool]]:
        def send() -> Any:
            places, lr = self._send_settings(group).values(), group["lr"]
            held = group["params"], lr if isinstance(lr, Tensor) else None, *places
            return self._form(group), *map(id, held)

        # Sending now also keeps today's numbers from being recorded as constants.
        before = send()
        firsts = [p for p in group["params"] if p in self._sent]
        return lambda: (*group.values(), *map(self._sent.get, firsts)), lambda: send() == before

    def _updates(self, group: Group) -> None:
        settings, names = self._send_settings(group), self._state_names(group)
        keys = (*names, "step") if self._counts_steps else names
        for tensor in settings.values() if isinstance(group["lr"], Tensor) else ():
            tensor[0] = group["lr"]
        needed = set(keys)
        launches: dict[tuple[Device, Tensor | None], list[list[Tensor]]] = {}
        for p in group["params"]:
            if p.grad is not None:
                if not self._state.get(p, {}).keys() >= needed:
                    self._create_state(group)  # momentum has just been turned on
                member = [p, *map(self._state[p].__getitem__, keys)] if keys else [p]
                launches.setdefault((p.device, found_inf(p)), []).append(member)
        for (device, flag), members in launches.items():
            skip = None if flag is None else as_tensor(flag, bool_, device)
            self._launch(group, settings[device], skip, members)

    def _launch(
        self, group: Group, settings: Tensor, skip: Tensor | None, members: list[list[Tensor]]
    ) -> None:
        """Updates parameters on one device. Each member is one of them, and then its state."""
        states = len(members[0]) - 1 - self._counts_steps
        update(self._rule, settings, skip, members, states, self._counts_steps)

    def _updates_unless_skipped(self, group: Group) -> None:
        if self._is_custom():
            super()._updates_unless_skipped(group)
        else:
            self._updates(group)  # the kernel reads `found_inf` itself

    def _is_custom(self) -> bool:
        return type(self)._updates is not FusedOptimizer._updates
