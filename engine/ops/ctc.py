"""Connectionist temporal classification."""

import math

import numpy as np

from ...kernels.ctc import plan_ctc
from ...kernels.dtypes import float32, int32
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Tensor
from .arguments import as_choice, as_count, check_floats, check_integers, tensor_argument
from .copies import astype
from .creation import arange
from .pointwise import exp, log, maximum, where
from .reduce import mean, sum
from .scan import cumsum
from .take import RowNumbers, take

_OP = "ctc_loss"
_TINY = float(np.finfo(np.float32).tiny)


class Ctc(Op):
    outputs = "losses", "ending", "starting"
    saved = "scores", *outputs
    planner = plan_ctc

    def backward(self, call: Call, dlosses: Tensor, *of_sums: Tensor | None) -> Gradients:
        """A score's gradient is minus the share of all paths that goes through it."""
        if any(grad is not None for grad in of_sums):
            raise NotImplementedError(f"the second derivative of {_OP} is not implemented")
        losses, ending, starting = call.outputs
        losses = where(losses == math.inf, 0.0, losses)  # no path goes anywhere, so all are 0
        shares = exp(ending + starting - call.inputs[0] + losses[:, None, None])
        return (shares * -dlosses[:, None, None],)


_CTC = Ctc()


def _lengths(what: str, lengths: Tensor, like: Tensor) -> Tensor:
    lengths = tensor_argument(lengths, like)
    check_integers(_OP, what, lengths)
    if lengths.size != like.shape[1]:
        raise ValueError(
            f"{_OP}: {what} must have the shape {like.shape[1:2]}, got {lengths.shape}"
        )
    return astype(lengths.flatten(), int32)


def _classes(label: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """The class of each state of each sample: blank, label, blank, and so on."""
    count = len(lengths)
    if label.ndim == 1:
        listed = lengths.tolist()
        if min(listed, default=0) < 0 or np.sum(listed) != label.size:
            raise ValueError(f"{_OP}: label_lengths must add up to the {label.size} labels")
        longest, starts = max(listed, default=0), cumsum(lengths, 0) - lengths
    elif label.ndim == 2 and len(label) == count:
        longest = label.shape[1]
        starts = arange(count, device=label.device) * longest
    else:
        raise ValueError(f"{_OP}: label must be ({count}, S) or flat, got {label.shape}")
    state = arange(2 * longest + 1, device=label.device)
    is_label = (state % 2 == 1) & (state // 2 < lengths[:, None])
    labels = take(label, where(is_label, starts[:, None] + state // 2, -1), label.ndim)
    return where(is_label, astype(labels, int32), blank)


def ctc_loss(
    pred: Tensor,
    pred_lengths: Tensor,
    label: Tensor,
    label_lengths: Tensor,
    blank: int = 0,
    reduction: str = "mean",
) -> Tensor:
    """-log of the total probability of the paths that spell a label, once repeats and blanks go.

    `pred` holds probabilities, not their logarithms, as (T, N, C), and the lengths are (N,).
    `label` is (N, S), padded with anything, or all the labels end to end. "mean" divides each loss
    by its label's length first, and "none" gives (N,). The result is float32. A label that does
    not fit its frames has the loss inf and no gradient.

    >>> pred = Tensor([[[0.5, 0.5]], [[0.5, 0.5]]])  # three of the four paths spell [1]
    >>> round(F.exp(-F.ctc_loss(pred, [2], [[1]], [1])).item(), 4)
    0.75
    """
    pred, label = tensor_argument(pred), tensor_argument(label, pred)
    check_floats(_OP, pred=pred)
    check_integers(_OP, "label", label)
    reduction = as_choice(_OP, "the reduction", reduction, ("mean", "sum", "none"))
    if pred.ndim != 3:
        raise ValueError(f"{_OP}: pred must have the shape (T, N, C), got {pred.shape}")
    if (blank := as_count(_OP, "blank", blank)) >= pred.shape[2]:
        raise ValueError(f"{_OP}: blank is {blank}, but pred {pred.shape} has fewer classes")
    frames = _lengths("pred_lengths", pred_lengths, pred)
    lengths = _lengths("label_lengths", label_lengths, pred)
    classes = _classes(label, lengths, blank)
    samples = arange(len(lengths), device=pred.device)[:, None]
    rows = apply(RowNumbers(pred.shape[1:], _OP), samples, classes)
    chances = astype(take(pred.transpose(1, 2, 0), rows, 2), float32)
    # A softmax may round to 0, and frames past a sample's end may hold anything.
    counted = arange(len(pred), device=pred.device) < frames[:, None, None]
    scores = log(maximum(where(counted, chances, 1.0), _TINY))
    losses = apply(_CTC, scores, classes, frames, lengths)[0]
    if reduction == "mean":
        return mean(losses / maximum(lengths, 1))
    return sum(losses) if reduction == "sum" else losses
