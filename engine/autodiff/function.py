"""`Function`: an op whose forward and backward a user writes."""

import copy
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from ...kernels.dtypes import FLOATS
from ..device.base import Device
from ..dispatch import Call, Gradients, Op, is_recorded, observers
from ..mutation import new_key
from ..nested import leaves, map_leaves, with_leaves
from ..ops import alias
from ..ops.hooks import as_gradient
from ..tensor import Tensor
from .tape import Refusal, Tape, no_grad

_UNRECORDED = (
    " cannot be differentiated: it uses a value that forward computed and did not return. Compute "
    "that value again from saved inputs or outputs, or detach() it if it is constant"
)


class Function:
    """An op with a gradient rule (VJP) of your own. Subclasses define `forward` and `backward`.

        class Sigmoid(Function):
            def forward(self, x):
                y = 1 / (1 + F.exp(-x))
                self.save_for_backward(y)
                return y

            def backward(self, dy):
                (y,) = self.saved_tensors
                return dy * y * (1 - y)

        y = Sigmoid()(x)

    State may also be kept on `self`. Each call's `backward` sees it as its own `forward` left it.
    """

    saved_tensors: tuple[Any, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the outputs. Nothing in it is recorded."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def backward(self, *grads: Any) -> Any:
        """Takes a gradient for each output, None if it is unused, and returns one for each input.

        Each may be a tensor, a number or None. Inputs that are not tensors may be left out.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define backward")

    def save_for_backward(self, *tensors: Any) -> None:
        """Keeps these values as `saved_tensors`, for as long as this call's backward may come."""
        self.saved_tensors = snapshots(tensors)

    def _add_guards(self, guards: Any, name: str) -> None:
        """A static trace depends on its settings, and not on the tensors that a call leaves."""
        own = vars(self)
        settings = [key for key, x in own.items() if isinstance(x, int | float | str)]
        guards.attributes(self, settings, name)
        for key, x in own.items():
            if not any(isinstance(y, Tensor) for y in leaves(x)):
                guards.reach(x, f"{name}.{key}")

    def _rule_name(self) -> str:
        return f"{type(self).__name__}.backward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if observers.recorder is not None:
            observers.recorder.watch(self)
        if is_recorded(*leaves([kwargs, *(x for x in args if not isinstance(x, Tensor))])):
            raise TypeError(
                f"{self._rule_name()} has no way to return the gradient of a tensor that is passed "
                "by keyword or in a list: pass it as an argument of its own, or detach it"
            )
        places = [i for i, x in enumerate(args) if isinstance(x, Tensor)]
        inputs = [args[i]._snapshot() for i in places]
        tracked = {x._key for x in inputs if is_recorded(x)}
        state, first_key = copy.copy(self), new_key()
        with no_grad(), closing(_Trail()) as trail:
            trail.tracked.update(tracked)
            result = _run(state.forward, state, self, *args, **kwargs)
            derived = trail.tracked - tracked

        # A new output keeps its key, so that a second derivative flows through it if it is saved.
        values, taken = leaves(result), set()
        if tracked:
            _check_outputs(f"{self._rule_name()} would never run", values)
        for i, y in enumerate(values):
            if isinstance(y, Tensor):
                is_new = y._key > first_key and y._key not in taken
                values[i] = y._snapshot() if is_new else y.detach()
                taken.add(y._key)
        devices = {i: x.device for i, x in zip(places, inputs, strict=True)}
        is_tensor = [isinstance(y, Tensor) for y in values]
        op = _FunctionCall(self, state, len(args), devices, is_tensor, tracked, derived - taken)
        for tape in observers.tapes:
            tape.record(op, inputs, [y for y in values if isinstance(y, Tensor)])
        return with_leaves(result, values)


def check_output(source: str, y: Any) -> None:
    """Raises if one of the values that `source` returns hides tensors from the tapes."""
    if isinstance(y, Tensor):
        return
    names = [*getattr(y, "__dict__", ()), *getattr(y, "__dataclass_fields__", ())]
    if any(isinstance(x, Tensor) for x in leaves([getattr(y, name, None) for name in names])):
        raise TypeError(
            f"{source}: no gradient would reach the tensors in a {type(y).__name__}: "
            "return them bare, or in tuples, lists or dicts"
        )


def _check_outputs(source: str, values: Sequence[Any]) -> None:
    for y in values:
        check_output(source, y)
    if {type(y) for y in values} == {np.ndarray}:
        raise TypeError(f"{source}: no gradient would reach a NumPy array: return Tensor(array)")


def snapshots(nest: Any) -> Any:
    """The same values, safe from later writes to the tensors among them."""
    if not any(isinstance(x, Tensor) for x in leaves(nest)):
        return nest
    return map_leaves(lambda x: x._snapshot() if isinstance(x, Tensor) else x, nest)


def _run(
    method: Callable[..., Any], state: Function, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs a method of one call's `state`, and shows what it sets on the user's `function` too."""
    before = dict(vars(state))
    try:
        return method(*args, **kwargs)
    finally:
        for name, value in list(vars(state).items()):
            if name != "saved_tensors" and (name not in before or before[name] is not value):
                # Never the object itself, or setting it again would pass for no change.
                vars(function)[name], vars(state)[name] = snapshots(value), snapshots(value)


class _Trail(Tape):
    """Notes which values derive from the tracked ones, and keeps none of them."""

    def record(self, op: Op, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        if any(self.tracks(x) for x in inputs if isinstance(x, Tensor)):
            self.tracked.update(y._key for y in outputs if y._layout.is_float)

    def _add(self, node: Any) -> None: ...


class _FunctionCall(Op, eq=False):
    function: Function
    state: Function
    arguments: int
    devices: dict[int, Device]  # of the arguments that are tensors, by position
    is_tensor: list[bool]  # for each output
    input_keys: set[int]
    inner_keys: set[int]  # of the values between the inputs and the outputs

    def backward(self, call: Call, *grads: Tensor | None) -> Gradients:
        name = self.function._rule_name()
        for tape in observers.tapes:
            tape.record_barrier(Refusal(name + _UNRECORDED), self.input_keys, self.inner_keys)
        aliases = (None if grad is None else alias(grad) for grad in grads)
        dys = [next(aliases) if is_tensor else None for is_tensor in self.is_tensor]
        result = _run(self.state.backward, self.state, self.function, *dys)
        if result is None:
            return ()
        dxs: Sequence[Any] = result if isinstance(result, tuple | list) else [result]
        if len(dxs) == self.arguments:
            dxs = [dxs[i] for i in self.devices]
        if len(dxs) != len(self.devices):
            raise ValueError(
                f"{name} must return a gradient for each of its {self.arguments} inputs, "
                f"got {len(dxs)}: use None where there is none"
            )
        return [
            as_gradient(name, dx, x, device) if dx is not None and x.dtype in FLOATS else None
            for dx, x, device in zip(dxs, call.inputs, self.devices.values(), strict=True)
        ]
