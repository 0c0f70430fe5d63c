"""Pooling over regions. Given where the maxima were, it is linear, and unpooling its transpose."""

from typing import Any

from ...kernels.layout import Ints
from ...kernels.roi import plan_roi_max, plan_roi_pool, plan_roi_unpool
from ...kernels.window import Pair
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Tensor
from .arguments import as_choice, as_pair, check_floats, check_images, tensor_argument


class RoiMax(Op):
    size: Pair
    points: Pair | None  # the samples of a bin, or None for its own pixels

    outputs = "maxima", "winners"
    saved = "rois", "winners"
    planner = plan_roi_max

    def backward(self, call: Call, dy: Tensor, _: None) -> Gradients:
        x, *regions = call.inputs
        return (apply(RoiUnpool(x.shape, self.points), dy, call.outputs[1], *regions),)


class RoiPool(Op):
    """The mean of each bin's samples, or the one that `winners` names."""

    size: Pair
    points: Pair | None

    saved = "winners", "rois"
    planner = plan_roi_pool

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (apply(RoiUnpool(call.inputs[0].shape, self.points), dy, *call.inputs[1:]),)


class RoiUnpool(Op):
    shape: Ints
    points: Pair | None

    saved = "winners", "rois"
    planner = plan_roi_unpool

    def backward(self, call: Call, ddx: Tensor) -> Gradients:
        return (apply(RoiPool(call.inputs[0].shape[2:], self.points), ddx, *call.inputs[1:]),)


def _pooled(
    op: str, inp: Any, rois: Any, output_shape: Any, mode: str, points: Pair | None, *mapping: float
) -> Tensor:
    """A coordinate lies over the pixel `coordinate * mapping[0] - mapping[1]`."""
    x, rois = tensor_argument(inp, rois), tensor_argument(rois, inp).detach()
    check_floats(op, inp=x)
    check_images(op, x)
    if rois.shape[1:] != (5,):
        raise ValueError(
            f"{op}: rois must be (K, 5), as (image, left, top, right, bottom), got {rois.shape}"
        )
    size = as_pair(op, "output_shape", output_shape)
    if as_choice(op, "the mode", mode, ("average", "max")) == "max":
        return apply(RoiMax(size, points), x, rois, *mapping)[0]
    return apply(RoiPool(size, points), x, None, rois, *mapping)


def roi_align(
    inp: Tensor,
    rois: Tensor,
    output_shape: Any,
    mode: str = "average",
    spatial_scale: float = 1.0,
    sample_points: Any = 2,
    aligned: bool = True,
) -> Tensor:
    """Samples regions of (N, C, H, W) on a grid of bins -> (K, C, *output_shape).

    A row of `rois`, (K, 5), is (image, left, top, right, bottom), and gets no gradient. A
    coordinate lies over the pixel `coordinate * spatial_scale`, less 1/2 if `aligned`. A bin is the
    "average" or "max" of `sample_points` evenly spread bilinear samples a side, or with 0 of one
    for each pixel. Beyond the image are zeros.

    >>> F.roi_align(Tensor([[[[1.0, 3.0, 5.0]]]]), [[0, 0.5, 0.5, 2.5, 0.5]], (1, 2)).tolist()
    [[[[2.0, 4.0]]]]
    """
    points = as_pair("roi_align", "sample_points", sample_points, least=0)
    mapping = float(spatial_scale), 0.5 if aligned else 0.0
    return _pooled("roi_align", inp, rois, output_shape, mode, points, *mapping)


def roi_pooling(
    inp: Tensor, rois: Tensor, output_shape: Any, mode: str = "max", scale: float = 1.0
) -> Tensor:
    """Pools regions of (N, C, H, W) on a grid of bins -> (K, C, *output_shape).

    A row of `rois`, (K, 5), is (image, left, top, right, bottom), and gets no gradient. The corners
    are the pixels `round(coordinate * scale)`, and belong to the region. A bin is the "max" or
    "average" of the pixels that it touches, or 0 if it has none.

    >>> F.roi_pooling(Tensor([[[[1.0, 3.0, 5.0, 4.0]]]]), [[0, 0, 0, 3, 0]], (1, 2)).tolist()
    [[[[3.0, 5.0]]]]
    """
    return _pooled("roi_pooling", inp, rois, output_shape, mode, None, float(scale), 0.0)
