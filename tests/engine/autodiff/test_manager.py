import copy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilegrad.functional as F
from tests.engine.autodiff.values import X, assert_close, every, vector
from tilegrad import Parameter, Tensor
from tilegrad.autodiff import Function, GradManager, no_grad


def test_attachment_lasts_and_gradients_add_up():
    x, unused = vector(), vector()
    gm = GradManager().attach([x, unused, x])
    gm.record()
    gm.backward(x * x)
    gm.release()
    with gm.record() as entered:
        gm.backward(x * 3.0)
    assert entered is gm
    assert_close(x.grad, 2 * X + 3)
    assert unused.grad is None


def test_one_recording_has_one_backward():
    x = vector()
    gm = GradManager().attach(x)
    with gm:
        with pytest.raises(RuntimeError, match="already recording"):
            gm.record()
        gm.backward(x)
        with pytest.raises(RuntimeError, match="backward needs a recording"):
            gm.backward(x)
        with pytest.raises(RuntimeError, match="grad needs a recording"):
            gm.grad(x, x)
    assert_close(x.grad, every(1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: [Tensor([1])], "only float tensors"),
        (lambda: [X.tolist()], "expected tensors, got float"),
        (lambda: [vector(), [3]], "callbacks must be functions"),
    ],
)
def test_attach_checks_its_arguments(arguments, message):
    with pytest.raises(TypeError, match=message):
        GradManager().attach(*arguments())


def test_attachment_is_weak_even_while_recording():
    w = vector()
    with GradManager().attach(w) as gm:
        x = vector()
        gm.attach(x, lambda *_: pytest.fail("a dead tensor gets no callback"))
        y, reference = x * w, weakref.ref(x)
        del x
        assert reference() is None
        gm.backward(y)
    assert [id(x) for x in gm.attached_tensors()] == [id(w)]
    assert_close(w.grad, X)


def test_a_tensor_counts_from_when_it_is_attached():
    w, late = vector(), vector()
    with GradManager().attach(w) as gm:
        inner = w * 2.0
        before = inner * 5.0 + late * 5.0
        gm.attach([inner, late])
        gm.backward(before + inner * 3.0 + late * 3.0)
    assert_close(inner.grad, every(3))
    assert_close(late.grad, every(3))
    assert_close(w.grad, every(16))


def test_a_frozen_parameter_is_passed_over():
    w, frozen = Parameter(X), Parameter(X)
    frozen.requires_grad = False
    gm = GradManager().attach([w, frozen])
    with gm:
        gm.backward(w * frozen)
    assert frozen.grad is None
    frozen.requires_grad = True
    with gm:
        gm.backward(w * frozen)
    assert_close(frozen.grad, X)


@pytest.mark.parametrize(
    ("dy", "expected"), [(None, every(5)), ([2, None], every(7)), ((X, 1), 2 * X + 3)]
)
def test_lists_of_outputs(dy, expected):
    x = vector()
    with GradManager().attach(x) as gm:
        gm.backward([x * 2.0, x * 3.0], dy)
    assert_close(x.grad, expected)


def test_a_bad_dy_raises_and_leaves_the_recording():
    x = vector()
    with GradManager().attach(x) as gm:
        with pytest.raises(ValueError, match="2 outputs and 1 gradients"):
            gm.backward([x, x], vector())
        with pytest.raises(ValueError, match=r"backward: cannot broadcast the shape \(2,\)"):
            gm.backward(x, [1, 2])
        gm.backward(x, [vector()])
    assert_close(x.grad, X)


def test_reaching_nothing_warns():
    x = vector()
    y = x * 2.0
    with GradManager().attach(x) as gm:
        with pytest.warns(UserWarning, match="grad reached none of xs"):
            assert_close(gm.grad(y, x), every(0))
        with pytest.warns(UserWarning, match="backward reached no attached tensor"):
            gm.backward(y)
    assert x.grad is None


def test_callbacks_chain_and_fire_once_as_soon_as_the_gradient_is_whole():
    first, second, order = vector(), vector(), []

    def note(tensor, grad):
        order.append((tensor is first, grad.tolist()))
        return grad

    gm = GradManager().attach([first, second], note)
    gm.attach(second, [lambda _, grad: grad * 10.0, lambda _, grad: grad + 1.0])
    with gm:
        hidden = first * 2.0
        hidden.register_hook(lambda _: order.append("between"))
        gm.backward(hidden + second + second)
    assert order == [(False, [2, 2, 2]), "between", (True, [2, 2, 2])]
    assert_close(second.grad, every(21))


def test_a_callback_changes_only_what_is_stored():
    def in_place(_, grad):
        grad *= 7.0
        return grad

    x, other = vector(), vector()
    with GradManager().attach([x, other]) as gm:
        a = x * 2.0
        gm.attach(a, in_place)
        b = a + other
        gm.attach(b, lambda *_: None)
        gm.backward(b)
    assert b.grad is None
    assert_close(a.grad, every(7))
    assert_close(x.grad, every(2))
    assert_close(other.grad, every(1))


def test_a_callback_must_keep_the_shape():
    x = vector()
    with GradManager().attach(x, lambda _, grad: grad[:2]) as gm:
        with pytest.raises(ValueError, match=r"a callback returned a gradient of shape \(2,\)"):
            gm.backward(x)


