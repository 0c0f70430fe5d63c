"""Reads pickles of arrays and plain containers, such as MegEngine's state dicts.

A pickle may call whatever it can name. Here it can name only stand-ins that note their arguments,
and the arrays are made afterwards, from checked values: NumPy itself trusts what it is given.
"""

import io
import math
import pickle
import pickletools
import re
from collections import OrderedDict
from typing import Any

import numpy as np


class _Refused(ValueError):
    pass


class _Dtype:
    __slots__ = ("code", "order")

    def __init__(self, code: str, *flags: Any) -> None:
        if not re.fullmatch(r"b1|[iu][1248]|f[248]", code):
            raise _Refused(f"it holds an array of the type {code!r:.20}, which is not numbers")
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = {"<": "<", ">": ">"}.get(state[1], "=")


class _Array:
    __slots__ = ("parts",)

    def __init__(self, *placeholder: Any) -> None:
        self.parts: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.parts = data, dtype, shape, "F" if fortran else "C"

    def build(self) -> Any:
        data, dtype, shape, order = self.parts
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


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each is a new function, since a pickle may also set the attributes of what it names.
        make = _ADMITTED.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if make is None:
            raise _Refused(
                f"it asks for {module}.{name}, and only arrays and plain containers are read "
                "from a pickle: save a state_dict() instead"
            )
        return lambda *args: make(*args)


_ADMITTED: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _Scalar,
    "numpy.core.numeric._frombuffer": _FromBuffer,
    # Protocol 2 has no bytes, and spells them in these two ways.
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "__builtin__.bytes": lambda: b"",
}


def _check_sizes(data: bytes) -> None:
    """The unpickler would set memory aside for whatever length or number the file claims."""
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and argument > len(data):  # type: ignore[operator]
            raise ValueError(f"it numbers an object {argument:,}")


def _built(x: Any, done: dict[int, Any]) -> Any:
    """`x` with arrays for their stand-ins. What the file shares is built once."""
    if x is None or isinstance(x, int | float | str | bytes):
        return x
    if id(x) not in done:
        if isinstance(x, _Array):
            done[id(x)] = x.build()
        elif isinstance(x, dict):
            done[id(x)] = {_built(k, done): _built(v, done) for k, v in dict.items(x)}
        elif isinstance(x, list | tuple | set | frozenset):
            done[id(x)] = type(x)(_built(item, done) for item in x)
        else:
            raise _Refused("it holds something other than arrays and plain containers")
    return done[id(x)]


def read_pickle(data: bytes) -> Any:
    try:
        _check_sizes(data)
        return _built(_Unpickler(io.BytesIO(data)).load(), {})
    except _Refused:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"it is a truncated or damaged pickle: {error!s:.200}") from None
