"""Reductions. They are all one kernel, so only `sum` and `max` vary its layouts."""

import numpy as np
import torch

import tilegrad.functional as F

from ..row import FLOATS, INTEGERS, MIXED, PLAIN, TWICE, Class, Row


def any_axes(d, min_side=0):
    shape = d.shape(1, 4, min_side)
    return d.tensor(*shape), d.axes(len(shape)), d.pick(False, True)


def filled(d):
    return any_axes(d, min_side=1)


def long_axis(d):
    """Enough terms for the sum to be split."""
    shape = d.pick((40_001,), (3, 33_001), (3001, 5))
    return d.tensor(*shape), shape.index(max(shape)), False


def matrix(d):
    return d.tensor(d.odd(15), d.odd(15)), 1, False


def tied(d):
    return d.ties(d.odd(15), d.odd(15)), 1, False


def near_one(d):
    def values(rng, shape):
        return np.where(rng.random(shape) < 0.1, 0, rng.uniform(0.8, 1.25, shape))

    return d.tensor(d.odd(15), d.odd(15), values=values), 1, False


def var(x, axis, keepdims):
    return torch.var(x, axis, correction=0, keepdim=keepdims)


def std(x, axis, keepdims):
    """Not the root of `var`, whose gradient is 0 / 0 where the values are equal."""
    return torch.std(x, axis, correction=0, keepdim=keepdims)


def mean(x, axis, keepdims):
    return x.double().mean(axis, keepdims)


NONFINITE = Class(values="nonfinite")
BOOL = Class("bool")
ALL = (*FLOATS, *INTEGERS, "bool")

ROWS = [
    Row("sum", F.sum, torch.sum, any_axes, "linear", (*MIXED, Class("int8", "reversed")), ALL, 7),
    Row("sum-split", F.sum, torch.sum, long_axis, "linear", (Class(target="sm_90"),), examples=4),
    Row("mean", F.mean, mean, matrix, "linear", (TWICE, Class("int32"))),
    Row("mean-split", F.mean, mean, long_axis, "linear", (Class("float16"),), examples=3),
    Row("max", F.max, torch.amax, filled, "pointwise", (Class("bfloat16", "sliced"), BOOL), ALL, 5),
    Row(
        "min",
        F.min,
        torch.amin,
        tied,
        classes=(TWICE, Class(values="extreme"), Class("int64", values="extreme")),
        dtypes=ALL,
    ),
    Row("prod", F.prod, torch.prod, near_one, "mixing"),
    Row("var", F.var, var, matrix, "mixing"),
    Row("std", F.std, std, matrix, "mixing", (PLAIN,)),
    Row("argmax", F.argmax, torch.argmax, tied, classes=(NONFINITE,)),
    Row("argmin", F.argmin, torch.argmin, matrix, classes=(Class("int32"),), dtypes=INTEGERS),
]
