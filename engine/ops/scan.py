"""Running sums. The gradient of one is another, from the other end."""

from ...kernels.dtypes import FLOATS, working_dtype
from ...kernels.plan import Buffer, Plan
from ...kernels.scan import plan_cumsum
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Tensor
from .arguments import as_axis, tensor_argument


class Cumsum(Op):
    axis: int
    backwards: bool = False

    def plan(self, plan: Plan, x: Buffer) -> Buffer:
        dtype = x.dtype if x.dtype in FLOATS else working_dtype(x.dtype)
        out = plan.empty(x.shape, dtype, x.layout.order)
        walk = range(x.shape[self.axis])[:: -1 if self.backwards else 1]
        plan_cumsum(plan, x.slice(self.axis, walk), self.axis, out.slice(self.axis, walk))
        return out

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (apply(Cumsum(self.axis, not self.backwards), dy),)


def cumsum(inp: Tensor, axis: int) -> Tensor:
    """The running sum along an axis, in the shape of the input. Its dtype is that of `sum`.

    >>> F.cumsum(Tensor([1.0, 2.0, 3.0]), 0).tolist()
    [1.0, 3.0, 6.0]
    """
    inp = tensor_argument(inp)
    return apply(Cumsum(as_axis("cumsum", axis, inp.ndim)), inp)
