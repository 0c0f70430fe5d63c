"""Ops that show the same memory in another shape, and so launch nothing."""

import math
from typing import Any

from ...kernels.layout import Ints
from ...kernels.plan import Buffer, Plan
from ...kernels.pointwise import plan_reshape
from .. import ops
from ..dispatch import Call, Gradients, Op, apply, observers
from ..tensor import Axes, Tensor
from .arguments import as_axes, as_axis, as_ints, as_shape, tensor_argument


class Alias(Op):
    def plan(self, plan: Plan, x: Buffer) -> Buffer:
        return x

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (dy,)


_ALIAS = Alias()


def alias(x: Tensor) -> Tensor:
    """The same value in a new object, so that a write to one does not reach the other."""
    return apply(_ALIAS, x) if observers.tapes else x.detach()


class Reshape(Op):
    shape: Ints

    def plan(self, plan: Plan, x: Buffer) -> Buffer:
        known = math.prod(n for n in self.shape if n != -1)
        shape = tuple(x.size // known if n == -1 and known else n for n in self.shape)
        if self.shape.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != x.size:
            raise ValueError(
                f"reshape: cannot give the shape {self.shape} to a tensor of {x.shape}"
            )
        return plan_reshape(plan, x, shape)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (apply(Reshape(call.inputs[0].shape), dy),)


def reshape(inp: Tensor, target_shape: Any) -> Tensor:
    """The elements in row-major order under another shape. One size may be -1.

    >>> F.reshape(F.ones((3, 5, 7)), (-1, 7)).shape
    (15, 7)
    """
    return apply(Reshape(as_ints("reshape", "a shape", target_shape)), tensor_argument(inp))


def flatten(inp: Tensor, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """Merges the axes from `start_axis` to `end_axis`, both included.

    From axis 1 on, (A, B, C) -> (A, B * C).
    """
    inp = tensor_argument(inp)
    shape = inp.shape or (1,)
    first, last = (as_axis("flatten", axis, len(shape)) for axis in (start_axis, end_axis))
    if first > last:
        raise ValueError(f"flatten: start_axis {start_axis} comes after end_axis {end_axis}")
    merged = math.prod(shape[first : last + 1])
    return apply(Reshape((*shape[:first], merged, *shape[last + 1 :])), inp)


def expand_dims(inp: Tensor, axis: Axes) -> Tensor:
    """Inserts axes of size 1, at these places in the result: (A, B) -> (A, 1, B) for axis 1."""
    inp, added = tensor_argument(inp), as_ints("expand_dims", "axes", axis)
    shape = list(inp.shape)
    for place in as_axes("expand_dims", added, inp.ndim + len(added)):
        shape.insert(place, 1)
    return reshape(inp, shape)


def squeeze(inp: Tensor, axis: Axes = None) -> Tensor:
    """Removes these axes of size 1, or all such axes: (A, 1, B) -> (A, B)."""
    inp = tensor_argument(inp)
    axes = as_axes("squeeze", axis, inp.ndim)
    if axis is not None and any(inp.shape[a] != 1 for a in axes):
        raise ValueError(f"squeeze: axis {axis} of the shape {inp.shape} does not have size 1")
    return reshape(inp, [n for a, n in enumerate(inp.shape) if n != 1 or a not in axes])


class Transpose(Op):
    axes: Ints

    def plan(self, plan: Plan, x: Buffer) -> Buffer:
        return x.permute(self.axes)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (apply(Transpose(tuple(map(self.axes.index, range(dy.ndim)))), dy),)


def transpose(inp: Tensor, pattern: Any) -> Tensor:
    """Permutes the axes: axis `i` of the result is axis `pattern[i]` of the input."""
    inp = tensor_argument(inp)
    axes = tuple(as_axis("transpose", a, inp.ndim) for a in as_ints("transpose", "axes", pattern))
    if sorted(axes) != list(range(inp.ndim)):
        raise ValueError(
            f"transpose: needs an order of all {inp.ndim} axes, got {pattern}: swapaxes swaps two"
        )
    return apply(Transpose(axes), inp)


def swapaxes(inp: Tensor, axis1: int, axis2: int) -> Tensor:
    """Exchanges two axes: (A, B, C) -> (C, B, A) for 0 and 2."""
    inp = tensor_argument(inp)
    axes = list(range(inp.ndim))
    first, second = (as_axis("swapaxes", axis, inp.ndim) for axis in (axis1, axis2))
    axes[first], axes[second] = second, first
    return apply(Transpose(tuple(axes)), inp)


def check_broadcasts(op: str, shape: Ints, target: Ints) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(n not in (1, m) for n, m in pairs):
        raise ValueError(f"{op}: cannot broadcast the shape {shape} to {target}")


class Broadcast(Op):
    shape: Ints

    def plan(self, plan: Plan, x: Buffer) -> Buffer:
        check_broadcasts("broadcast_to", x.shape, self.shape)
        return x.broadcast(self.shape)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (ops.sum_to(dy, call.inputs[0].shape),)


def broadcast_to(inp: Tensor, shape: Any) -> Tensor:
    """A view in `shape` that repeats the input along new leading axes and its axes of size 1."""
    return apply(Broadcast(as_shape("broadcast_to", shape)), tensor_argument(inp))
