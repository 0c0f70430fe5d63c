"""The table of ops. A rule takes the writer and the op's inputs, and returns its first outputs."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from .....kernels import pool
from .....kernels.dtypes import bool_, int64
from .....kernels.resample import Axis
from ....dispatch import apply
from ....ops.resample import Resample
from ....tensor import Tensor
from ...tracer import TraceError
from ..listing import PerBatch
from .pointwise import POINTWISE, Rule, where
from .writer import Value, Writer

RULES: dict[str, Rule] = {
    **POINTWISE,
    **dict.fromkeys(("Alias", "Cast", "RowMajor"), lambda w, x: x),
    "Broadcast": lambda w, x: w("Expand", x, w.shape),
    "Concat": lambda w, *xs: w("Concat", *(w.cast(x, w.dtype) for x in xs), axis=w.op.axis),
    "CountUp": lambda w: w("Range", 0, w.op.size, 1),
    "Cumsum": lambda w, x: w("CumSum", x, w.number(w.op.axis, int64), reverse=int(w.op.backwards)),
    "Extreme": lambda w, x: _reduced(w, "ReduceMax" if w.op.largest else "ReduceMin", x),
    "Fill": lambda w, x: w("Expand", w.cast(x, w.dtype), w.shape),
    "Matmul": lambda w, a, b: w("MatMul", a, b),
    "MaxPool": lambda w, x: w("MaxPool", x, **_window(w)),
    "Mean": lambda w, x, n: w("Div", _reduced(w, "ReduceSum", x), w.cast(n, w.dtype)),
    "Prod": lambda w, x: _reduced(w, "ReduceProd", x),
    "Reshape": lambda w, x: _reshaped(w, x, w.shape),
    "Slice": lambda w, x: _picked(w, x, w.shapes[0]),
    "Softmax": lambda w, x: w("LogSoftmax" if w.op.log else "Softmax", x, axis=w.op.axis),
    "Split": lambda w, x: [w("Slice", x, [a], [b], [w.op.axis]) for a, b in pairwise(w.op.cuts)],
    "Sum": lambda w, x: _reduced(w, "ReduceSum", x),
    "Transpose": lambda w, x: w("Transpose", x, perm=w.op.axes) if w.op.axes else x,
}


def _rule(name: str) -> Callable[[Rule], Rule]:
    return lambda rule: RULES.setdefault(name, rule)


def _reshaped(w: Writer, x: Value, shape: Any) -> Value:
    if [*map(type, shape)].count(PerBatch) == 1 and 0 not in shape:
        shape = [-1 if isinstance(n, PerBatch) else n for n in shape]
    return w("Reshape", x, shape, allowzero=int(0 in shape))


def _product(w: Writer, sizes: Any) -> Value:
    return w("ReduceProd", sizes, keepdims=0)


def _reduced(w: Writer, kind: str, x: Value) -> Value:
    x = w.cast(x, w.dtype)
    return w(kind, x, w.op.axes, keepdims=int(w.op.keepdims)) if w.op.axes else x


@_rule("MeanSquare")
def _mean_square(w: Writer, x: Value, count: Value) -> Value:
    mean = w("Div", _reduced(w, "ReduceSum", w("Mul", x, x)), w.cast(count, w.dtype))
    return w("Sqrt", mean) if w.op.root else mean


# Indexing


def _picked(w: Writer, x: Value, shape: Any) -> Value:
    """The part of `x`, which has this shape, that the op's `picks` name."""
    picks = [pick for pick in w.op.picks if pick is not None]
    for axis, pick in reversed(list(enumerate(picks))):
        if not isinstance(pick, range | slice):
            x = w("Gather", x, w.number(pick, int64), axis=axis)
        elif (pick.start, pick.stop, pick.step) != (0, shape[axis], 1):
            stop = -(2**62) if pick.stop == -1 else pick.stop  # ONNX would count -1 from the end
            x = w("Slice", x, [pick.start], [stop], [axis], [pick.step])
    axes = [pick for pick in w.op.picks if not isinstance(pick, int | PerBatch)]
    added = [axis for axis, pick in enumerate(axes) if pick is None]
    return w("Unsqueeze", x, added) if added else x


