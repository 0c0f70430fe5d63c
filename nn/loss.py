"""Losses as layers: `loss = criterion(pred, label)`. `reduction` is "mean", "sum" or "none"."""

from typing import Any

from ..engine.ops import loss
from ..engine.tensor import Tensor
from .module import Module


def _buffer(values: Any) -> Tensor | None:
    return None if values is None else Tensor(values, "float32")


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction


class MSELoss(_Loss):
    """(pred - label) ** 2, for two tensors of one shape. See `F.square_loss`."""

    def forward(self, pred: Tensor, label: Tensor) -> Tensor:
        return loss.square_loss(pred, label, self.reduction)


class L1Loss(_Loss):
    """|pred - label|, for two tensors of one shape. See `F.l1_loss`."""

    def forward(self, pred: Tensor, label: Tensor) -> Tensor:
        return loss.l1_loss(pred, label, self.reduction)


class HuberLoss(_Loss):
    """d ** 2 / 2 where d = |pred - label| is below `delta`, and delta * (d - delta / 2) beyond.

    `pred` and `label` have one shape. See `F.huber_loss`.
    """

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, pred: Tensor, label: Tensor) -> Tensor:
        return loss.huber_loss(pred, label, self.reduction, self.delta)


class SmoothL1Loss(_Loss):
    """d ** 2 / (2 * beta) where d = |pred - label| is below `beta`, and d - beta / 2 beyond.

    `pred` and `label` have one shape.
    """

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, pred: Tensor, label: Tensor) -> Tensor:
        return loss.smooth_l1_loss(pred, label, reduction=self.reduction, beta=self.beta)


class KLDivLoss(_Loss):
    """label * (log(label) - pred), for log-probabilities and probabilities of one shape.

    `reduction` may also be "batchmean". See `F.kl_div`.
    """

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction)
        self.log_target = log_target

    def forward(self, pred: Tensor, label: Tensor) -> Tensor:
        return loss.kl_div(pred, label, reduction=self.reduction, log_target=self.log_target)


class NLLLoss(_Loss):
    """-weight[label] * pred[label], for log-probabilities (N, C, ...) and integers (N, ...).

    `weight` is (C,). See `F.nll_loss`.
    """

    def __init__(
        self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight, self.ignore_index = _buffer(weight), ignore_index

    def forward(self, pred: Tensor, label: Tensor) -> Tensor:
        settings: Any = {"ignore_index": self.ignore_index, "reduction": self.reduction}
        return loss.nll_loss(pred, label, self.weight, axis=min(pred.ndim - 1, 1), **settings)


class CrossEntropyLoss(_Loss):
    """-weight[label] * log_softmax(pred)[label], for logits (N, C, ...) and integers (N, ...).

    `weight` is (C,). See `F.cross_entropy`.
    """

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight, self.ignore_index = _buffer(weight), ignore_index
        self.label_smoothing = label_smoothing

    def forward(self, pred: Tensor, label: Tensor) -> Tensor:
        settings = self.label_smoothing, self.reduction, self.ignore_index, self.weight
        return loss.cross_entropy(pred, label, min(pred.ndim - 1, 1), True, *settings)


class BCELoss(_Loss):
    """-weight * (label * log(pred) + (1 - label) * log(1 - pred)), for probabilities of one shape.

    See `F.binary_cross_entropy`.
    """

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.weight = _buffer(weight)

    def forward(self, pred: Tensor, label: Tensor) -> Tensor:
        return loss.binary_cross_entropy(pred, label, False, self.reduction, self.weight)


class BCEWithLogitsLoss(_Loss):
    """`BCELoss` of sigmoid(pred), for logits in the labels' shape.

    `pos_weight` multiplies the term label * log(sigmoid(pred)).
    """

    def __init__(
        self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight, self.pos_weight = _buffer(weight), _buffer(pos_weight)

    def forward(self, pred: Tensor, label: Tensor) -> Tensor:
        weights = self.weight, self.pos_weight
        return loss.binary_cross_entropy(pred, label, True, self.reduction, *weights)
