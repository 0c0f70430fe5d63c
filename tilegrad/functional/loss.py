"""The losses."""

from ..engine.ops.loss import cross_entropy, l1_loss, square_loss

__all__ = ["cross_entropy", "l1_loss", "square_loss"]
