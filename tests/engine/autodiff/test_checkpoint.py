from types import SimpleNamespace

import numpy as np
import pytest

import tilegrad
import tilegrad.functional as F
from tests.engine.autodiff.values import X, assert_close, every, vector
from tilegrad import Parameter, Tensor, nn
from tilegrad.autodiff import GradManager, checkpoint, grad, no_grad


def directly(f, *args, **kwargs):
    return f(*args, **kwargs)


def nested(f, *args, **kwargs):
    return checkpoint(checkpoint, f, *args, **kwargs)


@pytest.mark.parametrize("call", [checkpoint, nested])
def test_it_gives_the_same_gradients_and_random_numbers(call):
    def run(call):
        tilegrad.random.seed(1)
        own = tilegrad.random.RNG(2)
        w, x = Parameter(X), vector()

        def f(x, scale):
            with no_grad():
                noise = own.normal(size=3)
            y = F.sin(x * w * tilegrad.random.normal(size=3)) * noise
            return {"y": y * scale, "rest": (w, x > 0, None)}

        with GradManager().attach([w, x]) as gm:
            first = call(f, x, scale=2.0)
            second = call(f, first["y"], scale=x)
            gm.backward(second["y"] + first["rest"][0])
        return w.grad, x.grad, tilegrad.random.normal(size=3), own.normal(size=3)

    for ours, plain in zip(run(call), run(directly), strict=True):
        assert_close(ours, plain.numpy())


def test_it_runs_again_only_for_backward_and_keeps_no_inner_value():
    calls, x = [], Tensor(np.ones(1001, np.float32))

    def f(x):
        calls.append(1)
        for _ in range(10):
            x = F.sin(x)
        return x

    checkpoint(f, x)
    with GradManager().attach(x) as gm:
        before = tilegrad.get_allocated_memory()
        y = checkpoint(f, x)
        assert tilegrad.get_allocated_memory() - before == 4 * y.size
        assert len(calls) == 2
        gm.backward(y)
    assert len(calls) == 3


def test_running_statistics_move_once():
    plain, recomputed = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    x = Tensor(np.arange(15, dtype=np.float32).reshape(5, 3))
    for call, norm in ((directly, plain), (checkpoint, recomputed)):
        with GradManager().attach(norm.parameters()) as gm:
            y = call(norm, x)
            address = norm.running_mean._storage.address
            gm.backward(y, x)
        assert norm.running_mean._storage.address == address
    assert_close(recomputed.running_mean, plain.running_mean.numpy())
    assert_close(recomputed.weight.grad, plain.weight.grad.numpy())


def test_the_second_run_sees_the_values_of_the_first():
    w, x = Parameter(X), vector()

    def f(x):
        x *= w
        return x * factor

    with GradManager().attach([w, x]) as gm:
        factor = x * 1.0
        y = checkpoint(f, x)
        factor *= 100.0
        w.set_value(0)
        gm.backward(y)
    assert_close(x, X)
    assert_close(w, every(0))
    assert_close(x.grad, 2 * X**2)
    assert_close(w.grad, X**2)


def test_hooks_fire_once():
    w, module, seen = Parameter(X), nn.Identity(), []
    w.register_hook(lambda _: seen.append("tensor"))
    module.register_backward_hook(lambda *_: seen.append("module"))
    with GradManager().attach(w) as gm:
        gm.backward(checkpoint(lambda: module(w * w)))
    assert seen == ["module", "tensor"]


def test_a_second_derivative():
    assert_close(grad(grad(lambda x: checkpoint(F.sin, x)))(1.0), -np.sin(1))
    x = vector()
    with GradManager().attach(x) as gm:
        gm.backward(gm.grad(checkpoint(lambda: x * x * x), x))
    assert_close(x.grad, 6 * X)


def test_tensors_hidden_in_an_object_are_refused():
    x = vector()
    with GradManager().attach(x), pytest.raises(TypeError, match="tensors in a SimpleNamespace"):
        checkpoint(lambda: SimpleNamespace(y=x * x))


def test_a_function_that_changes_its_mind_raises():
    x, ends = vector(), iter([3, 2])
    with GradManager().attach(x) as gm, pytest.raises(RuntimeError, match="must compute the same"):
        gm.backward(checkpoint(lambda x: x[: next(ends)], x))


@pytest.mark.parametrize("call", [directly, checkpoint])
def test_backward_keeps_the_autocast_of_its_forward(call):
    x, seen = vector(), []

    def f(x):
        seen.append(F.exp(x.astype("float16")).dtype)
        return F.exp(x)

    with GradManager().attach(x) as gm:
        with tilegrad.amp.autocast():
            y = call(f, x)
        assert_close(gm.grad(y, x), np.exp(X))
    assert seen == [np.float32] * (2 if call is checkpoint else 1)
