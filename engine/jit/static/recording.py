"""A recording: all that one call of a static trace did, in a form that can be repeated.

Storages are kept in numbered registers. Those of tensors from outside are filled at the start of
each replay, so it follows whatever these hold by then.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from ....kernels.layout import Layout
from ...device.base import Device, Storage
from ...nested import with_leaves
from ...tensor import Tensor, new_key, wrap
from ..program import Program
from .guards import Change, Guards

_STORAGE, _ADDRESS = attrgetter("_storage"), attrgetter("_storage.address")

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


class Run(NamedTuple):
    program: Program
    windows: list[tuple[int, int]]  # a register and an offset for each
    fixed: list[Any]
    results: list[int]


class Action(NamedTuple):
    action: Callable[..., None]
    registers: list[int]
    fresh: list[int]  # constants that it may overwrite, and so gets copies of


@dataclass
class Recording:
    guards: Guards = field(default_factory=Guards)
    registers: list[Any] = field(default_factory=list)  # (storage, offset) for constants
    sources: list[Source] = field(default_factory=list)
    identities: list[tuple[Place, Place]] = field(default_factory=list)  # which find one tensor
    state: list[Tensor] = field(default_factory=list)
    addresses: list[int] = field(default_factory=list)
    state_in_registers: list[tuple[int, Tensor]] = field(default_factory=list)
    overwritten: list[Tensor] = field(default_factory=list)
    steps: list[Run | Action] = field(default_factory=list)
    # Each of these values is a `Value`, a `Place`, or None.
    moves: list[tuple[Place, Value]] = field(default_factory=list)
    attributes: list[tuple[Place, str, Any]] = field(default_factory=list)
    result: Any = None
    result_values: list[Any] = field(default_factory=list)

    @property
    def programs(self) -> list[Program]:
        return [step.program for step in self.steps if isinstance(step, Run)]

    def obstacle(self, arguments: Sequence[Tensor]) -> Change | str | None:
        """Why this recording does not hold for a call now, or None if it does."""
        if change := self.guards.first_change():
            return change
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
        if [*map(_ADDRESS, self.state)] != self.addresses:
            return "a parameter or a buffer has moved"
        for step in self.steps:
            if type(step) is Run and step.program.is_outdated():
                return "tuning has picked other tiles"
        return None

    def replay(self, arguments: Sequence[Tensor]) -> Any:
        overwritten = self.overwritten
        if sum(map(sys.getrefcount, map(_STORAGE, overwritten))) > 2 * len(overwritten):
            for x in overwritten:
                x._claim()
        registers = self.registers.copy()
        for _, place, layout, _, register in self.sources:
            if layout is not None:
                x = place(arguments)
                registers[register] = x._storage, x._offset
        for register, x in self.state_in_registers:
            registers[register] = x._storage, 0

        for step in self.steps:
            if isinstance(step, Action):
                for register in step.fresh:
                    registers[register] = copied(registers[register][0]), 0
                step.action(*(registers[register][0] for register in step.registers))
                continue
            program, windows, fixed, outputs = step
            filled = program.run(
                [(registers[r][0], registers[r][1] + at) for r, at in windows], fixed
            )
            for i, register in enumerate(outputs):
                registers[register] = filled[i], 0

        # All places are looked up before any changes, since one may lead through another.
        results = [_found(value, registers, arguments) for value in self.result_values]
        if self.moves or self.attributes:
            self._repeat_writes(registers, arguments)
        return results[0] if self.result is None else with_leaves(self.result, results)

    def _repeat_writes(self, registers: list[Any], arguments: Sequence[Tensor]) -> None:
        found = partial(_found, registers=registers, arguments=arguments)
        attributes = [(place(arguments), name, found(v)) for place, name, v in self.attributes]
        for x, value in [(place(arguments), found(value)) for place, value in self.moves]:
            x._hold(value)
            x._key = new_key()
        for x, name, value in attributes:
            setattr(x, name, value)


def _found(value: Any, registers: list[Any], arguments: Sequence[Tensor]) -> Any:
    if type(value) is Value:
        storage, offset = registers[value.register]
        return wrap(storage, offset + value.offset, value.layout)
    return value and value(arguments)


def copied(storage: Storage, start: int = 0, nbytes: int | None = None, place: int = 0) -> Storage:
    """A new storage with some or all bytes of another, from `place` on."""
    nbytes = storage.nbytes if nbytes is None else nbytes
    copy = storage.device.allocate(place + nbytes)
    if nbytes:
        storage.device.copy(storage, start, copy, place, nbytes)
    return copy
