"""Hooks on tensors, and the checks on gradients that come from a user's code."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...kernels.dtypes import FLOATS
from ..device.base import Device
from ..dispatch import observers
from ..tensor import Tensor, hooks_on, key_of, set_hooks
from .copies import as_tensor
from .creation import full


class Handle:
    """What registering a hook returns. As a context, it removes the hook at the end."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        if not callable(hook):
            raise TypeError(f"a hook must be callable, got {type(hook).__name__}")
        self._hook: Callable[..., Any] | None = hook

    def remove(self) -> None:
        """Takes the hook off, also from what has been recorded already."""
        self._hook = None

    def _add_guards(self, guards: Any, name: str) -> None:
        guards.everything(self, name)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def hooks_of(handles: Iterable[Handle]) -> list[Callable[..., Any]]:
    """The hooks that have not been removed."""
    return [handle._hook for handle in handles if handle._hook is not None]


def with_handle(handles: Iterable[Handle], handle: Handle) -> tuple[Handle, ...]:
    """One handle more, and none of the removed ones, which would otherwise pile up."""
    return (*(old for old in handles if old._hook is not None), handle)


def register_hook(x: Tensor, hook: Callable[[Tensor], Any]) -> Handle:
    if x.dtype not in FLOATS:
        raise TypeError(f"register_hook: only float tensors have gradients, got {x.dtype}")
    handle = Handle(hook)
    set_hooks(x, with_handle(hooks_on(x), handle))  # for the recordings to come
    for tape in observers.tapes:
        tape.add_hooks(key_of(x), [handle])
    return handle


def as_gradient(source: str, grad: Any, like: Any, device: Device) -> Tensor:
    """A tensor, array or number from `source`, as the gradient of a tensor or layout `like`."""
    if isinstance(grad, int | float | np.number):
        return full(like.shape, grad, like.dtype, device)
    if not isinstance(grad, Tensor | np.ndarray):
        raise TypeError(
            f"{source} returned a {type(grad).__name__}: a gradient is a tensor, a number or None"
        )
    if grad.shape != like.shape:
        raise ValueError(
            f"{source} returned a gradient of shape {grad.shape} for a tensor of shape {like.shape}"
        )
    return as_tensor(grad, like.dtype, device)
