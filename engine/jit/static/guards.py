"""Guards: what a static trace's Python body depends on, and whether that is still the same."""

from __future__ import annotations

import contextlib
import dis
import inspect
import numbers
import os
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, call, is_not
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from ...tensor import Parameter, Tensor

_PLAIN = (numbers.Number, str, bytes, np.generic, type(None))
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OWN = __name__.partition(".")[0] + "."
_MOST_BYTES = 1 << 16  # of an array whose values are compared
_MISSING = object()
_CONTENTS = attrgetter("cell_contents")


def is_plain(x: Any) -> bool:
    return isinstance(x, (*_PLAIN, np.dtype, range, slice))


def is_same(a: Any, b: Any) -> bool:
    """Identity, or equality for plain values. `==` on tensors or arrays would compute."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, str | bytes):
        return a == b
    return isinstance(a, _PLAIN) and repr(a) == repr(b)  # which tells 0.0 from -0.0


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
        shown = all(isinstance(x, numbers.Number | str) for x in (self.old, self.new))
        return f"{self.name} changed" + (f" from {self.old!r} to {self.new!r}" if shown else "")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_users(function: FunctionType) -> bool:
    in_library = function.__code__.co_filename.startswith(_LIBRARIES)
    return not in_library and not str(function.__module__).startswith(_OWN)


class Guards:
    """Modules, optimizers and the like say what matters of them in `_add_guards(guards, name)`."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}  # those that were found
        # The attributes that the user's code names, wherever it does, and those that it sets.
        self.named = {"__call__", "__getattr__", "__getitem__", "forward", "backward", "bprop"}
        self._set: set[str] = set()
        self._objects: list[tuple[Any, str]] = []
        self._probes: list[Probe] = []
        self._reads: list[Callable[[], Iterable[Any]]] = []
        self._values: list[Any] = []
        self._seen: dict[Any, Any] = {}

    def first_change(self, *, follow: bool = True) -> Change | None:
        """Nearly always, every value is still the very same object."""
        try:
            now = [*chain.from_iterable(map(call, self._reads))]
            if len(now) == len(self._values) and not any(map(is_not, now, self._values)):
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

    def expect(self, names: Sequence[str], read: Callable[[], Iterable[Any]], value: Any) -> None:
        """Demands that all that `read` gives is `value`, whatever it is now."""
        self._probes.append(Probe(names, read, [value] * len(names)))
        self._reads.append(read)
        self._values += self._probes[-1].values

    def attributes(self, thing: Any, names: Sequence[str], name: str) -> list[Any]:
        read = partial(map, partial(getattr, thing), names, repeat(_MISSING))
        return self.probe([f"{name}.{key}" for key in names], read) if names else []

    def weights(self, tensors: Iterable[Tensor]) -> None:
        """Their hooks, and whether they are frozen."""
        new = [x for x in tensors if self._is_new(x)]
        watched: list[tuple[str, list[Any]]] = [
            ("_hooks", new),
            ("requires_grad", [x for x in new if isinstance(x, Parameter)]),
        ]
        for field, owners in watched:
            if names := [f"{field.strip('_')} of a tensor of shape {x.shape}" for x in owners]:
                self.probe(names, partial(map, attrgetter(field), owners))

    def has_seen(self, thing: Any) -> bool:
        return (id(thing),) in self._seen

    def _is_new(self, thing: Any, *how: Any) -> bool:
        key = id(thing), *how
        return key not in self._seen and self._seen.setdefault(key, thing) is thing

    def everything(self, thing: Any, name: str) -> None:
        """All of an object's own attributes."""
        own = vars(thing)
        for key, value in zip(
            own, self.probe([*(f"{name}.{key}" for key in own), name], own.values), strict=True
        ):
            self.reach(value, f"{name}.{key}")

    def reach(self, thing: Any, name: str) -> None:
        """What the body may read of a value: all in a container, and of an object what is named."""
        if isinstance(thing, Tensor):
            self.tensors[id(thing)] = thing
        elif is_plain(thing) or thing is _MISSING or not self._is_new(thing):
            pass
        elif isinstance(thing, np.ndarray):
            if thing.nbytes <= _MOST_BYTES:
                self.probe([f"the array {name}"], lambda: [thing.tobytes()])
        elif isinstance(thing, MethodType):
            self.reach(thing.__self__, "self")
            self.reach(thing.__func__, name)
        elif isinstance(thing, partial):
            self.reach((thing.func, thing.args, thing.keywords), name)
        elif isinstance(thing, FunctionType):
            self._function(thing)
        elif isinstance(thing, ModuleType) and _is_library(thing):
            pass
        else:
            if hasattr(type(thing), "_add_guards"):
                thing._add_guards(self, name)
            elif isinstance(thing, Mapping | Sequence | Set) and thing is not os.environ:
                self._contents(thing, name)
            if type(thing) not in (tuple, list, dict, set):
                self._objects.append((thing, name))
                self._object(thing, name, self.named)

    def _contents(self, nest: Any, name: str) -> None:
        keyed = hasattr(nest, "keys")
        items = list(nest.items() if keyed else enumerate(nest))
        names = [f"{name}[{key if isinstance(key, _PLAIN) else ...!r}]" for key, _ in items]
        if keyed:
            self.probe([f"the keys of {name}"], nest.keys)
        if not isinstance(nest, tuple):
            self.probe([*names, name], nest.values if keyed else nest.__iter__)
        for inner, (_, item) in zip(names, items, strict=True):
            self.reach(item, inner)

    def _function(self, function: FunctionType) -> None:
        self.reach(getattr(function, "__wrapped__", None), function.__name__)
        if not _is_users(function):
            return
        code, scope = function.__code__, function.__globals__
        words: defaultdict[str, set[str]] = defaultdict(set)
        for x in _instructions(code):
            if isinstance(x.argval, str):
                words[x.opname].add(x.argval)
        found, cells = {}, []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                found[name] = cell.cell_contents
                cells.append(cell)
        if cells:
            self.probe([*found], partial(map, _CONTENTS, cells))
        if known := sorted(words["LOAD_GLOBAL"] & scope.keys() | words["STORE_GLOBAL"]):
            found |= zip(known, self.probe(known, partial(map, scope.get, known)), strict=True)
        found[f"the defaults of {function.__name__}"] = (
            function.__defaults__,
            function.__kwdefaults__,
        )

        # A string counts too, for `getattr`.
        named = words["LOAD_ATTR"] | words["LOAD_METHOD"] | words["LOAD_CONST"]
        fresh = named - self.named | words["STORE_ATTR"] - self._set
        self.named |= fresh
        self._set |= words["STORE_ATTR"]
        for thing, name in self._objects[:] if fresh else ():
            self._object(thing, name, fresh)
        for name, value in found.items():
            self.reach(value, name)

    def _object(self, thing: Any, name: str, keys: set[str]) -> None:
        has_own = hasattr(type(thing), "_add_guards")  # and so has seen to its own attributes
        found, methods = [], []
        for key in sorted(keys):
            member = inspect.getattr_static(thing, key, _MISSING)
            may_appear = key in self._set and not has_own and not isinstance(thing, type)
            if (member is _MISSING and not may_appear) or not self._is_new(thing, key):
                continue
            method = member.fget if isinstance(member, property) else member
            method = (
                getattr(method, "__func__", method)
                if isinstance(method, staticmethod | classmethod)
                else method
            )
            is_own = key in getattr(thing, "__dict__", ())
            if isinstance(method, FunctionType) and not is_own:
                methods.append(method)
            elif has_own and (is_own or key.startswith("_")):
                continue
            elif (
                is_own
                or isinstance(member, MemberDescriptorType)
                or not hasattr(type(member), "__get__")
            ):
                found.append(key)
            elif hasattr(type(member), "_add_guards"):  # a traced method
                methods.append(member)
        for key, value in zip(found, self.attributes(thing, found, name), strict=True):
            self.reach(value, f"{name}.{key}")
        for method in methods:
            self.reach(method, name)


def _is_library(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return file is None or file.startswith(_LIBRARIES) or f"{module.__name__}.".startswith(_OWN)
