"""Running sums. The gradient of one is another, from the other end."""

from ...kernels.scan import plan_cumsum
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Tensor
from .arguments import as_axis, tensor_argument


class Cumsum(Op):
    axis: int
    backwards: bool = False

    planner = plan_cumsum

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (apply(Cumsum(self.axis, not self.backwards), dy),)


def cumsum(inp: Tensor, axis: int) -> Tensor:
    """The running sum along an axis, in the shape of the input. Its dtype is that of `sum`.

    >>> F.cumsum(Tensor([1.0, 2.0, 3.0]), 0).tolist()
    [1.0, 3.0, 6.0]
    """
    inp = tensor_argument(inp)
    return apply(Cumsum(as_axis("cumsum", axis, inp.ndim)), inp)