@_rule("Paste")
def _paste(w: Writer, base: Value, value: Value) -> Value:
    places = w("Range", w.number(0, int64), _product(w, w.shape), w.number(1, int64))
    places = _picked(w, _reshaped(w, places, w.shape), w.shape)
    base = w("Expand", w.cast(base, w.dtype), w.shape)
    value = w("Expand", w.cast(value, w.dtype), w("Shape", places))
    pasted = w("ScatterElements", *(w("Reshape", x, [-1]) for x in (base, places, value)))
    return _reshaped(w, pasted, w.shape)


@_rule("RowNumbers")
def _row_numbers(w: Writer, *indices: Value) -> Value:
    rows: Any = None
    for index, bound in zip((w.cast(x, w.dtype) for x in indices), w.op.bounds, strict=True):
        index = w("Where", w("Less", index, 0), w("Add", index, bound), index)
        rows = w("Add", w("Mul", rows, bound), index) if rows else index
    return rows


@_rule("Take")
def _take(w: Writer, x: Value, rows: Value, places: Value | None) -> Value:
    row = w.shapes[0][w.op.axes :]
    taken = w("Gather", x if w.op.axes == 1 else w("Reshape", x, [-1, *row]), rows)
    absent = w("Less", rows, w.number(0, rows.dtype))  # the row -1 reads zeros
    return w("Where", _reshaped(w, absent, [*w.shapes[1], *[1] * len(row)]), 0, taken)


@_rule("ScatterAdd")
def _scatter_add(w: Writer, values: Value, rows: Value) -> Value:
    row = w.shape[len(w.op.shape) :]
    size = w("Unsqueeze", _product(w, w.op.shape), [0])
    # One more row takes what is written to the row -1.
    zeros = w("Expand", 0, w("Concat", w("Add", size, [1]), row, axis=0))
    rows = w("Unsqueeze", w.cast(rows, int64), [-1])
    sums = w("ScatterND", zeros, rows, values, reduction="add")
    return _reshaped(w, w("Slice", sums, [0], [-1]), w.shape)


@_rule("Argsort")
def _argsort(w: Writer, x: Value) -> Value:
    _, places = w.several("TopK", 2, x, w.shape[-1:], largest=int(w.op.descending))
    return places._replace(dtype=int64)


# Layers


@_rule("Linear")
def _linear(w: Writer, x: Value, weight: Value, bias: Value | None) -> Value:
    if len(w.shape) == 2:
        return w("Gemm", x, weight, *filter(None, [bias]), transB=int(w.op.transposed))
    y = w("MatMul", x, w("Transpose", weight) if w.op.transposed else weight)
    return w("Add", y, bias) if bias else y


def _window(w: Writer) -> dict[str, Any]:
    size, stride, padding, dilation = w.op.window
    spread = {} if dilation == (1, 1) else {"dilations": dilation}
    return {"kernel_shape": size, "strides": stride, "pads": padding * 2, **spread}


@_rule("Conv")
def _conv(w: Writer, x: Value, weight: Value, bias: Value | None) -> Value:
    return w("Conv", x, weight, *filter(None, [bias]), group=w.op.groups, **_window(w))


@_rule("ConvInputGradient")
def _conv_transpose(w: Writer, x: Value, weight: Value) -> Value:
    sides = zip(w.shape[2:], w.shapes[0][2:], *w.op.window, strict=True)
    extra = [
        out + 2 * padding - (n - 1) * stride - dilation * (size - 1) - 1
        for out, n, size, stride, padding, dilation in sides
    ]
    return w("ConvTranspose", x, weight, group=w.op.groups, output_padding=extra, **_window(w))


@_rule("Pool")
def _pool(w: Writer, x: Value, winners: Value | None) -> Value:
    if winners:
        raise TraceError("the gradient of max_pool2d cannot be exported to ONNX")
    padding_counts = bool(w.op.mode == pool.AVERAGE_WITH_PADDING)
    return w("AveragePool", x, count_include_pad=int(padding_counts), **_window(w))


