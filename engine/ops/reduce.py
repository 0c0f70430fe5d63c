"""Reductions. `axis` is one axis, several, or None for all."""

import builtins
import math
from typing import Any

from ...kernels import scalar
from ...kernels.dtypes import FLOATS, DType, float32, int32, int64, total_dtype
from ...kernels.layout import Ints
from ...kernels.plan import Buffer, Plan
from ...kernels.pointwise import NO_EPILOGUE, Epilogue, plan_reshape
from ...kernels.reduce import Total, plan_reduce
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Axes, Tensor
from .arguments import as_axes, as_axis, tensor_argument
from .converting import Rounding
from .copies import astype
from .creation import arange
from .pointwise import abs, hypot, normalize, safe_div, safe_mul, same, sign, where
from .views import broadcast_to, flatten, reshape


class Reduction(Op):
    axes: Ints
    keepdims: bool

    def kept(self, shape: Ints) -> Ints:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(shape))

    def reduce(
        self,
        plan: Plan,
        combine: Any,
        x: Buffer,
        dtype: DType,
        epilogue: Epilogue = NO_EPILOGUE,
        total: Total | None = None,
    ) -> Buffer:
        out = plan.empty(self.kept(x.shape), epilogue.dtype(dtype), x.layout.order)
        total = total if x.dtype in FLOATS else None
        plan_reduce(plan, combine, x, self.axes, out, dtype, epilogue, total=total)
        shape = tuple(n for axis, n in enumerate(x.shape) if axis not in self.axes)
        return out if self.keepdims else plan_reshape(plan, out, shape)

    def spread(self, y: Tensor, x: Any) -> Tensor:
        """A result, or its gradient, repeated to the shape of the input."""
        return broadcast_to(y if self.keepdims else reshape(y, self.kept(x.shape)), x.shape)


class Sum(Reduction):
    def plan(self, plan: Plan, x: Buffer, rounding: Rounding | None = None) -> Buffer:
        rounding = rounding or Rounding(total_dtype(x.dtype))
        return self.reduce(plan, scalar.add, x, rounding.dtype, rounding.epilogue(), Total())

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (self.spread(dy, call.inputs[0]),)


class Mean(Reduction):
    def plan(self, plan: Plan, x: Buffer, count: Buffer) -> Buffer:
        return self.reduce(plan, scalar.add, x, x.dtype, total=Total(count))

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        x, count = call.inputs
        return (self.spread(dy / count, x),)


class MeanSquare(Reduction):
    """Σ x² / count, or the root of that, whose gradient at 0 is 0."""

    root: bool

    saved = "x", "out"

    def plan(self, plan: Plan, x: Buffer, count: Buffer) -> Buffer:
        return self.reduce(plan, scalar.add, x, x.dtype, total=Total(count, True, self.root))

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        (x, count), (y,) = call.inputs, call.outputs
        if not self.root:
            return (x * self.spread(dy / (count / 2), x),)
        return (safe_div(x, self.spread(y, x)) * self.spread(dy if count == 1 else dy / count, x),)


class Prod(Reduction):
    """In units of a power of two for each result, if those are given."""

    saved = "x", "unit"

    def plan(self, plan: Plan, x: Buffer, unit: Buffer | None = None) -> Buffer:
        return self.reduce(plan, scalar.mul, x, total_dtype(x.dtype), total=Total(unit))

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        """The product of the others. Zeros and infinities cannot be divided out, so stand apart."""
        x, *given = call.inputs
        x, dy = astype(x, float32), astype(dy, float32) / given[0] if given else dy
        zero, infinite = x == 0, abs(x) == math.inf
        nonzero, zeros = where(zero, 1.0, where(infinite, sign(x), x)), where(zero, x, 0.0)
        other_zeros = sum(zero, self.axes, True) - zero
        # One other zero enters as itself, not as 0, which keeps the second derivative right.
        lone_zero = where(other_zeros == 1, sum(zeros, self.axes, True) - zeros, 0.0)
        # The product of all may be out of range where that of the others is not.
        size = abs(prod(nonzero.detach(), self.axes, True))
        unit = where(size < 2.0**-126, 2.0**-126, where(size == math.inf, 2.0**126, 1.0))
        others = apply(Prod(self.axes, True), nonzero, unit) / nonzero * unit
        others = safe_mul(others, where(sum(infinite, self.axes, True) > infinite, math.inf, 1.0))
        return (self.spread(dy, x) * safe_mul(others, where(other_zeros == 0, 1.0, lone_zero)),)


class Extreme(Reduction):
    largest: bool

    saved = "x", "out"

    @property
    def name(self) -> str:
        return "max" if self.largest else "min"

    def plan(self, plan: Plan, x: Buffer) -> Buffer:
        if any(x.shape[axis] == 0 for axis in self.axes):
            raise ValueError(
                f"{self.name}: an empty axis of the shape {x.shape} has no {self.name}"
            )
        return self.reduce(plan, scalar.maximum if self.largest else scalar.minimum, x, x.dtype)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        (x,), (y,) = call.inputs, call.outputs
        winners = same(x, self.spread(y, x))
        return (where(winners, self.spread(dy / sum(winners, self.axes, self.keepdims), x), 0.0),)


