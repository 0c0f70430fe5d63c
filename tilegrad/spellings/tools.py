"""The few ways in which a spelling is attached."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import MethodType, ModuleType
from typing import Any

from .. import functional as F

Function = Callable[..., Any]

# Ours for PyTorch's keywords that mean the same.
KEYWORDS = {
    "dim": ("axis",),
    "dims": ("axis", "pattern"),
    "keepdim": ("keepdims",),
    "start_dim": ("start_axis",),
    "end_dim": ("end_axis",),
    "input": ("inp", "x", "pred"),
    "target": ("label",),
    "p": ("drop_prob", "ord"),
    "shifts": ("shift",),
    "label_smoothing": ("label_smooth",),
    "elementwise_affine": ("affine",),
    "output_size": ("oshp",),
    "fill_value": ("value",),
    "min": ("lower",),
    "max": ("upper",),
    "end": ("stop",),
    "steps": ("num",),
    "last_epoch": ("current_epoch",),
}


def with_keywords(f: Function) -> Function:
    """`f`, which also takes those of PyTorch's keywords that it has a parameter for."""
    own = inspect.signature(f).parameters
    renamed = {
        theirs: name
        for theirs, names in KEYWORDS.items()
        for name in names
        if name in own and theirs not in own
    }
    if renamed.keys() <= {"input"}:  # too rare to be worth a call in front of every such function
        return f

    @functools.wraps(f)
    def spelled(*args: Any, **kwargs: Any) -> Any:
        for theirs in renamed.keys() & kwargs.keys() if kwargs else ():
            if renamed[theirs] in kwargs:
                raise TypeError(f"{f.__name__}: takes {renamed[theirs]} or {theirs}, not both")
            kwargs[renamed[theirs]] = kwargs.pop(theirs)
        return f(*args, **kwargs)

    return spelled


def by_keyword(ours: Function, theirs: Function, *keywords: str) -> Function:
    """For a name that means something else in PyTorch. One of its keywords asks for that."""

    @functools.wraps(ours)
    def either(*args: Any, **kwargs: Any) -> Any:
        is_theirs = kwargs and not kwargs.keys().isdisjoint(keywords)
        return (theirs if is_theirs else ours)(*args, **kwargs)

    return either


def wrap_function(name: str, wrap: Callable[[Function], Function]) -> None:
    """Puts `wrap(F.name)` in each module of `F` that has the name."""
    old = getattr(F, name)
    new = wrap(old)
    if new is not old:
        new.__module__, new.__qualname__ = F.__name__, name  # by which pickle finds it
        for module in (F, F.nn, F.loss, F.metric, F.vision):
            if vars(module).get(name) is old:
                setattr(module, name, new)


class Method:
    """A method that NumPy does not see, or `np.squeeze(x)` would call it and give no array."""

    makes_way = True  # for a member of the same name

    def __init__(self, function: Function) -> None:
        self._function = function

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if sys._getframe(1).f_globals.get("__name__", "").startswith("numpy."):
            raise AttributeError
        return MethodType(self._function, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


class Refusal:
    """An attribute that cannot be offered. Reading it raises, with what to write instead."""

    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice = name, advice

    def __get__(self, instance: Any, owner: type) -> Any:
        raise AttributeError(f"a {owner.__name__} has no {self._name}: {self._advice}")


def add_methods(owner: type, **methods: Function) -> None:
    for name, function in methods.items():
        setattr(owner, name, Method(function))


def add_names(module: ModuleType, names: Mapping[str, Any], advise: Callable[[str], Any]) -> None:
    """`advise` may tell what to write for a name that the module still lacks."""

    def missing(name: str) -> Any:
        advice = None if name.startswith("_") else advise(name)
        end = f": {advice}" if advice else ""
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}{end}")

    vars(module).update(names, __getattr__=missing)


def sizes(args: tuple[Any, ...]) -> Any:
    """A shape that came as one argument, or size by size."""
    return args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
