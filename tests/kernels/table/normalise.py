"""Softmax, cross-entropy and batch norm."""

import numpy as np
import torch

import tilegrad.functional as F

from ..row import MIXED, PLAIN, TWICE, Class, Row


def limited(x, axis):
    """PyTorch gives NaN for a row with +inf in it. Ours is the limit as that logit grows."""
    beaten = (x == torch.inf).any(axis, keepdim=True) & x.isfinite()
    return torch.where(beaten, -torch.inf, torch.where(x == torch.inf, 0, x))


def softmax(x, axis):
    return limited(x, axis).softmax(axis)


def along_an_axis(d):
    shape = d.shape(1, 3)
    return d.tensor(*shape), d.integer(-1, len(shape) - 1)


def long_rows(d):
    return d.tensor(2, d.odd(3000) + 4096), 1


def logits_and_labels(d):
    rows, classes = d.shape(1, 2, max_size=600), d.size(1, 70)
    options = {"label_smooth": d.pick(0, 0.1), "reduction": d.pick("mean", "sum", "none")}
    logits = d.tensor(rows[0], classes, *rows[1:])
    return logits, d.indices(classes, *rows), options | {"ignore_index": d.pick(-100, 0)}


def finite_logits(d):
    """Smoothing has no one right answer for infinite logits."""
    *operands, options = logits_and_labels(d)
    return *operands, options | ({} if d.within.values == "ordinary" else {"label_smooth": 0})


def many_labels(d):
    rows, classes = d.pick((101, 10), (1031, 10), (3, 4201))
    return d.tensor(rows, classes), d.indices(classes, rows, dtype="int64")


def cross_entropy(x, labels, label_smooth=0, reduction="mean", ignore_index=-100):
    log_p, counted = limited(x, 1).log_softmax(1), labels != ignore_index
    losses = -log_p.gather(1, labels[:, None])[:, 0]
    losses = (1 - label_smooth) * losses - label_smooth * log_p.mean(1) if label_smooth else losses
    losses = torch.where(counted, losses, 0)
    count = max(counted.sum(), 1) if reduction == "mean" else 1
    return losses if reduction == "none" else losses.sum() / count


def batch(d, count=None):
    channels, rest = d.size(1, 70), d.shape(0, 2, 1, 30)
    x = d.tensor(count or d.size(8, 20), channels, *rest)
    vectors = (d.tensor(channels, values="ordinary") for _ in range(2))
    running = {name: d.positive(channels, dtype="float32") for name in ("mean", "var")}
    return x, *vectors, (running if d.within.values == "ordinary" else {}) | {"eps": d.eps}


def long_batch(d):
    """More chunks than their merging takes at once."""
    return d.tensor(20_011, 3), d.tensor(3), d.tensor(3), {"eps": d.eps}


def batch_norm(x, weight, bias, eps, mean=None, var=None):
    results = F.batch_norm(x, mean, var, weight, bias, training=True, eps=eps, inplace=False)
    return results if mean is None else (results[0], *(y.detach() for y in results[1:]))


def torch_batch_norm(x, weight, bias, eps, mean=None, var=None):
    running = [None, None] if mean is None else [mean.clone(), var.clone()]
    y = torch.nn.functional.batch_norm(x.contiguous(), *running, weight, bias, True, 0.1, eps)
    return y if mean is None else (y, *running)


def far_from_zero(d):
    """E[x²] - E[x]² would lose all of this variance."""
    return (d.tensor(d.odd(500) + 100, 3, values=lambda rng, shape: rng.normal(1e4, 1, shape)),)


SHAPED = (TWICE, Class("float16", "transposed", "sm_90"))

ROWS = [
    Row("softmax", F.softmax, softmax, along_an_axis, "mixing", MIXED, examples=4),
    Row("logsoftmax", F.logsoftmax, torch.log_softmax, along_an_axis, "mixing", SHAPED, examples=4),
    Row("softmax-long", F.softmax, torch.softmax, long_rows, "mixing", (PLAIN,), examples=2),
    Row(
        "logsoftmax-long",
        F.logsoftmax,
        torch.log_softmax,
        long_rows,
        "mixing",
        (PLAIN,),
        examples=2,
    ),
    Row(
        "cross_entropy", F.cross_entropy, cross_entropy, finite_logits, "mixing", MIXED, examples=4
    ),
    Row("cross_entropy-many", F.cross_entropy, cross_entropy, many_labels, "mixing", (PLAIN,)),
    Row(
        "cross_entropy-soft",
        F.cross_entropy,
        torch.nn.functional.cross_entropy,
        lambda d: (d.tensor(5, n := d.odd(15)), d.positive(5, n)),
        "mixing",
        examples=2,
    ),
    Row("batch_norm", batch_norm, torch_batch_norm, batch, "mixing", MIXED, examples=3),
    Row(
        "batch_norm-long",
        batch_norm,
        torch_batch_norm,
        long_batch,
        "mixing",
        (Class(target="sm_90"),),
        examples=1,
    ),
    Row(
        "batch_norm-far",
        lambda x: F.std(F.batch_norm(x, training=True), 0),
        lambda x: torch.from_numpy(np.sqrt((v := x.numpy().var(0)) / (v + 1e-5))),
        far_from_zero,
        "mixing",
        (Class(order=0),),
        dtypes=("float32",),
        examples=3,
    ),
    Row(
        "batch_norm-eval",
        lambda x, weight, bias, mean, var: F.batch_norm(x, mean, var, weight, bias),
        lambda x, w, b, mean, var: (x - mean) / (var + 1e-5).sqrt() * w + b,
        lambda d: (d.tensor(5, n := d.odd(15)), *(d.positive(n) for _ in range(4))),
        "mixing",
        examples=2,
    ),
]
