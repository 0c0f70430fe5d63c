"""Activations and the rarer elementwise functions."""

import torch
from torch.nn import functional as T

import tilegrad.functional as F
from tilegrad.engine.ops import elementary

from ..row import INTEGERS, TWICE, Class, Row
from .pointwise import EXTREME, INT32, one, one_positive, two, two_positive


def spread(low, high):
    return lambda d: (d.tensor(d.odd(), values=lambda rng, shape: rng.uniform(low, high, shape)),)


def function(name, reference, operands=one, kind="pointwise", classes=(TWICE,)):
    return Row(name, getattr(F, name), reference, operands, kind, classes, examples=2)


def shift(name, reference):
    def operands(d):
        return d.tensor(n := d.odd()), d.indices(8, n, dtype=d.within.dtype)

    return Row(
        name, getattr(F, name), reference, operands, classes=(Class("int32"),), dtypes=INTEGERS
    )


def bitwise(name):
    ours, theirs = getattr(elementary, name), getattr(torch, name)
    return Row(name, ours, theirs, two, "pointwise", (INT32,), INTEGERS, 1)


def with_slopes(d):
    return d.tensor(5, n := d.odd(15)), d.tensor(n)


WIDE, UNIT = spread(-8, 8), spread(-0.8, 0.8)

ROWS = [
    *(function(name, getattr(torch, name), UNIT) for name in ("acos", "asin", "atanh", "tan")),
    *(
        function(name, getattr(torch, name))
        for name in ("asinh", "atan", "cosh", "sinh", "erf", "expm1")
    ),
    function("acosh", torch.acosh, spread(1.5, 9)),
    function("log1p", torch.log1p, one_positive),
    function("atan2", torch.atan2, two_positive),
    function("logaddexp", torch.logaddexp, two, "mixing", (TWICE, EXTREME)),
    function("isnan", torch.isnan, classes=(EXTREME,)),
    function("isinf", torch.isinf, classes=(EXTREME,)),
    shift("left_shift", torch.bitwise_left_shift),
    shift("right_shift", torch.bitwise_right_shift),
    *map(bitwise, ("bitwise_and", "bitwise_or", "bitwise_xor")),
    function("gelu", T.gelu, WIDE, "mixing"),
    Row(
        "gelu-tanh",
        F.gelu,
        T.gelu,
        lambda d: (*WIDE(d), {"approximate": "tanh"}),
        "mixing",
        examples=2,
    ),
    function("silu", T.silu, WIDE),
    function("leaky_relu", T.leaky_relu),
    function("prelu", T.prelu, with_slopes, "mixing"),
    function("relu6", T.relu6, WIDE),
    function("hsigmoid", lambda x: T.relu6(x + 3) / 6, WIDE),
    function("hswish", lambda x: x * T.relu6(x + 3) / 6, WIDE),
    function("softplus", lambda x: -T.logsigmoid(-x), classes=(TWICE, EXTREME)),
    function("logsigmoid", T.logsigmoid, WIDE),
]
