"""Functions on images and boxes."""

from ..engine.ops.nms import nms
from ..engine.ops.resample import interpolate
from ..engine.ops.warp import warp_affine, warp_perspective

__all__ = ["interpolate", "nms", "warp_affine", "warp_perspective"]
