"""Every row of the table at the edges of its dtype. The draws are those of the table's own first
example, with other values, so that they compile nothing new.

What goes wrong here gives inf, NaN or 0, so the tolerance is wide. test_table.py holds the rest.
"""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from tilegrad import Tensor
from tilegrad.engine.conversion import as_dtype
from tilegrad.testing import checked
from tilegrad.testing.strategies import _values

from ..devices import default_device, planning_for
from .compare import derivative, is_float, listed, our_gradients, to_torch, torch_gradients
from .row import FLOATS, Draw
from .table import ROWS

# The references warn of empty and infinite operands.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def scaled_to(power):
    """The largest value becomes this power of the largest that the dtype holds."""
    return lambda x, largest, _: x / np.abs(x).max(initial=1e-3) * largest**power


def infinite(sign):
    def change(x, _, many):
        x.flat[slice(None, None, 2) if many else slice(x.size // 3, x.size // 3 + 1)] = (
            sign * np.inf
        )
        return x

    return change


# Each changes the values of one operand at a time, and for some kinds those of all at once.
KINDS = {
    "range": [scaled_to(0.65), scaled_to(-0.65)],  # where squares overflow and underflow
    "top": [scaled_to(0.999)],  # where sums do
    "limit": [infinite(1), infinite(-1)],
    "flat": [lambda x, *_: x * 0, lambda x, *_: x * 0 + 0.7],  # where gradients are 0 / 0
}

# The rows that a kind cannot judge, by the starts of their names. docs/ops.md gives these limits.
_PRODUCTS = "attention scaled_dot batch_norm-eval nms "  # of two operands, which do not fit
EXEMPT = {
    "range": _PRODUCTS,
    "top": _PRODUCTS + "conv_transpose3d cross_entropy-soft cross_entropy-weighted cvt_color "
    "einsum grid_sample kl_div linear-frozen remap warp_",
    # An infinity meets a 0 in a sum of products, or enters a mean, or is no probability.
    "limit": "affine_grid attention conv scaled_dot warp_perspective "
    "batch_norm group_norm instance_norm layer_norm rms_norm std ctc_loss",
    "flat": "matinv",  # singular
    "empty": "pixel_shuffle topk",  # PyTorch's gradient fails, and the first axis is no batch
}
# Their other operands are places in the image, which is the largest.
SAMPLERS = ("grid_sample", "remap", "roi_", "warp_")


class Changed(Draw):
    """Passes the values of some float operands, counted as they are drawn, through `change`."""

    def __init__(self, within, number, change=None, places=(), many=False):
        super().__init__(within, number)
        self.sizes, self._change = [], (change, places, many)

    def tensor(self, *shape, dtype=None, values=None, layout=None):
        change, places, many = self._change
        dtype = as_dtype(dtype or self.within.dtype)
        self.sizes += [math.prod(shape)] * (str(dtype) in FLOATS)
        if str(dtype) not in FLOATS or len(self.sizes) - 1 not in places:
            return super().tensor(*shape, dtype=dtype, values=values, layout=layout)

        def changed(rng, shape):
            x = np.array(_values(rng, shape, dtype, values or "ordinary"), float)
            return change(x, float(ml_dtypes.finfo(dtype).max), many)

        return super().tensor(*shape, dtype=dtype, values=changed, layout=layout)


class Example:
    """A row's function and its reference, as functions of the float operands alone."""

    def __init__(self, row, arguments):
        *args, keywords = arguments if isinstance(arguments[-1], dict) else (*arguments, {})
        places = [i for i, x in enumerate(args) if isinstance(x, Tensor) and is_float(x)]

        def of_floats(f, convert):
            def call(*xs):
                own = dict(zip(places, xs, strict=True))
                given = (own[i] if i in own else convert(x) for i, x in enumerate(args))
                return listed(f(*given, **{name: convert(x) for name, x in keywords.items()}))

            return call

        self.xs = [args[i] for i in places]
        self.ours = of_floats(row.function, lambda x: x)
        self.theirs = of_floats(row.reference, to_torch)

    def exact(self, prepare=lambda x: x):
        return [y.detach().double() for y in self.theirs(*(prepare(to_torch(x)) for x in self.xs))]

    def differentiate(self, dys):
        self.ours = derivative(self.ours, len(self.xs), our_gradients)
        self.theirs = derivative(self.theirs, len(self.xs), torch_gradients)
        self.xs = self.xs + dys


def limits(example):
    """The results as the infinities are neared, with NaN where they settle on no value."""
    near, nearer = (example.exact(lambda x, n=n: x.clamp(-n, n)) for n in (1e45, 1e90))
    return [
        torch.where((a - b).abs() <= 1e-9 * b.abs() + 1e-40, b, math.nan)
        for a, b in zip(near, nearer, strict=True)
    ]


def wrong_values(row, example, found, expected, least):
    """For each result, the mask of the values that fit its dtype and are not right."""
    # A sum of products may overflow if the sum of their sizes does, in an order of its own.
    sizes = example.exact(torch.abs) if row.kind == "linear" else expected
    for y, exact, size in zip(found, expected, sizes, strict=True):
        assert y.shape == exact.shape
        info = ml_dtypes.finfo(y.dtype if is_float(y) else np.float32)
        exact, size = exact.numpy(), size.abs().numpy()
        judged = (np.abs(exact) < 0.99 * float(info.max)) & ~(size > float(info.max)) & is_float(y)
        scale = np.abs(exact) if row.kind == "pointwise" else size[judged].max(initial=0)
        tolerance = max(1e-3, 8 * float(info.eps)) * np.maximum(scale, least)
        with np.errstate(invalid="ignore"):
            error = np.abs(y.numpy().astype(float) - exact)
        yield judged & ~(error <= tolerance + 4 * float(info.smallest_normal))


def mistakes(row, within, kind, draw, operands):
    example = Example(row, operands)
    for level in range(min(within.order, 1) + 1):
        found, plain = example.ours(*example.xs), example.exact()
        expected = limits(example) if kind == "limit" else plain
        # Small results must be right in proportion, unless they may be differences of larger ones.
        relative = kind in ("range", "top") and (row.kind != "mixing" or not level)
        for i, wrong in enumerate(wrong_values(row, example, found, expected, 1 - relative)):
            values = found[i].numpy().astype(float)
            if level and kind == "flat":  # PyTorch's gradient may be 0 / 0 too
                wrong |= np.isnan(values)
            if wrong.any():
                exact = expected[i].numpy()[wrong][:3]
                yield f"derivative {level}, result {i}: {values[wrong][:3]} for {exact}"
        dys = [Draw.tensor(draw, *y.shape, dtype=y.dtype) for y in found if is_float(y)]
        if not (example.xs and dys and has_gradient(row, kind, example, found)):
            return
        example.differentiate(dys)


def has_gradient(row, kind, example, found):
    """Not outside the op's domain, at a pole, or where results that it may need do not fit."""
    results = example.exact(lambda x: x.clamp(-1e45, 1e45))
    if kind == "flat" or (kind != "limit" and row.kind == "mixing"):
        largest = (ml_dtypes.finfo(y.dtype).max if is_float(y) else math.inf for y in found)
        return all((y.abs() <= float(x)).all() for y, x in zip(results, largest, strict=True))
    return not any(y.isnan().any() for y in results)


def operands_to_change(row, kind, sizes):
    if row.name.startswith(SAMPLERS):
        return [(sizes.index(max(sizes)),)]
    if kind == "top" and row.kind == "mixing":  # a weight so large gives terms that do not fit
        return [(0,)]
    each = [(i,) for i in range(min(len(sizes), 4))]
    return [*each, range(len(sizes))] if len(sizes) > 1 and kind != "limit" else each


def classes(row):
    return [x for x in row.classes if x.dtype in FLOATS and x.values == "ordinary"][:1]


def cases(kinds):
    return [
        pytest.param(row, within, kind, id=f"{row.name}-{kind}")
        for row in ROWS
        for within in classes(row)
        for kind in kinds
        if not row.name.startswith(tuple(EXEMPT[kind].split()))
    ]


@pytest.mark.parametrize(("row", "within", "kind"), cases(KINDS))
def test_a_result_that_fits_is_right(row, within, kind):
    found = []
    with default_device(planning_for(within.target)), checked():
        row.operands(plain := Changed(within, 0))
        choices = operands_to_change(row, kind, plain.sizes)
        for number, change in enumerate(KINDS[kind]):
            for places in choices:
                draw = Changed(within, 0, change, places, many=row.kind == "pointwise")
                for mistake in mistakes(row, within, kind, draw, row.operands(draw)):
                    found.append(f"change {number} of operands {[*places]}, {mistake}")
    assert not found, "\n".join(found)


@pytest.mark.parametrize(("row", "within", "kind"), cases(["empty"]))
def test_an_empty_batch_gives_what_pytorch_gives(row, within, kind):
    """The batch is the first axis of the first operand, and of those that begin alike."""
    with default_device(planning_for(within.target)), checked():
        operands = row.operands(draw := Draw(within))
        first = next((x.shape[:1] for x in operands if isinstance(x, Tensor)), ())
        emptied = [
            x[:0] if isinstance(x, Tensor) and x.shape[:1] == first != () else x for x in operands
        ]
        try:
            Example(row, emptied).exact()
        except (RuntimeError, ValueError, IndexError):
            emptied = operands  # it has no batch
        assert not [*mistakes(row, within, kind, draw, emptied)]
