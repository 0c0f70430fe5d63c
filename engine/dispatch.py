"""`apply`, the one door through which every op runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, ClassVar

from ..kernels.dtypes import bool_, float32, int64
from ..kernels.layout import Layout
from ..kernels.plan import Buffer, Plan
from .device import get_device
from .device.base import Device, Run
from .tensor import Tensor, wrap

Operand = Tensor | float | None
Gradients = Sequence[Tensor | None]

OUTPUT = -1  # in `Op.saves`, the last output

_MOST_PLANS = 4096
_NUMBERS = {float: float32, int: int64, bool: bool_}


@dataclass(slots=True)
class Call:
    """A recorded call of an op, as its gradient rule sees it.

    A tensor that was not saved shows as its layout, which still has `shape` and `dtype`.
    """

    inputs: list[Any]
    outputs: list[Any]
    wanted: list[bool]  # for each input, whether its gradient is
    autocast: Any = field(default_factory=lambda: observers.autocast)


class Op:
    """A computation, with its planner and its gradient rule. Equal ops share plans."""

    # The inputs that the op overwrites. Only `assign` and its fused forms have any.
    writes: ClassVar[Sequence[int]] = ()

    def __init_subclass__(cls) -> None:
        if "backward" in vars(cls):
            cls.backward = _cast_as_forward_was(cls.backward)  # type: ignore[method-assign]

    @property
    def name(self) -> str:
        return type(self).__name__

    def plan(self, plan: Plan, /, *inputs: Any) -> Any:
        """Checks the inputs, which come as buffers, and returns a buffer or a tuple of them."""
        raise NotImplementedError

    def saves(self, wanted: Sequence[bool]) -> Collection[int]:
        """The values that `backward` needs, as places among the inputs and then the outputs."""
        return ()

    def backward(self, call: Call, /, *grads: Any) -> Gradients:
        """A gradient for each input, given one for each output. Trailing Nones may be left out."""
        raise NotImplementedError(f"the gradient of {self.name} is not implemented")


def _cast_as_forward_was(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Runs a gradient rule under its call's autocast, whichever is in force during backward."""

    @wraps(backward)
    def rule(op: Op, call: Call, /, *grads: Any) -> Gradients:
        outer, observers.autocast = observers.autocast, call.autocast
        try:
            return backward(op, call, *grads)
        finally:
            observers.autocast = outer

    return rule


class _Observers(threading.local):
    """The tapes, the profilers and autocast install themselves here, for their own thread."""

    tapes: tuple[Any, ...] = ()
    profilers: tuple[Any, ...] = ()
    autocast: Any = None


observers: _Observers = _Observers()


def is_recorded(*tensors: Any) -> bool:
    """Whether some tape would record an op on these."""
    return any(tape.tracks(x) for tape in observers.tapes for x in tensors if isinstance(x, Tensor))


class LoadedPlan:
    """An op planned for given layouts, with its kernels compiled for one device."""

    def __init__(self, op: Op, operands: Sequence[Any], device: Device) -> None:
        inputs = [_buffer(op, slot, operand) for slot, operand in enumerate(operands)]
        self.device = device
        self.plan = plan = Plan(device.target, inputs, op.writes)
        result = op.plan(plan, *inputs)
        self.single = isinstance(result, Buffer)
        plan.outputs = [result] if self.single else result
        self.outputs = [(y.slot, y.offset, y.layout) for y in plan.outputs]
        made = plan.allocations
        self.sizes = [None if y.slot == plan.fault_slot else y.layout.nbytes for y in made]
        self.run = device.load(plan, range(len(plan.launches))) if plan.launches or made else None

    @cached_property
    def each_launch(self) -> list[tuple[str, Run]]:
        """The kernels' names, each with a way to run that launch alone."""
        return [
            (launch.kernel.__name__, self.device.load(self.plan, range(i, i + 1)))
            for i, launch in enumerate(self.plan.launches)
        ]


def _buffer(op: Op, slot: int, operand: Any) -> Buffer | None:
    if isinstance(operand, Layout):
        return Buffer(slot, operand)
    if operand in _NUMBERS:
        return Buffer(slot, Layout((), (), _NUMBERS[operand]), by_value=True)
    if operand is not type(None):
        raise TypeError(f"{op.name}: expected a Tensor, got {operand.__name__}")
    return None


def apply(op: Op, *inputs: Operand, device: Device | None = None) -> Any:
    """Runs an op, and returns a tensor or a tuple of them, as its planner does.

    Python numbers are passed to the kernels as data, so their values are not part of a plan.
    """
    if observers.autocast is not None:
        inputs = observers.autocast.cast(op, inputs)
    for position in op.writes:
        inputs[position]._claim()  # type: ignore[union-attr]
    key: list[Any] = [op]
    values: list[Any] = []
    places: list[Any] = []
    for x in inputs:
        if isinstance(x, Tensor):
            storage = x._storage
            if storage.device is not device:
                if device is not None:
                    raise ValueError(
                        f"{op.name}: the tensors are on different devices, {device} and "
                        f"{storage.device}: move one with x.to(device)"
                    )
                device = storage.device
            key.append(x._layout)
            values.append(storage.address + x._offset)
            places.append((storage, x._offset))
        else:
            key.append(type(x))
            values.append(0 if x is None else x)
            places.append(None)
    device = device or get_device()

    plans = device.plans
    loaded = plans.get(signature := tuple(key))
    if loaded is None:
        loaded = LoadedPlan(op, key[1:], device)
        if len(plans) >= _MOST_PLANS:
            for old in list(plans)[: _MOST_PLANS // 2]:
                plans.pop(old, None)
        plans[signature] = loaded

    for nbytes in loaded.sizes:
        storage = device.fault_flag if nbytes is None else device.allocate(nbytes)
        values.append(storage.address)
        places.append((storage, 0))
    if loaded.run:
        if observers.profilers:
            _run_timed(loaded, op, values)
        else:
            loaded.run(values)
        if loaded.plan.fault_slot is not None:
            device.may_have_faulted = True

    outputs = []
    for slot, offset, layout in loaded.outputs:
        storage, start = places[slot]
        outputs.append(wrap(storage, start + offset, layout))
    for tape in observers.tapes:
        tape.record(op, inputs, outputs)
    return outputs[0] if loaded.single else tuple(outputs)


def outside(action: Callable[..., None], *tensors: Tensor) -> None:
    """Calls `action(*storages)`, for work on memory that is not a kernel's, such as transport.

    Each tensor must fill a storage of its own, which the action may overwrite. A static trace
    calls the action again in every replay, so it must be repeatable, and must apply no op.
    """
    action(*(x._storage for x in tensors))


def _run_timed(loaded: LoadedPlan, op: Op, values: list[Any]) -> None:
    device = loaded.device
    for kernel, run in loaded.each_launch:
        start = device.mark_time()
        run(values)
        end = device.mark_time()
        for profiler in observers.profilers:
            profiler.note(kernel, op.name, device, start, end)
