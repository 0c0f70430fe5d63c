"""Elementwise ops. They broadcast, and Python numbers take the dtype of the tensors beside them."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import numpy as np

from ...kernels import scalar
from ...kernels.dtypes import FLOATS, DType, bool_, float32, int32, working_dtype
from ...kernels.layout import broadcast_shapes
from ...kernels.plan import Buffer, Plan
from ...kernels.pointwise import Step, plan_pointwise
from .. import ops
from ..conversion import check_fits, promote
from ..dispatch import OUTPUT, Call, Gradients, Op, apply
from ..tensor import Tensor
from .arguments import tensor_argument

Value = Tensor | float
Rule = Callable[..., Any]

_PLAIN = frozenset({Tensor, float, bool})


class Pointwise(Op):
    """A scalar function, with a gradient rule for each of its parameters that has one.

    A rule's own parameters say what it needs, and nothing else is saved: `grad`, `out`, or the
    name of an input. `kind` is "same", "float" (integers become float32), "compare" or "logic".
    """

    every: ClassVar[list["Pointwise"]] = []  # by which a saved graph finds them

    def __init__(self, function: Any, kind: str = "same", **rules: Rule) -> None:
        self.function, self.kind = function, kind
        self.every.append(self)
        places = {name: i for i, name in enumerate(function.arg_names)} | {"out": OUTPUT}
        self.rules = [rules.get(name) for name in function.arg_names]
        self.needs = [
            [places[name] for name in list(inspect.signature(rule).parameters)[1:]] if rule else []
            for rule in self.rules
        ]

    @property
    def name(self) -> str:
        return str(self.function.__name__)

    def __call__(self, *operands: Any) -> Tensor:
        for x in operands:
            if type(x) not in _PLAIN:
                return apply(self, *self._converted(operands))
        return apply(self, *operands)

    def _converted(self, operands: Sequence[Any]) -> list[Value]:
        like = next((x for x in operands if isinstance(x, Tensor)), None)
        values = [x.item() if isinstance(x, np.generic) else x for x in operands]
        values = [x if type(x) in (int, float, bool) else tensor_argument(x, like) for x in values]
        if int not in map(type, values):
            return values
        dtypes = [x.dtype for x in values if isinstance(x, Tensor)]
        if self.kind == "float" or float in map(type, values) or FLOATS.intersection(dtypes):
            return [float(x) if type(x) is int else x for x in values]
        dtype = promote(bool_, *dtypes)
        for x in values:
            if type(x) is int:
                check_fits(self.name, x, working_dtype(dtype) if self.kind == "compare" else dtype)
        return values

    def _dtype(self, operands: Sequence[Buffer]) -> DType:
        dtype = promote(bool_, *(x.dtype for x in operands if not x.by_value))
        numbers = [x.dtype.kind for x in operands if x.by_value]
        if dtype not in FLOATS and (self.kind == "float" or "f" in numbers):
            return float32
        return int32 if dtype == bool_ and "i" in numbers else dtype

    def plan(self, plan: Plan, *operands: Buffer) -> Buffer:
        shape = broadcast_shapes(self.name, *(x.shape for x in operands))
        dtype = self._dtype(operands)
        if self.kind == "logic" and dtype != bool_:
            raise TypeError(f"{self.name}: needs bool tensors, got {dtype}")
        steps: list[Step] = []
        reads = list(range(len(operands)))
        for i, x in enumerate(operands):
            # float16's 0.1 must equal the number 0.1, so the number is rounded first.
            if self.kind == "compare" and x.by_value and dtype in FLOATS - {float32}:
                reads[i] = len(operands) + len(steps)
                steps.append(Step(scalar.identity, (i,), dtype, dtype))
        result = bool_ if self.kind == "compare" else dtype
        steps.append(Step(self.function, tuple(reads), dtype, result))
        return plan_pointwise(plan, steps, operands, shape)

    def saves(self, wanted: Sequence[bool]) -> Collection[int]:
        if not any(self.needs):
            return ()
        return [i for needs, want in zip(self.needs, wanted, strict=True) if want for i in needs]

    def backward(self, call: Call, grad: Tensor) -> Gradients:
        values = call.inputs + call.outputs
        return [
            ops.sum_to(rule(grad, *[values[i] for i in needs]), x.shape) if want and rule else None
            for rule, needs, want, x in zip(
                self.rules, self.needs, call.wanted, call.inputs, strict=True
            )
        ]


def _unchanged(grad: Tensor) -> Tensor:
    return grad


def _flat(grad: Tensor) -> Tensor:
    return ops.zeros_like(grad)


def _if_winner(grad: Tensor, x: Value, other: Value, out: Tensor) -> Tensor:
    """The gradient of `maximum` or `minimum` for one operand. A tie splits it."""
    return where(same(x, out), where(same(other, out), grad * 0.5, grad), 0.0)


def _pow_base(grad: Tensor, x: Tensor, y: Value) -> Tensor:
    # With y = 0 the exponent is kept at 1, so that 0 ** -1 never meets the factor 0.
    lowered = where(y == 0, 1.0, y - 1.0) if isinstance(y, Tensor) else y - 1.0 if y else 1.0
    return grad * safe_mul(y, pow(x, lowered))


def _pow_exponent(grad: Tensor, x: Value, out: Tensor) -> Tensor:
    base = x if isinstance(x, Tensor) else ops.full((), x, float32, out.device)
    return grad * safe_mul(out, log(where(base == 0, 1.0, base)))


_add = Pointwise(scalar.add, x=_unchanged, y=_unchanged)
_sub = Pointwise(scalar.sub, x=_unchanged, y=lambda grad: -grad)
_mul = Pointwise(scalar.mul, x=lambda grad, y: grad * y, y=lambda grad, x: grad * x)
_div = Pointwise(
    scalar.div, "float", x=lambda grad, y: grad / y, y=lambda grad, y, out: -grad * out / y
)
_floor_div = Pointwise(scalar.floor_div, x=_flat, y=_flat)
_mod = Pointwise(scalar.mod, x=_unchanged, y=lambda grad, x, y, out: grad * round((out - x) / y))
_remainder = Pointwise(scalar.remainder, x=_unchanged, y=lambda grad, x, y: -grad * floor_div(x, y))
_pow = Pointwise(scalar.pow, x=_pow_base, y=_pow_exponent)
_maximum, _minimum = (
    Pointwise(
        function,
        x=lambda grad, x, y, out: _if_winner(grad, x, y, out),
        y=lambda grad, x, y, out: _if_winner(grad, y, x, out),
    )
    for function in (scalar.maximum, scalar.minimum)
)
_neg = Pointwise(scalar.neg, x=lambda grad: -grad)
_abs = Pointwise(scalar.abs, x=lambda grad, x: grad * sign(x))
_sign = Pointwise(scalar.sign, x=_flat)
_floor = Pointwise(scalar.floor, x=_flat)
_ceil = Pointwise(scalar.ceil, x=_flat)
_round = Pointwise(scalar.round, x=_flat)
_sqrt = Pointwise(scalar.sqrt, "float", x=lambda grad, out: grad * 0.5 / out)
_rsqrt = Pointwise(scalar.rsqrt, "float", x=lambda grad, out: grad * -0.5 * out * out * out)
_exp = Pointwise(scalar.exp, "float", x=lambda grad, out: grad * out)
_log = Pointwise(scalar.log, "float", x=lambda grad, x: grad / x)
_sin = Pointwise(scalar.sin, "float", x=lambda grad, x: grad * cos(x))
_cos = Pointwise(scalar.cos, "float", x=lambda grad, x: -grad * sin(x))
_tanh = Pointwise(scalar.tanh, "float", x=lambda grad, out: grad * (1.0 - out * out))
_sigmoid = Pointwise(scalar.sigmoid, "float", x=lambda grad, out: grad * out * (1.0 - out))
_relu = Pointwise(scalar.relu, x=lambda grad, out: _relu_backward(out, grad))
_relu_backward: Pointwise = Pointwise(
    scalar.relu_backward, y=_flat, dy=lambda grad, y: _relu_backward(y, grad)
)
_where = Pointwise(
    scalar.where,
    x=lambda grad, mask: where(mask, grad, 0.0),
    y=lambda grad, mask: where(mask, 0.0, grad),
)
_equal = Pointwise(scalar.equal, "compare")
_not_equal = Pointwise(scalar.not_equal, "compare")
_less = Pointwise(scalar.less, "compare")
_less_equal = Pointwise(scalar.less_equal, "compare")
_and = Pointwise(scalar.logical_and, "logic")
_or = Pointwise(scalar.logical_or, "logic")
_xor = Pointwise(scalar.logical_xor, "logic")

# For formulas that have a limit where the plain op gives NaN.
safe_sub = Pointwise(scalar.safe_sub, "float", x=_unchanged, y=lambda grad: -grad)
safe_mul: Pointwise = Pointwise(
    scalar.safe_mul,
    "float",
    x=lambda grad, y: safe_mul(grad, y),
    y=lambda grad, x: safe_mul(grad, x),
)
safe_div: Pointwise = Pointwise(
    scalar.safe_div,
    "float",
    x=lambda grad, norm: safe_div(grad, norm),
    norm=lambda grad, norm, out: safe_div(-grad * out, norm),
)
hypot = Pointwise(
    scalar.hypot,
    "float",
    x=lambda grad, x, out: grad * safe_div(x, out),
    y=lambda grad, y, out: grad * safe_div(y, out),
)
same = Pointwise(scalar.same, "compare")
normalize = Pointwise(
    scalar.normalize,
    "float",
    x=lambda grad, scale: grad * scale,
    mean=lambda grad, scale: -grad * scale,
    scale=lambda grad, x, mean: grad * (x - mean),
    shift=_unchanged,
)


def add(x: Value, y: Value) -> Tensor:
    """x + y. The shapes broadcast.

    >>> F.add(Tensor([[10], [20]]), Tensor([1, 2, 3])).tolist()
    [[11, 12, 13], [21, 22, 23]]
    """
    return _add(x, y)


def sub(x: Value, y: Value) -> Tensor:
    """x - y. The shapes broadcast."""
    return _sub(x, y)


def mul(x: Value, y: Value) -> Tensor:
    """x * y. The shapes broadcast."""
    return _mul(x, y)


def div(x: Value, y: Value) -> Tensor:
    """x / y. Integers give float32. The shapes broadcast."""
    return _div(x, y)


def floor_div(x: Value, y: Value) -> Tensor:
    """x // y, rounded down as in Python. An integer divided by zero gives 0.

    The shapes broadcast.
    """
    return _floor_div(x, y)


def mod(x: Value, y: Value) -> Tensor:
    """x % y: Python's remainder for integers, and C's `fmod` for floats. The shapes broadcast."""
    return _mod(x, y)


def remainder(x: Value, y: Value) -> Tensor:
    """x - (x // y) * y, broadcast. It has the sign of y, where `%` of floats has that of x.

    >>> F.remainder(Tensor([-7.5, 7.5]), 2).tolist()
    [0.5, 1.5]
    """
    return _remainder(x, y)


def maximum(x: Value, y: Value) -> Tensor:
    """The larger of x and y, or NaN if either is. A tie splits the gradient.

    The shapes broadcast.
    """
    return _maximum(x, y)


def minimum(x: Value, y: Value) -> Tensor:
    """The smaller of x and y, or NaN if either is. A tie splits the gradient.

    The shapes broadcast.
    """
    return _minimum(x, y)


def equal(x: Value, y: Value) -> Tensor:
    """x == y. The shapes broadcast."""
    return _equal(x, y)


def not_equal(x: Value, y: Value) -> Tensor:
    """x != y. The shapes broadcast."""
    return _not_equal(x, y)


def less(x: Value, y: Value) -> Tensor:
    """x < y. The shapes broadcast."""
    return _less(x, y)


def less_equal(x: Value, y: Value) -> Tensor:
    """x <= y. The shapes broadcast."""
    return _less_equal(x, y)


def greater(x: Value, y: Value) -> Tensor:
    """x > y. The shapes broadcast."""
    return _less(y, x)


def greater_equal(x: Value, y: Value) -> Tensor:
    """x >= y. The shapes broadcast."""
    return _less_equal(y, x)


def logical_and(x: Value, y: Value) -> Tensor:
    """x & y, for bools. The shapes broadcast."""
    return _and(x, y)


def logical_or(x: Value, y: Value) -> Tensor:
    """x | y, for bools. The shapes broadcast."""
    return _or(x, y)


def logical_xor(x: Value, y: Value) -> Tensor:
    """x ^ y, for bools. The shapes broadcast."""
    return _xor(x, y)


def logical_not(x: Value) -> Tensor:
    """~x, for bools, in the shape of x."""
    return _xor(x, True)


def pow(x: Value, y: Value) -> Tensor:
    """x ** y. The shapes broadcast."""
    if type(y) is int and y == 2:
        return square(x)
    return _pow(x, y)


def square(x: Value) -> Tensor:
    """x * x, in the shape of x."""
    return _mul(x, x)


def neg(x: Value) -> Tensor:
    """-x, in the shape of x."""
    return _neg(x)


def abs(x: Value) -> Tensor:
    """|x|, in the shape of x. Its gradient at 0 is 0."""
    return _abs(x)


def sign(x: Value) -> Tensor:
    """-1, 0 or 1, in the shape of x."""
    return _sign(x)


def floor(x: Value) -> Tensor:
    """The nearest whole number below, in the shape of x."""
    return _floor(x)


def ceil(x: Value) -> Tensor:
    """The nearest whole number above, in the shape of x."""
    return _ceil(x)


def round(x: Value) -> Tensor:
    """The nearest whole number, in the shape of x. Halves go away from zero."""
    return _round(x)


def round_half_even(x: Tensor) -> Tensor:
    """As `round`, but halves go to the even number, as in PyTorch."""
    nearest = round(x)
    return where(abs(nearest - x) == 0.5, round(x * 0.5) * 2.0, nearest)


def sqrt(x: Value) -> Tensor:
    """The square root, in the shape of x."""
    return _sqrt(x)


def rsqrt(x: Value) -> Tensor:
    """1 / sqrt(x), in the shape of x."""
    return _rsqrt(x)


def exp(x: Value) -> Tensor:
    """e ** x, in the shape of x."""
    return _exp(x)


def log(x: Value) -> Tensor:
    """The natural logarithm, in the shape of x."""
    return _log(x)


def sin(x: Value) -> Tensor:
    """The sine of an angle in radians, in the shape of x."""
    return _sin(x)


def cos(x: Value) -> Tensor:
    """The cosine of an angle in radians, in the shape of x."""
    return _cos(x)


def tanh(x: Value) -> Tensor:
    """sinh(x) / cosh(x), in the shape of x."""
    return _tanh(x)


def sigmoid(x: Value) -> Tensor:
    """1 / (1 + exp(-x)), in the shape of x."""
    return _sigmoid(x)


def relu(x: Value) -> Tensor:
    """max(x, 0), in the shape of x. NaN passes through."""
    return _relu(x)


def where(mask: Tensor, x: Value, y: Value) -> Tensor:
    """x where the bool mask is set, and y elsewhere. The shapes broadcast."""
    mask = tensor_argument(mask, x)
    if mask.dtype != bool_:
        raise TypeError(f"where: the mask must be bool, got {mask.dtype}")
    return _where(mask, x, y)


def clip(x: Tensor, lower: Value | None = None, upper: Value | None = None) -> Tensor:
    """Limits x to [lower, upper]. A value on a limit keeps its whole gradient.

    The shapes broadcast.
    """
    if lower is None and upper is None:
        raise ValueError("clip: needs a lower limit, an upper limit or both")
    x = tensor_argument(x)
    x = x if lower is None else where(x < lower, lower, x)
    return x if upper is None else where(x > upper, upper, x)
