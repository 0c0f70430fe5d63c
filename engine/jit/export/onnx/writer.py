"""Builds an ONNX graph, node by node."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from .....kernels.dtypes import DType, bool_, int64
from ....optional import needing
from ...graph import Node
from ..listing import PerBatch

with needing("onnx", "export to ONNX"):
    from onnx import helper, numpy_helper

OPSET = 18

_COMPARISONS = ("Equal", "Less", "LessOrEqual", "IsNaN")


class Value(NamedTuple):
    name: str
    dtype: DType
    known: Any = None  # its array, if it is a constant


class Writer:
    """`w("Add", x, 1.0)` adds a node, and gives its output.

    A number among the inputs takes the dtype `w.dtype`, and a list becomes a vector of int64.
    """

    # Of the op that is being written: its node, working dtype, inputs' shapes and output's shape.
    node: Node
    dtype: DType
    shapes: list[Any]
    shape: tuple[Any, ...]

    def __init__(self, taken: Sequence[str]) -> None:
        self._names = (name for i in count() if (name := f"v{i}") not in taken)
        self._nodes: list[Any] = []
        self._constants: dict[str, np.ndarray] = {}
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._bools: dict[str, Value] = {}  # what these numbers were cast from
        self._batch: Value | None = None

    @property
    def op(self) -> Any:
        return self.node.work

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        return self.several(kind, 1, *inputs, **attributes)[0]

    def several(self, kind: str, outputs: int, *inputs: Any, **attributes: Any) -> list[Value]:
        given = [self._operand(x) for x in inputs]
        names = [next(self._names) for _ in range(outputs)]
        self._nodes.append(helper.make_node(kind, [x.name for x in given], names, **attributes))
        dtype = bool_ if kind in _COMPARISONS else given[kind == "Where"].dtype
        return [Value(name, dtype) for name in names]

    def _operand(self, x: Any) -> Value:
        if isinstance(x, Value):
            return x
        if x is None:
            return Value("", self.dtype)
        return self.vector(x) if isinstance(x, list | tuple) else self.number(x, self.dtype)

    def constant(self, array: np.ndarray) -> Value:
        self._constants[name := next(self._names)] = array
        return Value(name, array.dtype, array)

    def number(self, x: Any, dtype: DType) -> Value:
        if not isinstance(x, PerBatch):
            return self.constant(np.array(x).astype(dtype))
        assert self._batch
        each, more = self.number(x.each, dtype), self.number(x.more, dtype)
        size = self.cast(self._batch, dtype)
        size = size if x.each == 1 else self("Mul", size, each)
        return self("Add", size, more) if x.more else size

    def vector(self, sizes: Iterable[Any]) -> Value:
        if PerBatch not in map(type, sizes):
            return self.constant(np.array(sizes, int64))
        parts = (
            self("Unsqueeze", self.number(n, int64), [0]) if isinstance(n, PerBatch) else [n]
            for n in sizes
        )
        return self("Concat", *parts, axis=0)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        if dtype == bool_ and x.name in self._bools:
            return self._bools[x.name]
        if x.known is not None and not x.known.ndim:
            return self.constant(x.known.astype(dtype))
        y = Value(self("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype)).name, dtype)
        if x.dtype == bool_:
            self._bools[y.name] = x
        return y

    def input(self, name: str, shape: Sequence[Any], dtype: DType) -> Value:
        self._inputs.append(_described(name, shape, dtype))
        if not self._batch and PerBatch in map(type, shape):
            length = self("Shape", Value(name, dtype), end=1)
            self._batch = self("Squeeze", Value(length.name, int64))
        return Value(name, dtype)

    def output(self, name: str, y: Value, shape: Sequence[Any]) -> None:
        self._nodes.append(helper.make_node("Identity", [y.name], [name]))
        self._outputs.append(_described(name, shape, y.dtype))

    def serialized(self, metadata: dict[str, str]) -> bytes:
        needed, nodes = {y.name for y in self._outputs}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        weights = [numpy_helper.from_array(x, k) for k, x in self._constants.items() if k in needed]
        model = helper.make_model_gen_version(
            helper.make_graph(nodes[::-1], "model", self._inputs, self._outputs, weights),
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="tilegrad",
        )
        helper.set_model_props(model, metadata)
        return bytes(model.SerializeToString())


def _described(name: str, shape: Sequence[Any], dtype: DType) -> Any:
    sizes = [{PerBatch(1, 0): "batch"}.get(n) if isinstance(n, PerBatch) else n for n in shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), sizes)
