"""Gradient clipping, against NumPy in float64."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilegrad
from tilegrad import Parameter, Tensor
from tilegrad.optim import clip_grad_norm, clip_grad_value

from .test_rules import shapes

pytestmark = pytest.mark.usefixtures("checked_cpu")


def having(*grads):
    params = [Parameter(np.zeros(grad.shape), grad.dtype) for grad in grads]
    for p, grad in zip(params, grads, strict=True):
        p.grad = grad
    return params


def drawn(shapes, seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in [(3,), (2, 2), (1,), *shapes]]


@pytest.mark.parametrize(
    "order", [2, 1, 3, 0, math.inf, pytest.param(-math.inf, marks=pytest.mark.full)]
)
@given(st.lists(shapes, max_size=4), st.integers(0, 1000), st.sampled_from([1e-3, 1.0, 1e6]))
def test_the_norm_is_limited(order, shapes, seed, limit):
    grads = drawn(shapes, seed)
    params = having(*map(Tensor, grads))
    norm = np.linalg.norm(np.concatenate([g.ravel() for g in grads]).astype(np.float64), order)
    assert clip_grad_norm(params, limit, order).item() == pytest.approx(norm, rel=1e-5)
    for p, grad in zip(params, grads, strict=True):
        np.testing.assert_allclose(p.grad.numpy(), grad * min(1, limit / (norm + 1e-6)), rtol=1e-5)


@given(st.lists(shapes, max_size=4), st.integers(0, 1000))
def test_values_are_limited(shapes, seed):
    grads = drawn(shapes, seed)
    grads[0][:] = np.nan, np.inf, -np.inf
    params = having(*map(Tensor, grads))
    clip_grad_value(params, -0.5, 1)
    for p, grad in zip(params, grads, strict=True):
        np.testing.assert_array_equal(p.grad.numpy(), grad.clip(-0.5, 1))


def test_any_layout_and_dtype():
    square = Tensor([[1.0, 2.0], [4.0, 10.0]])
    grads = [square.T, square[1, ::-1], Tensor([300.0], "float16"), Tensor([0.0, 2.0])[1:]]
    params = having(*grads, tilegrad.functional.broadcast_to(Tensor(120.0), (25,)))
    before = [p.grad.numpy() for p in params]
    norm = math.sqrt(sum((g.astype(np.float64) ** 2).sum() for g in before))
    assert clip_grad_norm(params, norm / 2).item() == pytest.approx(norm)
    for p, grad in zip(params, before, strict=True):
        np.testing.assert_allclose(p.grad.numpy(), grad / 2, rtol=1e-6, strict=True)
    assert square.tolist() == [[1, 2], [4, 10]]


@pytest.mark.full
def test_more_gradients_than_one_launch_takes():
    params = having(*(Tensor([float(n)]) for n in range(66)))
    assert clip_grad_norm(params, 1).item() == pytest.approx(np.linalg.norm(range(66)))
    assert np.linalg.norm([p.grad.item() for p in params]) == pytest.approx(1)


def test_missing_and_repeated_tensors_do_not_count():
    (p,), unreached = having(Tensor([3.0, 4.0])), Parameter([1.0])
    assert clip_grad_norm(iter([p, unreached, p]), 10).item() == 5
    assert clip_grad_norm(unreached, 10).item() == 0
    assert unreached.grad is None


def test_clipping_reads_nothing_on_the_host(no_reads):
    params = having(Tensor([3.0, 4.0]))
    with no_reads():
        clip_grad_norm(params, 1)
        clip_grad_value(params, 0, 0.7)
    assert params[0].grad.tolist() == pytest.approx([0.6, 0.7])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="max_norm must be 0 or more"):
        clip_grad_norm([], -1)
    with pytest.raises(ValueError, match="lower must not be above upper"):
        clip_grad_value([], 1, -1)
    with pytest.raises(TypeError, match="expected tensors, got str"):
        clip_grad_norm({"weight": Parameter([1.0])}, 1)
