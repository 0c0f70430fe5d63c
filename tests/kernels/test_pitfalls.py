"""Faults that users of similar software report, and that drawn inputs would seldom meet."""

import math

import numpy as np
import pytest

import tilegrad.functional as F
from tilegrad import Tensor, set_matmul_precision
from tilegrad.autodiff import GradManager, grad
from tilegrad.engine.device.compiler import Specialization
from tilegrad.kernels.dtypes import float16
from tilegrad.kernels.layout import Layout
from tilegrad.kernels.matmul import plan_matmul
from tilegrad.kernels.plan import Buffer, Plan
from tilegrad.kernels.target import CHIPS
from tilegrad.testing import checked

from ..devices import default_device, planning_for


def test_float32_keeps_its_bits_unless_tf32_is_asked_for():
    with default_device(planning_for("sm_90")), checked():
        a, b = Tensor(np.eye(16) * (1 + 2**-12)), Tensor(np.eye(16))
        assert (a @ b).numpy()[0, 0] == 1 + 2**-12
        set_matmul_precision("tf32")
        try:
            assert (a @ b).numpy()[0, 0] == 1
        finally:
            set_matmul_precision("float32")


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_sum_of_like_terms_does_not_drift(axis, each_device):
    terms = np.float32([0.1, 1.7, -0.789, np.inf, np.nan])
    x = np.stack([np.full(33_001, term) for term in terms], 1 - axis)
    np.testing.assert_allclose(F.sum(Tensor(x), axis).numpy(), x.sum(axis, float), 2**-21)


def test_clip_passes_the_gradient_of_a_value_on_a_limit():
    x = Tensor([-1, -0.5, 0, 1, 2])
    with GradManager().attach(x) as gm:
        gm.backward(F.clip(x, -0.5, 1.0), Tensor([1.0] * 5))
    assert x.grad.tolist() == [0, 1, 1, 1, 0]


def test_the_curvature_of_tanh_gelu_outlives_its_saturated_gate():
    curvature = grad(grad(lambda x: F.gelu(x, "tanh")))
    assert curvature(5.0).item() == pytest.approx(curvature(-5.0).item(), rel=0.05)


def test_a_new_size_seldom_costs_a_compile():
    keys = set()
    for length in range(17, 81):
        a, b = (Buffer(i, Layout.dense(s, float16)) for i, s in enumerate([(length, 64), (64, 64)]))
        plan_matmul(plan := Plan(CHIPS["sm_90"], [a, b]), a, b, (), False)
        keys |= {Specialization(launch).key for launch in plan.launches}
    assert len(keys) <= 2


def test_more_rows_than_a_grids_second_axis_holds():
    x = np.random.default_rng(0).normal(size=(70_001, 1, 3)).astype(np.float32)
    np.testing.assert_allclose((Tensor(x) @ Tensor(x).mT).numpy(), x @ x.swapaxes(1, 2), 1e-5)


# Each takes (rows, 1024), and gives a result whose last row depends on the last row alone.
PAST_INT32 = {
    "pointwise": lambda x: x * 2,
    "transposed copy": lambda x: x.T.reshape(-1).reshape(x.shape[::-1]).T,
    "reduce": lambda x: x.max(1),
    "softmax": lambda x: F.softmax(x, 1),
    "cross_entropy": lambda x: F.cross_entropy(x, F.ones(len(x), "int32"), reduction="none"),
    "matmul": lambda x: x @ F.ones((1024, 1), x.dtype),
    "conv": lambda x: F.conv2d(x.reshape(-1, 1, 32, 32), F.ones((1, 1, 2, 2), x.dtype), stride=16),
    "pool": lambda x: F.max_pool2d(x.reshape(-1, 4, 4, 64).transpose(0, 3, 1, 2), 4),
}


@pytest.mark.full
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("name", PAST_INT32)
def test_the_last_row_past_two_to_the_31_elements(name):
    rows, row = 2**21 + 1, Tensor(np.random.default_rng(0).normal(size=(1, 1024)), "float16")
    x = row * (F.arange(rows) == rows - 1).reshape(-1, 1)
    assert x.size > 2**31
    last = F.copy(PAST_INT32[name](x)[-1]).numpy()
    np.testing.assert_allclose(last, PAST_INT32[name](row).numpy()[0], rtol=2**-10)


def test_gelu_keeps_its_relative_precision_far_into_the_lower_tail():
    x = np.linspace(-12, 8, 4001, dtype=np.float32)
    exact = np.array([v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()])
    # Rounding x² / 2 costs the exponential that many half ulps.
    allowed = 2**-24 * (8 + x * x / 2) * np.abs(exact)
    assert (np.abs(F.gelu(Tensor(x)).numpy() - exact) <= allowed).all()
