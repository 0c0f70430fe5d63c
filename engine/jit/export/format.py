"""The file of a saved graph: a listing as JSON, in the container that checkpoints use.

An op is stored by its name and its fields, and rebuilt from the rows of `table.py`, so no code
comes from the file. Files that a release wrote must open in every later one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import JITFunction

from ....kernels.layout import Layout
from ....kernels.plan import Buffer
from ...container import is_safetensors, pack, unpack
from ...conversion import as_dtype
from ...device.base import Device
from ...mutation import make_state
from ...tensor import Tensor, laid_out
from ..tracer import TraceError
from .listing import Listing, PerBatch
from .table import FUNCTIONS, OPS, RECORDS, Row, fields_of, row_of

VERSION = 2  # adds the free batch axis. A graph without one is still written as version 1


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
            return {"function": next(name for name, f in FUNCTIONS.items() if f is x)}
        case tuple() if hasattr(x, "_fields"):
            return {"record": _entry(x)}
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
            return FUNCTIONS[name]
        case {"record": [name, fields]}:
            return _built(RECORDS[name], fields)
        case list():
            return tuple(map(_decode, x))
    return x


def _entry(x: Any) -> tuple[str, dict[str, Any]]:
    """The name and the fields under which an op or a record is saved."""
    if (row := row_of(x)) is None:
        raise TraceError(
            f"the function cannot be saved: {x.name} is a custom op, and a file holds no code"
        )
    return row.name, dict(zip(row.fields, map(_encode, fields_of(x).values()), strict=True))


def _built(row: Row, fields: dict[str, Any]) -> Any:
    if unknown := fields.keys() - set(row.fields):
        raise ValueError(
            f"its {row.name} has {min(unknown)}, which this tilegrad lacks: upgrade it"
        )
    # The last fields may be newer than the file, and then have defaults.
    values = [_decode(fields[key]) for key in row.fields[: len(fields)]]
    return row.kind(*values) if isinstance(row.kind, type) else row.kind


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
            dict(zip(("op", "fields"), _entry(node.work), strict=True))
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
                tensor = laid_out(arrays[str(entry["value"])], entry["order"], device)
                # A captured graph reads state where it is.
                self._constants[entry["value"]] = make_state(tensor)

    def listing(self, batch_size: int) -> Listing:
        with _checking():
            return _listing(_at_batch(self._tree, batch_size), self._constants, self._device)


def _listing(tree: dict[str, Any], constants: dict[int, Tensor], device: Device) -> Listing:
    listing = Listing(device, single=bool(tree["single"]))
    values: dict[int | None, Any] = {None: None}
    for entry in tree["inputs"]:
        x = listing.value(Layout.dense(tuple(entry["shape"]), as_dtype(entry["dtype"])))
        listing.inputs[entry["name"]] = values[entry["value"]] = x
    values |= {slot: listing.constant(tensor) for slot, tensor in constants.items()}
    for entry in tree["ops"]:
        if entry["op"] not in OPS:
            raise ValueError(f"it has the op {entry['op']}, which this tilegrad lacks: upgrade it")
        op = _built(OPS[entry["op"]], entry["fields"])
        inputs = [
            listing.constant(_decode(x["number"])) if isinstance(x, dict) else values[x]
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
