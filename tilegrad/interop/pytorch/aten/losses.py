"""Losses. ATen numbers the reductions."""

from typing import Any

from .... import functional as F
from ....engine.ops.loss import smooth_l1_loss
from ....engine.tensor import Tensor
from .shapes import broadcast_tensors
from .table import TABLE, maps

REDUCTIONS = ("none", "mean", "sum")

TABLE |= {
    "l1_loss": lambda x, y, how=1: F.l1_loss(x, y, REDUCTIONS[how]),
    "mse_loss": lambda x, y, how=1: F.square_loss(x, y, REDUCTIONS[how]),
}


@maps("cross_entropy_loss")
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    how: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    settings = label_smoothing, REDUCTIONS[how], ignore_index, weight
    return F.cross_entropy(x, target, min(x.ndim - 1, 1), True, *settings)


@maps("nll_loss", "nll_loss2d", "nll_loss_nd")
def nll_loss(
    x: Tensor, target: Tensor, weight: Any = None, how: int = 1, ignore_index: int = -100
) -> Tensor:
    axis, reduction = min(x.ndim - 1, 1), REDUCTIONS[how]
    return F.nll_loss(x, target, weight, axis=axis, ignore_index=ignore_index, reduction=reduction)


@maps("kl_div")
def kl_div(x: Tensor, target: Tensor, how: int = 1, *, log_target: bool = False) -> Tensor:
    x, target = broadcast_tensors([x, target])
    return F.kl_div(x, target, reduction=REDUCTIONS[how], log_target=log_target)


@maps("huber_loss")
def huber_loss(x: Tensor, target: Tensor, how: int = 1, delta: float = 1.0) -> Tensor:
    return F.huber_loss(x, target, REDUCTIONS[how], delta)


@maps("smooth_l1_loss")
def smooth_l1(x: Tensor, target: Tensor, how: int = 1, beta: float = 1.0) -> Tensor:
    return smooth_l1_loss(x, target, reduction=REDUCTIONS[how], beta=beta)


@maps("binary_cross_entropy")
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Any = None, how: int = 1) -> Tensor:
    return F.binary_cross_entropy(x, target, False, REDUCTIONS[how], weight)


@maps("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, how: int = 1
) -> Tensor:
    return F.binary_cross_entropy(x, target, True, REDUCTIONS[how], weight, pos_weight)
