"""The file of a saved graph: a listing as JSON, in the container that checkpoints use.

An op is stored by its name and its fields, and rebuilt from a table of our own ops, so no code
comes from the file. Files that a release wrote must open in every later one: renaming an op or a
field takes a new version here, and a migration from the old one.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import JITFunction

from ..checkpoint.container import is_safetensors, pack, unpack
from ..engine.conversion import as_dtype
from ..engine.device.base import Device
from ..engine.dispatch import Op
from ..engine.jit.tracer import TraceError
from ..engine.ops.converting import Converting
from ..engine.ops.launch import UserKernel
from ..engine.ops.pointwise import Pointwise
from ..engine.tensor import Tensor
from ..kernels.attention import Blocks
from ..kernels.layout import Layout
from ..kernels.plan import Buffer
from ..kernels.tiling import Problem, Tiling
from .listing import Listing, PerBatch, fields_of, name_of

VERSION = 2  # adds the free batch axis. A graph without one is still written as version 1

_PACKAGE = __name__.partition(".")[0]
_HOMES = tuple(f"{_PACKAGE}.{part}" for part in ("kernels.", "engine.ops.", "engine.jit.passes."))


@cache
def known() -> dict[str, dict[str, Any]]:
    """By kind and name: our ops, and the records and scalar functions that their fields hold."""
    table: dict[str, dict[str, Any]] = {"op": {}, "record": {}, "function": {}}
    for module in [x for name, x in sorted(sys.modules.items()) if name.startswith(_HOMES)]:
        for x in vars(module).values():
            own = isinstance(x, type) and x.__module__ == module.__name__
            if own and issubclass(x, Op) and x not in (Converting, Pointwise, UserKernel):
                if x.writes == () and x.plan is not Op.plan:
                    table["op"][name_of(x)] = x
            elif own and issubclass(x, tuple) and hasattr(x, "_fields"):
                if x not in (Blocks, Problem, Tiling):  # which only planners hold
                    table["record"][name_of(x)] = x
            elif isinstance(x, JITFunction) and x.fn.__module__ == module.__name__:
                table["function"][f"{module.__name__.rpartition('.')[2]}.{name_of(x)}"] = x
    table["op"] |= {name_of(x): x for x in Pointwise.every}
    return table


def _encode(x: Any) -> Any:
    match x:
        case None | bool() | int() | str():
            return x
        case float():
            return {"float": repr(x)}  # JSON has no infinity
        case np.dtype():
            return {"dtype": x.name}
        case range() | slice():
            return {"range": _encode((x.start, x.stop, x.step))}
        case PerBatch():
            return {"batch": [x.each, x.more]}
        case tl.constexpr():
            return {"constexpr": x.value}
        case JITFunction():
            return {"function": next(name for name, f in known()["function"].items() if f is x)}
        case tuple() if hasattr(x, "_fields"):
            return {
                "record": [
                    name_of(type(x)),
                    {k: _encode(v) for k, v in zip(x._fields, x, strict=True)},
                ]
            }
        case tuple():
            return [*map(_encode, x)]
    raise TypeError(f"a {type(x).__name__} cannot be saved")


def _decode(x: Any) -> Any:
    match x:
        case {"float": text}:
            return float(text)
        case {"dtype": name}:
            return as_dtype(name)
        case {"range": ends}:
            return range(*ends)
        case {"constexpr": value}:
            return tl.constexpr(int(value))
        case {"function": name}:
            return known()["function"][name]
        case {"record": [name, fields]}:
            return known()["record"][name](**{key: _decode(v) for key, v in fields.items()})
        case list():
            return tuple(map(_decode, x))
    return x


def _op_entry(op: Op) -> dict[str, Any]:
    kind = op if isinstance(op, Pointwise) else type(op)
    if name_of(kind) not in known()["op"] or not (
        isinstance(op, Pointwise) or known()["op"][name_of(kind)] is kind
    ):
        raise TraceError(
            f"the function cannot be saved: {op.name} is a custom op, and a file holds no code"
        )
    return {"op": name_of(kind), "fields": {key: _encode(x) for key, x in fields_of(op).items()}}


def to_bytes(listing: Listing) -> bytes:
    def described(x: Buffer) -> dict[str, Any]:
        return {"value": x.slot, "shape": _encode(listing.shape(x)), "dtype": x.dtype.name}

    def operand(x: Buffer | None) -> Any:
        return x and ({"number": _encode(listing.constants[x])} if x.by_value else x.slot)

    tensors = {x: tensor for x, tensor in listing.constants.items() if not x.by_value}
    tree = {
        "graph": VERSION if listing.shapes else 1,
        "inputs": [{"name": name, **described(x)} for name, x in listing.inputs.items()],
        # `order` lists the axes from slowest to fastest, as they are to lie in memory again.
        "constants": [{"value": x.slot, "order": x.layout.order} for x in tensors],
        "ops": [
            _op_entry(node.work)
            | {"inputs": [*map(operand, node.inputs)], "outputs": [y.slot for y in node.outputs]}
            for node in listing.nodes
        ],
        "outputs": [{"name": name, **described(y)} for name, y in listing.outputs.items()],
        "single": listing.single,
    }
    return pack(tree, {str(x.slot): tensor.numpy() for x, tensor in tensors.items()})


def _at_batch(x: Any, size: int) -> Any:
    """A part of the tree, with numbers for what follows the batch size."""
    match x:
        case {"batch": [each, more]}:
            return _encode(each * size + more)
        case dict():
            return {key: _at_batch(value, size) for key, value in x.items()}
        case list():
            return [_at_batch(item, size) for item in x]
    return x


@contextmanager
def _checking() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ArithmeticError, StopIteration) as error:
        raise ValueError(f"its contents are listed wrongly: {error!r}") from None


class GraphFile:
    """Raises `ValueError` for any fault, and launches nothing."""

    def __init__(self, data: bytes, device: Device) -> None:
        if not is_safetensors(data):
            raise ValueError(f"it is truncated, or not a saved graph: it starts with {data[:16]!r}")
        tree, arrays = unpack(data)
        if not isinstance(tree, dict) or type(tree.get("graph")) is not int:
            raise ValueError("it holds no graph: for weights, use tilegrad.load")
        if tree["graph"] > VERSION:
            raise ValueError(
                f"it has graph version {tree['graph']}, "
                f"and this tilegrad reads up to {VERSION}: upgrade it"
            )
        self._tree, self._device, self._constants = tree, device, {}
        with _checking():
            # The inputs whose first axis is free.
            self.batched = [x["name"] for x in tree["inputs"] if dict in map(type, x["shape"][:1])]
            for entry in tree["constants"]:
                array, order = arrays[str(entry["value"])], entry["order"]
                tensor = Tensor(array.transpose(order), array.dtype, device)
                tensor._layout = Layout.dense(array.shape, tensor.dtype, order)
                tensor._claim()  # a captured graph then reads it where it is
                self._constants[entry["value"]] = tensor

    def listing(self, batch_size: int) -> Listing:
        with _checking():
            return _listing(_at_batch(self._tree, batch_size), self._constants, self._device)


def _listing(tree: dict[str, Any], constants: dict[int, Tensor], device: Device) -> Listing:
    listing, values = Listing(device, single=bool(tree["single"])), {}
    for entry in tree["inputs"]:
        if min(shape := tuple(entry["shape"]), default=0) < 0:
            raise ValueError(f"it gives {entry['name']} the shape {shape}")
        x = listing.value(Layout.dense(shape, as_dtype(entry["dtype"])))
        listing.inputs[entry["name"]] = values[entry["value"]] = x
    values |= {slot: listing.constant(tensor) for slot, tensor in constants.items()}
    for entry in tree["ops"]:
        op = known()["op"].get(entry["op"])
        if op is None:
            raise ValueError(f"it has the op {entry['op']}, which this tilegrad lacks: upgrade it")
        if isinstance(op, type):
            op = op(**{key: _decode(x) for key, x in entry["fields"].items()})
        inputs = [
            listing.constant(_decode(x["number"]))
            if isinstance(x, dict)
            else x
            if x is None
            else values[x]
            for x in entry["inputs"]
        ]
        values.update(zip(entry["outputs"], listing.add(op, *inputs), strict=True))
    for entry in tree["outputs"]:
        y = listing.outputs[entry["name"]] = values[entry["value"]]
        if (y.shape, y.dtype.name) != (tuple(entry["shape"]), entry["dtype"]):
            raise ValueError(
                f"its ops do not give {entry['name']} the shape and dtype that it lists"
            )
    return listing
