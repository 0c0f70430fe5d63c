"""Sums by index, grouped heads, sampling by a grid, crops, and the less common losses."""

import numpy as np
import torch
from torch.nn import functional as T

import tilegrad.functional as F

from ..row import FLOATS, PLAIN, Class, Row


def row(name, reference, operands, kind="mixing", classes=(PLAIN,), examples=2, **options):
    function = getattr(F, name.partition("-")[0])
    return Row(name, function, reference, operands, kind, classes, examples=examples, **options)


def reduction(d):
    return {"reduction": d.pick("mean", "sum", "none")}


def weighted_classes(d):
    options = {"weight": d.positive(7), "ignore_index": 3, "label_smooth": d.pick(0.0, 0.25)}
    return d.tensor(5, 7), labels(d), options | reduction(d)


def labels(d):
    """Class 3 is ignored. In every layout some label counts, since the mean of none is NaN."""

    def values(rng, shape):
        return np.resize([0, 6, 3, *rng.integers(0, 7, 2)], shape)

    return d.tensor(5, dtype="int32", values=values)


def weighted(losses, label, weight, ignore_index, reduction):
    """PyTorch gives no gradient for the weights, so the reduction is written out."""
    factors = (label != ignore_index) * (1.0 if weight is None else weight[label])
    losses = losses * (label != ignore_index)
    if reduction == "none":
        return losses
    return losses.sum() / factors.sum() if reduction == "mean" else losses.sum()


def cross_entropy(x, label, weight, ignore_index, label_smooth, reduction):
    target = T.one_hot(label, 7) * (1 - label_smooth) + label_smooth / 7
    losses = -(target * weight * x.log_softmax(1)).sum(1)
    return weighted(losses, label, weight, ignore_index, reduction)


def nll_loss(x, label, weight, ignore_index, reduction):
    losses = T.nll_loss(x, label, reduction="none") * (1.0 if weight is None else weight[label])
    return weighted(losses, label, weight, ignore_index, reduction)


def grouped_heads(d):
    mask = d.pick(lambda: None, lambda: d.tensor(6, 5, 7, dtype="bool") | (F.arange(7) == 0))()
    qkv = d.tensor(2, 6, 5, 16), d.tensor(2, 2, 7, 16), d.tensor(2, 2, 7, 16)
    return *qkv, mask, {"is_causal": mask is None, "enable_gqa": True}


def sampling(mode, padding_mode, align_corners):
    def points(rng, shape):
        """None falls on a pixel's centre or edge, where rounding would decide the gradient."""
        return rng.integers(-12, 12, shape) / 8 + 1 / 128

    def operands(d):
        grid = d.tensor(3, 3, 5, 2, values=points)
        return d.tensor(3, 3, 5, 7), grid, mode, padding_mode, align_corners

    return row(f"grid_sample-{mode}-{padding_mode}", T.grid_sample, operands)


def crop(x, top, left, size):
    padded = T.pad(x, (9, 9, 9, 9))
    corners = zip(padded, top + 9, left + 9, strict=True)
    return torch.stack([y[:, i : i + size[0], j : j + size[1]] for y, i, j in corners])


ROWS = [
    row(
        "scatter_add",
        lambda x, axis, index, source: x.scatter_add(axis, index, source[:3]),
        lambda d: (d.tensor(5, 7), 1, d.indices(7, 3, 9), d.tensor(5, 9)),
        "linear",
        (PLAIN, Class("int32")),
        dtypes=(*FLOATS, "int32", "int64"),
    ),
    row(
        "index_add",
        torch.index_add,
        lambda d: (d.tensor(5, 7), 1, d.indices(7, 9), d.tensor(5, 9), {"alpha": d.pick(1, 3)}),
        "linear",
    ),
    row("scaled_dot_product_attention-grouped", T.scaled_dot_product_attention, grouped_heads),
    sampling("bilinear", "zeros", False),
    sampling("bilinear", "reflection", True),
    sampling("nearest", "border", False),
    sampling("bicubic", "reflection", False),
    row(
        "affine_grid",
        T.affine_grid,
        lambda d: (d.tensor(3, 2, 3), (3, 1, 3, 5), d.pick(False, True)),
    ),
    row(
        "crop",
        crop,
        lambda d: (d.tensor(3, 3, 5, 7), d.indices(7, 3) - 3, d.indices(9, 3) - 3, (3, 5)),
        "linear",
    ),
    row(
        "random_flip",
        lambda x, prob: x.flip(-1) if prob else x + 0,
        lambda d: (d.tensor(3, 5, 7), d.pick(1.0, 0.0)),
        "linear",
    ),
    row(
        "huber_loss",
        T.huber_loss,
        lambda d: (d.tensor(37), d.tensor(37), {"delta": d.pick(1.0, 0.3)} | reduction(d)),
        examples=3,
    ),
    row(
        "kl_div",
        T.kl_div,
        lambda d: (
            d.tensor(5, 7),
            d.positive(5, 7),
            {"reduction": d.pick("batchmean", "none"), "log_target": d.pick(False, True)},
        ),
        examples=4,
    ),
    row(
        "nll_loss",
        nll_loss,
        lambda d: (
            d.tensor(5, 7),
            labels(d),
            d.pick(lambda: d.positive(7), lambda: None)(),
            {"ignore_index": 3} | reduction(d),
        ),
        examples=4,
    ),
    row("cross_entropy-weighted", cross_entropy, weighted_classes, examples=4),
]
