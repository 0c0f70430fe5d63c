"""`Grad`, and the functions `grad` and `value_and_grad`."""

import numpy as np
import pytest

import tilegrad.functional as F
from tests.engine.autodiff.values import X, assert_close, every, vector
from tilegrad import Tensor
from tilegrad.autodiff import Grad, GradManager, grad, no_grad, value_and_grad

GRID = np.arange(9, dtype=np.float32).reshape(3, 3)


def keep(tensor, gradient):
    tensor.kept = gradient


def squared_in_place(x):
    y = x * x
    y *= y
    return y


@pytest.mark.parametrize(
    ("data", "f", "expected"),
    [
        (X, F.cos, -np.sin(X)),
        (X, lambda x: F.square(F.square(x)), 4 * X**3),
        (X, squared_in_place, 4 * X**3),
        (X, lambda x: x * 2.0 + Tensor(GRID), every(6)),
        (X, lambda x: F.relu(x * 2.0), [2, 0, 2]),
        (GRID, lambda x: x.reshape(9), np.ones((3, 3))),
        (GRID, lambda x: x[1:, :-2], [[0, 0, 0], [1, 0, 0], [1, 0, 0]]),
        (GRID, lambda x: x[[0, 2, 2], [1, 0, 0]], [[0, 1, 0], [0, 0, 0], [2, 0, 0]]),
        (X[None], lambda x: F.squeeze(F.expand_dims(x, 2), 0), np.ones((1, 3))),
        (X[:, None], lambda x: F.broadcast_to(x, (3, 5)), np.full((3, 1), 5)),
        (GRID, lambda x: x.sum(axis=0), np.ones((3, 3))),
        (GRID, lambda x: x.mean(axis=0), np.full((3, 3), 1 / 3)),
    ],
)
def test_a_grad_records_from_when_it_is_made(data, f, expected):
    x = Tensor(data)
    backward = Grad().wrt(x, callback=keep)
    y = f(x)
    backward(y, F.ones_like(y))
    assert_close(x.kept, expected)
    assert x.grad is None


def test_two_grads_give_a_second_derivative():
    x = vector()
    first, second = (Grad().wrt(x, callback=keep) for _ in range(2))
    first(F.cos(x), F.ones_like(x))
    assert_close(x.kept, -np.sin(X))
    second([x.kept], [F.ones_like(x)])
    assert_close(x.kept, -np.cos(X))


def test_a_grad_runs_once():
    a, b = vector(), vector()
    with Grad().wrt(a, b) as backward:
        backward(a * b, 2)
    assert_close(b.grad, 2 * X)
    with Grad() as left:
        left.wrt(a)
    for use in (lambda: backward(a), lambda: left(a), lambda: left.wrt(b)):
        with pytest.raises(RuntimeError, match="this Grad has ended"):
            use()


def test_a_grad_takes_no_outputs():
    x = vector()
    Grad().wrt(x)([], [])
    assert x.grad is None


def test_grad_nests_to_any_order():
    f, expected = F.sin, [np.cos(1), -np.sin(1), -np.cos(1), np.sin(1)]
    for derivative in expected:
        f = grad(f)
        assert_close(f(1.0), derivative)
    assert_close(grad(grad(lambda x: x * 2.0))(1.0), 0)


def test_an_inner_grad_takes_the_outer_variable_for_a_constant():
    assert_close(grad(lambda x: x * grad(lambda y: x + y)(x))(3.0), 1)


def test_argnums_aux_and_nested_arguments():
    def f(weights, x, scale=1.0):
        return (weights["a"] * x * scale).sum(), "aux"

    weights, x = {"a": vector(), "b": [vector()]}, vector()
    (value, aux), (dweights, dx) = value_and_grad(f, (0, -1), has_aux=True)(weights, x, scale=2.0)
    assert_close(value, 2 * X @ X)
    assert_close(dweights["a"], 2 * X)
    assert_close(dweights["b"][0], every(0))
    assert_close(dx, 2 * X)
    dx, again = grad(f, 1, has_aux=True)(weights, x)
    assert_close(dx, X)
    assert aux == again == "aux" and x.grad is None


def test_a_write_to_the_argument_stays_inside():
    def f(x):
        x *= x
        return x.sum()

    x = vector()
    assert_close(grad(f)(x), 2 * X)
    assert_close(x, X)


def test_a_manager_records_grad_unless_it_is_paused():
    w = vector()
    slope = grad(lambda x: (x * x * w).sum())
    with GradManager().attach(w) as gm:
        with no_grad():
            constant = slope(vector())
        gm.backward(slope(vector()) + constant)
    assert_close(constant, 2 * X * X)
    assert_close(w.grad, 2 * X)


@pytest.mark.parametrize(
    ("f", "argument", "error", "message"),
    [
        (grad(F.sin), X, ValueError, r"one float, got float32 of shape \(3,\)"),
        (grad(F.sin), 1, TypeError, "only float arguments"),
        (grad(F.sin, 1), 1.0, ValueError, "argnums is 1"),
        (grad(F.sin, has_aux=True), 1.0, TypeError, r"must return \(value, aux\)"),
        (grad(lambda x: (x, x)), 1.0, TypeError, "has_aux=True, got tuple"),
    ],
)
def test_misuse_of_grad(f, argument, error, message):
    with pytest.raises(error, match=message):
        f(argument)
