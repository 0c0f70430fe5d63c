"""The functions that layers are made of."""

from ..engine.distributed.batch_norm import sync_batch_norm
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
from ..engine.ops.arrange import pad, pixel_shuffle
from ..engine.ops.batch_norm import batch_norm
from ..engine.ops.color import cvt_color
from ..engine.ops.conv import conv1d, conv2d, conv_transpose2d
from ..engine.ops.conv3d import conv3d, conv_transpose3d
from ..engine.ops.ctc import ctc_loss
from ..engine.ops.dropout import dropout
from ..engine.ops.gather import embedding, indexing_one_hot, one_hot
from ..engine.ops.grid import affine_grid, grid_sample
from ..engine.ops.grouped_attention import scaled_dot_product_attention
from ..engine.ops.layer_norm import group_norm, instance_norm, layer_norm, rms_norm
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
from ..engine.ops.matmul import linear
from ..engine.ops.nms import nms
from ..engine.ops.patches import local_conv2d, sliding_window, sliding_window_transpose
from ..engine.ops.pointwise import relu, sigmoid
from ..engine.ops.pool import avg_pool2d, max_pool2d
from ..engine.ops.resample import adaptive_avg_pool2d, adaptive_max_pool2d, interpolate
from ..engine.ops.roi import roi_align, roi_pooling
from ..engine.ops.softmax import logsoftmax, softmax
from ..engine.ops.summaries import logsumexp, normalize
from ..engine.ops.warp import remap, warp_affine, warp_perspective

__all__ = [
    "adaptive_avg_pool2d",
    "adaptive_max_pool2d",
    "affine_grid",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "ctc_loss",
    "cvt_color",
    "dropout",
    "embedding",
    "gelu",
    "grid_sample",
    "group_norm",
    "hinge_loss",
    "hsigmoid",
    "hswish",
    "huber_loss",
    "indexing_one_hot",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "local_conv2d",
    "logsigmoid",
    "logsoftmax",
    "logsumexp",
    "max_pool2d",
    "nll_loss",
    "nms",
    "normalize",
    "one_hot",
    "pad",
    "pixel_shuffle",
    "prelu",
    "relu",
    "relu6",
    "remap",
    "rms_norm",
    "roi_align",
    "roi_pooling",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "sliding_window",
    "sliding_window_transpose",
    "softmax",
    "softplus",
    "square_loss",
    "sync_batch_norm",
    "warp_affine",
    "warp_perspective",
]
