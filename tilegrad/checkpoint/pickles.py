"""Reads pickles of arrays, plain containers and settings, such as MegEngine's state dicts.

A pickle may call whatever it can name. Here it can name only stand-ins that note their arguments,
and the arrays are made afterwards, from checked values: NumPy itself trusts what it is given.
"""

import argparse
import datetime
import io
import math
import pickle
import pickletools
import re
from collections import OrderedDict
from collections.abc import Callable
from pathlib import PurePath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from ..engine.container import TOO_DEEP


class _Refused(ValueError):
    pass


class _Dtype:
    __slots__ = ("code", "order")

    def __init__(self, code: str, *flags: Any) -> None:
        if not re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16|[SU][1-9]\d{0,5}", code):
            raise _Refused(f"it holds an array of the type {code!r:.20}, which is not numbers")
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = {"<": "<", ">": ">"}.get(state[1], "=")

    def build(self) -> Any:
        return np.dtype(self.code)


class _Array:
    __slots__ = ("parts",)

    def __init__(self, *placeholder: Any) -> None:
        self.parts: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.parts = data, dtype, shape, "F" if fortran else "C"

    def build(self) -> Any:
        (data, dtype, shape, order), self.parts = self.parts, ()  # which frees the pickle's copy
        array = np.frombuffer(data, np.dtype(dtype.order + dtype.code))
        if array.size != math.prod(shape):
            raise ValueError(f"an array of the shape {shape} has {array.size} values")
        return array.reshape(shape, order=order).astype(dtype.code)


class _FromBuffer(_Array):
    __slots__ = ("axes",)

    def __init__(self, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> None:
        self.parts, self.axes = (data, dtype, shape, "F" if order == "F" else "C"), axes

    def build(self) -> Any:
        return super().build().transpose(self.axes) if self.axes else super().build()


class _Scalar(_Array):
    __slots__ = ()

    def __init__(self, dtype: Any, data: Any) -> None:
        self.parts = data, dtype, (), "C"

    def build(self) -> Any:
        return super().build()[()]


class _Settings:
    """Stands for a namespace, whose attributes a pickle could otherwise set without a check."""

    __slots__ = ("values",)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.values = dict(state)


class _Text(str):
    __slots__ = ()


def _refuse(*args: Any) -> Any:
    raise _Refused("it holds something other than arrays and plain containers")


def _listed(items: Any = (), *limit: Any) -> list[Any]:
    """`list` itself would spell out a range of any length."""
    return [*items] if isinstance(items, list | tuple) else _refuse()


_NUMPY = {
    "multiarray._reconstruct": _Array,
    "multiarray.scalar": _Scalar,
    "numeric._frombuffer": _FromBuffer,
}
_BUILT_IN = {
    "bytes": lambda: b"",  # protocol 2 has no bytes, and spells them so or with `encode`
    "complex": complex,
    "frozenset": lambda items=(): frozenset(_listed(items)),
    "set": lambda items=(): set(_listed(items)),
    "range": range,
    "slice": slice,
    # What makes a defaultdict's missing values.
    **dict.fromkeys(("dict", "float", "int", "list", "long"), _refuse),
}
_PATHS = {"Posix": PurePosixPath, "Windows": PureWindowsPath}

# What a pickle may name, and what it gets for that.
ADMITTED: dict[str, Any] = {
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "__builtin__.xrange": range,
    "argparse.Namespace": _Settings,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *factory: {},
    "collections.deque": _listed,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "torch.torch_version.TorchVersion": _Text,
    "types.SimpleNamespace": _Settings,
    **{f"numpy.{core}.{name}": x for core in ("core", "_core") for name, x in _NUMPY.items()},
    **{f"{home}.{k}": x for home in ("builtins", "__builtin__") for k, x in _BUILT_IN.items()},
    **{
        f"datetime.{x}": getattr(datetime, x) for x in ("date", "datetime", "timedelta", "timezone")
    },
    **{
        f"{home}.{pure}{system}Path": x
        for home in ("pathlib", "pathlib._local")
        for pure in ("", "Pure")
        for system, x in _PATHS.items()
    },
}
_PLAIN = int, float, complex, bytes, range, PurePath, datetime.date, datetime.timedelta


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        make = ADMITTED.get(f"{module}.{name}")
        if make is None:
            raise _Refused(
                f"it asks for {module}.{name}, and only arrays and plain containers are read "
                "from a pickle: save a state_dict() instead"
            )
        # Each is new, since a pickle may also set the attributes of what it names.
        if make in (_Settings, _Text):
            return type(name, (make,), {"__slots__": ()})
        return lambda *args: make(*args)


def _check_sizes(data: bytes) -> None:
    """The unpickler would set memory aside for whatever length or number the file claims."""
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and argument > len(data):  # type: ignore[operator]
            raise ValueError(f"it numbers an object {argument:,}")


def built(saved: Any, other: Callable[[Any], Any] = _refuse) -> Any:
    """The values that the stand-ins are for. `other` gives those of objects of other kinds."""
    done: dict[int, Any] = {}  # what the file shares is built once

    def build(x: Any) -> Any:
        if isinstance(x, _Array | _Dtype):
            return x.build()
        if isinstance(x, _Settings):
            return argparse.Namespace(**walk(getattr(x, "values", None)) or {})
        if isinstance(x, dict):
            return {walk(key): walk(value) for key, value in dict.items(x)}
        if isinstance(x, slice):
            return slice(walk(x.start), walk(x.stop), walk(x.step))
        for kind in (list, tuple, set, frozenset):
            if isinstance(x, kind):
                return kind(map(walk, x))
        return other(x)

    def walk(x: Any) -> Any:
        if x is None or isinstance(x, (str, *_PLAIN)):
            return str(x) if isinstance(x, str) else x
        if id(x) not in done:
            done[id(x)] = build(x)
        return done[id(x)]

    try:
        return walk(saved)
    except RecursionError:
        raise _Refused(f"it {TOO_DEEP}") from None


def read_pickle(data: bytes) -> Any:
    try:
        _check_sizes(data)
        return built(_Unpickler(io.BytesIO(data)).load())
    except (_Refused, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"it is a truncated or damaged pickle: {error!s:.200}") from None
