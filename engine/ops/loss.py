"""Losses."""

from collections.abc import Callable
from typing import Any

from ...kernels.cross_entropy import plan_cross_entropy, plan_cross_entropy_backward
from ...kernels.dtypes import FLOATS, float32, int32
from ...kernels.layout import Ints
from ..conversion import promote
from ..dispatch import Call, Gradients, Op, apply, is_recorded
from ..tensor import Tensor
from .activation import softplus
from .arguments import as_axis, as_choice, check_floats, check_integers, tensor_argument
from .copies import astype
from .creation import arange
from .elementary import log1p
from .gather import indexing_one_hot
from .pointwise import abs, clip, exp, log, relu, safe_mul, square, where
from .reduce import Mean, MeanSquare, mean, sum
from .softmax import logsoftmax, softmax
from .summaries import like_input
from .take import RowNumbers, take
from .views import expand_dims, transpose


class CrossEntropy(Op):
    """The classes lie along the last axis."""

    reduction: str

    outputs = "loss", "statistics", "row_weight"
    saved = "logits", "labels", "statistics", "row_weight"
    planner = plan_cross_entropy

    def backward(self, call: Call, dloss: Tensor, *_: None) -> Gradients:
        logits, labels, smoothing, ignored = call.inputs
        if not is_recorded(dloss, logits):
            return (apply(_BACKWARD, dloss, *call.inputs, *call.outputs[1:]),)
        labels, classes = expand_dims(labels, -1), logits.shape[-1]
        hits = labels == arange(classes, device=labels.device)
        target = _smoothed(astype(hits, float32), smoothing)
        weight = expand_dims(dloss * call.outputs[2].detach(), -1)
        return (where(labels == ignored, 0.0, (softmax(logits, -1) - target) * weight),)


class CrossEntropyBackward(Op):
    planner = plan_cross_entropy_backward


_BACKWARD = CrossEntropyBackward()


def _smoothed(target: Tensor, smoothing: float | None) -> Tensor:
    return target * (1 - smoothing) + smoothing / target.shape[-1] if smoothing else target


def _check_reduction(op: str, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'{op}: the reduction must be "mean", "sum" or "none", got {reduction!r}')


def _check_labels(op: str, pred: Tensor, label: Tensor, shape: Ints) -> None:
    if label.shape != shape:
        raise ValueError(
            f"{op}: predictions of shape {pred.shape} need labels of shape {shape}, "
            f"got {label.shape}"
        )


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
    weight: Tensor | None = None,
) -> Tensor:
    """-log softmax(pred)[label], with the classes along `axis`.

    `label` holds class numbers, in the shape of `pred` without that axis, or else probabilities in
    the shape of `pred`. Labels equal to `ignore_index` count for nothing. With `with_logits=False`,
    `pred` holds probabilities, which are scaled to sum to 1.
    `reduction` is "mean", "sum" or "none". `weight` has a factor for each class, and the mean over
    class numbers then divides by the sum of their factors.

    >>> round(F.cross_entropy(F.zeros((3, 5)), Tensor([0, 4, 2])).item(), 4)  # log(5)
    1.6094
    """
    _check_reduction("cross_entropy", reduction)
    pred, label = tensor_argument(pred, label), tensor_argument(label, pred)
    check_floats("cross_entropy", pred=pred)
    if not 0 <= label_smooth <= 1:
        raise ValueError(f"cross_entropy: label_smooth must be from 0 to 1, got {label_smooth}")
    axis = as_axis("cross_entropy", axis, pred.ndim)
    rows = pred.shape[:axis] + pred.shape[axis + 1 :]
    soft = label.dtype in FLOATS and label.shape == pred.shape
    if not soft:
        _check_labels("cross_entropy", pred, label, rows)
    if not soft and label.dtype.kind not in "iu":
        raise TypeError(f"cross_entropy: class labels must be integers, got {label.dtype}")
    if axis != pred.ndim - 1:
        order = [a for a in range(pred.ndim) if a != axis] + [axis]
        pred, label = transpose(pred, order), transpose(label, order) if soft else label
    if not with_logits:
        # The gradient of log at a probability of 0 would be 0 / 0.
        pred = where(pred == 0, -float("inf"), log(where(pred == 0, 1.0, pred)))
    smoothing = float(label_smooth) or None
    weight = _class_weights("cross_entropy", weight, pred)
    if soft:
        target, log_p = _smoothed(label, smoothing), logsoftmax(pred, -1)
        target = target if weight is None else target * weight
        impossible = (target == 0) & (log_p == -float("inf"))
        return _reduced(-sum(target * where(impossible, 0.0, log_p), -1), reduction)
    if weight is None:
        return apply(CrossEntropy(reduction), pred, label, smoothing, int(ignore_index))[0]
    losses = apply(CrossEntropy("none"), astype(pred, float32), label, None, int(ignore_index))[0]
    counted = label != ignore_index
    factors = take(weight, _class_numbers(label, counted, len(weight)))
    unit = _unit(factors, reduction)
    losses = safe_mul(losses, factors / unit)
    if smoothing:
        spread = -mean(safe_mul(logsoftmax(astype(pred, float32), -1), weight / unit), -1)
        losses = losses * (1 - smoothing) + where(counted, spread, 0.0) * smoothing
    return like_input(losses if reduction == "none" else sum(losses), pred)


