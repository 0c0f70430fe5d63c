"""`apply`, the one door through which every op runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, dataclass_transform

from ..kernels.dtypes import bool_, float32, int64
from ..kernels.layout import Layout
from ..kernels.plan import Buffer, Plan
from .device import get_device
from .device.base import NOT_RUN, Device, Run, Storage
from .mutation import make_all_state
from .observers import observers
from .tensor import Tensor, wrap

Operand = Tensor | float | None
Gradients = Sequence[Tensor | None]

OUTPUT = -1  # in `Op.saves`, the last output

_MOST_PLANS = 4096
NUMBERS = {float: float32, int: int64, bool: bool_}


@dataclass(slots=True)
class Call:
    """A recorded call of an op, as its VJP sees it.

    A tensor that was not saved shows as its layout, which still has `shape` and `dtype`.
    """

    inputs: list[Any]
    outputs: list[Any]
    wanted: list[bool]  # for each input, whether its gradient is
    autocast: Any = None  # what was in force, and so is for the VJP too


@dataclass_transform(field_specifiers=(field,))
class Op:
    """A computation, with its planner and its VJP.

    A subclass that annotates fields is a dataclass of them. Equal ops share plans, so the fields of
    one that has been applied must not change. An op with none equals only itself, which is quicker.
    So does one with `eq=False`, which suits those that are never planned and hold a call's state.
    """

    # If there is nothing to check: a planner, which takes the inputs and then the fields by name.
    planner: ClassVar[Any] = None
    # The inputs that the op overwrites. Only `assign` and its fused forms have any.
    writes: ClassVar[Sequence[int]] = ()
    # What `backward` needs: inputs by their names in `plan`, and outputs by those in `outputs`.
    saved: ClassVar[tuple[str, ...]] = ()
    outputs: ClassVar[tuple[str, ...]] = ("out",)
    _saved_places: ClassVar[list[int]] = []

    def __init_subclass__(cls, eq: bool = True) -> None:
        if any("ClassVar" not in str(kind) for kind in inspect.get_annotations(cls).values()):
            dataclass(cls, eq=eq, unsafe_hash=eq)
        inputs = list(inspect.signature(cls.planner or cls.plan).parameters)
        inputs = inputs[inputs.index("plan") + 1 :]
        places = {name: i for i, name in enumerate(inputs)}
        places |= {name: i for i, name in enumerate(cls.outputs, -len(cls.outputs))}
        cls._saved_places = [places[name] for name in cls.saved]

    @property
    def name(self) -> str:
        return type(self).__name__

    def plan(self, plan: Plan, /, *inputs: Any) -> Any:
        """Checks the inputs, which come as buffers, and returns a buffer or a tuple of them."""
        return type(self).planner(plan, *inputs, **vars(self))

    def saves(self, wanted: Sequence[bool]) -> Collection[int]:
        """`saved`, as places among the inputs and then the outputs. It may depend on `wanted`."""
        return self._saved_places

    def backward(self, call: Call, /, *grads: Any) -> Gradients:
        """The VJP: each input's gradient, from each output's. Trailing Nones may be left out."""
        raise NotImplementedError(f"the gradient of {self.name} is not implemented")


def is_recorded(*tensors: Any) -> bool:
    """Whether some tape would record an op on these."""
    return any(tape.tracks(x) for tape in observers.tapes for x in tensors if isinstance(x, Tensor))


class LoadedPlan:
    """An op planned for some layouts on a device. Its kernels are compiled when it first runs."""

    def __init__(self, op: Op, operands: Sequence[Any], device: Device) -> None:
        inputs = [_buffer(op, slot, operand) for slot, operand in enumerate(operands)]
        self.op, self.device = op, device
        self.plan = plan = Plan(device.target, inputs, op.writes)
        result = op.plan(plan, *inputs)
        self.single = isinstance(result, Buffer)
        plan.outputs = [result] if self.single else result
        # A view has its input's slot. New memory counts from the end, and so is negative.
        first_new, end = len(inputs), len(plan.slots)
        self.outputs = [
            (y.slot if y.slot < first_new else y.slot - end, y.offset, y.layout)
            for y in plan.outputs
        ]
        made = plan.allocations
        self.sizes = [-1 if y.slot == plan.fault_slot else y.layout.nbytes for y in made]
        self.is_view = not (plan.launches or made)

    @cached_property
    def run(self) -> Run:
        return self.device.load(self.plan, range(len(self.plan.launches)))

    @cached_property
    def each_launch(self) -> list[tuple[str, str, Run]]:
        return load_each(self.device, self.plan, [self.op.name] * len(self.plan.launches))


def load_each(device: Device, plan: Plan, ops: Sequence[str]) -> list[tuple[str, str, Run]]:
    """For each launch its kernel's name, its op's name, and a way to run it alone."""
    return [
        (launch.kernel.__name__, op, device.load(plan, range(i, i + 1)))
        for i, (launch, op) in enumerate(zip(plan.launches, ops, strict=True))
    ]


def run_timed(device: Device, launches: list[tuple[str, str, Run]], values: list[Any]) -> None:
    """Runs what `load_each` gave, and tells the profilers."""
    for kernel, op, run in launches:
        start = device.mark_time()
        run(values)
        end = device.mark_time()
        for profiler in observers.profilers:
            profiler.note(kernel, op, device, start, end)


def _buffer(op: Op, slot: int, operand: Any) -> Buffer | None:
    if isinstance(operand, Layout):
        return Buffer(slot, operand)
    if operand in NUMBERS:
        return Buffer(slot, Layout((), (), NUMBERS[operand]), by_value=True)
    if operand is not type(None):
        raise TypeError(f"{op.name}: expected a Tensor, got {operand.__name__}")
    return None


def planned(key: tuple[Any, ...], device: Device) -> LoadedPlan:
    """The plan for an op, then for each input its layout, or its type if it is not a tensor."""
    plans = device.plans
    loaded = plans.get(key)
    if loaded is None:
        loaded = LoadedPlan(key[0], key[1:], device)
        if len(plans) >= _MOST_PLANS:
            for old in list(plans)[: _MOST_PLANS // 2]:
                plans.pop(old, None)
        plans[key] = loaded
    return loaded


def _run_now(loaded: LoadedPlan, inputs: Sequence[Any]) -> list[Storage]:
    """Launches the plan. Returns its storages, of which the last are those that it asked for."""
    device, values, held = loaded.device, [], []
    for x in inputs:
        if isinstance(x, Tensor):
            storage = x._storage
            if storage.slot is not None:
                raise RuntimeError(NOT_RUN)
            values.append(storage.address + x._offset)
            held.append(storage)  # another thread may give `x` a new one during the launch
        else:
            values.append(0 if x is None else x)
    for nbytes in loaded.sizes:
        storage = device.fault_flag if nbytes < 0 else device.allocate(nbytes)
        values.append(storage.address)
        held.append(storage)
    if observers.profilers:
        run_timed(device, loaded.each_launch, values)
    else:
        loaded.run(values)
    if loaded.plan.fault_slot is not None:
        device.may_have_faulted = True
    return held


def apply(op: Op, *inputs: Any, device: Device | None = None) -> Any:
    """Runs an op on tensors, numbers and Nones. Returns a tensor or a tuple, as its planner does.

    Python numbers are passed to the kernels as data, so their values are not part of a plan.
    """
    if observers.autocast is not None:
        op, inputs = observers.autocast.cast(op, inputs)
    tracer = observers.tracer
    if op.writes:
        make_all_state(map(inputs.__getitem__, op.writes))

    key: list[Any] = [op]
    for x in inputs:
        if isinstance(x, Tensor):
            if x._storage.device is not device:
                if device is not None:
                    raise ValueError(
                        f"{op.name}: the tensors are on different devices, {device} and "
                        f"{x.device}: move one with x.to(device)"
                    )
                device = x._storage.device
            key.append(x._layout)
        else:
            key.append(type(x))
    device = device or get_device()
    loaded = device.plans.get(signature := tuple(key)) or planned(signature, device)

    if tracer is not None:
        made = tracer.defer(loaded, inputs)
    elif not loaded.is_view:
        made = _run_now(loaded, inputs)
    outputs = []
    for slot, offset, layout in loaded.outputs:
        if slot < 0:
            outputs.append(wrap(made[slot], offset, layout))
        else:
            outputs.append(wrap(inputs[slot]._storage, inputs[slot]._offset + offset, layout))
    for tape in observers.tapes:
        tape.record(op, inputs, outputs)
    return outputs[0] if loaded.single else tuple(outputs)


def outside(action: Callable[..., None], *tensors: Tensor) -> None:
    """Calls `action(*storages)`, for work on memory that is not a kernel's, such as transport.

    Each tensor must fill a storage of its own, which the action may overwrite. A static trace
    calls the action again in every replay, so it must be repeatable, and must apply no op.
    """
    if observers.tracer is not None:
        observers.tracer.before_action(action, tensors)
    action(*(x._storage for x in tensors))