@_rule("Resample")
def _resample(w: Writer, x: Value) -> Value:
    """A matrix for each axis, which the op itself makes from the identity. It suits any filter."""
    matrices = []
    for axis, n in zip(w.op.axes, w.shapes[0][2:], strict=True):
        op = Resample(w.op.filter, (axis, Axis(n, n, 1.0, 0.0)), w.op.transposed)
        matrices.append(apply(op, Tensor(np.eye(n)[None, None])).numpy()[0, 0])
    return w("MatMul", w("MatMul", w.constant(matrices[0]), x), w.constant(matrices[1].T))


def _normalized(w: Writer, x: Value, axes: list[int], eps: Value, center: bool = True) -> Value:
    x = w("Sub", x, w("ReduceMean", x, axes)) if center else x
    return w("Div", x, w("Sqrt", w("Add", w("ReduceMean", w("Mul", x, x), axes), eps)))


@_rule("LayerNorm")
def _layer_norm(w: Writer, x: Value, weight: Value | None, bias: Value | None, eps: Value) -> Value:
    if w.op.center and weight and w.shapes[1] == w.shapes[2] == w.shape[-w.op.axes :]:
        return w("LayerNormalization", x, weight, bias, axis=-w.op.axes, epsilon=float(eps.known))
    y = _normalized(w, x, [*range(-w.op.axes, 0)], eps, w.op.center)
    y = w("Mul", y, weight) if weight else y
    return w("Add", y, bias) if bias else y


@_rule("BatchNorm")
def _batch_norm(w: Writer, x: Value, weight: Value, bias: Value, eps: Value, rate: Value) -> Value:
    y = _normalized(w, x, [0, *range(2, len(w.shape))], eps)
    weight, bias = (w("Reshape", v, [-1] + [1] * (len(w.shape) - 2)) for v in (weight, bias))
    return w("Add", w("Mul", y, weight), bias)


@_rule("Attention")
def _attention(w: Writer, mask: Value | None, scale: Value, *inputs: Any) -> Value:
    qkv, ndim = inputs[3:], len(w.shape)
    q, k, v = qkv if qkv[1:] else (w("Gather", qkv[0], w.number(i, int64)) for i in range(3))
    keys = w("Transpose", k, perm=[*range(ndim - 2), ndim - 1, ndim - 2])
    scores = w("Mul", w("MatMul", q, keys), scale)
    if mask:
        is_bool = w.node.inputs[0].dtype == bool_  # type: ignore[union-attr]
        scores = where(w, mask, scores, -math.inf) if is_bool else w("Add", scores, mask)
    if w.op.causal:
        ones = w("Expand", w.number(1, int64), [w.shape[-2], w.shapes[-1][-2]])
        scores = where(w, w("Trilu", ones, upper=0), scores, -math.inf)
    weights = w("Softmax", scores)
    if mask:  # a query that sees nothing gives zeros
        weights = w("Where", w("Equal", w("ReduceMax", scores, [-1]), -math.inf), 0, weights)
    return w("MatMul", weights, v)


@_rule("LstmCell")
def _lstm(w: Writer, inputs: Value, states: Value, memory: Value) -> list[Value]:
    gates = w("Add", inputs, states)
    keep, forget, new, show = w.several("Split", 4, gates, axis=-1, num_outputs=4)
    kept = w("Mul", w("Sigmoid", keep), w("Tanh", new))
    memory = w("Add", w("Mul", w("Sigmoid", forget), memory), kept)
    return [w("Mul", w("Sigmoid", show), w("Tanh", memory)), memory]


@_rule("GruCell")
def _gru(w: Writer, inputs: Value, states: Value, h: Value) -> Value:
    x, s = (w.several("Split", 3, parts, axis=-1, num_outputs=3) for parts in (inputs, states))
    reset, stay = (w("Sigmoid", w("Add", x[i], s[i])) for i in range(2))
    new = w("Tanh", w("Add", x[2], w("Mul", reset, s[2])))
    return w("Add", new, w("Mul", stay, w("Sub", h, new)))
