"""The losses."""

from ..engine.ops.ctc import ctc_loss
from ..engine.ops.loss import (
    binary_cross_entropy,
    cross_entropy,
    hinge_loss,
    huber_loss,
    kl_div,
    l1_loss,
    nll_loss,
    square_loss,
)

__all__ = [
    "binary_cross_entropy",
    "cross_entropy",
    "ctc_loss",
    "hinge_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "nll_loss",
    "square_loss",
]
