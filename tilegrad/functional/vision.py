"""Functions on images and boxes."""

from ..engine.ops.augment import crop, random_crop, random_flip
from ..engine.ops.color import cvt_color
from ..engine.ops.grid import affine_grid, grid_sample
from ..engine.ops.nms import nms
from ..engine.ops.resample import interpolate
from ..engine.ops.roi import roi_align, roi_pooling
from ..engine.ops.warp import remap, warp_affine, warp_perspective

__all__ = [
    "affine_grid",
    "crop",
    "cvt_color",
    "grid_sample",
    "interpolate",
    "nms",
    "random_crop",
    "random_flip",
    "remap",
    "roi_align",
    "roi_pooling",
    "warp_affine",
    "warp_perspective",
]
