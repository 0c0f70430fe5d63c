"""The losses."""

from ..engine.ops.loss import binary_cross_entropy, cross_entropy, hinge_loss, l1_loss, square_loss

__all__ = ["binary_cross_entropy", "cross_entropy", "hinge_loss", "l1_loss", "square_loss"]
