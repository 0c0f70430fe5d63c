"""The losses."""

from ..engine.exports import publish as _publish
from ..engine.ops.ctc import ctc_loss as ctc_loss
from ..engine.ops.loss import binary_cross_entropy as binary_cross_entropy
from ..engine.ops.loss import cross_entropy as cross_entropy
from ..engine.ops.loss import hinge_loss as hinge_loss
from ..engine.ops.loss import huber_loss as huber_loss
from ..engine.ops.loss import kl_div as kl_div
from ..engine.ops.loss import l1_loss as l1_loss
from ..engine.ops.loss import nll_loss as nll_loss
from ..engine.ops.loss import square_loss as square_loss

_publish(globals())
