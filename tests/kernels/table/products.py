"""Matrix products and convolution."""

import torch

import tilegrad.functional as F

from ..row import MIXED, TWICE, Class, Row


def matrices(d):
    batch = d.pick((), (), (2,), (3, 2))
    m, k, n = d.size(), d.size(), d.size()
    return d.tensor(*batch, m, k), d.tensor(*(d.pick(size, 1) for size in batch), k, n)


def with_vectors(d):
    k = d.odd(15)
    return tuple(d.tensor(*d.pick((k,), shape)) for shape in [(3, 5, k), (k, 3)])


def layer(d):
    inputs, outputs = d.size(), d.size()
    x = d.tensor(*d.shape(0, 2, max_size=140), inputs)
    return x, d.tensor(outputs, inputs), d.tensor(outputs) if d.pick(True, False) else None


def skinny_layer(d):
    """Long enough for the product, or the weight's gradient, to be split."""
    rows, inputs = d.pick((5, 1100), (1100, 5))
    return d.tensor(rows, inputs), d.tensor(7, inputs), d.tensor(7)


def with_a_frozen_weight(f):
    """A keyword gets no gradient."""
    return lambda x, bias, weight: f(x, weight, bias)


def large(d):
    return d.tensor(d.size(129, 300), 72), d.tensor(72, d.pick(136, 264))


def images(d):
    groups = d.pick(1, 1, 2, 3)
    channels, filters = d.pick(3, 16, 1, 8, 32), d.pick(5, 16, 1, 72)
    size, stride, dilation, padding = (
        (d.integer(least, most), d.integer(least, most))
        for least, most in [(1, 3), (1, 3), (1, 2), (0, 2)]
    )
    sides = [
        max(1, gap * (n - 1) + 1 - 2 * pad) + d.integer(0, 7)
        for n, gap, pad in zip(size, dilation, padding, strict=True)
    ]
    x = d.tensor(d.pick(2, 1, 3, 0), groups * channels, *sides)
    # An infinite weight times the padding is NaN or nothing, by the method.
    w = d.tensor(groups * filters, channels, *size, values="ordinary")
    bias = d.tensor(groups * filters) if d.pick(True, False) else None
    return x, w, bias, stride, padding, dilation, groups


def many_pixels(d):
    """Enough for the weight's gradient to be split."""
    return d.tensor(3, 16, 15, d.size(15, 20)), d.tensor(8, 16, 3, 3), None, 1, 1


def conv2d(x, w, *args):
    """PyTorch cannot differentiate twice through a batch of none."""
    padded = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
    return torch.conv2d(padded, w, *args)[:-1]


linear = torch.nn.functional.linear
SPLIT = (Class(target="sm_90"), Class("float16", target="sm_89"))

ROWS = [
    Row("matmul", F.matmul, torch.matmul, matrices, "linear", MIXED, examples=5),
    Row("matmul-vectors", F.matmul, torch.matmul, with_vectors, "linear", (Class(),), examples=4),
    Row(
        "matmul-large",
        F.matmul,
        torch.matmul,
        large,
        "linear",
        (Class("float16", target="small", order=0),),
        examples=3,
    ),
    Row(
        "linear", F.linear, linear, layer, "linear", (TWICE, Class("float16", "reversed", "sm_86"))
    ),
    Row(
        "linear-large",  # too large a weight for one program to take whole rows
        F.linear,
        linear,
        lambda d: (d.tensor(5, 101), d.tensor(1301, 101), d.tensor(1301)),
        "linear",
        (Class(order=0),),
        examples=1,
    ),
    Row(
        "linear-frozen",
        with_a_frozen_weight(F.linear),
        with_a_frozen_weight(linear),
        lambda d: (d.tensor(5, 7), d.tensor(3), {"weight": d.tensor(3, 7)}),
        "mixing",
        (Class(),),
        examples=1,
    ),
    Row("linear-split", F.linear, linear, skinny_layer, "linear", SPLIT, examples=3),
    Row("conv2d", F.conv2d, conv2d, images, "linear", MIXED, examples=5),
    Row("conv2d-split", F.conv2d, conv2d, many_pixels, "linear", SPLIT, examples=2),
]
