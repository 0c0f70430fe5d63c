"""Ops that join, move, choose and sort elements."""

import numpy as np
import torch

import tilegrad.functional as F

from ..row import FLOATS, INTEGERS, PLAIN, TWICE, Class, Row

VALUES = Class(order=0)


def row(name, function, reference, operands, classes=(PLAIN,), kind="linear", **options):
    return Row(name, function, reference, operands, kind, classes, **({"examples": 2} | options))


def same(name, reference, *arguments, shape=(5, 7), classes=(PLAIN,), kind="linear"):
    """A composition of other ops, tried on one shape with each of some arguments."""

    def operands(d):
        return d.tensor(*shape), *d.pick(*arguments or [()])

    function = getattr(F, name.partition("-")[0])
    return row(name, function, reference, operands, classes, kind, examples=len(arguments) + 1)


def pieces(d):
    return d.tensor(5, 3), d.tensor(5, 0), d.tensor(5, d.odd(31))


def numpy_pad(x, *arguments):
    """Pads the elements' numbers, so that gradients reach the elements."""
    return x.flatten()[np.pad(np.arange(x.numel()).reshape(x.shape), *arguments)]


def rows_to_sort(d):
    return d.ties(3, d.pick(37, 2053, 301, 1, 0)), d.pick(False, True)


def sort(x, descending=False, axis=-1):
    return tuple(x.sort(dim=axis, descending=descending, stable=True))


def picks(d):
    return d.tensor(5, 7), 1, d.indices(7, 3, 9)


def scatter(x, axis, index, source):
    """One by one, so that the last value wins."""
    for j in range(index.shape[1]):
        x = x.scatter(axis, index[:, j : j + 1], source[: len(index), j : j + 1])
    return x


def running(d):
    return d.pick(
        lambda: (d.tensor(3, d.odd(3000) + 300), 1), lambda: (d.tensor(d.odd(99), 5), 0)
    )()


EQUATIONS = {
    "ij,kj->ik": [(5, 7), (3, 7)],
    "...ij,...jk": [(3, 5, 7), (1, 7, 3)],
    "ii->i": [(5, 5)],
    "i,j,ij->": [(5,), (7,), (5, 7)],
}


def equation(text):
    return row(
        f"einsum-{text}",
        F.einsum,
        torch.einsum,
        lambda d: (text, *(d.tensor(*shape) for shape in EQUATIONS[text])),
        examples=1,
    )


EVERY = (*FLOATS, *INTEGERS)
PADDINGS = [([(1, 9), (0, 0)], mode) for mode in ("reflect", "symmetric", "edge", "wrap")]
NORMS = [(ord, 1) for ord in (2, 1, 3, float("inf"))]

