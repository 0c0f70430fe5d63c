"""Matrix products."""

import math

from ...kernels.layout import broadcast_shapes
from ...kernels.matmul import plan_matmul
from ...kernels.plan import Buffer, Plan
from ...kernels.pointwise import plan_reshape
from ..dispatch import Call, Gradients, apply
from ..tensor import Tensor
from .arguments import check_shape, tensor_argument
from .converting import Gemm, Rounding, checked_rounding
from .reduce import sum_to
from .views import broadcast_to, expand_dims, squeeze

_tf32 = False


def set_matmul_precision(precision: str) -> None:
    """Sets how float32 matmul and convolution compute on a GPU.

    "float32", the default, is as accurate as float32. "tf32" is faster and keeps 10 bits of each
    operand's mantissa.
    """
    global _tf32
    if precision not in ("float32", "tf32"):
        raise ValueError(f'set_matmul_precision: needs "float32" or "tf32", got {precision!r}')
    _tf32 = precision == "tf32"


def allows_tf32() -> bool:
    return _tf32


def _transposed(x: Buffer) -> Buffer:
    return x.permute((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _as_rows(plan: Plan, x: Buffer) -> Buffer:
    return plan_reshape(plan, x, (math.prod(x.shape[:-1]), x.shape[-1]))


class Matmul(Gemm):
    tf32: bool

    def plan(self, plan: Plan, a: Buffer, b: Buffer, rounding: Rounding | None = None) -> Buffer:
        rounding = checked_rounding("matmul", rounding, inp1=a, inp2=b)
        if a.shape[-1] != b.shape[-2]:
            raise ValueError(f"matmul: the inner sizes differ: {a.shape} @ {b.shape}")
        batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
        return plan_matmul(plan, a, b, batch, self.tf32, rounding.epilogue(), dtype=rounding.dtype)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        a, b = call.inputs
        return (
            sum_to(self.gradient(dy, b.mT, of=[a]), a.shape) if call.wanted[0] else None,
            sum_to(self.gradient(a.mT, dy, of=[b]), b.shape) if call.wanted[1] else None,
        )


def matmul(
    inp1: Tensor, inp2: Tensor, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    """(..., M, K) @ (..., K, N) -> (..., M, N), with NumPy's broadcasting and vectors.

    >>> F.matmul(Tensor([[1.0, 2.0, 3.0]]), F.ones((3, 3))).tolist()
    [[6.0, 6.0, 6.0]]
    """
    a, b = tensor_argument(inp1, inp2), tensor_argument(inp2, inp1)
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul: needs vectors or matrices, got {a.shape} @ {b.shape}")
    a = a.mT if transpose_a and a.ndim > 1 else a
    b = b.mT if transpose_b and b.ndim > 1 else b
    if a.ndim == 1 or b.ndim == 1:
        if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
            raise ValueError(f"matmul: the inner sizes differ: {a.shape} @ {b.shape}")
        added = [-2] * (a.ndim == 1) + [-1] * (b.ndim == 1)
        a, b = expand_dims(a, 0) if a.ndim == 1 else a, expand_dims(b, 1) if b.ndim == 1 else b
        return squeeze(matmul(a, b), added)
    if a.ndim > 2 and b.ndim == 2 and a.shape[-1] == b.shape[0] and a.dtype == b.dtype:
        return linear(a, b.mT)  # one tall product, whose gradient needs no sum over the batch
    return apply(Matmul(_tf32), a, b)


class Linear(Gemm):
    """x @ w.T + bias, or just x @ w with `transposed` off."""

    tf32: bool
    transposed: bool = True

    def plan(
        self,
        plan: Plan,
        x: Buffer,
        w: Buffer,
        bias: Buffer | None,
        rounding: Rounding | None = None,
    ) -> Buffer:
        rounding = checked_rounding("linear", rounding, inp=x, weight=w, bias=bias)
        b = _transposed(w) if self.transposed and w.ndim == 2 else w
        if w.ndim != 2 or x.shape[-1:] != b.shape[:1]:
            raise ValueError(
                f"linear: an input of shape {x.shape} does not fit a weight of shape {w.shape}, "
                "which is (out_features, in_features)"
            )
        check_shape("linear", "the bias", bias, b.shape[1:])
        rows, epilogue = _as_rows(plan, x), rounding.epilogue(bias)
        y = plan_matmul(plan, rows, b, (), self.tf32, epilogue, dtype=rounding.dtype)
        return plan_reshape(plan, y, x.shape[:-1] + b.shape[1:])

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        x, w, bias = call.inputs
        transposed = Linear(self.tf32, not self.transposed)
        dx = transposed.gradient(dy, w, None, of=[x]) if call.wanted[0] else None
        if not call.wanted[1]:
            return dx, None, sum_to(dy, bias.shape) if call.wanted[2] else None
        factors, of = (dy, x) if self.transposed else (x, dy), [w, bias][: 1 + call.wanted[2]]
        return dx, *LinearWeightGradient(self.tf32, call.wanted[2]).gradient(*factors, of=of)


class LinearWeightGradient(Gemm):
    """dy.T @ x over all leading axes, and from the same launch the sum of dy, if `with_bias`."""

    tf32: bool
    with_bias: bool

    def plan(
        self, plan: Plan, dy: Buffer, x: Buffer, rounding: Rounding | None = None
    ) -> tuple[Buffer, ...]:
        rounding = rounding or Rounding(dy.dtype)
        dbias = plan.empty(dy.shape[-1:], rounding.result(1)) if self.with_bias else None
        a, b = _transposed(_as_rows(plan, dy)), _as_rows(plan, x)
        dw = plan_matmul(plan, a, b, (), self.tf32, rounding.epilogue(), dbias, rounding.dtype)
        return (dw, dbias) if dbias else (dw,)

    def backward(self, call: Call, ddw: Tensor | None, ddbias: Tensor | None = None) -> Gradients:
        dy, x = call.inputs
        if ddw is None:
            return (None if ddbias is None else broadcast_to(ddbias, dy.shape),)
        return (
            Linear(self.tf32).gradient(x, ddw, ddbias, of=[dy]) if call.wanted[0] else None,
            Linear(self.tf32, False).gradient(dy, ddw, None, of=[x]) if call.wanted[1] else None,
        )


def linear(inp: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inp @ weight.T + bias: (..., in) with (out, in) and (out,) -> (..., out)."""
    bias = None if bias is None else tensor_argument(bias, weight)
    return apply(Linear(_tf32), tensor_argument(inp, weight), tensor_argument(weight, inp), bias)
