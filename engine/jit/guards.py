"""Guards: what a static trace's Python body depends on, and whether that is still the same."""

from __future__ import annotations

import contextlib
import inspect
import numbers
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import attrgetter, call, is_
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from ..tensor import Parameter, Tensor

_PLAIN = (numbers.Number, str, bytes, np.generic, type(None))
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OWN = __name__.partition(".")[0] + "."
_CONTENTS = attrgetter("cell_contents")


def is_same(a: Any, b: Any) -> bool:
    """Identity, or equality for plain values. `==` on tensors or arrays would compute."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return isinstance(a, _PLAIN) and repr(a) == repr(b)


@dataclass
class Probe:
    """Reads some values. If `follow` is given, it may bring the device up to date with a change."""

    names: Sequence[str]
    read: Callable[[], Iterable[Any]]
    values: list[Any]
    follow: Callable[[], bool] | None = None

    def change(self) -> Change | None:
        try:
            now = [*self.read()]
        except (AttributeError, ValueError):  # an attribute or a variable has been deleted
            now = []
        if len(now) != len(self.values):
            return Change(self, self.names[-1], None, None)
        for i, (old, new) in enumerate(zip(self.values, now, strict=True)):
            if not is_same(old, new):
                return Change(self, self.names[min(i, len(self.names) - 1)], old, new)
        self.values = now
        return None


@dataclass
class Change:
    probe: Probe
    name: str
    old: Any
    new: Any

    @property
    def is_numeric(self) -> bool:
        pair = self.old, self.new
        return all(isinstance(x, numbers.Number) and not isinstance(x, bool) for x in pair)

    def __str__(self) -> str:
        shown = (
            isinstance(self.old, _PLAIN) and isinstance(self.new, _PLAIN) and self.old != self.new
        )
        return f"{self.name} changed" + (f" from {self.old!r} to {self.new!r}" if shown else "")


def names_in(code: CodeType) -> set[str]:
    inner = (names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


def _is_users(function: FunctionType) -> bool:
    in_library = function.__code__.co_filename.startswith(_LIBRARIES)
    return not in_library and not str(function.__module__).startswith(_OWN)


class Guards:
    """Modules, optimizers and the like say what matters of them in `_add_guards(guards, name)`."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}  # those that were found
        self._probes: list[Probe] = []
        self._reads: list[Callable[[], Iterable[Any]]] = []
        self._values: list[Any] = []
        self._seen: dict[Any, Any] = {}

    def first_change(self, *, follow: bool = True) -> Change | None:
        """Nearly always, every value is still the very same object."""
        try:
            now = [*chain.from_iterable(map(call, self._reads))]
            if len(now) == len(self._values) and all(map(is_, now, self._values)):
                return None
        except (AttributeError, ValueError):
            pass
        for probe in self._probes:
            if change := probe.change():
                if not (follow and probe.follow and probe.follow()):
                    return change
                probe.values = [*probe.read()]
        self._values = [value for probe in self._probes for value in probe.values]
        return None

    def changes(self) -> list[Change]:
        return [change for probe in self._probes if (change := probe.change())]

    def probe(
        self,
        names: Sequence[str],
        read: Callable[[], Iterable[Any]],
        follow: Callable[[], bool] | None = None,
    ) -> list[Any]:
        """Watches what `read` gives. The last name stands for the whole. Returns the values."""
        values = [*read()]
        self._probes.append(Probe(names, read, values, follow))
        self._reads.append(read)
        self._values += values
        return values

    def attributes(self, thing: Any, names: Sequence[str], name: str) -> list[Any]:
        read = partial(map, partial(getattr, thing), names)
        return self.probe([*(f"{name}.{key}" for key in names), name], read) if names else []

    def weights(self, tensors: Iterable[Tensor]) -> None:
        """Whether these are frozen, and their hooks."""
        new = [x for x in tensors if isinstance(x, Parameter) and self._is_new(x)]
        for field in ("requires_grad", "_hooks") if new else ():
            names = [f"{field.strip('_')} of a parameter of shape {x.shape}" for x in new]
            self.probe(names, partial(map, attrgetter(field), new))

    def _is_new(self, thing: Any, *how: Any) -> bool:
        key = id(thing), *how
        return key not in self._seen and self._seen.setdefault(key, thing) is thing

    def contents(self, nest: Any, name: str, keys: str = "{}[{!r}]") -> None:
        """All that is in a list, tuple or dict, at any depth."""
        if isinstance(nest, set) and self._is_new(nest):
            self.probe([name], lambda: [bool(nest)])
        if not isinstance(nest, list | tuple | dict):
            return self.reach(nest, name)
        if self._is_new(nest):
            items = list(nest.items() if isinstance(nest, dict) else enumerate(nest))
            names = [keys.format(name, key if isinstance(key, _PLAIN) else ...) for key, _ in items]
            if not isinstance(nest, tuple):
                self.probe([*names, name], nest.values if isinstance(nest, dict) else nest.__iter__)
            for inner, (_, item) in zip(names, items, strict=True):
                self.contents(item, inner)

    def everything(self, thing: Any, name: str) -> None:
        self.contents(vars(thing), name, "{}.{}")

    def reach(self, thing: Any, name: str, used: Iterable[str] = ()) -> None:
        """What the body may read of a value. Of a plain object, that is the attributes `used`."""
        if isinstance(thing, Tensor):
            self.tensors[id(thing)] = thing
        elif isinstance(thing, list | tuple | dict):
            self.contents(thing, name)
        elif isinstance(thing, MethodType):
            self.reach(thing.__func__, name)
            code = getattr(thing.__func__, "__code__", None)
            self.reach(thing.__self__, "self", names_in(code) if code else ())
        elif isinstance(thing, partial):
            self.contents((thing.func, thing.args, thing.keywords), name)
        elif isinstance(thing, FunctionType):
            self._function(thing)
        elif not isinstance(thing, _PLAIN):
            if hasattr(type(thing), "_add_guards") and self._is_new(thing):
                thing._add_guards(self, name)
            self._object(thing, name, {*used, "__call__"})

    def _function(self, function: FunctionType) -> None:
        if not self._is_new(function):
            return
        self.reach(getattr(function, "__wrapped__", None), function.__name__)
        if not _is_users(function):
            return
        code, scope = function.__code__, function.__globals__
        used, cells = names_in(code), {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                cells[name] = cell, cell.cell_contents
        known = sorted(used & scope.keys())
        if cells:
            self.probe([*cells], partial(map, _CONTENTS, [cell for cell, _ in cells.values()]))
        if known:
            self.probe(known, partial(map, scope.get, known))
        for name, value in [
            *((k, v) for k, (_, v) in cells.items()),
            *((k, scope[k]) for k in known),
        ]:
            self.reach(value, name, used)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.reach(default, f"a default of {function.__name__}", used)

    def _object(self, thing: Any, name: str, used: set[str]) -> None:
        if isinstance(thing, ModuleType) and _is_library(thing):
            return
        found = []
        for key in sorted(used):
            member = inspect.getattr_static(thing, key, _MISSING)
            if member is _MISSING or not self._is_new(thing, key):
                continue
            method = member.fget if isinstance(member, property) else member
            method = getattr(method, "__func__", method)
            if isinstance(method, FunctionType):
                if _is_users(method):
                    self.reach(method, key)
                    self._object(thing, name, names_in(method.__code__))
            elif not hasattr(type(member), "__get__") or (
                isinstance(member, MemberDescriptorType) and hasattr(thing, key)
            ):
                found.append(key)
        if hasattr(type(thing), "_add_guards"):  # which has seen to the object's own attributes
            found = [key for key in found if key not in vars(thing) and not key.startswith("_")]
        for key, value in zip(found, self.attributes(thing, found, name), strict=True):
            self.reach(value, f"{name}.{key}", used)


_MISSING = object()


def _is_library(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return file is None or file.startswith(_LIBRARIES) or f"{module.__name__}.".startswith(_OWN)
