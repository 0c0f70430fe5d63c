"""Guards: what a static trace's Python body depends on, found by reading its bytecode."""

from __future__ import annotations

import contextlib
import dis
import inspect
import os
import pickle
import random
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import repeat
from operator import attrgetter
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from ...tensor import Tensor, hooks_on
from ..tracer import untraced
from .numbers import Formulas, Group, Settings, unwrapped
from .probes import PLAIN, Change, Probes, Read, is_plain

# Libraries whose own variables decide nothing that a step records. All other code is followed.
_TRUSTED = {__name__.partition(".")[0], "einops", "ml_dtypes", "numpy", "scipy", "torch", "triton"}
_STDLIB = sysconfig.get_path("stdlib")
_MOST_BYTES = 1 << 16  # of an array whose values are compared
_MOST_UNNAMED = 256  # items in a module's container that no code names
_MISSING = object()
_CONTENTS = attrgetter("cell_contents")
_CONTAINERS = list, dict, set, frozenset, deque
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState

# What a schedule's methods read, since our own code is not followed.
_READS = dict.fromkeys(("get_lr", "get_last_lr"), ("base_lrs", "current_epoch"))

# How code uses the value of a name: all of it, its `len` or `vars`, or an item at a constant key.
_ALL = object()
Uses = dict[str, set[Any]]


def _is_trusted(module: str, file: str | None) -> bool:
    top = module.partition(".")[0]
    is_installed = file is None or file.startswith((_STDLIB, "<frozen"))
    return top in _TRUSTED or (top in sys.stdlib_module_names and is_installed)


def _is_trusted_module(module: ModuleType) -> bool:
    is_ours = _is_trusted(type(module).__module__, "")  # as the stand-ins for other libraries are
    return is_ours or _is_trusted(module.__name__, vars(module).get("__file__"))


def _use(code: list[dis.Instruction], at: int) -> Any:
    """How the instructions around it use what one of them loads."""
    after = [x for x in code[at + 1 : at + 7] if x.opname != "PRECALL"]
    names, start = [x.opname for x in after], at
    if names[:2] == ["LOAD_CONST", "BINARY_SUBSCR"]:
        return after[0].argval
    if after[0].argval == "get" and names[1:2] == ["LOAD_CONST"]:
        count = 2 if names[2:3] == ["LOAD_CONST"] else 1
        if [(x.opname, x.arg) for x in after[count + 1 : count + 2]] == [("CALL", count)]:
            return after[1].argval
    while code[start].opname == "LOAD_ATTR":
        start -= 1
    callee = code[start - 1].argval if code[start - 1].opname != "LOAD_CONST" else None
    if callee == "len" and names[:1] == ["CALL"] and after[0].arg == 1:
        return len
    ends = any((x.opname, x.arg) == ("CALL", count) for count, x in enumerate(after[1:3], 2))
    is_spelt = names[0] in ("LOAD_ATTR", "LOAD_METHOD") or (names[0] == "LOAD_CONST" and ends)
    takes_all = callee in ("vars", "asdict", "astuple") and names[0] == "CALL"
    takes_any = callee == "getattr" and not is_spelt
    return vars if takes_all or takes_any or after[0].argval == "__dict__" else _ALL


def _words(code: CodeType) -> Iterator[tuple[str, str, Any]]:
    """Each instruction that has a name or a string, with that and its use."""
    instructions = [*dis.get_instructions(code)]
    for at, x in enumerate(instructions):
        if isinstance(x.argval, str):
            yield x.opname, x.argval, _ALL if x.opname == "LOAD_CONST" else _use(instructions, at)
        elif isinstance(x.argval, CodeType):
            yield from _words(x.argval)


def _method(member: Any) -> Any:
    member = member.fget if isinstance(member, property) else member
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _holds_members(nest: Any) -> bool:
    items = nest.values() if isinstance(nest, Mapping) else nest
    return len(nest) <= _MOST_UNNAMED and any(
        isinstance(x, Tensor) or hasattr(type(x), "_add_guards") for x in items
    )


