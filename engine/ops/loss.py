"""Losses."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ...kernels.cross_entropy import plan_cross_entropy, plan_cross_entropy_backward
from ...kernels.dtypes import FLOATS, float32
from ...kernels.plan import Buffer, Plan
from ..dispatch import Call, Gradients, Op, apply, is_recorded
from ..tensor import Tensor
from .activation import softplus
from .arguments import as_axis, as_choice, check_floats, tensor_argument
from .copies import astype
from .creation import arange
from .elementary import log1p
from .pointwise import abs, log, relu, square, where
from .reduce import mean, sum
from .softmax import logsoftmax, softmax
from .summaries import like_input
from .views import expand_dims, transpose


@dataclass(frozen=True)
class CrossEntropy(Op):
    """The classes lie along the last axis. The later outputs are statistics for backward."""

    reduction: str

    def plan(
        self, plan: Plan, logits: Buffer, labels: Buffer, smoothing: Buffer | None, ignored: Buffer
    ) -> tuple[Buffer, Buffer, Buffer]:
        return plan_cross_entropy(plan, logits, labels, smoothing, ignored, self.reduction)

    def saves(self, wanted: Sequence[bool]) -> Collection[int]:
        return 0, 1, -2, -1

    def backward(self, call: Call, dloss: Tensor, *_: None) -> Gradients:
        logits, labels, smoothing, ignored = call.inputs
        if not is_recorded(dloss, logits):
            return (apply(_BACKWARD, dloss, *call.inputs, *call.outputs[1:]),)
        labels, classes = expand_dims(labels, -1), logits.shape[-1]
        target = _smoothed(
            astype(labels == arange(classes, device=labels.device), float32), smoothing
        )
        weight = expand_dims(dloss * call.outputs[2].detach(), -1)
        return (where(labels == ignored, 0.0, (softmax(logits, -1) - target) * weight),)


class CrossEntropyBackward(Op):
    def plan(self, plan: Plan, *inputs: Buffer) -> Buffer:
        return plan_cross_entropy_backward(plan, *inputs)


_BACKWARD = CrossEntropyBackward()


def _smoothed(target: Tensor, smoothing: float | None) -> Tensor:
    return target * (1 - smoothing) + smoothing / target.shape[-1] if smoothing else target


def _check_reduction(op: str, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'{op}: the reduction must be "mean", "sum" or "none", got {reduction!r}')


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else mean(losses) if reduction == "mean" else sum(losses)


def cross_entropy(
    pred: Tensor,
    label: Tensor,
    axis: int = 1,
    with_logits: bool = True,
    label_smooth: float = 0,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """-log softmax(pred)[label], with the classes along `axis`.

    `label` holds class numbers, in the shape of `pred` without that axis, or else probabilities in
    the shape of `pred`. Labels equal to `ignore_index` count for nothing. With `with_logits=False`,
    `pred` holds probabilities, which are scaled to sum to 1.
    `reduction` is "mean", "sum" or "none".
    """
    _check_reduction("cross_entropy", reduction)
    pred, label = tensor_argument(pred, label), tensor_argument(label, pred)
    check_floats("cross_entropy", pred=pred)
    if not 0 <= label_smooth <= 1:
        raise ValueError(f"cross_entropy: label_smooth must be from 0 to 1, got {label_smooth}")
    axis = as_axis("cross_entropy", axis, pred.ndim)
    rows = pred.shape[:axis] + pred.shape[axis + 1 :]
    soft = label.dtype in FLOATS and label.shape == pred.shape
    if not soft and label.shape != rows:
        raise ValueError(
            f"cross_entropy: predictions of shape {pred.shape} need labels of shape {rows}, "
            f"got {label.shape}"
        )
    if not soft and label.dtype.kind not in "iu":
        raise TypeError(f"cross_entropy: class labels must be integers, got {label.dtype}")
    if axis != pred.ndim - 1:
        order = [a for a in range(pred.ndim) if a != axis] + [axis]
        pred, label = transpose(pred, order), transpose(label, order) if soft else label
    if not with_logits:
        # The gradient of log at a probability of 0 would be 0 / 0.
        pred = where(pred == 0, -float("inf"), log(where(pred == 0, 1.0, pred)))
    smoothing = float(label_smooth) or None
    if soft:
        target, log_p = _smoothed(label, smoothing), logsoftmax(pred, -1)
        impossible = (target == 0) & (log_p == -float("inf"))
        return _reduced(-sum(target * where(impossible, 0.0, log_p), -1), reduction)
    return apply(CrossEntropy(reduction), pred, label, smoothing, int(ignore_index))[0]


def _difference(op: str, pred: Tensor, label: Tensor, reduction: str) -> Tensor:
    _check_reduction(op, reduction)
    pred, label = tensor_argument(pred, label), tensor_argument(label, pred)
    # Integers would wrap round: of two uint8 images, 1 - 2 is 255.
    has_float = pred.dtype in FLOATS or label.dtype in FLOATS
    difference = (pred if has_float else astype(pred, float32)) - label
    if difference.shape != pred.shape:
        raise ValueError(
            f"{op}: labels of shape {label.shape} do not fit predictions of {pred.shape}"
        )
    return difference


def square_loss(pred: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """(pred - label) ** 2."""
    difference = _difference("square_loss", pred, label, reduction)
    squares = square(astype(difference, float32))  # one may overflow float16 where the mean fits
    return like_input(_reduced(squares, reduction), difference)


def l1_loss(pred: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """|pred - label|."""
    return _reduced(abs(_difference("l1_loss", pred, label, reduction)), reduction)


def _pair(op: str, pred: Tensor, label: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    _check_reduction(op, reduction)
    pred, label = tensor_argument(pred, label), tensor_argument(label, pred)
    check_floats(op, pred=pred)
    if label.shape != pred.shape:
        raise ValueError(f"{op}: the labels must have the shape {pred.shape}, got {label.shape}")
    return pred, label


def binary_cross_entropy(
    pred: Tensor, label: Tensor, with_logits: bool = True, reduction: str = "mean"
) -> Tensor:
    """-label * log(p) - (1 - label) * log(1 - p), for labels from 0 to 1 in the shape of `pred`.

    p is sigmoid(pred), or `pred` itself with `with_logits=False`. A p of exactly 0 or 1 then has
    -100 in place of an infinite logarithm, as in PyTorch.
    """
    pred, label = _pair("binary_cross_entropy", pred, label, reduction)
    x, label = astype(pred, float32), astype(label, float32)
    if with_logits:
        if_set, if_clear = softplus(-x), softplus(x)
    else:
        if_set = where(x == 0, 100.0, -log(where(x == 0, 1.0, x)))
        if_clear = where(x == 1, 100.0, -log1p(-where(x == 1, 0.0, x)))
    return like_input(_reduced(label * if_set + (1.0 - label) * if_clear, reduction), pred)


def hinge_loss(pred: Tensor, label: Tensor, norm: str = "L1", reduction: str = "mean") -> Tensor:
    """Each row's sum of max(0, 1 - pred * label), or of its square for "L2".

    `pred` and `label` are (N, C), and a label is -1 or 1.
    """
    pred, label = _pair("hinge_loss", pred, label, reduction)
    if pred.ndim < 2:
        raise ValueError(f"hinge_loss: the predictions must be (N, C), got {pred.shape}")
    margins = relu(1.0 - pred * label)
    squared = as_choice("hinge_loss", "the norm", norm, ("l1", "l2")) == "l2"
    return _reduced(sum(square(margins) if squared else margins, 1), reduction)
