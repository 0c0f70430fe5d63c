"""What a row of the table says of an op, and what it draws its operands with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from tilegrad.testing import arrays, shapes, sizes

FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int32", "int64", "int16", "int8", "uint8")


class Class(NamedTuple):
    """What is fixed within one test, since each change of it costs compiles.

    `target` names one of `tests.devices.TARGETS`. Gradients are checked up to `order`, and only
    on ordinary values. With `exact`, floats are whole eighths, whose sums are not rounded.
    """

    dtype: str = "float32"
    layout: str = "dense"
    target: str = "cpu"
    values: str = "ordinary"
    order: int = 1
    exact: bool = False

    def __str__(self):
        return "-".join(map(str, self[:-1]))


PLAIN = Class()
TWICE = Class(order=2)
MIXED = (
    TWICE,
    Class("float16", "transposed", "sm_90"),
    Class("bfloat16", "sliced", "small"),
    Class("float32", "misaligned", "wide", "nonfinite"),
)


@dataclass(frozen=True)
class Row:
    """An op beside its reference, which takes the same arguments, with float64 torch tensors.

    `operands(draw)` returns the arguments, the last of which may be a dict of keywords.
    `kind` says how rounding errors grow: "pointwise" keeps them relative, "linear" is a sum of
    products of the operands, and "mixing" is anything else. `make test` runs `classes`, with
    `examples` each, and `make test-full` crosses `dtypes` with every layout.
    """

    name: str
    function: Callable
    reference: Callable
    operands: Callable
    kind: str = "pointwise"
    classes: tuple[Class, ...] = (TWICE,)
    dtypes: tuple[str, ...] = FLOATS
    examples: int = 8


def eighths(rng, shape, nonfinite):
    data = np.array(rng.integers(-16, 17, shape) / 8)
    if nonfinite and data.size:
        data.flat[rng.integers(0, data.size, 3)] = rng.choice([np.nan, np.inf, -np.inf], 3)
    return data


class Draw:
    """Draws the operands of one example, within a class."""

    def __init__(self, data, within: Class):
        self.data, self.within = data, within

    @property
    def eps(self):
        """For a norm. Broadcast rows are flat: their gradient cancels terms of 1 / sqrt(eps)."""
        return 0.25 if self.within.layout == "broadcast" else 1e-5

    def pick(self, *options):
        return self.data.draw(st.sampled_from(options))

    def integer(self, least, most):
        return self.data.draw(st.integers(least, most))

    def size(self, least=0, most=130):
        return self.data.draw(sizes(least, most))

    def shape(self, min_dims=0, max_dims=4, min_side=0, max_size=5000):
        return self.data.draw(shapes(min_dims, max_dims, min_side, max_size))

    def axes(self, ndim):
        return tuple(sorted(self.data.draw(st.permutations(range(ndim)))[: self.integer(1, ndim)]))

    def odd(self, most=2100):
        """A size from 3 whose vector width is always 1, so that all examples share a kernel."""
        return self.size(2, most) | 1

    def tensor(self, *shape, dtype=None, values=None, layout=None):
        within = self.within
        dtype, layout = dtype or within.dtype, layout or within.layout
        if within.exact and values is None and str(dtype) in FLOATS:
            values = partial(eighths, nonfinite=within.values == "nonfinite")
        return self.data.draw(arrays(shape, dtype, layout, values or within.values))

    def positive(self, *shape, **options):
        """Values from 1/2 to 2, unless the class asks for hard ones."""
        ordinary = self.within.values == "ordinary"
        values = (lambda rng, shape: rng.uniform(0.5, 2, shape)) if ordinary else None
        return self.tensor(*shape, values=values, **options)

    def indices(self, count, *shape, dtype="int32", **options):
        """Integers from 0 to `count` - 1."""
        return self.tensor(
            *shape, dtype=dtype, values=lambda rng, shape: rng.integers(0, count, shape), **options
        )
