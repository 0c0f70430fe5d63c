"""A captured `forward`: calls of our own functions, nested as the modules were."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from ...engine.autocast import autocast
from ...engine.autodiff.tape import paused
from ...engine.nested import leaves, map_leaves
from ...engine.observers import observers
from ...engine.tensor import Tensor
from ...kernels.dtypes import FLOATS, DType
from .aten.shapes import convert

_AS_IT_IS = nullcontext()


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a value among a step's arguments."""

    index: int
    flows: bool = True  # whether it is a tensor that passes between modules, and not their state


class Origin(NamedTuple):
    """Where PyTorch made a call."""

    calls: tuple[tuple[str, str], ...] = ()  # for each module under way: its call's name, its key
    line: str = ""
    recorded: bool = True  # which it is not under `torch.no_grad()`
    follows_autocast: bool = True  # which it does not under `torch.autocast(enabled=False)`


def slots_in(nest: Any) -> list[Slot]:
    return [x for x in leaves(nest) if type(x) is Slot]


def _filled(nest: Any, values: list[Any]) -> Any:
    if type(nest) is Slot:
        return values[nest.index]
    if type(nest) is dict:
        return {name: _filled(x, values) for name, x in nest.items()}
    return [_filled(x, values) for x in nest] if type(nest) is list else nest


@dataclass(eq=False)
class Step:
    """One op. `function` is None if nothing stands for it."""

    name: str
    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    result: Slot
    origin: Origin
    dtype: DType | None = None  # the result's, by PyTorch's rules of promotion
    has_effect: bool = False  # whether it must run even if its result is not used
    is_repeatable: bool = False  # whether equal arguments give it equal results

    @property
    def reads(self) -> list[Slot]:
        return slots_in([self.args, self.kwargs])

    @property
    def makes(self) -> list[Slot]:
        return [self.result]

    def run(self, model: Any, values: list[Any]) -> None:
        args, kwargs = _filled(self.args, values), _filled(self.kwargs, values)
        try:
            with (
                _AS_IT_IS if self.origin.recorded else paused(observers.tapes),
                _AS_IT_IS if self.origin.follows_autocast else autocast(False),
            ):
                y = self.function(*args, **kwargs)
        except Exception as error:
            error.add_note(f"in PyTorch's {self.name}, from {self.origin.line}")
            raise
        if self.dtype is not None and y.dtype != self.dtype:
            by_autocast = observers.autocast is not None and {y.dtype, self.dtype} <= FLOATS
            y = y if by_autocast else convert(y, self.dtype)
        values[self.result.index] = y


class Body:
    """Steps in order, with those of one call of a module as one `Call`."""

    def __init__(self, steps: Sequence[Step], kept: set[Slot], depth: int = 0) -> None:
        by_call = groupby(steps, lambda step: step.origin.calls[depth : depth + 1])
        runs = [(call, list(run)) for call, run in by_call]
        self.parts: list[tuple[Step | Call, list[int]]] = []  # each with the values that end there
        needed, own = set(kept), {step.result for step in steps}
        for call, run in reversed(runs):
            for part in [Call(call[0][1], run, needed, depth)] if call else reversed(run):
                used = {*part.reads, *part.makes}
                self.parts.append((part, [x.index for x in (used & own) - needed]))
                needed |= used
        self.parts.reverse()

    def run(self, model: Any, values: list[Any]) -> None:
        for part, ended in self.parts:
            part.run(model, values)
            for index in ended:
                values[index] = None


class Call:
    """Goes through a module, so that its hooks see the tensors that enter and leave its steps."""

    def __init__(self, key: str, steps: Sequence[Step], needed: set[Slot], depth: int) -> None:
        made = dict.fromkeys(step.result for step in steps)
        self.reads = list(dict.fromkeys(x for step in steps for x in step.reads if x not in made))
        self.makes = [y for y in made if y in needed]
        self._inputs = [x.index for x in self.reads if x.flows]
        self._outputs = [y.index for y in self.makes if y.flows]
        self._module, self._body = attrgetter(key), Body(steps, set(self.makes), depth + 1)

    def run(self, model: Any, values: list[Any]) -> None:
        inputs = [values[i] for i in self._inputs]
        result = self._module(model)(*inputs, _steps=partial(self._forward, model, values))
        for i, x in zip(self._inputs, inputs, strict=True):  # a hook replaces them only within
            values[i] = x
        outputs = [result] if len(self._outputs) == 1 else result
        for i, y in zip(self._outputs, outputs, strict=True):
            values[i] = y

    def _forward(self, model: Any, values: list[Any], inputs: Sequence[Tensor]) -> Any:
        for i, x in zip(self._inputs, inputs, strict=True):
            values[i] = x
        self._body.run(model, values)
        outputs = tuple(values[i] for i in self._outputs)
        return outputs[0] if len(outputs) == 1 else outputs


@dataclass(eq=False)
class Program:
    """Its values are the model's state, the inputs, and then the constants and the results."""

    steps: list[Step]
    constants: dict[int, Tensor]
    result: Any  # as the module returned it, with slots for its tensors
    size: int
    fits: Callable[[Sequence[Any]], bool] | None = None  # whether it holds for other input shapes
    _body: Body = field(init=False)

    def __post_init__(self) -> None:
        self._body = Body(self.steps, set(slots_in(self.result)))

    def run(self, model: Any, state: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        values: list[Any] = [*state, *inputs, *[None] * self.size]
        for index, constant in self.constants.items():
            values[index] = constant
        self._body.run(model, values)
        return map_leaves(partial(_result, values), self.result)


def _result(values: list[Any], y: Any) -> Any:
    """A new object, so that a write to it reaches no constant, input or parameter."""
    y = values[y.index] if type(y) is Slot else y
    return +y if isinstance(y, Tensor) else y
