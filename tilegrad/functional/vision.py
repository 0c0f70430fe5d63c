"""Functions on images and boxes."""

from ..engine.ops.augment import crop, random_crop, random_flip
from ..engine.ops.grid import affine_grid, grid_sample
from ..engine.ops.nms import nms
from ..engine.ops.resample import interpolate
from ..engine.ops.warp import warp_affine, warp_perspective

__all__ = [
    "affine_grid",
    "crop",
    "grid_sample",
    "interpolate",
    "nms",
    "random_crop",
    "random_flip",
    "warp_affine",
    "warp_perspective",
]
