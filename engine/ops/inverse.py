"""The inverse of a matrix."""

from ...kernels.inverse import plan_inverse
from ...kernels.plan import Buffer, Plan
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Tensor
from .arguments import check_floats, tensor_argument


class Inverse(Op):
    saved = ("out",)

    def plan(self, plan: Plan, x: Buffer) -> Buffer:
        check_floats("matinv", inp=x)
        if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
            raise ValueError(f"matinv: needs square matrices, (..., n, n), got {x.shape}")
        return plan_inverse(plan, x)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        transposed = call.outputs[0].mT
        return (-(transposed @ dy @ transposed),)


_INVERSE = Inverse()


def matinv(inp: Tensor) -> Tensor:
    """The inverse of each matrix of (..., n, n), so that `inp @ out` is the identity.

    It is computed in float32, with partial pivoting. A singular matrix gives inf or NaN.

    >>> F.matinv(Tensor([[1.0, 1.0], [2.0, 4.0]])).tolist()
    [[2.0, -0.5], [-1.0, 0.5]]
    """
    return apply(_INVERSE, tensor_argument(inp))
