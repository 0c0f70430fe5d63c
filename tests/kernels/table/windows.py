"""Sliding windows, and the convolutions that are made of them."""

import torch
from torch.nn import functional as T

import tilegrad.functional as F

from ..row import PLAIN, TWICE, Class, Row


def setting(d, least, most, sides=2):
    return tuple(d.integer(least, most) for _ in range(sides))


def window(d):
    """The size, padding, stride and dilation."""
    return setting(d, 1, 3), setting(d, 0, 2), setting(d, 1, 3), setting(d, 1, 2)


def sliding_window(x, size, padding, stride, dilation):
    x = T.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    for axis in (0, 1):
        x = x.unfold(2 + axis, (size[axis] - 1) * dilation[axis] + 1, stride[axis])
    return x[..., :: dilation[0], :: dilation[1]]


def patches(d):
    image, settings = setting(d, 5, 19), window(d)
    shape = sliding_window(torch.empty(2, 3, *image), *settings).shape
    return d.tensor(*shape), image, *settings


def sliding_window_transpose(x, image, size, padding, stride, dilation):
    columns = x.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)
    return T.fold(columns, image, size, dilation, padding, stride)


def local(d):
    size, padding, stride, dilation = window(d)
    positions = sliding_window(torch.empty(1, 1, 5, 7), size, padding, stride, dilation).shape[2:4]
    weight = d.tensor(2, *positions, 3, *size, 5)
    return d.tensor(3, 6, 5, 7), weight, d.tensor(10), stride, padding, dilation


def local_conv2d(x, weight, bias, stride, padding, dilation):
    seen = sliding_window(x, weight.shape[4:6], padding, stride, dilation)
    y = torch.einsum("ngcijrs,gijcrso->ngoij", seen.unflatten(1, (len(weight), -1)), weight)
    return y.flatten(1, 2) + bias[:, None, None]


def volumes(d):
    groups, stride, dilation = d.pick(1, 3), (d.integer(1, 3), 1, 2), (d.integer(1, 2), 2, 1)
    padding = (d.integer(0, 2), 1, 0)
    stride, padding = d.pick((stride, padding), (1, "same"))
    weight = d.tensor(3, 3, d.pick(3, 1), 2, 3)
    x = d.tensor(2, 3 * groups, d.integer(5, 7), 5, 7)
    return x, weight, d.tensor(3), stride, padding, dilation, groups


def conv3d(x, weight, bias, stride, padding, dilation, groups):
    """PyTorch warns where "same" pads one end more."""
    if padding == "same":
        totals = [gap * (k - 1) for gap, k in zip(dilation, weight.shape[2:], strict=True)]
        x, padding = T.pad(x, [n for t in totals[::-1] for n in (t // 2, t - t // 2)]), 0
    return T.conv3d(x, weight, bias, stride, padding, dilation, groups)


def transposed(d):
    groups, step, gap = d.pick(1, 3), d.integer(1, 3), d.integer(1, 2)
    extra = d.integer(0, max(step, gap) - 1), 0, 1
    x, weight = d.tensor(2, 3 * groups, 3, 5, 3), d.tensor(3 * groups, 3, 3, 3, 3)
    window = (step, 1, 2), (d.integer(0, 1), 1, 0), extra, (gap, 1, 1)
    return x, weight, d.tensor(3 * groups), *window, groups


def conv_transpose3d(x, weight, bias, stride, padding, extra, dilation, groups):
    """The whole result, cut down. PyTorch cannot differentiate every output padding."""
    y = T.conv_transpose3d(x, weight, None, stride, groups=groups, dilation=dilation)
    y = T.pad(y, [n for more in extra[::-1] for n in (0, more)])
    kept = (slice(n, size - n) for n, size in zip(padding, y.shape[2:], strict=True))
    return y[(..., *kept)] + bias[:, None, None, None]


CLASSES = TWICE, Class("float16", "transposed", "wide", order=0)
ROWS = [
    Row(
        "sliding_window",
        F.sliding_window,
        sliding_window,
        lambda d: (d.tensor(2, 3, *setting(d, 5, 19)), *window(d)),
        "linear",
        CLASSES,
        examples=4,
    ),
    Row(
        "sliding_window_transpose",
        F.sliding_window_transpose,
        sliding_window_transpose,
        patches,
        "linear",
        CLASSES,
        examples=4,
    ),
    Row("local_conv2d", F.local_conv2d, local_conv2d, local, "linear", (PLAIN,), examples=2),
    Row("conv3d", F.conv3d, conv3d, volumes, "linear", (PLAIN,), examples=3),
    # Each tap along the depth is rounded to the dtype before they are added.
    Row(
        "conv_transpose3d",
        F.conv_transpose3d,
        conv_transpose3d,
        transposed,
        "mixing",
        (PLAIN,),
        examples=3,
    ),
]
