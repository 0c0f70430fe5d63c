"""The other convolutions, resizing, warping and non-maximum suppression."""

import numpy as np
import torch
from torch.nn import functional as T

import tilegrad.functional as F

from ..row import PLAIN, Class, Row

VALUES = Class(order=0)


def window(d):
    return [
        (d.integer(least, most), d.integer(least, most)) for least, most in [(1, 3), (0, 1), (1, 2)]
    ]


def depthwise(d):
    channels = 16 if d.within.dtype == "float16" else 3
    x = d.tensor(3, channels, d.size(7, 30), d.size(7, 30))
    return x, d.tensor(channels, 1, 3, d.pick(3, 1)), d.tensor(channels), *window(d), channels


def transposed(d):
    stride, padding, dilation = window(d)
    extra = tuple(d.integer(0, max(pair) - 1) for pair in zip(stride, dilation, strict=True))
    return d.tensor(2, 3, 5, 7), d.tensor(3, 5, 3, 3), d.tensor(5), stride, padding, extra, dilation


def conv_transpose2d(x, weight, bias, stride, padding, extra, dilation):
    """The whole result, cut down. PyTorch cannot differentiate every output padding."""
    y = T.pad(
        T.conv_transpose2d(x, weight, None, stride, dilation=dilation), (0, extra[1], 0, extra[0])
    )
    rows, columns = (slice(n, size - n) for n, size in zip(padding, y.shape[2:], strict=True))
    return y[:, :, rows, columns] + bias[:, None, None]


def resizing(mode):
    def operands(d):
        sides = 1 if mode == "linear" else 2
        x = d.tensor(2, 3, *(d.integer(2, 9) for _ in range(sides)))
        options = {
            "mode": mode,
            "align_corners": None if mode == "nearest" else d.pick(False, True),
        }
        if d.pick(True, False):
            return x, options | {"size": tuple(d.integer(1, 20) for _ in range(sides))}
        return x, options | {"scale_factor": d.pick(2, 0.5, 1.75)}

    return Row(f"interpolate-{mode}", F.interpolate, T.interpolate, operands, "mixing", examples=10)


def adaptive(d):
    return d.tensor(2, 3, 9, d.integer(3, 9)), d.pick((5, 7), (3, 1), 1, (11, None))


def border(mode, place, size):
    if mode == "constant":
        return place.clamp(0, size - 1), (place >= 0) & (place < size)
    name = {"replicate": "edge", "reflect": "symmetric", "reflect_101": "reflect", "wrap": "wrap"}
    return torch.tensor(np.pad(np.arange(size), 100, name[mode]))[place + 100], place == place


def warp(x, mat, out_shape, border_mode, border_val, interp_mode):
    i, j = torch.meshgrid(*(torch.arange(n).double() for n in out_shape), indexing="ij")
    points = torch.einsum("nab,bhw->anhw", mat, torch.stack([j, i, torch.ones_like(i)]))
    across, down = points[:2] / points[2] if len(points) == 3 else points

    def pixel(h, w):
        (h, tall), (w, wide) = map(border, [border_mode] * 2, (h.long(), w.long()), x.shape[2:])
        values = x[torch.arange(len(x))[:, None, None], :, h, w].permute(0, 3, 1, 2)
        return torch.where((tall & wide)[:, None], values, border_val)

    if interp_mode == "nearest":
        return pixel((down + 0.5).floor(), (across + 0.5).floor()) + 0 * mat.sum()
    top, left = down.floor(), across.floor()
    rows = (
        torch.lerp(pixel(h, left), pixel(h, left + 1), (across - left)[:, None])
        for h in (top, top + 1)
    )
    return torch.lerp(*rows, (down - top)[:, None])


def warping(function, rows, border_mode, interp_mode, within=VALUES):
    def matrices(rng, shape):
        """No point falls on a pixel's edge, where rounding would decide the gradient."""
        mat = rng.integers(-6, 7, shape) / 4 + [0, 0, 1 / 32]
        mat[:, 2:] = [0.125, 0.25, 1]
        return mat

    def operands(d):
        mat = d.tensor(3, rows, 3, values=matrices, layout="dense")
        options = {"border_mode": border_mode, "border_val": 0.5, "interp_mode": interp_mode}
        return d.tensor(3, 3, 5, 7), mat, (3, 5), options

    name = f"{function.__name__}-{border_mode}"
    return Row(name, function, warp, operands, "mixing", (within,), examples=2)


def boxes(d):
    """Corners on a grid, so that no overlap is within rounding of the threshold."""
    count = d.pick(37, 2101, 0)
    near = d.indices(60, count, 2).numpy()
    corners = np.concatenate([near, near + d.indices(20, count, 2).numpy()], 1)
    xyxy = d.tensor(count, 4, values=lambda *_: corners, layout="dense")
    return xyxy, d.tensor(count), 0.3137, d.pick(None, 5)


def nms(boxes, scores, threshold, most):
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for i in scores.argsort(descending=True, stable=True).tolist():
        sides = boxes[kept, 2:].minimum(boxes[i, 2:]) - boxes[kept, :2].maximum(boxes[i, :2])
        shared = sides.clamp(min=0).prod(1)
        kept += [] if (shared / (areas[kept] + areas[i] - shared) > threshold).any() else [i]
    return torch.tensor(kept[:most], dtype=torch.int64)


ROWS = [
    Row(
        "conv2d-depthwise",
        F.conv2d,
        T.conv2d,
        depthwise,
        "linear",
        (PLAIN,),
        examples=3,
    ),
    Row(
        "conv1d",
        F.conv1d,
        T.conv1d,
        lambda d: (
            d.tensor(2, 3, 9),
            d.tensor(5, 3, 4),
            d.tensor(5),
            *d.pick((1, "same"), (2, 1, 2)),
        ),
        "linear",
        (PLAIN,),
        examples=2,
    ),
    Row(
        "conv_transpose2d",
        F.conv_transpose2d,
        conv_transpose2d,
        transposed,
        "linear",
        (VALUES,),
        examples=4,
    ),
    Row(
        "interpolate-one-pixel",
        F.interpolate,
        T.interpolate,
        lambda d: (d.tensor(2, 3, 5, 7), (1, 3), None, "bilinear", True),
        "mixing",
        (PLAIN,),
        examples=1,
    ),
    *map(resizing, ("nearest", "linear", "bilinear", "bicubic")),
    Row(
        "adaptive_avg_pool2d",
        F.adaptive_avg_pool2d,
        T.adaptive_avg_pool2d,
        adaptive,
        "linear",
        (PLAIN,),
    ),
    Row(
        "adaptive_max_pool2d",
        F.adaptive_max_pool2d,
        T.adaptive_max_pool2d,
        adaptive,
        "mixing",
        (VALUES,),
        examples=3,
    ),
    warping(F.warp_perspective, 3, "replicate", "linear", PLAIN),
    warping(F.warp_affine, 2, "constant", "linear"),
    warping(F.warp_affine, 2, "reflect", "nearest"),
    warping(F.warp_affine, 2, "reflect_101", "linear"),
    warping(F.warp_affine, 2, "wrap", "linear"),
    Row("nms", F.nms, nms, boxes, "mixing", (VALUES,), examples=5),
]