def _class_weights(op: str, weight: Any, pred: Tensor) -> Tensor | None:
    """In float32, for predictions whose classes lie along the last axis."""
    if weight is None:
        return None
    weight = astype(tensor_argument(weight, pred), float32)
    if weight.shape != pred.shape[-1:]:
        raise ValueError(
            f"{op}: needs a weight for each of {pred.shape[-1]} classes, got {weight.shape}"
        )
    return weight


def _class_numbers(label: Tensor, counted: Tensor, classes: int) -> Tensor:
    """The labels as rows for `take`, with -1 where one is ignored. Other negative ones raise."""
    known = where(counted, where(label < 0, classes, astype(label, promote(label.dtype, int32))), 0)
    return where(counted, apply(RowNumbers((classes,), "cross_entropy"), known), -1)


def _unit(factors: Tensor, reduction: str) -> Tensor | float:
    """A weighted mean divides its factors by their sum first, so that no term of it overflows."""
    if reduction != "mean":
        return 1.0
    total = sum(factors)
    return where(total == 0, 1.0, total)


def nll_loss(
    pred: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    *,
    axis: int = 1,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """-pred[label], for log-probabilities and class numbers. The rest is as in `cross_entropy`."""
    _check_reduction("nll_loss", reduction)
    pred, label = tensor_argument(pred, label), tensor_argument(label, pred)
    check_floats("nll_loss", pred=pred)
    check_integers("nll_loss", "the labels", label)
    axis = as_axis("nll_loss", axis, pred.ndim)
    rows = transpose(pred, [a for a in range(pred.ndim) if a != axis] + [axis])
    _check_labels("nll_loss", pred, label, rows.shape[:-1])
    weight, counted = _class_weights("nll_loss", weight, rows), label != ignore_index
    classes = _class_numbers(label, counted, rows.shape[-1])
    factors = astype(counted, float32) if weight is None else take(weight, classes)
    shares = factors / _unit(factors, reduction)
    losses = where(counted, safe_mul(-indexing_one_hot(rows, classes, -1), shares), 0.0)
    return like_input(losses if reduction == "none" else sum(losses), pred)


def kl_div(
    pred: Tensor, label: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """label * (log(label) - pred), for log-probabilities `pred` and probabilities `label`.

    With `log_target`, `label` holds logarithms too. The Kullback-Leibler divergence of (N, C) is
    `reduction="batchmean"`, which is the sum over N.
    """
    by_batch = reduction == "batchmean"
    pred, label = _pair("kl_div", pred, label, "sum" if by_batch else reduction)
    x, y = astype(pred, float32), astype(label, float32)
    p, log_p = (exp(y), y) if log_target else (y, log(where(y == 0, 1.0, y)))
    losses = p * where(p == 0, 0.0, log_p - x)
    if by_batch:
        over = Mean(tuple(range(pred.ndim)), False)
        return like_input(apply(over, losses, float(len(pred) if pred.ndim else 1)), pred)
    return like_input(_reduced(losses, reduction), pred)


def _distance(
    op: str, pred: Tensor, label: Tensor, reduction: str, loss: Callable[[Tensor], Tensor]
) -> Tensor:
    """`loss` of pred - label in float32. Integers would wrap round, and float16 overflow."""
    _check_reduction(op, reduction)
    pred, label = tensor_argument(pred, label), tensor_argument(label, pred)
    difference = astype(pred, float32) - label
    if difference.shape != pred.shape:
        raise ValueError(
            f"{op}: labels of shape {label.shape} do not fit predictions of {pred.shape}"
        )
    return like_input(loss(difference), pred, label)


def square_loss(pred: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """(pred - label) ** 2, with shapes and `reduction` as in `l1_loss`."""

    def loss(d: Tensor) -> Tensor:
        if reduction == "none":
            return square(d)
        over = MeanSquare(tuple(range(d.ndim)), False, root=False)
        return apply(over, d, float(d.size if reduction == "mean" else 1))

    return _distance("square_loss", pred, label, reduction, loss)


def l1_loss(pred: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """|pred - label|, where `label` broadcasts to the shape of `pred`.

    `reduction` is "mean" or "sum", which give the shape (), or "none", which keeps that.
    """
    return _distance("l1_loss", pred, label, reduction, lambda d: _reduced(abs(d), reduction))


def _huber(
    op: str, pred: Tensor, label: Tensor, reduction: str, delta: float, unit: float
) -> Tensor:
    if not delta > 0:
        raise ValueError(f"{op}: delta must be above 0, got {delta}")

    def loss(d: Tensor) -> Tensor:
        near = clip(d, -float(delta), float(delta))
        return _reduced((near if unit == 1 else near / unit) * (d - near * 0.5), reduction)

    return _distance(op, pred, label, reduction, loss)


def huber_loss(pred: Tensor, label: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """d ** 2 / 2 where d = |pred - label| is below `delta`, and delta * (d - delta / 2) beyond.

    Shapes and `reduction` are as in `l1_loss`.
    """
    return _huber("huber_loss", pred, label, reduction, delta, 1)


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """`huber_loss` over its delta, which tends to `l1_loss`."""
    if not beta:
        return l1_loss(input, target, reduction)
    return _huber("smooth_l1_loss", input, target, reduction, beta, beta)


def _pair(op: str, pred: Tensor, label: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    _check_reduction(op, reduction)
    pred, label = tensor_argument(pred, label), tensor_argument(label, pred)
    check_floats(op, pred=pred)
    if label.shape != pred.shape:
        raise ValueError(f"{op}: the labels must have the shape {pred.shape}, got {label.shape}")
    return pred, label


def binary_cross_entropy(
    pred: Tensor,
    label: Tensor,
    with_logits: bool = True,
    reduction: str = "mean",
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
) -> Tensor:
    """-label * log(p) - (1 - label) * log(1 - p), for labels from 0 to 1 in the shape of `pred`.

    p is sigmoid(pred), or `pred` itself with `with_logits=False`. A p of exactly 0 or 1 then has
    -100 in place of an infinite logarithm, as in PyTorch. `weight` multiplies each loss, and
    `pos_weight` its first term; both broadcast.
    """
    pred, label = _pair("binary_cross_entropy", pred, label, reduction)
    x, label = astype(pred, float32), astype(label, float32)
    if with_logits:
        if_set, if_clear = softplus(-x), softplus(x)
    else:
        if_set = where(x == 0, 100.0, -log(where(x == 0, 1.0, x)))
        if_clear = where(x == 1, 100.0, -log1p(-where(x == 1, 0.0, x)))
    losses = safe_mul(label if pos_weight is None else label * pos_weight, if_set)
    losses = losses + safe_mul(1.0 - label, if_clear)
    losses = losses if weight is None else safe_mul(losses, weight)
    return like_input(_reduced(losses, reduction), pred)


def hinge_loss(pred: Tensor, label: Tensor, norm: str = "L1", reduction: str = "mean") -> Tensor:
    """Each row's sum of max(0, 1 - pred * label), or of its square for "L2".

    `pred` and `label` are (N, C), and a label is -1 or 1.
    """
    pred, label = _pair("hinge_loss", pred, label, reduction)
    if pred.ndim < 2:
        raise ValueError(f"hinge_loss: the predictions must be (N, C), got {pred.shape}")
    margins = relu(1.0 - safe_mul(pred, label))
    squared = as_choice("hinge_loss", "the norm", norm, ("l1", "l2")) == "l2"
    wide = astype(margins, float32)  # a row's sum may overflow float16 where the mean fits
    return like_input(_reduced(sum(square(wide) if squared else wide, 1), reduction), margins)
