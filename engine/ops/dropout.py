"""Dropout. The mask is an op of its own, so that its use fuses with the ops around it."""

from ...kernels import dropout as kernels
from ...kernels.layout import Ints
from ..dispatch import Op
from ..tensor import Tensor, layout_of
from .arguments import check_floats, check_probability, tensor_argument
from .pointwise import Pointwise
from .random import global_rng
from .views import alias


class DrawMask(Op):
    shape: Ints
    order: Ints

    planner = kernels.plan_mask


drop: Pointwise = Pointwise(kernels.dropout, x=lambda grad, keep, boost: drop(grad, keep, boost))


def threshold_and_boost(probability: float) -> tuple[int, float]:
    """What a mask is drawn with, and the factor for the values that it keeps."""
    probability = float(probability)
    boost = 1 / (1 - probability) if probability < 1 else 0.0
    return round(probability * kernels.RESOLUTION), boost


def dropout(inp: Tensor, drop_prob: float, training: bool = True) -> Tensor:
    """In training, zeroes each value with this probability and scales the rest by 1 / (1 - p).

    The result has the input's shape.

    >>> sorted(set(F.dropout(F.ones(101), 0.5).tolist()))
    [0.0, 2.0]
    """
    check_probability("dropout", "drop_prob", drop_prob)
    inp = tensor_argument(inp)
    if not training or not drop_prob:
        return alias(inp)
    check_floats("dropout", inp=inp)
    threshold, boost = threshold_and_boost(drop_prob)
    keep = global_rng._draw(DrawMask(inp.shape, layout_of(inp).order), threshold, device=inp.device)
    return drop(inp, keep, boost)
