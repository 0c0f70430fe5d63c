"""Gradients and optimizers, as the older generations of MegEngine have them."""

import functools
import inspect
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from ... import Tensor, autodiff, optim
from ... import functional as F
from ...engine.nested import map_leaves

GENERATION = "TILEGRAD_MEGENGINE"  # kept in the environment, where child processes find it


def generation() -> str:
    return os.environ.get(GENERATION, "1.x")


class GradManager(autodiff.GradManager):
    """tilegrad's, with `register` as the older name of `attach`."""

    register = autodiff.GradManager.attach


class Grad(autodiff.Grad):
    """tilegrad's, but a callback may also take the gradient alone."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()

    def wrt(self, *xs: Tensor, callback: Any = None) -> Self:
        if callback is not None and len(inspect.signature(callback).parameters) == 1:
            return super().wrt(*xs, callback=lambda _, grad: callback(grad))
        return super().wrt(*xs, callback=callback)


class Optimizer(optim.Optimizer):
    """tilegrad's, which also records and differentiates, as it did before there were managers."""

    _always_records = False

    @functools.cached_property
    def _manager(self) -> GradManager:
        return GradManager()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if generation() == "0.x" and not self._always_records:
            self._always_records = True
            self._keep_recording()
        if self._always_records:
            self._manager.attach(self._parameters())

    def _keep_recording(self) -> None:
        self._manager.release()
        self._manager.record()
        assert self._manager._tape
        self._manager._tape.standing = True

    def record(self) -> AbstractContextManager[Any]:
        """Records what is computed from the parameters, until `backward`."""
        if self._always_records:
            return nullcontext()
        return self._manager.attach(self._parameters()).record()

    def backward(self, loss: Tensor) -> list[Tensor | None]:
        """Adds the gradients of `loss` to the parameters', and returns those."""
        try:
            with autodiff.no_grad():  # or optimizers that always record would keep it all
                self._manager.backward(loss)
        finally:
            if self._always_records:
                self._keep_recording()
        return [p.grad for p in self._parameters()]

    def state_dict(self, keep_var: bool = False) -> dict[str, Any]:
        """With `keep_var` the state is tensors, which are copies."""
        saved = super().state_dict()
        return saved | {"state": map_leaves(Tensor, saved["state"])} if keep_var else saved

    def zero_grad(self) -> None:
        """Sets the gradients that there are to zero."""
        for p in self._parameters():
            p.grad = None if p.grad is None else F.zeros_like(p.grad)


@functools.cache
def optimizer(name: str, base: Any) -> Any:
    """`base` under MegEngine's name for it, by which pickle finds it again."""
    if not (isinstance(base, type) and issubclass(base, optim.Optimizer)):
        return base
    members = {"__module__": "megengine.optimizer", "__doc__": base.__doc__}
    return type(name, (base, Optimizer), members)
