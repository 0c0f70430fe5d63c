"""Probes: Python values that a recording depends on, and the check that they are still the same."""

import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import call, is_
from typing import Any, NamedTuple

import numpy as np

PLAIN = (numbers.Number, str, bytes, np.generic, type(None))

Read = Callable[[], Iterable[Any]]


def is_plain(x: Any) -> bool:
    return isinstance(x, (*PLAIN, np.dtype, range, slice))


def is_same(a: Any, b: Any) -> bool:
    """Identity, or equality for plain values. `==` on tensors or arrays would compute."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, str | bytes):
        return a == b
    return isinstance(a, PLAIN) and repr(a) == repr(b)  # which tells 0.0 from -0.0


def are_identical(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


class Change(NamedTuple):
    name: str
    old: Any
    new: Any

    @property
    def is_numeric(self) -> bool:
        return all(isinstance(x, numbers.Number) and not isinstance(x, bool) for x in self[1:])

    def __str__(self) -> str:
        shown = all(isinstance(x, numbers.Number | str) for x in self[1:])
        return f"{self.name} changed" + (f" from {self.old!r} to {self.new!r}" if shown else "")


@dataclass
class _Probe:
    names: Sequence[str]  # the last stands for the whole
    read: Read
    values: list[Any]

    def change(self) -> Change | None:
        try:
            now = [*self.read()]
        except (AttributeError, ValueError):  # an attribute or a variable has been deleted
            now = []
        if are_identical(now, self.values):
            return None
        if len(now) != len(self.values):
            return Change(self.names[-1], None, None)
        for i, (old, new) in enumerate(zip(self.values, now, strict=True)):
            if not is_same(old, new):
                return Change(self.names[min(i, len(self.names) - 1)], old, new)
        self.values = now
        return None


class Probes:
    def __init__(self) -> None:
        self._probes: list[_Probe] = []
        self._reads: list[Read] = []
        self._values: list[Any] = []

    def add(self, names: Sequence[str], read: Read, values: list[Any] | None = None) -> list[Any]:
        """Demands that `read` gives these values, or else those that it gives now."""
        values = [*read()] if values is None else values
        self._probes.append(_Probe(names, read, values))
        self._reads.append(read)
        self._values += values
        return values

    def changes(self) -> list[Change]:
        """Nearly always, every value is still the very same object."""
        try:
            if are_identical([*chain.from_iterable(map(call, self._reads))], self._values):
                return []
        except (AttributeError, ValueError):
            pass
        changes = [change for probe in self._probes if (change := probe.change())]
        self._values = [value for probe in self._probes for value in probe.values]
        return changes
