import copy
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import tilegrad.functional as F
from tests.engine.autodiff.values import X, assert_close, every, vector
from tilegrad import Parameter
from tilegrad.autodiff import Function, GradManager, grad


def function(forward, backward):
    return type("Custom", (Function,), {"forward": forward, "backward": backward})()


def gradients(f, count=1):
    xs = [vector() for _ in range(count)]
    with GradManager().attach(xs) as gm:
        gm.backward(f(*xs))
    return [x.grad for x in xs]


class Product(Function):
    def forward(self, a, b):
        self.a, self.more = a, {"b": b}
        return a * b

    def backward(self, dy):
        self.ran = True
        return dy * self.more["b"], dy * self.a


class Exp(Function):
    def forward(self, x):
        y = F.exp(x)
        self.save_for_backward(y)
        return y

    def backward(self, dy):
        return dy * self.saved_tensors[0]


def test_the_rule_replaces_what_forward_did():
    through = function(lambda _, x: F.round(x * 2.0), lambda _, dy: dy)
    assert_close(gradients(lambda x: through(x) * 3.0)[0], every(3))


def test_many_outputs_and_an_unused_one():
    seen = []

    def backward(_, *grads):
        seen.extend(grads)
        return grads[2], 0.5

    f = function(lambda _, a, b: (a + b, "text", a - b, a > b), backward)
    da, db = gradients(lambda a, b: f(a, b)[2] * 4.0, 2)
    assert [grad is None for grad in seen] == [True, True, False, True]
    assert_close(da, every(4))
    assert_close(db, every(0.5))


def test_none_stops_a_gradient_and_an_input_comes_back_as_a_new_object():
    stop = function(lambda _, x: (x, x), lambda *_: None)
    x = vector()
    with GradManager().attach(x) as gm:
        a, b = stop(x)
        assert a is not x and b is not a
        gm.backward(a + b + x * 2.0)
    assert_close(x.grad, every(2))


def test_one_tensor_returned_twice_has_two_gradients():
    def forward(_, x):
        y = x * 1.0
        return y, y

    f = function(forward, lambda _, first, second: first - second)
    assert_close(gradients(lambda x: F.add(*f(x)) + x)[0], every(1))


@pytest.mark.parametrize("result", [lambda dy: (None, dy), lambda dy: dy, lambda dy: [dy.numpy()]])
def test_inputs_that_are_not_tensors_may_be_left_out(result):
    f = function(lambda _, scale, x, shift: x * scale + shift, lambda _, dy: result(dy))
    assert_close(gradients(lambda x: f(2.0, x, shift=1.0))[0], every(1))


def test_an_instance_keeps_each_calls_state():
    product = Product()
    da, db = gradients(lambda a, b: product(product(a, b), a * 2.0), 2)
    assert_close(da, 4 * X**2)
    assert_close(db, 2 * X**2)
    assert product.ran
    assert_close(product.a, X**2)


def test_saved_values_are_safe_from_later_writes():
    def f(x):
        constant = Parameter(X)
        y = Exp()(x)
        z = Product()(x, constant)
        y *= 2.0
        constant += 10.0
        return y + z

    assert_close(gradients(f)[0], 2 * np.exp(X) + X)


def test_an_instance_called_again_on_a_tensor_that_keeps_changing():
    def f(x):
        product, factor, total = Product(), vector(), 0.0
        for _ in range(3):
            total = total + product(factor, x)
            factor += 1.0
        return total

    assert_close(gradients(f)[0], 3 * X + 3)


def test_a_rule_may_write_to_its_gradient():
    def backward(_, dy):
        dy *= 5.0
        return dy

    f = function(lambda _, x: x, backward)
    da, db = gradients(lambda a, b: f(a) + b, 2)
    assert_close(da, every(5))
    assert_close(db, every(1))


def test_a_deep_copy_is_independent():
    product = Product()
    product(vector(), vector())
    twin = copy.deepcopy(product)
    twin.a += 1.0
    assert_close(product.a, X)
    assert_close(gradients(twin, 2)[0], X)


def test_second_derivatives_flow_through_saved_inputs_and_outputs():
    assert_close(grad(grad(Exp()))(1.0), np.e)
    assert_close(grad(grad(lambda x: Product()(x, x * x)))(2.0), 12)


def test_a_second_derivative_through_an_inner_value_raises():
    def forward(self, x):
        self.slope, self.mask = x * 2.0, (x > 0).astype("float32")
        return x * x

    f = function(forward, lambda self, dy: dy * self.slope)
    assert_close(grad(f)(3.0), 6)
    with pytest.raises(NotImplementedError, match=r"Custom\.backward cannot be differentiated"):
        grad(grad(f))(3.0)
    masked = function(forward, lambda self, dy: dy * self.mask)
    assert_close(grad(grad(lambda x: masked(x) * x))(3.0), 2)


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda _, dy: dy, ValueError, "must return a gradient for each of its 2 inputs, got 1"),
        (lambda _, dy: (dy, dy[:1]), ValueError, r"returned a gradient of shape \(1,\)"),
        (lambda _, dy: (dy, "dy"), TypeError, "returned a str"),
    ],
)
def test_a_wrong_rule_is_named(backward, error, message):
    with pytest.raises(error, match=rf"Custom\.backward {message}"):
        gradients(function(lambda _, a, b: a + b, backward), 2)


@pytest.mark.parametrize("call", [lambda f, x: f([x]), lambda f, x: f(xs=x)])
def test_a_gradient_that_could_not_be_returned_is_refused(call):
    f = function(lambda _, xs: xs[0], lambda _, dy: dy)
    with pytest.raises(TypeError, match="by keyword or in a list"):
        gradients(lambda x: call(f, x))


@dataclass(slots=True)
class Box:
    y: object


@pytest.mark.parametrize("wrapped", [Box, lambda y: SimpleNamespace(y=[y]), np.asarray])
def test_an_output_that_no_gradient_would_reach_raises(wrapped):
    f = function(lambda self, x: wrapped(x), lambda self, dy: dy)
    f(vector())  # which is harmless while nothing is recorded
    with pytest.raises(TypeError, match=r"Custom\.backward would never run: no gradient would"):
        gradients(f)
