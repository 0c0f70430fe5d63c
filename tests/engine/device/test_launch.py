"""A user's own kernels run on tensors, on every device."""

from collections import namedtuple

import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_allclose, assert_array_equal

from tilegrad import Out, Tensor, launch
from tilegrad.autodiff import GradManager

from . import tutorials

pytestmark = pytest.mark.usefixtures("each_device")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def test_vector_add_sees_views_row_major():
    x, y = normal(30, 7), normal(7, 60)
    args = Tensor(x).T, Tensor(y)[:, ::2], Out((7, 30), "float32"), 210
    (z,) = launch(tutorials.add, lambda meta: (triton.cdiv(210, meta["BLOCK"]),), *args, BLOCK=64)
    assert_array_equal(z.numpy(), x.T + y[:, ::2])


def test_softmax_with_heuristics():
    x = normal(9, 37)
    (y,) = launch(tutorials.softmax, (4,), Out(x.shape), Tensor(x), 9, 37, num_warps=2)
    assert_allclose(y.numpy(), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=2e-6)


def test_autotuned_matmul():
    a, b = normal(70, 50, dtype=np.float16), normal(50, 33, dtype=np.float16)
    (c,) = launch(
        tutorials.matmul,
        lambda meta: (triton.cdiv(70, meta["TILE"]), triton.cdiv(33, meta["TILE"])),
        *(Tensor(a), Tensor(b), Out((70, 33), "float16"), 70, 33, 50, 50, 1, 33, 1),
        ACTIVATION="leaky_relu",
    )
    exact = a.astype(float) @ b.astype(float)
    assert_allclose(c.numpy(), np.where(exact >= 0, exact, 0.01 * exact), rtol=1e-3, atol=1e-5)


def test_dropout_follows_its_seed():
    x = Tensor(np.ones(4000, np.float32))
    first, again, other = (
        launch(tutorials.dropout, 4, x, Out(4000), 4000, 0.25, seed, BLOCK=1024)[0].numpy()
        for seed in (123, 123, 125)
    )
    assert_array_equal(first, again)
    assert (first != other).any()
    assert 0.22 < (first == 0).mean() < 0.28
    assert_allclose(first[first != 0], 4 / 3, rtol=1e-6)


def test_layer_norm_has_three_outputs():
    x, weight, bias = normal(5, 100), normal(100), normal(1, 100)
    args = Tensor(x), Out(x.shape), Tensor(weight), Tensor(bias), Out(5), Out(5), 100, 1e-5
    y, mean, rstd = launch(tutorials.layer_norm, (5,), *args, BLOCK=64)
    assert_allclose(mean.numpy(), x.mean(1), atol=1e-6)
    assert_allclose(rstd.numpy(), (x.var(1) + 1e-5) ** -0.5, rtol=1e-5)
    unit = (x - x.mean(1, keepdims=True)) * rstd.numpy()[:, None]
    assert_allclose(y.numpy(), unit * weight + bias, atol=1e-5)


@triton.jit
def count(values, bins, BLOCK: tl.constexpr):
    tl.atomic_add(bins + tl.load(values + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)), 1)


def test_atomics_start_from_a_number_or_a_tensor():
    values = np.random.default_rng(0).integers(0, 5, 640)
    (bins,) = launch(count, 40, Tensor(values), Out(5, "int32", init=0), BLOCK=16)
    (more,) = launch(count, 40, Tensor(values), Out(5, "int32", init=bins), BLOCK=16)
    assert bins.tolist() == np.bincount(values).tolist()
    assert more.tolist() == (2 * np.bincount(values)).tolist()


@triton.jit
def echo(out, numbers, flag, nothing, wide: tl.int64, scale=0.5):
    tl.static_assert(nothing is None)
    tl.store(out, numbers.first + numbers.second)
    tl.store(out + 1, tl.where(flag, 7, 9))
    tl.store(out + 2, wide << 33)
    tl.store(out + 3, scale * 8)


Pair = namedtuple("Pair", "first second")


def test_numbers_arrive_whole():
    (out,) = launch(echo, 1, Out(4, "int64"), Pair(2**40, np.int32(-3)), True, None, wide=3)
    assert out.tolist() == [2**40 - 3, 7, 3 << 33, 4]


@triton.autotune([triton.Config({"BLOCK": n}) for n in (64, 8, 4)], key=[])
@triton.jit
def picky(out, MOST: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= MOST)
    tl.store(out, BLOCK)


def test_autotune_passes_over_configs_that_do_not_fit():
    assert launch(picky, 1, Out((), "int32"), MOST=8)[0].item() in (8, 4)
    with pytest.raises(ValueError, match="no config of the kernel fits"):
        launch(picky, 1, Out((), "int16"), MOST=2)


def test_an_empty_grid_launches_nothing():
    x = Tensor(np.zeros(0, np.float32))
    assert launch(tutorials.add, (0,), x, x, Out(0), 0, BLOCK=64)[0].shape == (0,)


def test_differentiating_a_bare_launch_raises():
    x = Tensor(normal(210))
    with GradManager().attach(x) as gm:
        (y,) = launch(tutorials.add, 4, x, x, Out(210), 210, BLOCK=64)
        with pytest.raises(NotImplementedError, match=r"add has no gradient.*Function"):
            gm.backward(y)


def test_bad_arguments_are_named():
    x = Tensor(normal(8))
    with pytest.raises(TypeError, match="add: missing a required argument: 'BLOCK'"):
        launch(tutorials.add, 1, x, x, Out(8), 8)
    with pytest.raises(TypeError, match="y must be a Tensor, an Out or a number, got ndarray"):
        launch(tutorials.add, 1, x, normal(8), Out(8), 8, BLOCK=8)
    with pytest.raises(ValueError, match="one to three sizes"):
        launch(tutorials.add, (1, 1, 1, 1), x, x, Out(8), 8, BLOCK=8)
    with pytest.raises(TypeError, match=r"needs a @triton\.jit function"):
        launch(print, 1)
