"""Calling a module that has hooks or a `bprop`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from typing import Any, NamedTuple

from ..engine.autodiff.function import Function
from ..engine.autodiff.tape import is_recording
from ..engine.device.base import Device
from ..engine.dispatch import Call, Gradients, Op, is_recorded, observers
from ..engine.nested import leaves, with_leaves
from ..engine.ops import alias, zeros_like
from ..engine.ops.hooks import Handle, as_gradient, hooks_of
from ..engine.tensor import Tensor


class Hooks(NamedTuple):
    before: tuple[Handle, ...] = ()
    after: tuple[Handle, ...] = ()
    backward: tuple[Handle, ...] = ()


def call_with_hooks(module: Any, hooks: Hooks, args: Any, kwargs: dict[str, Any]) -> Any:
    for hook in hooks_of(hooks.before):
        if (result := hook(module, args)) is not None:
            args = result if isinstance(result, tuple) else (result,)
    has_bprop, end = hasattr(module, "bprop"), None
    if hooks_of(hooks.backward) and is_recording() and not has_bprop:
        end = _End()
        args = tuple(_Start(module, hooks.backward, end).pass_through(args))
    outputs = (_Bprop(module) if has_bprop else module.forward)(*args, **kwargs)
    for hook in hooks_of(hooks.after):
        if (result := hook(module, args, outputs)) is not None:
            outputs = result
    return with_leaves(outputs, end.pass_through(leaves(outputs))) if end else outputs


class _Boundary(Op, eq=False):
    """An identity on all the values that enter or leave a call, where their gradients meet."""

    count: int = field(init=False)
    devices: dict[int, Device] = field(init=False)  # of the values that are recorded, by position

    def pass_through(self, values: Sequence[Any]) -> list[Any]:
        recorded = {i: x for i, x in enumerate(values) if is_recorded(x)}
        passed = {i: x.detach() for i, x in recorded.items()}
        self.count, self.devices = len(values), {i: x.device for i, x in recorded.items()}
        for tape in observers.tapes:
            tape.record_identity(self, [*recorded.values()], [*passed.values()])
        return [passed.get(i, x) for i, x in enumerate(values)]

    def by_position(self, grads: Gradients) -> Gradients:
        known = dict(zip(self.devices, grads, strict=True))
        return [known.get(i) for i in range(self.count)]


class _End(_Boundary, eq=False):
    grads: Gradients = ()

    def backward(self, call: Call, *grads: Tensor | None) -> Gradients:
        self.grads = self.by_position(grads)
        return grads


class _Start(_Boundary, eq=False):
    module: Any
    handles: tuple[Handle, ...]
    end: _End

    def backward(self, call: Call, *grads: Tensor | None) -> Gradients:
        dys, self.end.grads = self.end.grads, ()
        if all(grad is None for grad in (*grads, *dys)):
            return ()
        name, dxs = f"a backward hook of {type(self.module).__name__}", list(grads)
        for hook in hooks_of(self.handles):
            result = hook(self.module, _aliases(self.by_position(dxs)), _aliases(dys))
            if result is None:
                continue
            result = result if isinstance(result, tuple | list) else [result]
            if len(result) != self.count:
                raise ValueError(
                    f"{name} must return a gradient for each of the {self.count} inputs, "
                    f"got {len(result)}"
                )
            dxs = [
                None if result[i] is None else as_gradient(name, result[i], x, device)
                for (i, device), x in zip(self.devices.items(), call.inputs, strict=True)
            ]
        return dxs


def _aliases(grads: Gradients) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else alias(grad) for grad in grads)


class _Bprop(Function):
    def __init__(self, module: Any) -> None:
        self.module = module

    def _rule_name(self) -> str:
        return f"{type(self.module).__name__}.bprop"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.save_for_backward(*args)
        self.out = self.module.forward(*args, **kwargs)
        return self.out

    def backward(self, *grads: Tensor | None) -> Any:
        filled = (
            zeros_like(y) if dy is None and isinstance(y, Tensor) else dy
            for y, dy in zip(leaves(self.out), grads, strict=True)
        )
        return self.module.bprop(*self.saved_tensors, self.out, with_leaves(self.out, filled))
