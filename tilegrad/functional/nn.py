"""The functions that layers are made of."""

from ..engine.distributed.batch_norm import sync_batch_norm as sync_batch_norm
from ..engine.exports import publish as _publish
from ..engine.ops.activation import gelu as gelu
from ..engine.ops.activation import hsigmoid as hsigmoid
from ..engine.ops.activation import hswish as hswish
from ..engine.ops.activation import leaky_relu as leaky_relu
from ..engine.ops.activation import logsigmoid as logsigmoid
from ..engine.ops.activation import prelu as prelu
from ..engine.ops.activation import relu6 as relu6
from ..engine.ops.activation import silu as silu
from ..engine.ops.activation import softplus as softplus
from ..engine.ops.arrange import pad as pad
from ..engine.ops.arrange import pixel_shuffle as pixel_shuffle
from ..engine.ops.attention import (
    scaled_dot_product_attention as scaled_dot_product_attention,
)
from ..engine.ops.batch_norm import batch_norm as batch_norm
from ..engine.ops.color import cvt_color as cvt_color
from ..engine.ops.conv import conv1d as conv1d
from ..engine.ops.conv import conv2d as conv2d
from ..engine.ops.conv import conv_transpose2d as conv_transpose2d
from ..engine.ops.conv3d import conv3d as conv3d
from ..engine.ops.conv3d import conv_transpose3d as conv_transpose3d
from ..engine.ops.dropout import dropout as dropout
from ..engine.ops.gather import embedding as embedding
from ..engine.ops.gather import indexing_one_hot as indexing_one_hot
from ..engine.ops.gather import one_hot as one_hot
from ..engine.ops.grid import affine_grid as affine_grid
from ..engine.ops.grid import grid_sample as grid_sample
from ..engine.ops.layer_norm import group_norm as group_norm
from ..engine.ops.layer_norm import instance_norm as instance_norm
from ..engine.ops.layer_norm import layer_norm as layer_norm
from ..engine.ops.layer_norm import rms_norm as rms_norm
from ..engine.ops.matmul import linear as linear
from ..engine.ops.nms import nms as nms
from ..engine.ops.patches import local_conv2d as local_conv2d
from ..engine.ops.patches import sliding_window as sliding_window
from ..engine.ops.patches import sliding_window_transpose as sliding_window_transpose
from ..engine.ops.pointwise import relu as relu
from ..engine.ops.pointwise import sigmoid as sigmoid
from ..engine.ops.pool import avg_pool2d as avg_pool2d
from ..engine.ops.pool import max_pool2d as max_pool2d
from ..engine.ops.resample import adaptive_avg_pool2d as adaptive_avg_pool2d
from ..engine.ops.resample import adaptive_max_pool2d as adaptive_max_pool2d
from ..engine.ops.resample import interpolate as interpolate
from ..engine.ops.roi import roi_align as roi_align
from ..engine.ops.roi import roi_pooling as roi_pooling
from ..engine.ops.softmax import logsoftmax as logsoftmax
from ..engine.ops.softmax import softmax as softmax
from ..engine.ops.summaries import logsumexp as logsumexp
from ..engine.ops.summaries import normalize as normalize
from ..engine.ops.warp import remap as remap
from ..engine.ops.warp import warp_affine as warp_affine
from ..engine.ops.warp import warp_perspective as warp_perspective
from .loss import *  # noqa: F403

_publish(globals())