ROWS = [
    row(
        "concat",
        lambda *xs: F.concat(xs, 1),
        lambda *xs: torch.cat(xs, 1),
        pieces,
        (TWICE, Class("float16", "transposed", "wide")),
    ),
    row(
        "stack",
        lambda *xs: F.stack(xs),
        lambda *xs: torch.stack(xs),
        lambda d: tuple(d.tensor(1031) for _ in range(9)),
        examples=1,
    ),
    same("split", torch.tensor_split, (3, 1), ([2, 5], 1)),
    row(
        "split-one",  # the other parts get no gradient
        lambda x: F.split(x, [2, 5], 1)[1],
        lambda x: x[:, 2:5],
        lambda d: (d.tensor(5, 7),),
        examples=1,
    ),
    same("flip", torch.flip, ((1,),)),
    same("roll", torch.roll, (3, 1), (-9, 1)),
    same("repeat", torch.repeat_interleave, (3, 1)),
    same("tile", torch.tile, ((3, 1, 3),)),
    same("pad", lambda x, _: torch.nn.functional.pad(x, (0, 2, 3, 1)), ([(3, 1), (0, 2)],)),
    *(same(f"pad-{x[1]}", numpy_pad, x) for x in PADDINGS),
    same("pixel_shuffle", torch.pixel_shuffle, (3,), shape=(9, 3, 5)),
    same("tril", torch.tril, (0,), (-2,)),
    same("triu", torch.triu, (1,)),
    same("diag", torch.diag, (0,), (3,), (-2,), (9,), classes=(VALUES,)),
    same("diag-vector", torch.diag, (0,), (2,), (-2,), shape=(5,)),
    same("any", lambda x, axis: x.any(axis), (1,), classes=(VALUES,), kind="mixing"),
    same("all", lambda x, axis: x.all(axis), (1,), classes=(VALUES,), kind="mixing"),
    same("logsumexp", torch.logsumexp, (1,), classes=(TWICE,), kind="mixing"),
    same("norm", torch.linalg.vector_norm, *NORMS, kind="mixing"),
    same("normalize", torch.nn.functional.normalize, (2, 1), kind="mixing"),
    *map(equation, EQUATIONS),
    row("dot", F.dot, torch.dot, lambda d: (d.tensor(37), d.tensor(37)), examples=1),
    row(
        "embedding",
        F.embedding,
        torch.nn.functional.embedding,
        lambda d: (d.indices(11, 5, 7), d.tensor(11, 9), d.pick(None, 3)),
        kind="mixing",
    ),
    row("gather", F.gather, torch.gather, picks, (TWICE,)),
    row("scatter", F.scatter, scatter, lambda d: (*picks(d), d.tensor(5, 9))),
    row(
        "indexing_one_hot",
        F.indexing_one_hot,
        lambda x, index: x.gather(1, index[:, None])[:, 0],
        lambda d: (d.tensor(5, 7), d.indices(7, 5)),
    ),
    row("one_hot", F.one_hot, torch.nn.functional.one_hot, lambda d: (d.indices(7, 5), 7)),
    row(
        "cond_take",
        F.cond_take,
        lambda mask, x: (x[mask], mask.flatten().nonzero()[:, 0]),
        lambda d: (d.tensor(5, 7, dtype="bool"), d.tensor(5, 7)),
        kind="mixing",
    ),
    row(
        "sort",
        F.sort,
        sort,
        rows_to_sort,
        (PLAIN, Class(values="extreme", order=0), Class("int32", values="extreme")),
        "pointwise",
        dtypes=EVERY,
        examples=6,
    ),
    row(
        "topk",
        lambda x, k: F.topk(x, k, axis=0),
        lambda x, k: tuple(y[:k] for y in sort(x, True, 0)),
        lambda d: (d.ties(37, 3), d.pick(5, 37)),
        kind="pointwise",
    ),
    row(
        "cumsum", F.cumsum, torch.cumsum, running, (TWICE, Class("int8")), dtypes=EVERY, examples=4
    ),
    row(
        "cumsum-long",
        F.cumsum,
        torch.cumsum,
        lambda d: (d.tensor(40_001), 0),
        (Class(target="sm_90"),),
        examples=1,
    ),
    row(
        "binary_cross_entropy",
        F.binary_cross_entropy,
        torch.nn.functional.binary_cross_entropy_with_logits,
        lambda d: (d.tensor(37), d.positive(37) / 2),
        (TWICE,),
        "mixing",
    ),
    row(
        "binary_cross_entropy-probabilities",
        lambda p, label: F.binary_cross_entropy(p, label, with_logits=False),
        lambda p, label: -(label * p.log() + (1 - label) * (-p).log1p()).mean(),
        lambda d: (d.positive(37) * 0.4, d.positive(37) / 2),
        kind="mixing",
        examples=1,
    ),
    row(
        "hinge_loss",
        F.hinge_loss,
        lambda x, y, norm: ((1 - x * y).relu() ** int(norm[1])).sum(1).mean(),
        lambda d: (d.tensor(5, 7), F.sign(d.tensor(5, 7)), d.pick("L1", "L2")),
        kind="mixing",
    ),
]
