"""The functions that layers are made of."""

from ..engine.ops.activation import (
    gelu,
    hsigmoid,
    hswish,
    leaky_relu,
    logsigmoid,
    prelu,
    relu6,
    silu,
    softplus,
)
from ..engine.ops.attention import scaled_dot_product_attention
from ..engine.ops.batch_norm import batch_norm
from ..engine.ops.conv import conv2d
from ..engine.ops.dropout import dropout
from ..engine.ops.gather import embedding, indexing_one_hot, one_hot
from ..engine.ops.layer_norm import group_norm, instance_norm, layer_norm, rms_norm
from ..engine.ops.loss import cross_entropy, l1_loss, square_loss
from ..engine.ops.matmul import linear
from ..engine.ops.pointwise import relu, sigmoid
from ..engine.ops.pool import avg_pool2d, max_pool2d
from ..engine.ops.softmax import logsoftmax, softmax
from ..engine.ops.summaries import logsumexp, normalize

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "group_norm",
    "hsigmoid",
    "hswish",
    "indexing_one_hot",
    "instance_norm",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "logsigmoid",
    "logsoftmax",
    "logsumexp",
    "max_pool2d",
    "normalize",
    "one_hot",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "square_loss",
]