def with_axes(op: str, inp: Any, axis: Axes) -> tuple[Tensor, Ints]:
    inp = tensor_argument(inp)
    return inp, as_axes(op, axis, inp.ndim)


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype in FLOATS else astype(x, float32)


def sum(inp: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Σ x over `axis`, which is one axis, several, or None for all.

    Those axes are dropped from the shape, or kept with size 1 if `keepdims`. Floats accumulate in
    float32, and bools and small integers give int32.

    >>> F.sum(Tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]), 1, keepdims=True).tolist()
    [[6.0], [15.0]]
    """
    inp, axes = with_axes("sum", inp, axis)
    return apply(Sum(axes, keepdims), inp)


def prod(inp: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Π x, with axes and shapes as in `sum`."""
    inp, axes = with_axes("prod", inp, axis)
    return apply(Prod(axes, keepdims), inp)


def mean(inp: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Σ x / n, with axes and shapes as in `sum`. Integers give float32."""
    inp, axes = with_axes("mean", inp, axis)
    return apply(Mean(axes, keepdims), _as_float(inp), float(math.prod(inp.shape[a] for a in axes)))


def root_mean_square(x: Tensor, axes: Ints, keepdims: bool, count: float) -> Tensor:
    """sqrt(Σ x² / count)."""
    return apply(MeanSquare(axes, keepdims, root=True), x, float(count))


def inverse_deviation(centered: Tensor, axes: Ints, eps: float) -> Tensor:
    """1 / sqrt(mean(x²) + eps), which keeps its axes."""
    count = math.prod(centered.shape[a] for a in axes)
    deviation = root_mean_square(centered, axes, True, count)
    return 1.0 / hypot(deviation, math.sqrt(builtins.max(eps, 0)))


def dispersion(op: str, inp: Tensor, axis: Axes, keepdims: bool, correction: float = 0) -> Tensor:
    """`op` is "var" or "std". The divisor is the count of values, less `correction`."""
    inp, axes = with_axes(op, inp, axis)
    x, count = astype(inp, float32), math.prod(inp.shape[a] for a in axes) - correction
    # About its first value, a flat row has an exact mean. Halved, no distance overflows.
    first = x.detach()[tuple(slice(1 if a in axes else None) for a in range(x.ndim))]
    halves = normalize(x, 0.0, 0.5, first * -0.5)
    square = MeanSquare(axes, keepdims, root=op == "std")
    result = apply(square, halves - mean(halves, axes, True), builtins.max(count, 0) / 4)
    return astype(result, inp.dtype) if inp.dtype in FLOATS else result


def var(inp: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The biased variance, Σ (x - mean) ** 2 / n, with axes and shapes as in `sum`."""
    return dispersion("var", inp, axis, keepdims)


def std(inp: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """sqrt(var(x)), with axes and shapes as in `sum`. Of equal values, its gradient is 0."""
    return dispersion("std", inp, axis, keepdims)


def max(inp: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest values, or NaN where there is one. Ties share the gradient evenly.

    Shapes are as in `sum`.
    """
    inp, axes = with_axes("max", inp, axis)
    return apply(Extreme(axes, keepdims, largest=True), inp)


def min(inp: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest values, or NaN where there is one. Ties share the gradient evenly.

    Shapes are as in `sum`.
    """
    inp, axes = with_axes("min", inp, axis)
    return apply(Extreme(axes, keepdims, largest=False), inp)


def _first_extreme(op: str, extreme: Any, inp: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    x = tensor_argument(inp).detach()
    if axis is None:
        index = _first_extreme(op, extreme, flatten(x), 0, False)
        return reshape(index, (1,) * x.ndim) if keepdims else index
    axis = as_axis(op, axis, x.ndim)
    length = x.shape[axis]
    places = arange(length, dtype=int32 if length < 2**31 else int64, device=x.device)
    places = reshape(places, (length,) + (1,) * (x.ndim - axis - 1))
    return min(where(same(x, extreme(x, axis, True)), places, length), axis, keepdims)


def argmax(inp: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first largest value is, as int32. With no axis, in the flattened tensor.

    Shapes are as in `sum`.
    """
    return _first_extreme("argmax", max, inp, axis, keepdims)


def argmin(inp: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first smallest value is, as int32. With no axis, in the flattened tensor.

    Shapes are as in `sum`.
    """
    return _first_extreme("argmin", min, inp, axis, keepdims)


def sum_to(grad: Tensor, shape: Ints) -> Tensor:
    """Undoes a broadcast from `shape`, by summing over the axes that it made."""
    if grad.shape == shape:
        return grad
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = tuple(axis for axis, n in enumerate(padded) if n != grad.shape[axis])
    return reshape(apply(Sum(axes, True), grad) if axes else grad, shape)
