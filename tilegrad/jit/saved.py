"""Saving a traced function, and running what was saved."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint import File, read_bytes, write_bytes
from ..engine.autocast import autocast
from ..engine.autodiff.tape import no_grad
from ..engine.device import DeviceLike, get_device
from ..engine.jit.traced import Traced
from ..engine.ops.copies import as_tensor
from ..engine.tensor import Tensor
from ..kernels.dtypes import FLOATS, DType
from ..kernels.layout import Ints
from ..kernels.plan import Buffer
from .format import from_bytes, to_bytes
from .inference import fold_batch_norm, fold_constants, store_float16
from .listing import Listing


class DumpInfo(NamedTuple):
    nr_opr: int  # the ops in the graph, of which each input and constant is one
    inputs: list[str]
    outputs: list[str]


@dataclass(eq=False)
class Value:
    name: str
    shape: Ints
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
    that makes them. The types "Input" and "Constant" have no inputs.
    """

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._run = Traced(listing.run, True, False, 0, True, None)
        self.ops: list[Operation] = []
        names = {x: name for name, x in (*listing.outputs.items(), *listing.inputs.items())}
        values: dict[Any, Value] = {}

        def add(kind: str, inputs: Any, outputs: Any) -> None:
            self.ops.append(op := Operation(kind, [values[x] for x in inputs if x]))
            for y in outputs:
                values[y] = Value(names.get(y, f"value_{y.slot}"), y.shape, y.dtype, op)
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
            raise ValueError(
                f"the graph was saved for {name} of shape {x.shape}, got {given.shape}"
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
        with autocast(False):  # the casts that it was traced with are among its ops
            results = self._run(*(self._fitted(name, given[name], x) for name, x in inputs.items()))
        return results[0] if self._listing.single else tuple(results)


def _dtype_for(data: Any, x: Buffer) -> DType | None:
    """Data from the host takes the input's dtype, unless that would drop fractions."""
    return x.dtype if x.dtype in FLOATS or np.asarray(data).dtype.kind in "iu" else None


def dump(listing: Listing, file: File, optimize: bool, halve: bool) -> DumpInfo:
    with no_grad(), autocast(False):
        listing = fold_batch_norm(fold_constants(listing)) if optimize else listing
        listing = store_float16(listing) if halve else listing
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
        return Graph(from_bytes(data, device))
    except ValueError as error:
        raise ValueError(f"cannot load {name}: {error}") from None
