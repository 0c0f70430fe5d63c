"""Non-maximum suppression."""

from ...kernels.nms import plan_nms
from ..dispatch import Op, apply
from ..tensor import Tensor
from .arguments import as_count, tensor_argument
from .sort import argsort
from .take import nonzero, take


class Suppress(Op):
    planner = plan_nms


_SUPPRESS = Suppress()


def nms(boxes: Tensor, scores: Tensor, iou_thresh: float, max_output: int | None = None) -> Tensor:
    """Drops each box whose IoU with a kept box of a higher score is above the threshold.

    `boxes` is (N, 4), as (x0, y0, x1, y1), and `scores` is (N,). The result holds the int32 indices
    of at most `max_output` kept boxes, by falling score. Its length is read from the device.

    >>> boxes = Tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]])
    >>> F.nms(boxes, Tensor([0.5, 0.9, 0.1]), 0.5).tolist()
    [1, 2]
    """
    boxes, scores = tensor_argument(boxes, scores), tensor_argument(scores, boxes)
    if scores.ndim != 1 or boxes.shape != (*scores.shape, 4):
        raise ValueError(
            f"nms: needs boxes (N, 4) and scores (N,), got {boxes.shape} and {scores.shape}"
        )
    most = None if max_output is None else as_count("nms", "max_output", max_output)
    order = argsort(scores, descending=True)
    keep = apply(_SUPPRESS, take(boxes.detach(), order), float(iou_thresh))
    return take(order, nonzero(keep)[0][:most])
