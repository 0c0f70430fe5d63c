"""Pooling."""

import torch
from torch.nn.functional import avg_pool2d, max_pool2d, pad

import tilegrad.functional as F

from ..row import MIXED, TWICE, Class, Row


def windows(d):
    size, stride = ((d.integer(1, 4), d.integer(1, 4)) for _ in range(2))
    padding = tuple(d.integer(0, n - 1) for n in size)
    sides = (max(1, n - 2 * p) + d.integer(0, 9) for n, p in zip(size, padding, strict=True))
    return d.tensor(d.pick(2, 1, 0), d.pick(3, 16, 1, 70), *sides), size, stride, padding


def padded(x, padding, value):
    """PyTorch's own padding stops at half a window."""
    return pad(x, (padding[1], padding[1], padding[0], padding[0]), value=value)


def maxima(x, size, stride, padding):
    return max_pool2d(padded(x, padding, -torch.inf), size, stride)


def means_with_padding(x, size, stride, padding):
    return avg_pool2d(padded(x, padding, 0), size, stride)


def means(x, *window):
    return means_with_padding(x, *window) / means_with_padding(torch.ones_like(x), *window)


ROWS = [
    Row("max_pool2d", F.max_pool2d, maxima, windows, "mixing", MIXED, examples=4),
    Row(
        "max_pool2d-large",
        F.max_pool2d,
        maxima,
        lambda d: (d.tensor(2, 3, 20, 21), (17, 17), (2, 2), (0, 0)),
        classes=(Class(),),
        examples=1,
    ),
    Row(
        "max_pool2d-ties",
        F.max_pool2d,
        maxima,
        lambda d: (d.ties(2, 3, 5, 7), (2, 3), (1, 2), (0, 1)),
        "mixing",
        (Class(),),
        examples=1,
    ),
    Row("avg_pool2d", F.avg_pool2d, means, windows, "linear", MIXED[::2], examples=5),
    Row(
        "avg_pool2d-padding",
        lambda *args: F.avg_pool2d(*args, mode="average"),
        means_with_padding,
        windows,
        "linear",
        (TWICE,),
        examples=3,
    ),
]
