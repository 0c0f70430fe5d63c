"""The functions that layers are made of."""

from ..engine.ops.batch_norm import batch_norm
from ..engine.ops.conv import conv2d
from ..engine.ops.loss import cross_entropy, l1_loss, square_loss
from ..engine.ops.matmul import linear
from ..engine.ops.pointwise import relu, sigmoid
from ..engine.ops.pool import avg_pool2d, max_pool2d
from ..engine.ops.softmax import logsoftmax, softmax

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "l1_loss",
    "linear",
    "logsoftmax",
    "max_pool2d",
    "relu",
    "sigmoid",
    "softmax",
    "square_loss",
]
