"""`Optimizer`: parameter groups and their state."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain, filterfalse
from typing import Any, Self

import numpy as np

from ..engine.autodiff.tape import paused
from ..engine.caller import warn_user
from ..engine.dispatch import observers
from ..engine.mutation import get_attribute, make_state, set_attribute, version, will_set
from ..engine.ops.copies import as_tensor, astype
from ..engine.ops.creation import zeros_like
from ..engine.ops.pointwise import where
from ..engine.state import check_keys, fitted
from ..engine.tensor import Parameter, Tensor, is_attached, note_attached
from ..kernels.dtypes import FLOATS, bool_

Group = dict[str, Any]

_PYTORCH_ONLY = ("amsgrad", "dampening", "maximize")  # settings that change its updates


# A loss scaler and an optimizer know nothing of each other, so `found_inf` rides on the parameters,
# as `.grad` does. It is a bool on the device, set if the step must be skipped, and lasts until
# `step` or `clear_grad`.
found_inf: Callable[[Tensor], Tensor | None] = partial(get_attribute, "_found_inf")


def set_found_inf(tensors: Iterable[Tensor], flag: Tensor | None) -> None:
    is_recorded = observers.recorder is not None
    for x in tensors:
        if is_recorded or getattr(x, "_found_inf", None) is not flag:  # without a scaler, never
            set_attribute("_found_inf", x, flag)


class Optimizer:
    """Updates parameters from their `.grad`.

    `params` lists parameters, or groups: dicts with "params" and any settings of their own. A write
    to `param_groups[i]["lr"]` takes effect on the next step. That may also be a tensor of one
    element, which a static trace can compute on the device.

    A subclass defines `_updates(group)`. If it needs state, `_create_state(group)` calls
    `_add_state(param, name)`, and the state is then `self._state[param][name]`.
    """

    def __init__(
        self, params: Iterable[Parameter] | Iterable[Group], defaults: Mapping[str, Any]
    ) -> None:
        self._defaults = dict(defaults)
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self.param_groups: list[Group] = []
        listed = self._listed(params)
        if not listed:
            raise ValueError(f"{type(self).__name__}: there are no parameters to optimize")
        for group in listed if isinstance(listed[0], dict) else [{"params": listed}]:
            self.add_param_group(group)

    def _listed(self, params: Any) -> list[Any]:
        name = type(self).__name__
        if isinstance(params, set | frozenset):
            raise TypeError(f"{name}: a set has no order to number saved state by: pass a list")
        if not isinstance(params, Iterable):
            got = type(params).__name__
            raise TypeError(f"{name}: needs parameters, as model.parameters() gives, got {got}")
        return [params] if isinstance(params, Tensor | dict) else list(params)

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters. Settings that the group does not give are the optimizer's."""
        name = type(self).__name__
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError(f'{name}: a parameter group is a dict with the key "params"')
        params = self._listed(param_group["params"])
        seen = {id(p) for p in self._parameters()}
        for p in params:
            if not isinstance(p, Parameter):
                raise TypeError(f"{name}: can only optimize Parameters, got {type(p).__name__}")
            if p.dtype not in FLOATS:
                raise TypeError(f"{name}: can only optimize floats, got {p.dtype}")
            if id(p) in seen:
                raise ValueError(f"{name}: a parameter of shape {p.shape} is listed twice")
            seen.add(id(p))
        group = {**self._defaults, **param_group, "params": params}
        self._create_state(group)
        self.param_groups.append(group)

    def _parameters(self) -> list[Parameter]:
        return [p for group in self.param_groups for p in group["params"]]

    def _create_state(self, group: Group) -> None:
        """Adds the state that the group's parameters need."""

    def _add_state(self, param: Parameter, name: str, initializer: Any = None) -> None:
        """float32 state: zeros with the parameter's strides, unless a value is given."""
        if initializer is None:
            state = astype(zeros_like(param), "float32")
        else:
            state = Tensor(initializer, "float32", param.device)
        will_set(self._state, param)
        will_set(self._state.setdefault(param, {}), name)
        self._state[param][name] = make_state(state)
        version.bump()

    def _add_guards(self, guards: Any, name: str) -> None:
        """Tells a static trace what it depends on."""
        for i, group in enumerate(self.param_groups):
            label = f"{name}.param_groups[{i}]"
            guards.reach(group["params"], f"{label}['params']")
            guards.settings(group, label, *self._follower(group), self._is_custom())
        guards.probe([f"{name}.param_groups"], lambda: self.param_groups)
        guards.weights(self._parameters())
        guards.probe(
            [f"the state of {name}"],
            lambda: chain.from_iterable(map(dict.values, self._state.values())),
            versioned=not self._is_custom(),
        )
        for key in vars(self).keys() - {"_defaults", "_state", "param_groups", "_sent"}:
            guards.reach(*guards.attributes(self, [key], name), f"{name}.{key}")
        guards.reach(type(self)._updates, name)
        guards.reach(type(self).step, name)

    def _follower(self, group: Group) -> tuple[Callable[[], Iterable[Any]], Callable[[], bool]]:
        """What to watch of a group, and what brings the device up to date with it, if it can."""
        return group.values, lambda: True

    def _is_custom(self) -> bool:
        """Whether Python that is not ours computes with the settings and the state."""
        return True

    def _updates(self, group: Group) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define _updates")

    def _updates_unless_skipped(self, group: Group) -> None:
        """Only the device knows `found_inf`, so the update is made and then undone."""
        before = [
            (skip, p, p.detach(), {name: x.detach() for name, x in self._state.get(p, {}).items()})
            for p in group["params"]
            if (skip := found_inf(p)) is not None
        ]
        self._updates(group)
        for flag, p, old, old_state in before:
            skip = as_tensor(flag, bool_, p.device)
            p.set_value(where(skip, old, p))
            for name, x in self._state.get(p, {}).items():
                x.set_value(where(skip, old_state.get(name, 0.0), x))

    def _warn_of_unattached(self, parameters: list[Parameter]) -> None:
        strays = [p for p in filterfalse(is_attached, parameters) if p.requires_grad]
        for p in strays:
            note_attached(p)  # either its gradients are set by hand, or once is enough
        if names := [p.name or f"of shape {p.shape}" for p in strays if p.grad is None]:
            others = f", and the same holds for {len(names) - 1} more" * (len(names) > 1)
            warn_user(
                f"{type(self).__name__}: the parameter {names[0]} is never trained, since no "
                f"GradManager has attached it{others}: write gm.attach(p), or set "
                "p.requires_grad = False"
            )

    def step(self) -> Self:
        """Updates each parameter that has a gradient and is not frozen."""
        if observers.recorder is not None:
            observers.recorder.watch(self)
        self._warn_of_unattached(parameters := self._parameters())
        with paused(observers.tapes):
            for group in self.param_groups:
                frozen = [(p, p.grad) for p in group["params"] if not p.requires_grad]
                for p, _ in frozen:
                    p.grad = None
                try:
                    self._updates_unless_skipped(group)
                finally:
                    for p, grad in frozen:
                        p.grad = grad
        set_found_inf(parameters, None)
        return self

    def clear_grad(self) -> Self:
        """Sets every gradient to None."""
        for p in self._parameters():
            p.grad = None
        set_found_inf(self._parameters(), None)
        return self

    def state_dict(self) -> dict[str, Any]:
        """The settings and the state. Parameters are numbered in the order of the groups."""
        numbers = {id(p): i for i, p in enumerate(self._parameters())}
        groups = [{**g, "params": [numbers[id(p)] for p in g["params"]]} for g in self.param_groups]
        state = {
            numbers[id(p)]: {name: value.numpy() for name, value in values.items()}
            for p, values in self._state.items()
        }
        return {"param_groups": copy.deepcopy(groups), "state": state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave. Nothing changes if this raises."""
        check_keys("an optimizer's", state, "param_groups", "state")
        saved_groups = state["param_groups"]
        sizes = [len(group["params"]) for group in saved_groups]
        own_sizes = [len(group["params"]) for group in self.param_groups]
        if sizes != own_sizes:
            raise ValueError(
                f"load_state_dict: the groups hold {own_sizes} parameters, the saved ones {sizes}"
            )
        self._check_settings(saved_groups)
        numbers = [number for group in saved_groups for number in group["params"]]
        if strays := [key for key in state["state"] if key not in numbers]:
            raise KeyError(f"load_state_dict: the state of {strays[0]!r} is no listed parameter's")
        pairs = zip(self.param_groups, saved_groups, strict=True)
        groups = [{**own, **copy.deepcopy(saved), "params": own["params"]} for own, saved in pairs]
        # The saved settings may call for other state, such as a momentum that was 0 until now.
        staged = copy.copy(self)
        staged._state = {}
        for group in groups:
            staged._create_state(group)
        for number, p in zip(numbers, self._parameters(), strict=True):
            staged._load_state(p, number, state["state"].get(number, {}))
        for owner, values in staged._state.items():
            for name, kept in self._state.get(owner, {}).items():
                if name in values and kept.shape == values[name].shape:
                    kept.set_value(values[name])  # state keeps its address
                    values[name] = kept
        self._state = staged._state
        version.bump()
        for own, group in zip(self.param_groups, groups, strict=True):
            if isinstance(lr := own.get("lr"), Tensor):  # which its owner goes on writing to
                lr[...], group["lr"] = group["lr"], lr
            own.update(group)

    def _check_settings(self, saved_groups: Iterable[Group]) -> None:
        """Raises if these groups are of another kind of optimizer."""
        name = type(self).__name__
        for group in saved_groups:
            # MegEngine keeps `nesterov` outside its groups.
            if missing := sorted(self._defaults.keys() - group.keys() - {"nesterov"}):
                raise KeyError(
                    f"load_state_dict: this is not {name}'s state: it lacks {', '.join(missing)}"
                )
            for key in _PYTORCH_ONLY:
                if group.get(key) and key not in self._defaults:
                    raise ValueError(f"load_state_dict: {name} cannot follow {key}={group[key]}")

    def _load_state(self, param: Parameter, number: int, saved: Mapping[str, Any]) -> None:
        if param not in self._state:  # an optimizer may make its state at its first step
            for name, value in saved.items():
                self._add_state(param, name, None if np.shape(value) == param.shape else value)
        own = self._state.get(param, {})
        if saved and set(saved) != set(own):
            raise KeyError(
                f"load_state_dict: parameter {number} needs {sorted(own)}, got {sorted(saved)}"
            )
        for name, value in saved.items():
            own[name].set_value(fitted(f"{name} of parameter {number}", value, own[name]))
