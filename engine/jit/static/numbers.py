"""Symbolic floats, by which a replay follows a schedule through a user's own optimizer.

Once a setting has moved between calls, the next recording finds a `Symbol` in its place.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...dispatch import is_recorded
from ...tensor import NOT_OPERANDS, Tensor
from .probes import Change, Probes, Read, are_identical, is_same

Group = dict[str, Any]
_AS_OPERANDS = operator.add, operator.sub, operator.mul, operator.truediv  # pass a number on as is


class Formulas:
    """The symbols of one recording."""

    def __init__(self, probes: Probes) -> None:
        self.probes = probes  # which hold the outcomes of their comparisons
        self.operands: dict[int, tuple[float, Callable[[], float]]] = {}  # by the float's id
        self.is_open = True


@dataclass(eq=False)
class Settings:
    """A guard on an optimizer's group. `varying` has the keys of it that have been seen to move."""

    group: Group
    name: str
    _read: Read
    _send: Callable[[], bool]
    _is_read: Callable[[], bool]
    varying: set[str]

    def __post_init__(self) -> None:
        self._then, self._last = dict(self.group), [*self._read()]
        self.followed: set[str] = set()
        self.frozen: set[str] = set()

    def open(self, formulas: Formulas) -> None:
        for key in self.varying & self.group.keys():
            value = self.group[key]
            parts = value if type(value) is tuple else (value,)
            if all(isinstance(x, float) for x in parts):
                symbols = [
                    Symbol(x, partial(self._part, key, i), {(self, key)}, formulas, (self, key, i))
                    for i, x in enumerate(parts)
                ]
                self.group[key] = tuple(symbols) if parts is value else symbols[0]
                self.followed.add(key)

    def close(self) -> None:
        self.group.update({key: _map(_plain, self.group[key]) for key in self.followed})

    def _part(self, key: str, i: int) -> Any:
        value = self.group[key]
        return _plain(value[i] if type(value) is tuple else value)

    def obstacle(self) -> str | None:
        """Brings the device up to date with the group, or says why a replay cannot follow it."""
        if are_identical([*self._read()], self._last):
            return None
        then, now = self._then, self.group
        moved = sorted(key for key in then.keys() | now if not is_same(then.get(key), now.get(key)))
        is_read = self._is_read()
        self.varying.update(moved if is_read else ())
        for key in moved if is_read else ():
            kinds = _map(type, then.get(key)), _map(type, now.get(key))
            if key not in self.followed - self.frozen or kinds[0] != kinds[1]:
                why = ", and the body needs it as a plain number" * (key in self.frozen)
                return f"{Change(f'{self.name}[{key!r}]', then.get(key), now.get(key))}{why}"
        if not self._send():
            return f"{self.name} changed in {', '.join(moved) or 'its place'}, and so its launches"
        self._last = [*self._read()]
        return None


def _map(f: Callable[[Any], Any], value: Any) -> Any:
    return tuple(map(f, value)) if type(value) is tuple else f(value)


def _plain(x: Any) -> Any:
    return x._value if type(x) is Symbol else x


def unwrapped(values: Iterable[Any]) -> list[Any]:
    """The values as they will be once their groups are closed."""
    return [
        _map(_plain, x) if type(x) is tuple and Symbol in map(type, x) else _plain(x)
        for x in values
    ]


def as_sent(group: Group) -> Group:
    """The group with numbers for its own symbols, for code that follows them by other means."""

    def plain(key: str, x: Any, i: int = 0) -> Any:
        if type(x) is tuple:
            return tuple(plain(key, part, i) for i, part in enumerate(x))
        home = x._home if type(x) is Symbol else None
        is_own = home and home[0].group["params"] is group["params"] and home[1:] == (key, i)
        return x._value if is_own else x

    return {key: plain(key, x) for key, x in group.items()}


class Symbol:
    """A float with its formula. Any use but arithmetic and comparison freezes its settings."""

    __class__ = np.float64  # type: ignore[assignment]  # so ops, and `isinstance`, take it

    def __init__(
        self,
        value: float,
        compute: Callable[[], float],
        sources: set[tuple[Settings, str]],
        formulas: Formulas,
        home: tuple[Settings, str, int] | None = None,
    ) -> None:
        self._value, self._compute, self._sources = value, compute, sources
        self._formulas, self._home = formulas, home

    def _frozen(self) -> float:
        for settings, key in self._sources if self._formulas.is_open else ():
            settings.frozen.add(key)
        return self._value

    def __getattr__(self, name: str) -> Any:
        value = self._frozen()
        return getattr(value if hasattr(value, name) else np.float64(value), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return float, (self._frozen(),)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*map(_frozen, inputs), **kwargs)

    def _apply(self, f: Callable[..., Any], *operands: Any) -> Any:
        formulas, values = self._formulas, [*map(_plain, operands)]
        symbols = [x for x in operands if type(x) is Symbol]
        if all(x._formulas.is_open for x in symbols):
            if all(isinstance(x, int | float) for x in values):
                value, compute = f(*values), partial(_evaluated, f, operands)
                if isinstance(value, float):
                    sources = {source for x in symbols for source in x._sources}
                    return Symbol(value, compute, sources, formulas)
                if isinstance(value, bool | np.bool_):
                    formulas.probes.add(["a test of a group's settings"], lambda: [compute()])
                    return value
            has_tensor = any(isinstance(x, Tensor) for x in values)
            if has_tensor and f in _AS_OPERANDS and not is_recorded(*values):  # a VJP may change it
                number = float(self._value) * 1.0  # an object of its own, which the recorder knows
                formulas.operands[id(number)] = number, self._compute
                return f(*(number if x is self else x for x in operands))
        return f(*map(_frozen, operands))


def _frozen(x: Any) -> Any:
    return x._frozen() if type(x) is Symbol else x


def _evaluated(f: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    return f(*[x._compute() if type(x) is Symbol else x for x in operands])


_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"
for _name in (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "bool"):
    _f = bool if _name == "bool" else getattr(operator, _name)
    setattr(Symbol, f"__{_name}__", lambda x, *y, f=_f: x._apply(f, x, *y))
    setattr(Symbol, f"__r{_name}__", lambda x, y, f=_f: x._apply(f, y, x))
for _name in ["float", "int", "round", "trunc", "floor", "ceil", "hash", "repr", "str", "format"]:
    setattr(Symbol, f"__{_name}__", lambda x, *y, f=f"__{_name}__": getattr(x._frozen(), f)(*y))
NOT_OPERANDS.add(Symbol)
