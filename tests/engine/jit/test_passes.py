"""What the passes make of a graph."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilegrad
import tilegrad.functional as F
from tilegrad import Parameter, Tensor
from tilegrad.autodiff import GradManager
from tilegrad.engine.jit.arena import Lifetimes, packed
from tilegrad.jit import trace
from tilegrad.testing import checked

from ...devices import default_device, planning_for
from .modes import bits, kernels_of


def matrix(*shape, dtype="float32"):
    return Tensor(np.random.default_rng(shape).normal(size=shape), dtype)


def kept_and_used(x, w):
    y = x @ w
    return y, F.relu(y)


def read_before_a_write(x, w):
    state = Parameter(x)
    before = -state
    state += x
    return before * state


CASES = {
    "dead": (lambda x, w: (x @ w, F.exp(x), -x)[2], ["pointwise"]),
    "common": (lambda x, w: x.sum(0)[:, None] @ x.sum(0)[None], ["reduce", "matmul"]),
    "chain": (lambda x, w: F.relu(x * x - 1).astype("float16") * 3 > x, ["pointwise"]),
    "through views": (lambda x, w: (-x).T[None] * (x[0] * 2)[:, None], ["pointwise"]),
    "not through a slice": (lambda x, w: -(-x)[1:], ["pointwise"] * 2),
    "two views of one": (lambda x, w: (y := -w) * y.T, ["pointwise"] * 2),
    "epilogue": (lambda x, w: F.relu(F.linear(x, w, w[0])) + x, ["matmul"]),
    "reshaped epilogue": (lambda x, w: (x @ w).reshape(3, 3, 7) * w[0], ["matmul"]),
    "a result is not fused away": (kept_and_used, ["matmul", "pointwise"]),
    "a transposed result": (lambda x, w: w + (w @ w).T, ["matmul", "pointwise"]),
    "a write in between": (read_before_a_write, ["pointwise"] * 4),
}


@pytest.mark.parametrize("case", CASES)
def test_launches_go_and_bits_stay(case):
    f, kernels = CASES[case]
    with checked():
        args = matrix(9, 7), matrix(7, 7)
        assert bits(trace(f)(*args)) == bits(f(*args))
        assert kernels_of(trace(f), *args) == kernels


@pytest.mark.parametrize("stride", [1, 2])
def test_convolution_and_its_gradient_take_epilogues(stride):
    def f(x, w):
        with GradManager().attach(x) as gm:
            y = F.conv2d(F.relu(x), w, None, stride, 1)
            gm.backward(y * y.detach()[:, :, :1], F.ones(()))
        grad, x.grad = x.grad, None
        return grad, F.relu(F.conv2d(x, w, None, stride, 1))

    with checked():
        args = matrix(2, 5, 5, 3).transpose(0, 3, 1, 2), matrix(5, 3, 3, 3)
        assert bits(trace(f)(*args)) == bits(f(*args))
        with tilegrad.profile() as profile:
            trace(f)(*args)
    assert {"Conv+relu", "ConvInputGradient+relu_backward"} <= {x.op for x in profile.launches}


def test_a_split_product_keeps_its_epilogue_and_its_roundings():
    def f(x, w):
        return F.relu(x @ w * 0.3) + 0.1

    with default_device(planning_for("sm_90")), checked():
        args = matrix(5, 1100, dtype="float16"), matrix(1100, 7, dtype="float16")
        assert bits(trace(f)(*args)) == bits(f(*args))
        assert kernels_of(trace(f), *args) == ["matmul", "add_parts"]


def test_an_update_in_place_is_one_launch():
    p, x = Parameter(matrix(9, 7)), matrix(9, 7)
    with checked():
        assert kernels_of(trace(lambda: p.set_value(p * 0.5 + x))) == ["pointwise"]
    assert bits(p) == bits(x * 0.5 + x)


@pytest.mark.parametrize(
    ("f", "x", "rescued"),
    [
        (lambda x: (y := 2.0 * x) / y, 0.0, 1.0),
        (lambda x: F.log(F.exp(x)), 1e4, 1e4),
        (lambda x: F.log(F.exp(x) + F.exp(x * 0)), 1e4, 1e4),
    ],
)
def test_rewrites_wait_for_opt_level_1(f, x, rescued):
    assert not np.isfinite(trace(f)(Tensor(x)).item())
    assert trace(f, opt_level=1)(Tensor(x)).item() == rescued
    assert trace(f, opt_level=1)(Tensor(0.5)).item() == pytest.approx(f(Tensor(0.5)).item())


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 9), st.integers(1, 5)), max_size=20))
def test_temporaries_that_live_together_never_overlap(temporaries):
    sizes = {i: size for i, (size, _, _) in enumerate(temporaries)}
    lives = {i: range(start, start + length) for i, (_, start, length) in enumerate(temporaries)}
    steps = [[i for i in sizes if moment in lives[i]] for moment in range(15)]
    offsets, total = packed(Lifetimes(steps, sizes))
    for alive in steps:
        used = [byte for i in alive for byte in range(offsets[i], offsets[i] + sizes[i])]
        assert len(set(used)) == len(used)
        assert max(used, default=-1) < total
    assert all(offset % 16 == 0 for offset in offsets.values())
