"""Pointwise ops. They are all one kernel, so only a few rows vary its shapes and layouts."""

import torch

import tilegrad.functional as F

from ..row import FLOATS, INTEGERS, MIXED, PLAIN, TWICE, Class, Row

EXTREME = Class(values="extreme", order=0)
INT32 = Class("int32", values="extreme")


def one(d):
    return (d.tensor(d.odd()),)


def one_positive(d):
    return (d.positive(d.odd()),)


def two(d):
    n = d.odd()
    return d.tensor(n), d.tensor(n)


def two_with_ties(d):
    n = d.odd()
    return d.ties(n), d.ties(n)


def by_positive(d):
    n = d.odd()
    return d.tensor(n), d.positive(n)


def two_positive(d):
    n = d.odd()
    return d.positive(n), d.positive(n)


def broadcast_pair(d):
    shape = d.shape()
    other = tuple(d.pick(n, 1) for n in shape[d.integer(0, len(shape)) :])
    pair = d.tensor(*shape), d.tensor(*other, layout="dense")
    return pair[:: d.pick(1, -1)]


def function(name, reference, operands=one, integers=False, classes=(TWICE, EXTREME)):
    classes += (INT32,) * integers
    dtypes = FLOATS + INTEGERS * integers
    return Row(name, getattr(F, name), reference, operands, "pointwise", classes, dtypes, 4)


def comparison(name, reference):
    return function(name, reference, two_with_ties, classes=(EXTREME,))


def logic(name, reference, operands=two):
    return Row(
        name, getattr(F, name), reference, operands, classes=(Class("bool"),), dtypes=("bool",)
    )


def floor_div(x, y):
    if x.is_floating_point():  # an infinite quotient stays so, where PyTorch gives NaN
        return torch.where(x.isinf(), (x / y).floor(), torch.div(x, y, rounding_mode="floor"))
    return torch.where(
        y == 0, 0, x // torch.where((y == 0) | (y == -1), 1, y) * (1 - 2 * (y == -1))
    )


def mod(x, y):
    if x.is_floating_point():
        return torch.fmod(x, y)
    return x % torch.where((y == 0) | (y == -1), 1, y)


def remainder(x, y):
    if x.is_floating_point():  # PyTorch's own overflows in x / y
        left = torch.fmod(x, y)
        return torch.where(left.sign() * y.sign() < 0, left + y, left)
    return mod(x, y)


def round_away(x):
    whole = x.trunc()
    return (
        whole + torch.where((x - whole).abs() >= 0.5, x.sign(), 0) if x.is_floating_point() else x
    )


def sign(x):
    return torch.where(x.isnan(), x, x.sign())


def clip(x, lower, upper):
    """Some versions of `torch.clamp` give a value on a limit no gradient."""
    return torch.where((x < lower) | (x > upper), x.detach().clamp(lower, upper), x)


def cast_to(dtype):
    exact = torch.float64 if "float" in dtype else torch.bool if dtype == "bool" else torch.int64
    # Converting a float that does not fit is undefined, so these are small and positive.
    return Row(
        f"astype-{dtype}",
        lambda x: x.astype(dtype),
        lambda x: x.to(exact),
        lambda d: (d.positive(d.odd()),),
        classes=(PLAIN,),
        dtypes=(*FLOATS, *INTEGERS, "bool"),
        examples=2,
    )


LAID_OUT = (*MIXED, Class("int8", "reversed", "sm_89", "extreme"), Class(layout="broadcast"))

ROWS = [
    Row("add-broadcast", F.add, torch.add, broadcast_pair, classes=LAID_OUT, examples=7),
    Row("mul-number", lambda x: x * 0.5, lambda x: x * 0.5, one, examples=2),
    Row(
        "reshape",
        lambda x: x.reshape(-1),
        lambda x: x.reshape(-1),
        lambda d: (d.tensor(*d.shape(2, 3)),),
        classes=(Class(layout="transposed"), Class("int16", "sliced")),
    ),
    Row(
        "arange",
        F.arange,
        torch.arange,
        lambda d: (d.pick(0, 3), 3 + d.size(0, 2100), d.pick(1, 2)),
        classes=(PLAIN,),
        dtypes=("int32",),
    ),
    Row(
        "where",
        F.where,
        torch.where,
        lambda d: (d.tensor(n := d.odd(), dtype="bool"), d.tensor(n), d.tensor(n)),
        classes=(TWICE, EXTREME),
        examples=4,
    ),
    Row("clip", F.clip, clip, lambda d: (*one(d), -0.5, 1.0), classes=(TWICE, EXTREME)),
    *map(cast_to, ("bfloat16", "int64", "uint8", "bool")),
    function("add", torch.add, two, integers=True),
    function("sub", torch.sub, two),
    function("mul", torch.mul, two, integers=True),
    function("div", torch.div, by_positive),
    function("floor_div", floor_div, by_positive, integers=True),
    function("mod", mod, by_positive, integers=True),
    function("remainder", remainder, by_positive, integers=True),
    function("pow", torch.pow, two_positive, integers=True),
    function("maximum", torch.maximum, two_with_ties, integers=True),
    function("minimum", torch.minimum, two_with_ties),
    function("neg", torch.neg),
    function("abs", torch.abs, integers=True),
    function("sign", sign, integers=True),
    function("floor", torch.floor),
    function("ceil", torch.ceil),
    function("round", round_away),
    function("square", torch.square),
    function("sqrt", torch.sqrt, one_positive),
    function("rsqrt", torch.rsqrt, one_positive),
    function("exp", torch.exp),
    function("log", torch.log, one_positive),
    function("sin", torch.sin),
    function("cos", torch.cos),
    function("tanh", torch.tanh),
    function("sigmoid", torch.sigmoid),
    function("relu", torch.relu),
    comparison("equal", torch.eq),
    comparison("not_equal", torch.ne),
    comparison("less", torch.lt),
    comparison("less_equal", torch.le),
    comparison("greater", torch.gt),
    comparison("greater_equal", torch.ge),
    logic("logical_and", torch.logical_and),
    logic("logical_or", torch.logical_or),
    logic("logical_xor", torch.logical_xor),
    logic("logical_not", torch.logical_not, one),
]
