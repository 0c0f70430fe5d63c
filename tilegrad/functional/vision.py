"""Functions on images and boxes."""

from ..engine.exports import publish as _publish
from ..engine.ops.augment import crop as crop
from ..engine.ops.augment import random_crop as random_crop
from ..engine.ops.augment import random_flip as random_flip
from ..engine.ops.color import cvt_color as cvt_color
from ..engine.ops.grid import affine_grid as affine_grid
from ..engine.ops.grid import grid_sample as grid_sample
from ..engine.ops.nms import nms as nms
from ..engine.ops.resample import interpolate as interpolate
from ..engine.ops.roi import roi_align as roi_align
from ..engine.ops.roi import roi_pooling as roi_pooling
from ..engine.ops.warp import remap as remap
from ..engine.ops.warp import warp_affine as warp_affine
from ..engine.ops.warp import warp_perspective as warp_perspective

_publish(globals())
