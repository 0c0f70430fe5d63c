"""Regions of interest, maps of points, and colour spaces."""

import itertools
import math

import numpy as np
import torch

import tilegrad.functional as F

from ..row import PLAIN, TWICE, Class, Row
from .vision import border

VALUES = Class(order=0)


def distinct(rng, shape):
    """Whole 64ths, so that maxima of samples at eighths of a pixel tie exactly or not at all."""
    return rng.integers(-128, 129, shape) / 64


def regions(mode, align):
    def boxes(rng, shape):
        """Some are upside down, empty, or beyond the image."""
        corners = rng.integers(-8, 25, (shape[0], 2))
        sides = rng.integers(-1, 9, (shape[0], 2)) * (4 if align else 3)
        return np.column_stack([rng.integers(0, 2, shape[0]), corners, corners + sides])

    def operands(d):
        rois = d.tensor(d.pick(5, 70, 0), 5, dtype="float32", values=boxes, layout="dense")
        x = d.tensor(2, 3, 9, 11, values=distinct if mode == "max" else None)
        options = {"rois": rois, "output_shape": (2, 4), "mode": mode}
        if not align:
            return x, options | {"scale": 0.5}
        points = d.pick((2, 1), (1, 2)) if mode == "max" else d.pick((2, 3), (0, 0))
        return x, options | {
            "spatial_scale": 0.5,
            "sample_points": points,
            "aligned": d.pick(True, False),
        }

    return operands


def over_bins(x, rois, size, mode, weights):
    """`weights(low, high, bin, axis)` has a row for each sample, and a column for each pixel."""
    bins = []
    for (image, *box), i, j in itertools.product(rois.tolist(), *map(range, size)):
        down, across = weights(*box[1::2], i, 0), weights(*box[0::2], j, 1)
        values = (down @ x[int(image)] @ across.T).flatten(1)
        if not values.numel():
            bins.append(values.sum(1))
        else:
            bins.append(values.max(1)[0] if mode == "max" else values.mean(1))
    y = torch.stack(bins) if bins else x.flatten()[:0]
    return y.reshape(len(rois), *size, x.shape[1]).permute(0, 3, 1, 2)


def roi_align(x, rois, output_shape, mode, spatial_scale, sample_points, aligned):
    def weights(low, high, number, axis):
        size = max(high - low, 0) * spatial_scale / output_shape[axis]
        count = sample_points[axis] or max(math.ceil(size), 1)
        places = (torch.arange(count).double() + 0.5) / count + number
        places = places * size + low * spatial_scale - aligned / 2
        return (1 - (places[:, None] - torch.arange(x.shape[2 + axis])).abs()).clamp(min=0)

    return over_bins(x, rois, output_shape, mode, weights)


def roi_pooling(x, rois, output_shape, mode, scale):
    def weights(low, high, number, axis):
        low, high = (int(math.copysign(abs(n * scale) + 0.5, n)) for n in (low, high))
        size = max(high - low + 1, 1) / output_shape[axis]
        first, end = low + math.floor(number * size), low + math.ceil((number + 1) * size)
        return torch.eye(x.shape[2 + axis]).double()[max(first, 0) : max(end, 0)]

    return over_bins(x, rois, output_shape, mode, weights)


def remap(x, points, border_mode, scalar, interp_mode):
    def pixel(h, w):
        (h, tall), (w, wide) = map(border, [border_mode] * 2, (h.long(), w.long()), x.shape[2:])
        values = x[torch.arange(len(x))[:, None, None], :, h, w].permute(0, 3, 1, 2)
        return torch.where((tall & wide)[:, None], values.double(), scalar)

    across, down = points.unbind(3)
    if interp_mode == "nearest":
        y = pixel(down.round(), across.round()) + 0 * points.sum()
    else:
        corners = itertools.product(*((z.floor(), z.floor() + 1) for z in (down, across)))
        y = sum(
            pixel(h, w) * ((1 - (down - h).abs()) * (1 - (across - w).abs()))[:, None]
            for h, w in corners
        )
    return y if x.is_floating_point() else (y + 0.5).floor().long()


def mapping(border_mode, interp_mode, *classes):
    def points(rng, shape):
        """Halves are ties for "nearest", and on a whole pixel "linear" has no gradient."""
        return rng.integers(-12, 40, shape) / 4 + (interp_mode == "linear") / 8

    def operands(d):
        map_xy = d.tensor(3, 3, 5, 2, dtype="float32", values=points)
        return d.tensor(3, 3, 5, 7), map_xy, border_mode, 3.0, interp_mode

    return Row(f"remap-{interp_mode}", F.remap, remap, operands, "mixing", classes, examples=2)


def cvt_color(x, mode):
    source, target = mode.split("2")
    middle, z = 0.5 if x.is_floating_point() else 128, x.double()
    if source == "YUV":
        y, u, v = z[..., 0], z[..., 1] - middle, z[..., 2] - middle
        planes = {"R": y + 1.14 * v, "G": y - 0.395 * u - 0.581 * v, "B": y + 2.032 * u}
    elif source == "GRAY":
        planes = dict.fromkeys("RGB", z[..., 0])
    else:
        planes = dict(zip(source, z.unbind(3), strict=True))
    y = 0.299 * planes["R"] + 0.587 * planes["G"] + 0.114 * planes["B"]
    u, v = 0.492 * (planes["B"] - y) + middle, 0.877 * (planes["R"] - y) + middle
    planes |= {"Y": y, "U": u, "V": v}
    return torch.stack([planes[c] for c in target.replace("GRAY", "Y")], 3)


def colours(mode):
    channels = len(mode.split("2")[0].replace("GRAY", "Y"))

    def operands(d):
        return d.tensor(2, 3, d.pick(5, 101, 0), channels), mode

    return Row(
        f"cvt_color-{mode}", F.cvt_color, cvt_color, operands, "mixing", (PLAIN,), examples=2
    )


ROWS = [
    *(
        Row(f"{f.__name__}-{mode}", f, exact, regions(mode, f is F.roi_align), "mixing", (TWICE,))
        for f, exact in ((F.roi_align, roi_align), (F.roi_pooling, roi_pooling))
        for mode in ("average", "max")
    ),
    mapping("constant", "linear", PLAIN, Class("uint8", order=0)),
    mapping("reflect", "nearest", VALUES),
    *map(colours, ("BGR2YUV", "YUV2BGR", "RGBA2GRAY", "RGB2BGR", "GRAY2RGB")),
]