def test_gradients_are_values_of_their_own():
    a, b = vector(), vector()
    with GradManager().attach([a, b]) as gm:
        gm.backward(a + b)
    a.grad *= 5.0
    assert_close(b.grad, every(1))


def test_backward_sees_the_values_that_forward_saw():
    w, x = Parameter(X), vector()
    with GradManager().attach(w) as gm:
        y = w * w * x
        x[0] = 100.0
        with no_grad():
            w += 1.0
        gm.backward(y + w)
    assert_close(w.grad, 2 * X * X + 1)


@pytest.mark.parametrize("outer_first", [True, False])
def test_a_manager_records_the_backward_of_another(outer_first):
    x = vector()
    outer, inner = GradManager().attach(x), GradManager().attach(x)
    for gm in (outer, inner) if outer_first else (inner, outer):
        gm.record()
    inner.backward(x * x * x)
    slope, x.grad = x.grad, None
    outer.backward(slope)
    assert_close(slope, 3 * X**2)
    assert_close(x.grad, 6 * X)


def test_joined_managers_do_not_see_each_others_backward():
    a, b, c = vector(), vector(), vector()
    first, second, third = (GradManager().attach(x) for x in (a, b, c))
    with first | second | third:
        y = a * b * c
        first.backward(y)
        second.backward(y + a.grad)  # a.grad is b * c, but counts as a constant
    assert_close(a.grad, X * X)
    assert_close(b.grad, X * X)
    assert c.grad is None
    with third, pytest.raises(RuntimeError, match="already recording"):
        (first | (second | third)).record()
    with (first | second).record():
        first.backward(a)
    assert_close(a.grad, X * X + 1)


def test_grad_is_recorded_and_leaves_the_attribute_alone():
    x, w = vector(), vector()
    with GradManager().attach([x, w]) as gm:
        hidden = x * w
        y = hidden * hidden
        dx, dhidden = gm.grad(y, [x, hidden])
        assert x.grad is None and w.grad is None
        assert_close(dhidden, 2 * X**2)
        assert_close(dx, 2 * X**3)
        assert_close(gm.grad(dx, x, X), 2 * X**3)
        gm.backward(dx)
    assert_close(w.grad, 4 * X**2)


def test_grad_walks_only_the_paths_from_xs():
    class Unwanted(Function):
        def forward(self, x):
            return x

    x, w, unused = vector(), vector(), vector()
    with GradManager().attach([x, w, unused]) as gm:
        dx, nothing = gm.grad(x * Unwanted()(w), (x, unused))
        with pytest.raises(ValueError, match="not being recorded: attach it"):
            gm.grad(dx, vector())
    assert_close(dx, X)
    assert_close(nothing, every(0))


def test_no_grad_as_a_context_and_a_decorator():
    square = no_grad()(lambda x: x * x)
    x = vector()
    with GradManager().attach(x) as gm:
        with no_grad(), no_grad():
            constant = x * 2.0
        gm.backward(x * constant + square(x) + square(x))
    assert_close(x.grad, 2 * X)


class Boom(Exception):
    pass


def boom(*_):
    raise Boom


class Fails(Function):
    backward = boom

    def forward(self, x, now):
        return boom() if now else x


@pytest.mark.parametrize("place", ["forward", "function", "backward", "grad", "hook", "callback"])
def test_an_exception_reaches_the_caller_and_leaves_the_managers_usable(place):
    x = vector()
    gm, outer = GradManager().attach(x), GradManager().attach(x)
    with outer | gm:
        with pytest.raises(Boom):
            y = x * x
            if place == "hook":
                y.register_hook(boom)
            elif place == "callback":
                gm.attach(y, boom)
            else:
                y = boom() if place == "forward" else Fails()(y, place == "function")
            gm.grad(y, x) if place == "grad" else gm.backward(y)
        outer.backward(x * 2.0)
    del y
    with gm:
        gm.backward(x * 3.0)
    assert_close(x.grad, every(5))


def test_threads_do_not_see_each_others_recordings():
    shared, turn = vector(), threading.Barrier(2, timeout=60)
    made = {}

    def work(factor):
        with GradManager().attach(shared) as gm:
            turn.wait()
            with no_grad():
                turn.wait()
            made[factor] = shared * factor
            turn.wait()
            return gm.grad(made[2.0] + made[3.0], shared)

    with ThreadPoolExecutor(2) as pool:
        twice, thrice = pool.map(work, [2.0, 3.0])
    assert_close(twice, every(2))
    assert_close(thrice, every(3))


def test_a_gradient_has_its_tensors_dtype():
    x = Tensor(X, "float16")
    with GradManager().attach(x) as gm:
        gm.backward(F.mul(x, vector()))
    assert x.grad.dtype == np.float16
    assert_close(x.grad, X)


def test_no_grad_hides_a_generator_but_not_its_caller():
    x = Tensor(2.0)

    @no_grad()
    def squares():
        yield x * x

    with GradManager().attach(x) as gm:
        gm.backward(next(steps := squares()) * x)
    assert (x.grad.item(), list(steps)) == (4, [])


def test_a_deep_copy_is_attached_to_the_copied_tensors():
    x = Tensor(2.0)
    twin, gm = copy.deepcopy((x, GradManager().attach(x)))
    with gm:
        gm.backward(twin * x)
    assert (twin.grad.item(), x.grad) == (2, None)
