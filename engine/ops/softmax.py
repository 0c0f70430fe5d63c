"""Softmax and its logarithm."""

from ...kernels.plan import Buffer, Plan
from ...kernels.softmax import plan_softmax, plan_softmax_backward
from ..dispatch import Call, Gradients, Op, apply, is_recorded
from ..tensor import Tensor
from .arguments import as_axis, check_floats, tensor_argument
from .pointwise import exp
from .reduce import sum


class Softmax(Op):
    axis: int
    log: bool

    saved = ("out",)

    def plan(self, plan: Plan, x: Buffer) -> Buffer:
        check_floats("logsoftmax" if self.log else "softmax", inp=x)
        return plan_softmax(plan, x, self.axis, self.log)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        (y,) = call.outputs
        if not is_recorded(y, dy):
            return (apply(SoftmaxBackward(self.axis, self.log), y, dy),)
        if self.log:
            return (dy - exp(y) * sum(dy, self.axis, True),)
        return (y * (dy - sum(y * dy, self.axis, True)),)


class SoftmaxBackward(Op):
    axis: int
    log: bool

    planner = plan_softmax_backward


def softmax(inp: Tensor, axis: int | None = None) -> Tensor:
    """exp(x) / Σ exp(x) along an axis. With one or two dimensions, it defaults to the last.

    The result has the input's shape.

    >>> F.softmax(Tensor([0.0, 0.0, -np.inf])).tolist()
    [0.5, 0.5, 0.0]
    """
    inp = tensor_argument(inp)
    if axis is None and inp.ndim > 2:
        raise ValueError(f"softmax: needs an axis for a tensor of shape {inp.shape}")
    return apply(Softmax(as_axis("softmax", -1 if axis is None else axis, inp.ndim), False), inp)


def logsoftmax(inp: Tensor, axis: int) -> Tensor:
    """x - log(Σ exp(x)) along an axis, in the input's shape, without overflow or underflow."""
    inp = tensor_argument(inp)
    return apply(Softmax(as_axis("logsoftmax", axis, inp.ndim), True), inp)
