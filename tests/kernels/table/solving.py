"""Ops that go step by step: the inverse of a matrix, and the CTC loss."""

import numpy as np
import torch
from torch.nn import functional as T

import tilegrad.functional as F

from ..row import PLAIN, Class, Row


def well_conditioned(rng, shape):
    """The large entries lie off the diagonal, so that every step needs its pivot."""
    size = shape[-1]
    return (rng.uniform(-1, 1, shape) / max(size, 1) + 2 * np.eye(size))[
        ..., rng.permutation(size), :
    ]


def matrices(d):
    size = d.pick(3, 37, 1, 0)
    x = d.tensor(*d.pick((2, 3), ()), size, size, values=well_conditioned, layout="dense")
    return (x if d.within.layout == "dense" else x.mT,)


def sequences(d):
    """Few classes make labels repeat, and 70 of them take two blocks of states."""
    longest, blank = d.pick(4, 70, 0), d.pick(0, 3)
    frames = 2 * longest + 3
    pred = d.tensor(frames, 3, 4, values=lambda rng, shape: rng.uniform(0.1, 0.5, shape))
    lengths = np.array([longest, d.integer(0, longest), longest // 2])
    label = (d.indices(3, 3, longest).numpy() + blank + 1) % 4
    if d.pick(False, True):
        label = label[np.arange(longest) < lengths[:, None]]
    durations = np.array([frames, frames - 2, 2 * lengths[2] + 1])
    return pred, durations, label, lengths, blank, d.pick("mean", "none", "sum")


def ctc_loss(pred, durations, label, lengths, blank, reduction):
    """PyTorch's gradient is only right behind a softmax, so the frames are normalised for it."""
    durations, label, lengths = map(torch.tensor, (durations, label, lengths))
    label = T.pad(label, (0, 1)) if label.ndim == 2 else label
    losses = T.ctc_loss(pred.log().log_softmax(2), label, durations, lengths, blank, "none")
    counted = torch.arange(len(pred))[:, None] < durations
    losses = losses - (pred.sum(2).log() * counted).sum(0)
    if reduction == "mean":
        return (losses / lengths.clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" else losses


ROWS = [
    Row(
        "matinv",
        F.matinv,
        torch.linalg.inv,
        matrices,
        "mixing",
        (PLAIN, Class("float16", "transposed", "wide", order=0)),
        examples=6,
    ),
    Row("ctc_loss", F.ctc_loss, ctc_loss, sequences, "mixing", (PLAIN,), examples=6),
]
