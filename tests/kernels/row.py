"""What a row of the table says of an op, and what it draws its operands with."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import NamedTuple

import numpy as np

from tilegrad import Tensor
from tilegrad.engine.conversion import as_dtype
from tilegrad.testing.strategies import _EDGES, _PRIMES, _laid_out, _values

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
    `examples` each, and `make test-full` adds each of `dtypes`, each layout and each target.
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
    """Draws the operands of example `number` of a row, within a class.

    Example 0 takes the first of all options, and each `pick` goes through all of its own before it
    repeats one. Shapes follow from the seed, the dtype and the number alone. So classes that
    differ in layout or values share their kernels, and no row's examples depend on another's.
    """

    def __init__(self, within: Class, number=0, seed=0):
        self.within, self.number = within, number
        self._seed, self._counts = f"{seed} {within.dtype}", Counter()

    def _stream(self, purpose, number):
        """A generator for this one draw. Each purpose counts its own, and so shifts no other's."""
        self._counts[purpose] += 1
        return Random(f"{self._seed} {purpose} {self._counts[purpose]} {number}")

    def _in_turn(self, purpose, options):
        rounds, place = divmod(self.number, len(options))
        rng, fixed = self._stream(purpose, rounds), int(not rounds)
        return [*options[:fixed], *rng.sample(options[fixed:], len(options) - fixed)][place]

    def _shuffled(self, purpose, items):
        rng = self._stream(purpose, self.number)
        return rng.sample(items, len(items)) if self.number else [*items]

    @property
    def eps(self):
        """For a norm. Broadcast rows are flat: their gradient cancels terms of 1 / sqrt(eps)."""
        return 0.25 if self.within.layout == "broadcast" else 1e-5

    def pick(self, *options):
        return self._in_turn("pick", options)

    def integer(self, least, most):
        return self._in_turn("integer", range(least, most + 1))

    def size(self, least=0, most=130):
        """Mostly a prime or next to a power of two, and in one of six examples 1 or the least."""
        primes, edges, small, every = (
            [n for n in kind if least <= n <= most] or range(least, most + 1)
            for kind in (_PRIMES[1:], _EDGES, (1, least), ())
        )
        kind = self._in_turn("kind", [primes, edges, every, small, primes, edges])
        return self._in_turn("size", kind)

    def shape(self, min_dims=0, max_dims=4, min_side=0, max_size=5000):
        shape, room = [], max_size
        for left in reversed(range(self.integer(min_dims, max_dims))):
            shape.append(self.size(min_side, max(min_side, room // max(min_side, 2) ** left)))
            room //= max(shape[-1], 1)
        return tuple(self._shuffled("shape", shape))

    def axes(self, ndim):
        return tuple(sorted(self._shuffled("axes", range(ndim))[: self.integer(1, ndim)]))

    def odd(self, most=2100):
        """A size from 3 whose vector width is always 1, so that all examples share a kernel."""
        return self.size(2, most) | 1

    def tensor(self, *shape, dtype=None, values=None, layout=None):
        """Each has values of its own, so that a swap of two operands shows."""
        within = self.within
        dtype, layout = as_dtype(dtype or within.dtype), layout or within.layout
        if within.exact and values is None and str(dtype) in FLOATS:
            values = partial(eighths, nonfinite=within.values == "nonfinite")
        rng = np.random.default_rng(self._stream("values", self.number).getrandbits(64))

        def make(whole):
            return Tensor(_values(rng, whole, dtype, values or within.values), dtype)

        return _laid_out(make, shape, layout, self._shuffled("layout", range(len(shape))[::-1]))

    def ties(self, *shape, **options):
        """Few distinct values, so that many tie, within this tensor and with another such."""
        is_plain = self.within.dtype in FLOATS and self.within.values == "ordinary"
        values = (lambda rng, shape: rng.integers(-3, 4, shape) / 2) if is_plain else None
        return self.tensor(*shape, values=values, **options)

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
