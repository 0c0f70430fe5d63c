"""The public strategies, and `check_grads`."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import find, given

import tilegrad.functional as F
from tilegrad import Tensor
from tilegrad.testing import LAYOUTS, arrays, check_grads, shapes


@given(arrays(shapes(1, 3, 2, 100), dtypes=["float16", "int8"]))
def test_arrays_keep_to_their_bounds(x):
    assert 1 <= x.ndim <= 3
    assert min(x.shape) >= 2
    assert x.size <= 100
    assert x.dtype in (np.float16, np.int8)


@given(arrays((9,), layouts="dense"), arrays((9,), layouts="dense"))
def test_two_arrays_of_one_shape_differ(x, y):
    assert x.tolist() != y.tolist()


def test_each_layout_is_another_view():
    views = [find(arrays((3, 5), layouts=name), lambda x: True)._layout for name in LAYOUTS]
    assert [(x.strides, x.aligned) for x in views] == [
        ((5, 1), True),
        ((1, 3), True),
        ((10, 2), True),
        ((5, -1), True),
        ((1, 0), True),
        ((5, 1), False),
    ]


def test_extreme_values_have_every_kind():
    x = find(arrays((500,), layouts="dense", values="extreme"), lambda x: True).numpy()
    assert all(found.any() for found in (np.isnan(x), np.isinf(x), x == 0, abs(x) > 1e38))
    assert ((x != 0) & (abs(x) < 1e-38)).any()


X = np.linspace(-2, 2, 101, dtype=np.float32)


@pytest.mark.parametrize("exact", [False, True])
def test_right_gradients_pass(exact):
    def f(x, power, y):
        return F.tanh(x) * y**power, x > 0, F.sin(y)

    def reference(x, power, y):
        return np.tanh(x) * y**power, x > 0, np.sin(y)

    check_grads(f, X, 2, Tensor(X[::-1]), order=2, reference=reference if exact else None)
    check_grads(F.relu, X, reference=(lambda x: np.maximum(x, 0)) if exact else None)
    check_grads(F.tanh, Tensor(X, "float16"), reference=np.tanh if exact else None)


@dataclass
class Spoilt:
    """sin(x), with a gradient that is off by these factors."""

    factors: np.ndarray

    def __call__(self, x):
        return F.sin(x).detach() + (F.sin(x) - F.sin(x).detach()) * self.factors


@pytest.mark.parametrize("reference", [None, np.sin])
def test_wrong_gradients_fail(reference):
    check_grads(Spoilt(np.ones(101)), X, reference=reference)
    for factors in [np.full(101, 1.02), np.full(101, np.nan), *(1 - np.eye(101)[[0, 50, 100]])]:
        with pytest.raises(AssertionError, match="order 1 for input 0"):
            check_grads(Spoilt(factors), X, reference=reference)
    with pytest.raises(AssertionError, match="is 0 at"):
        check_grads(lambda x: F.sin(x).detach(), X, reference=reference)


@pytest.mark.parametrize("reference", [None, np.sin])
def test_a_wrong_second_order_fails(reference):
    def tangent(x):
        return F.sin(x.detach()) + F.cos(x.detach()) * (x - x.detach())

    check_grads(tangent, X, reference=reference)
    with pytest.raises(AssertionError, match="order 2 for input 0"):
        check_grads(tangent, X, order=2, reference=reference)


def test_there_must_be_something_to_differentiate():
    with pytest.raises(ValueError, match="needs a float tensor"):
        check_grads(F.abs, Tensor([1, 2]))


def with_gradient_of(value, other):
    return value.detach() + other - other.detach()


WIDE = np.random.default_rng(0).normal(size=(63, 101)).astype(np.float32)
LABELS = np.arange(63)


@pytest.mark.parametrize(
    ("right", "wrong", "x"),
    [
        (lambda x: (x * x).mean(), lambda x: (x * x).mean() * 0.5, WIDE),
        (lambda x: x * x, lambda x: x * x * 0.5, X * 1e-3),
        (lambda x: F.cross_entropy(x, LABELS), lambda x: -x[LABELS, LABELS].mean(), WIDE),
    ],
)
def test_a_faint_gradient_is_still_checked(right, wrong, x):
    check_grads(right, x)
    with pytest.raises(AssertionError):
        check_grads(lambda x: with_gradient_of(right(x), wrong(x)), x)


@pytest.mark.parametrize(
    ("f", "reference", "values"),
    [
        (F.log, None, [1e-3, 0.5, 2]),
        (F.sqrt, np.sqrt, [1e-6, 0.5, 2]),
        (F.sin, None, [300, 1000, 2000]),
        (F.softmax, None, [-np.inf, 0.5, 2]),
        (F.relu, None, WIDE.ravel()),
    ],
)
def test_hard_inputs_do_not_fail_a_right_gradient(f, reference, values):
    check_grads(f, Tensor(values, "float32"), reference=reference)
