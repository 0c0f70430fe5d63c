"""Saving a traced function, and running what was saved."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ....kernels.dtypes import FLOATS, DType
from ....kernels.plan import Buffer
from ...autocast import autocast
from ...autodiff.tape import no_grad
from ...container import is_safetensors
from ...device import DeviceLike, get_device
from ...files import File, read_bytes, write_bytes
from ...ops.copies import as_tensor
from ...tensor import Tensor
from ..traced import Options, Traced
from .batch import Probes, varying, with_free_batch
from .format import GraphFile, to_bytes
from .inference import fold_batch_norm, fold_constants, store_float16
from .listing import Listing

_MOST_BATCH_SIZES = 16  # for which a graph keeps its compiled programs


class DumpInfo(NamedTuple):
    nr_opr: int  # the ops in the graph, of which each input and constant is one
    inputs: list[str]
    outputs: list[str]


@dataclass(eq=False)
class Value:
    name: str
    shape: tuple[int | None, ...]
    dtype: DType
    owner: Operation = field(repr=False)


@dataclass(eq=False)
class Operation:
    type: str
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)


class Graph:
    """A saved function, from `load_graph`. Call it with tensors or arrays, in order or by name.

    `ops` lists its ops in order, each with a `type`, `inputs` and `outputs`. Those, like the
    graph's `inputs` and `outputs`, are values with a `name`, `shape`, `dtype` and `owner`, the op
    that makes them. The types "Input" and "Constant" have no inputs. A size that follows a free
    batch axis is None.
    """

    def __init__(self, file: GraphFile) -> None:
        def load(batch_size: int) -> tuple[Listing, Traced]:
            listing = file.listing(batch_size)
            return listing, Traced(listing.run, Options(static=True))

        self._load, self._batched = lru_cache(_MOST_BATCH_SIZES)(load), file.batched
        self._listing = listing = self._load(2)[0]
        # A size that follows the batch's differs in another listing.
        twins = {x.slot: x.shape for x in _values(file.listing(3) if file.batched else listing)}
        self.ops: list[Operation] = []
        names = {x: name for name, x in (*listing.outputs.items(), *listing.inputs.items())}
        values: dict[Any, Value] = {}

        def add(kind: str, inputs: Any, outputs: Any) -> None:
            self.ops.append(op := Operation(kind, [values[x] for x in inputs if x]))
            for y in outputs:
                sizes = zip(y.shape, twins[y.slot], strict=True)
                shape = tuple(size if size == other else None for size, other in sizes)
                values[y] = Value(names.get(y, f"value_{y.slot}"), shape, y.dtype, op)
                op.outputs.append(values[y])

        for x in listing.inputs.values():
            add("Input", (), [x])
        for x in listing.constants:
            add("Constant", (), [x])
        for node in listing.nodes:
            add(node.name, node.inputs, node.outputs)
        self.inputs = [values[x] for x in listing.inputs.values()]
        self.outputs = [values[y] for y in listing.outputs.values()]

    def _fitted(self, name: str, given: Any, x: Buffer) -> Tensor:
        given = given if isinstance(given, Tensor) else Tensor(given, _dtype_for(given, x))
        if given.shape != x.shape:
            free = f" in a batch of {x.shape[0]}" if name in self._batched else ""
            raise ValueError(
                f"the graph was saved for {name} of shape {x.shape}{free}, got {given.shape}"
            )
        if given.dtype != x.dtype:
            raise TypeError(f"the graph was saved for {name} of dtype {x.dtype}, got {given.dtype}")
        return as_tensor(given, x.dtype, self._listing.device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A tensor if the function returned one, and otherwise a tuple of its outputs."""
        inputs = self._listing.inputs
        given = dict(zip(inputs, args, strict=False)) | kwargs
        if given.keys() != inputs.keys() or len(args) + len(kwargs) != len(inputs):
            got = ", ".join([f"{len(args)} in order", *kwargs])
            raise TypeError(f"the graph takes {', '.join(inputs) or 'nothing'}, but got {got}")
        first: Any = given[self._batched[0]] if self._batched else None
        listing, run = self._load(len(first) if hasattr(first, "__len__") else 2)
        with autocast(False):  # the casts that it was traced with are among its ops
            results = run(*(self._fitted(key, given[key], x) for key, x in listing.inputs.items()))
        return results[0] if self._listing.single else tuple(results)


def _values(listing: Listing) -> list[Buffer]:
    made = (y for node in listing.nodes for y in node.outputs)
    return [*listing.inputs.values(), *listing.constants, *made]


def _dtype_for(data: Any, x: Buffer) -> DType | None:
    """Data from the host takes the input's dtype, unless that would drop fractions."""
    return x.dtype if x.dtype in FLOATS or np.asarray(data).dtype.kind in "iu" else None


def is_onnx(file: File) -> bool:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", "")
    return str(name).lower().endswith(".onnx")


def dump(
    probes: Probes, file: File, optimize: bool, halve: bool, metadata: dict[str, str]
) -> DumpInfo:
    """The batch axis is free if `probes` has several sizes. `metadata` goes into an ONNX file."""
    unfolded = varying(probes)

    def prepared(listing: Listing) -> Listing:
        listing = fold_batch_norm(fold_constants(listing, unfolded)) if optimize else listing
        return store_float16(listing) if halve else listing

    with no_grad(), autocast(False):
        probes = {size: prepared(listing) for size, listing in probes.items()}
        listing = with_free_batch(probes) if len(probes) > 1 else probes.popitem()[1]
        if is_onnx(file):
            from .onnx import to_onnx  # it imports onnx

            write_bytes(file, to_onnx(listing, metadata))
        else:
            write_bytes(file, to_bytes(listing))
    count = len(listing.inputs) + len(listing.constants) + len(listing.nodes)
    return DumpInfo(count, [*listing.inputs], [*listing.outputs])


def load_graph(file: File, device: DeviceLike = None) -> Graph:
    """Reads what `trace.dump` wrote. No code in it is run, and a damaged file raises `ValueError`.

    graph = load_graph("model.safetensors")
    logits = graph(images)
    """
    name, data = read_bytes("load_graph", file)
    device = get_device(device)
    try:
        return Graph(GraphFile(data, device))
    except ValueError as error:
        foreign = is_onnx(file) and not is_safetensors(data)
        reason = "ONNX is written for other runtimes, and is not read" if foreign else error
        raise ValueError(f"cannot load {name}: {reason}") from None
