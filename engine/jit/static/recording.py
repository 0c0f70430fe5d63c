"""A recording: all that one call of a static trace did, in a form that can be repeated.

Storages are kept in numbered registers. Those of tensors from outside are filled at the start of
each replay, so it follows whatever these hold by then.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ....kernels.layout import Layout
from ...device.base import Device, Storage
from ...dispatch import Op
from ...mutation import make_all_state, move, rekey, set_attribute, version
from ...nested import with_leaves
from ...tensor import Tensor, wrap
from ..interrupts import uninterrupted
from ..program import Program
from .guards import Guards
from .probes import is_plain

# All that a program relies on of a piece of state.
SITE = attrgetter("_storage.address", "_layout", "_pinned")

# Finds a tensor from outside, given the call's tensor arguments. It may find None.
Place = Callable[[Sequence[Tensor]], Any]


class Source(NamedTuple):
    """A tensor from outside that is not state, with what must hold for it."""

    name: str
    place: Place
    layout: Layout | None  # None if there must be no tensor
    device: Device | None
    register: int


class Value(NamedTuple):
    """A view of what is in a register."""

    register: int
    offset: int
    layout: Layout


class Applied(NamedTuple):
    """An op as the body applied it, views included."""

    op: Op
    device: Device
    inputs: list[Any]  # each a `Value`, a number, a number's formula, or None
    outputs: list[Value]


class Run(NamedTuple):
    program: Program
    windows: list[tuple[int, int]]  # a register and an offset for each
    fixed: list[Any]
    formulas: list[tuple[int, Callable[[], float]]]  # for some places in `fixed`
    results: list[int]


class Action(NamedTuple):
    action: Callable[..., None]
    registers: list[int]
    fresh: list[int]  # constants that it may overwrite, and so gets copies of


@dataclass
class Recording:
    guards: Guards
    constants: dict[int, tuple[Storage, int]] = field(default_factory=dict)  # by register
    sources: list[Source] = field(default_factory=list)
    identities: list[tuple[Place, Place]] = field(default_factory=list)  # which find one tensor
    state: list[Tensor] = field(default_factory=list)
    sites: list[Any] = field(default_factory=list)
    state_in_registers: dict[int, Tensor] = field(default_factory=dict)
    overwritten: list[Tensor] = field(default_factory=list)
    steps: list[Run | Action] = field(default_factory=list)
    # Each of these values is a `Value`, a `Place`, or None.
    moves: list[tuple[Place, Value]] = field(default_factory=list)
    attributes: list[tuple[Place, str, Any]] = field(default_factory=list)
    result: Any = None
    result_values: list[Any] = field(default_factory=list)
    # The graph of ops, which is kept only for `dump` and `check`.
    ops: list[Applied] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outside: dict[Value, Tensor] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    not_saveable: str | None = None  # the reason
    nbytes: int = 0  # that it may keep alive
    _verified: int | None = None  # the version at which all was last checked
    _replays: int = 0

    @property
    def programs(self) -> list[Program]:
        return [step.program for step in self.steps if isinstance(step, Run)]

    def obstacle(self, arguments: Sequence[Tensor]) -> Any:
        """Why this recording does not hold for a call now, or None if it is ready to replay."""
        guards, stamp = self.guards, version.stamp
        for settings in guards.groups:
            if why := settings.obstacle():
                return why
        if changes := guards.direct.changes():
            return changes[0]
        for name, place, layout, device, _ in self.sources:
            x = place(arguments)
            if x is None or layout is None:
                if x is not layout:
                    return f"{name} is now {'None' if x is None else 'a tensor'}"
            elif x._layout is not layout or x._storage.device is not device or x._pinned:
                return f"{name} changed its shape, strides, dtype or device"
        if self.moves or self.attributes:  # a write to one would reach the other
            found = [id(source.place(arguments)) for source in self.sources if source.layout]
            if len(set(found)) < len(found):
                return "one tensor now stands where there were two"
        for first, second in self.identities:
            if first(arguments) is not second(arguments):
                return "an argument or a gradient is another tensor than it was"
        for step in self.steps:
            if type(step) is Run and step.program.is_outdated():
                return "tuning has picked other tiles"
        if stamp != self._verified:
            if changes := guards.versioned.changes():
                return changes[0]
            if [*map(SITE, self.state)] != self.sites:
                return "a parameter or a buffer has moved"
            make_all_state(self.overwritten)
            self._verified = stamp
        return None

    def replay(self, arguments: Sequence[Tensor]) -> Any:
        """One program is one native call, or soon one graph, and so is whole by itself."""
        self._replays += 1
        has_more = self.moves or self.attributes or self.guards.formulas.operands
        is_whole = self._replays > 2 and len(self.steps) == 1 and not has_more
        if is_whole or Action in map(type, self.steps):  # which may wait for long
            return self._replay(arguments)
        return uninterrupted(self._replay, arguments)

    def _replay(self, arguments: Sequence[Tensor]) -> Any:
        registers = self.constants.copy()
        for _, place, layout, _, register in self.sources:
            if layout is not None:
                x = place(arguments)
                registers[register] = x._storage, x._offset
        for register, x in self.state_in_registers.items():
            registers[register] = x._storage, 0

        for step in self.steps:
            if isinstance(step, Action):
                for register in step.fresh:
                    registers[register] = registers[register][0].copied(), 0
                step.action(*(registers[register][0] for register in step.registers))
                continue
            program, windows, fixed, formulas, outputs = step
            for i, compute in formulas:
                fixed[i] = float(compute())
            filled = program.run(
                [(registers[r][0], registers[r][1] + at) for r, at in windows], fixed
            )
            for i, register in enumerate(outputs):
                registers[register] = filled[i], 0

        made: dict[int, Tensor] = {}  # so that what was one tensor is one again

        def found(value: Any) -> Any:
            if type(value) is not Value:
                return value and value(arguments)
            if id(value) not in made:
                storage, offset = registers[value.register]
                made[id(value)] = wrap(storage, offset + value.offset, value.layout)
            return made[id(value)]

        results = [*map(found, self.result_values)]
        if self.moves or self.attributes:
            # All places are looked up before any changes, since one may lead through another.
            attributes = [(name, place(arguments), found(v)) for place, name, v in self.attributes]
            for x, value in [(place(arguments), found(value)) for place, value in self.moves]:
                move(x, value)
                rekey(x, value)
            for attribute in attributes:
                set_attribute(*attribute)
        return results[0] if self.result is None else with_leaves(self.result, results)

    def _account(self, arguments: Sequence[Tensor]) -> Iterator[tuple[str, Any]]:
        """All that it does, in parts: each in words, and as something to compare."""

        def seen(x: Any) -> Any:
            return x if x is None or type(x) is Value else _token(x(arguments))

        for i, (op, _, inputs, outputs) in enumerate(self.ops, 1):
            given = [float(x()) if callable(x) else x for x in inputs]
            numbers = ", ".join(repr(x) for x in given if isinstance(x, int | float))
            values = [x for x in given if type(x) is Value]
            yield f"{op.name}({numbers}) as op {i}", (op, numbers, values, outputs)
        yield "the end of its ops", len(self.steps)
        outside = *(source.place(arguments) for source in self.sources), *self.state
        yield "the tensors that it takes", [*map(id, outside)]
        for storage, _ in self.constants.values():
            storage.device.download(storage, 0, data := np.empty(storage.nbytes, np.uint8))
            yield "data from the host", data.tobytes()
        for write in (*self.moves, *self.attributes):
            yield "a write to a tensor", [x if isinstance(x, str) else seen(x) for x in write]
        yield "its result", (self.result, [*map(seen, self.result_values)])

    def difference(self, new: Recording, arguments: Sequence[Tensor]) -> str | None:
        parts = zip(self._account(arguments), new._account(arguments), strict=False)
        for (was, old), (now, fresh) in parts:
            if old != fresh:
                return f"it differs in {now}" if was == now else f"it has {now} in place of {was}"
        return None


def _token(x: Any) -> Any:
    return repr(x) if is_plain(x) else id(x)
