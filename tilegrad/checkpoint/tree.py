"""Splits a nested value into named arrays and a tree that JSON can hold, and joins them again.

Each node of the tree is a list: a kind, and then what that kind needs. An array is named by the
keys that lead to it, so a saved state dict is also an ordinary safetensors file of weights.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..engine.container import DEEPEST, DTYPES, LONGEST_HEADER, TOO_DEEP, Arrays
from ..engine.device import DeviceLike
from ..engine.tensor import Parameter, Tensor

Node = list[Any]

_SHORTEST_NODE = len('["plain",0],')


def flatten(obj: Any) -> tuple[Node, Arrays]:
    arrays: Arrays = {}
    room = LONGEST_HEADER

    def keep(array: np.ndarray, where: str) -> str:
        if array.dtype.newbyteorder("=") not in DTYPES.values():
            raise TypeError(f"save: {where} has the dtype {array.dtype}, which cannot be saved")
        name = where
        while name in arrays or name == "__metadata__":  # safetensors has its own use for that
            name += "'"
        arrays[name] = array
        return name

    def walk(x: Any, path: tuple[Any, ...], above: tuple[int, ...]) -> Node:
        nonlocal room
        where = ".".join(map(str, path)) or "value"
        if isinstance(x, str | list | tuple | Mapping):
            room -= len(x) * (1 if isinstance(x, str) else _SHORTEST_NODE)
            if room < 0:  # the nodes would take many times the header's memory
                raise ValueError(
                    f"save: with {where:.60}, the names and plain values pass the limit of "
                    f"{LONGEST_HEADER:,} bytes: put long lists in arrays"
                )
        if isinstance(x, Tensor):
            kind = "parameter" if isinstance(x, Parameter) else "tensor"
            # Row-major at once, so that no other copy of a channels-last weight is kept.
            return [kind, keep(np.asarray(x.numpy(), order="C"), where), x.device.name]
        if isinstance(x, np.ndarray | np.generic) and not isinstance(x, str | bytes):
            return ["array" if isinstance(x, np.ndarray) else "scalar", keep(np.asarray(x), where)]
        if isinstance(x, float) and not math.isfinite(x):
            return ["float", str(x)]
        if x is None or isinstance(x, int | float | str):
            return ["plain", x]
        if isinstance(x, bytes):
            return ["bytes", keep(np.frombuffer(x, np.uint8), where)]
        if id(x) in above:
            raise ValueError(f"save: {where} contains itself")
        if len(above) == DEEPEST:
            raise ValueError(f"save: {where:.60} {TOO_DEEP}")
        above = (*above, id(x))
        if isinstance(x, Mapping):
            items = [[walk(k, path, above), walk(v, (*path, k), above)] for k, v in x.items()]
            return ["dict", items]
        if isinstance(x, list | tuple):
            items = [walk(item, (*path, i), above) for i, item in enumerate(x)]
            return ["list" if isinstance(x, list) else "tuple", items]
        advice = (
            "save its state_dict()"
            if hasattr(x, "state_dict")
            else "a checkpoint holds tensors, arrays, numbers, strings, lists, tuples and dicts"
        )
        raise TypeError(f"save: {where} is a {type(x).__name__}: {advice}")

    return walk(obj, (), ()), arrays


def unflatten(tree: Node, arrays: Arrays, place: Callable[[str], DeviceLike]) -> Any:
    """`place` gives a tensor's device from the name of the one that it was saved on."""

    def walk(node: Node) -> Any:
        match node:
            case ["plain", value]:
                return value
            case ["float", "nan" | "inf" | "-inf" as text]:
                return float(text)
            case ["array", str(name)]:
                return arrays[name].copy()
            case ["scalar", str(name)]:
                return arrays[name][()]
            case ["bytes", str(name)]:
                return arrays[name].tobytes()
            case ["tensor" | "parameter" as kind, str(name), str(device)]:
                make = Parameter if kind == "parameter" else Tensor
                return make(arrays[name], arrays[name].dtype, place(device))
            case ["list", list(items)]:
                return [walk(item) for item in items]
            case ["tuple", list(items)]:
                return tuple(walk(item) for item in items)
            case ["dict", list(items)]:
                return {walk(item[0]): walk(item[1]) for item in items}
        raise LookupError(f"{node!r:.60}")

    return walk(tree)