class Guards:
    """Modules, optimizers and the like say what matters of them in `_add_guards(guards, name)`.

    What they call `versioned` changes only with `mutation.version`, and is seldom checked.
    """

    def __init__(self, varying: defaultdict[int, set[str]] | None = None) -> None:
        self.tensors: dict[int, Tensor] = {}  # those that were found
        # The attributes that the user's code names, wherever it does, and how it uses them.
        self.named = {"__call__", "__getattr__", "__getitem__", "forward", "backward", "bprop"}
        self.named.add("_held")  # the list of a ModuleList, which may be empty for now
        self._uses: Uses = {}
        self.direct, self.versioned = Probes(), Probes()
        self.groups: list[Settings] = []
        self.formulas = Formulas(self.direct)
        self._varying = varying  # by a group's id. With None, no call is to follow
        self._dormant: defaultdict[int, list[FunctionType]] = defaultdict(list)  # by their code
        self._at_the_end = Probes()
        self._set: set[str] = set()  # the attributes that the user's code sets, or may find absent
        self._objects: list[tuple[Any, str]] = []
        self._seen: dict[Any, Any] = {}
        self._pending: deque[Callable[[], None]] = deque()
        self._draws: list[tuple[Callable[[], Any], bytes]] = []
        self.has_drawn = False

    def close(self) -> None:
        """Is called as the body ends, and so before its last program compiles."""
        if sys.getprofile() == self._wake:
            sys.setprofile(None)
        self.formulas.is_open = False
        for settings in self.groups:
            settings.close()
        self.has_drawn |= any(pickle.dumps(state()) != before for state, before in self._draws)
        self._draws.clear()

    def changes(self) -> list[Change]:
        return [*self.direct.changes(), *self.versioned.changes(), *self._at_the_end.changes()]

    def watch_draws(self, *states: Callable[[], Any]) -> None:
        self._draws += [(state, pickle.dumps(state())) for state in states]

    def has_seen(self, thing: Any) -> bool:
        return (id(thing),) in self._seen

    def _is_new(self, thing: Any, *how: Any) -> bool:
        key = id(thing), *how
        return key not in self._seen and self._seen.setdefault(key, thing) is thing

    # For `_add_guards`

    def probe(self, names: Sequence[str], read: Read, versioned: bool = False) -> list[Any]:
        """Watches what `read` gives, and returns it. The last name stands for the whole."""
        return (self.versioned if versioned else self.direct).add(names, read, unwrapped(read()))

    def attributes(self, thing: Any, names: Sequence[str], name: str) -> list[Any]:
        read = partial(map, partial(getattr, thing), names, repeat(_MISSING))
        return self.probe([f"{name}.{key}" for key in names], read) if names else []

    def weights(self, tensors: Iterable[Tensor]) -> None:
        """Their hooks, and whether they are frozen."""
        new = [x for x in tensors if self._is_new(x)]
        reads = {"hooks": hooks_on, "requires_grad": lambda x: getattr(x, "requires_grad", True)}
        for field, read in reads.items() if new else ():
            names = [f"{field} of a tensor of shape {x.shape}" for x in new]
            self.versioned.add(names, partial(map, read, new))

    def everything(self, thing: Any, name: str) -> None:
        """All of an object's own attributes."""
        own = vars(thing)
        self.probe([*(f"{name}.{key}" for key in own), name], own.values)
        for key, value in own.items():
            self.reach(value, f"{name}.{key}")

    def module(self, module: Any, name: str, versioned: bool) -> None:
        """As `everything`, but data in its containers counts only where code names it."""
        own, self._seen[id(module), "module"] = vars(module), module
        self.probe([*(f"{name}.{key}" for key in own), name], own.values, versioned)
        for key, value in own.items():
            is_data = isinstance(value, _CONTAINERS) and not _holds_members(value)
            if not (is_data or isinstance(value, np.ndarray)):
                self.reach(value, f"{name}.{key}")

    def settings(
        self, group: Group, name: str, read: Read, send: Callable[[], bool], is_custom: bool
    ) -> None:
        """An optimizer's group, whose numbers may move between calls."""
        self._at_the_end.add([*(f"{name}[{key!r}]" for key in group), name], read)
        is_read = partial(lambda named: is_custom or "param_groups" in named, self.named)
        varying = set() if self._varying is None else self._varying[id(group)]
        self.groups.append(Settings(group, name, read, send, is_read, varying))
        self.groups[-1].open(self.formulas)

    def reach(self, thing: Any, name: str, uses: Iterable[Any] = (_ALL,)) -> None:
        """Guards what the body uses of a container, and what it names of an object."""
        if isinstance(thing, Tensor):
            self.tensors[id(thing)] = thing
            if any(key[0] != "_" and key != "name" for key in vars(thing)):  # the user's own
                self._visit_later(partial(self._visit, thing, name, {_ALL}))
        elif not is_plain(thing) and thing is not _MISSING:
            self._visit_later(partial(self._visit, thing, name, {*uses}))

    # Finding

    def _visit_later(self, visit: Callable[[], None]) -> None:
        """A queue, since a library's objects may lead on further than recursion can."""
        self._pending.append(visit)
        if len(self._pending) == 1:
            while self._pending:
                self._pending[0]()
                self._pending.popleft()

    def _visit(self, thing: Any, name: str, uses: set[Any]) -> None:
        is_record = not (callable(thing) or isinstance(thing, ModuleType))
        if vars in uses and is_record and type(thing).__dictoffset__ and self._is_new(thing, vars):
            self.everything(thing, name)
        if uses.isdisjoint((_ALL, vars)) and type(thing) in (dict, list):
            for key in uses:
                self._item(thing, name, key)
        elif not self._is_new(thing):
            pass
        elif isinstance(thing, np.ndarray):
            if thing.nbytes <= _MOST_BYTES:
                self.probe([f"the array {name}"], lambda: [thing.tobytes()])
        elif isinstance(thing, _GENERATORS) and not isinstance(thing, random.SystemRandom):
            self.watch_draws(lambda: thing)
        elif isinstance(thing, MethodType):
            self.reach(thing.__self__, "self")
            self.reach(thing.__func__, name)
        elif isinstance(thing, partial):
            self.reach((thing.func, thing.args, thing.keywords), name)
        elif isinstance(thing, FunctionType):
            self._function(thing)
        elif isinstance(thing, ModuleType) and _is_trusted_module(thing):
            pass
        else:
            if hasattr(type(thing), "_add_guards"):
                thing._add_guards(self, name)
            elif isinstance(thing, Mapping | Sequence | Set) and thing is not os.environ:
                self._contents(thing, name)
            if type(thing) not in (tuple, list, dict, set):
                self._objects.append((thing, name))
                self._object(thing, name, self.named)
                self._methods(thing if isinstance(thing, type) else type(thing))

    def _methods(self, kind: type) -> None:
        """No name leads to those that `super()`, an operator, `with` or a constructor calls."""
        for base in kind.__mro__:
            if self._is_new(base, "methods") and not _is_trusted(str(base.__module__), ""):
                for key, member in vars(base).items():
                    method = _method(member)
                    if isinstance(method, FunctionType):
                        self._function(method, is_named=False, is_likely=key in self.named)

    def _item(self, nest: Any, name: str, key: Any) -> None:
        def read() -> list[Any]:
            try:
                return [len(nest) if key is len else nest[key]]
            except (LookupError, TypeError):
                return [_MISSING]

        if self._is_new(nest, "item", key):
            name = f"len({name})" if key is len else f"{name}[{key!r}]"
            self.reach(self.probe([name], read)[0], name)

    def _contents(self, nest: Any, name: str) -> None:
        keyed = hasattr(nest, "keys")
        items = list(nest.items() if keyed else enumerate(nest))
        names = [f"{name}[{key if isinstance(key, PLAIN) else ...!r}]" for key, _ in items]
        if keyed:
            self.probe([f"the keys of {name}"], nest.keys)
        if not isinstance(nest, tuple):
            self.probe([*names, name], nest.values if keyed else nest.__iter__)
        for inner, (_, item) in zip(names, items, strict=True):
            self.reach(item, inner)

    def _function(
        self, function: FunctionType, is_named: bool = True, is_likely: bool = True
    ) -> None:
        """Installed or unnamed code is followed once it runs, or under a profiler if it may."""
        wrapped = getattr(function, "__wrapped__", None)
        if isinstance(wrapped, FunctionType) and not is_named:
            self._function(wrapped, is_named, is_likely)
        elif is_likely:
            self.reach(wrapped, function.__name__)
        code, scope = function.__code__, function.__globals__
        if _is_trusted(str(scope.get("__name__")), code.co_filename):
            return
        may_not_run = "-packages" in code.co_filename or not is_named
        if may_not_run and self._varying is not None and sys.getprofile() in (None, self._wake):
            self._dormant[id(code)].append(function)
            sys.setprofile(self._wake)
        elif is_likely:
            self._follow(function)

    def _wake(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and id(frame.f_code) in self._dormant:
            with untraced():
                for function in self._dormant.pop(id(frame.f_code)):
                    self._visit_later(partial(self._follow, function))

    def _follow(self, function: FunctionType) -> None:
        if not self._is_new(function, "code"):
            return
        code, scope = function.__code__, function.__globals__
        words: defaultdict[str, Uses] = defaultdict(lambda: defaultdict(set))
        for instruction, word, use in _words(code):
            if word != "__init__":  # as `super().__init__()` does not run every object's
                words[instruction][word].add(use)
            for implied in _READS.get(word, ()):
                words["LOAD_ATTR"][implied].add(_ALL)
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                self.reach(cell.cell_contents, name, words["LOAD_DEREF"].get(name, [_ALL]))
                cells[name] = cell
        if cells:
            self.probe([*cells], partial(map, _CONTENTS, [*cells.values()]))
        if known := sorted(words["LOAD_GLOBAL"].keys() & scope | words["STORE_GLOBAL"].keys()):
            values = self.probe(known, partial(map, scope.get, known))
            for name, value in zip(known, values, strict=True):
                self.reach(value, name, words["LOAD_GLOBAL"][name])
        for name in words["IMPORT_NAME"]:
            self.reach(sys.modules.get(name), name)
        defaults = function.__defaults__, function.__kwdefaults__
        self.reach(defaults, f"the defaults of {function.__name__}")

        asks = words["LOAD_GLOBAL"].keys() & {"getattr", "hasattr"}
        fresh = {*words["STORE_ATTR"], *(words["LOAD_CONST"] if asks else ())} - self._set
        self._set |= fresh
        self.named |= fresh
        # A string counts too, for `getattr`.
        for instruction in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST", "IMPORT_FROM"):
            for word, uses in words[instruction].items():
                if not uses <= self._uses.setdefault(word, set()):
                    self._uses[word] |= uses
                    self.named.add(word)
                    fresh.add(word)
        for thing, name in self._objects if fresh else ():
            self._object(thing, name, fresh)

    def _object(self, thing: Any, name: str, keys: Iterable[str]) -> None:
        has_own = hasattr(type(thing), "_add_guards")  # and so has seen to its own attributes
        is_open = not (has_own or isinstance(thing, type) or hasattr(type(thing), "__getattr__"))
        found = []
        for key in sorted(keys):
            member = inspect.getattr_static(thing, key, _MISSING)
            if member is _MISSING and not (is_open and key in self._set):
                continue
            method = _method(member)
            is_own, uses = key in getattr(thing, "__dict__", ()), self._uses.get(key, [_ALL])
            is_descriptor = hasattr(type(member), "__get__") and not is_own
            if is_descriptor and not isinstance(member, MemberDescriptorType):
                if isinstance(method, FunctionType):
                    self._visit_later(partial(self._function, method, not key.startswith("__")))
                elif hasattr(type(method), "_add_guards"):
                    self.reach(method, name)
            elif has_own and is_own:
                if (id(thing), "module") in self._seen:  # which leaves its data to the names
                    self.reach(member, f"{name}.{key}", uses)
                    is_users = not _is_trusted(type(thing).__module__, "")
                    found += [key] * (is_users and is_plain(member))  # however it is set
            else:
                self.reach(getattr(thing, key, _MISSING), f"{name}.{key}", uses)
                found.append(key)
        self.attributes(thing, [key for key in found if self._is_new(thing, key)], name)
