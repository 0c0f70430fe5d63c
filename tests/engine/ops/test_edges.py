"""Edges that the rows of the table miss: other arguments, dtypes and lengths, state, and draws."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilegrad.functional as F
from tilegrad import Parameter, Tensor, nn, optim, random
from tilegrad.autodiff import GradManager, grad
from tilegrad.engine.dispatch import apply
from tilegrad.engine.ops.gradients import MeasureGradients

INF = math.inf
HALVES = ("float16", "bfloat16")


def value_and_gradient(f, x, dtype="float32"):
    with GradManager().attach(x := Tensor(x, dtype)) as gm:
        gm.backward((y := f(x)).sum())
    return y.numpy().astype(float), x.grad.numpy().astype(float)


def labels(*numbers):
    return Tensor(numbers, "int32")


CASES = {
    "norm, tiny": (F.norm, [3e-30, 4e-30, 0], 5e-30, [0.6, 0.8, 0]),
    "norm at 0": (F.norm, [0, 0, 0], 0, [0, 0, 0]),
    "3-norm": (lambda x: F.norm(x, 3), [3e20, -4e20, 5e20], 6e20, [9 / 36, -16 / 36, 25 / 36]),
    "-1-norm": (lambda x: F.norm(x, -1), [3e-39] * 3, 1e-39, [1 / 9] * 3),
    "var, flat": (F.var, [1e30] * 3, 0, [0, 0, 0]),
    "std, flat": (F.std, [0.1] * 3, 0, [0, 0, 0]),
    "unbiased std": (lambda x: x.std(dim=0), [-(2.0**127), 0, 2.0**127], 2.0**127, [-0.5, 0, 0.5]),
    "sum": (F.sum, [3e38, -3e38, 3e38], 3e38, [1, 1, 1]),
    "prod": (F.prod, [1e30, 1e-30, 1e20], 1e20, [1e-10, INF, 1]),
    "prod, tiny": (F.prod, [1e-30, 1e-30, 2], 0, [2e-30, 2e-30, 0]),
    "masked logsumexp": (lambda x: F.logsumexp(x, 0), [-INF] * 3, -INF, [1 / 3] * 3),
    "leaky_relu, flat": (lambda x: F.leaky_relu(x, 0), [-INF, -1, 1], [0, 0, 1], [0, 0, 1]),
    "mish": (F.mish, [-INF, 30, INF], [0, 30, INF], [0, 1, 1]),
    "atan2 at 0": (lambda x: F.atan2(x, 0.0), [0, 0, 0], [0, 0, 0], [0, 0, 0]),
    "square_loss": (lambda x: F.square_loss(x, x.detach() * 0), [3e19, 0, 0], 3e38, [2e19, 0, 0]),
    "binary_cross_entropy": (
        lambda x: F.binary_cross_entropy(x, Tensor([1.0, 0, 0]), weight=Tensor([1.0, 1, 0])),
        [INF, -INF, INF],
        0,
        [0, 0, 0],
    ),
    "a class of no weight": (
        lambda x: F.cross_entropy(x, labels(0, 1), weight=Tensor([0.0, 1, 1])),
        [[-INF, 0, 0], [-INF, 0, 0]],
        math.log(2),
        [[0, 0, 0], [0, -0.5, 0.5]],
    ),
    "an infinite logit": (lambda x: F.cross_entropy(x, labels(1)), [[0, INF, 0]], 0, [[0, 0, 0]]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_value_and_its_gradient(name):
    f, x, *expected = CASES[name]
    for found, exact in zip(value_and_gradient(f, x), expected, strict=True):
        assert_allclose(found, exact, rtol=1e-5)


@pytest.mark.parametrize("f", [F.gelu, lambda x: F.gelu(x, "tanh"), F.silu])
def test_a_gate_has_no_curvature_at_infinity(f):
    assert [grad(grad(f))(x).item() for x in (-INF, 1e30, INF)] == [0, 0, 0]


@pytest.mark.parametrize(
    ("loss", "pred", "label", "exact"),
    [
        (F.l1_loss, 6e4, -6e4, 4e4),
        (F.smooth_l1_loss, 6e4, -6e4, 4e4),
        (lambda x, y: F.hinge_loss(x[:, None], y[:, None] + 1.0, "L2"), -299, 0, 3e4),
    ],
)
def test_a_mean_loss_fits_float16_though_a_term_does_not(loss, pred, label, exact):
    found = loss(Tensor([pred, 0, 0], "float16"), Tensor([label, 0, 0], "float16"))
    assert (found.dtype, found.item()) == ("float16", pytest.approx(exact, rel=1e-3))


def test_the_parts_of_a_split_reduction_fit():
    x = Tensor(np.full(40_001, 1e36))
    assert_allclose([x.mean().item(), F.norm(x).item()], [1e36, 1e36 * 40_001**0.5], 1e-6)
    ones = np.r_[1e-30, 1e-30, np.ones(39_999)]
    assert_allclose(value_and_gradient(F.prod, ones)[1][2:], 0)


@pytest.mark.parametrize("size", [1e30, 1e-30])
@pytest.mark.parametrize("order", [2, 3])
def test_clipping_measures_huge_and_tiny_gradients(size, order):
    values = np.arange(1.0, 1028) * size
    params = [Parameter(np.zeros(len(x))) for x in (values, values[:3])]
    for p in params:
        p.grad = Tensor(values[: len(p)])
    norm = np.linalg.norm(np.r_[values, values[:3]], order)
    assert_allclose(optim.clip_grad_norm(params, 1, order).item(), norm, 1e-5)
    assert_allclose(params[0].grad.numpy(), values / max(norm, 1), 1e-5)


def test_a_norm_with_no_eps_takes_tiny_values():
    y = F.layer_norm(Tensor([[1e-30, 2e-30, 3e-30]]), 3, False, eps=0)
    assert_allclose(y.numpy(), [[-(1.5**0.5), 0, 1.5**0.5]], atol=1e-6)


def test_running_sums_of_like_terms_do_not_drift():
    x = np.full(300_001, np.float32(0.1))
    assert_allclose(F.cumsum(Tensor(x), 0).numpy(), x.cumsum(dtype=float), 2**-21)


def test_a_long_layer_norm_does_not_drift():
    x = np.tile(np.float32([0, 1.1]), 2**20)
    assert_allclose(np.abs(F.layer_norm(Tensor(x), len(x), False, eps=0).numpy()), 1, 2**-21)


def test_a_layer_norms_bias_gradient_over_many_rows_does_not_drift():
    x = Tensor(np.random.default_rng(0).normal(size=(200_001, 3)))
    dy = Tensor(np.full(x.shape, 0.1))
    found = value_and_gradient(lambda bias: F.layer_norm(x, 3, True, None, bias) * dy, [0, 0, 0])[1]
    assert_allclose(found, 200_001 * float(np.float32(0.1)), 2**-21)


def test_floor_division_and_its_remainder_are_pythons():
    x = np.float32([1, -1, -7.5, 7.5, -1e-30, 6, -1])
    y = np.float32([0.1, 0.1, 2, -2, 1e30, -3, INF])
    assert (Tensor(x) // Tensor(y)).tolist() == (x // y).tolist()
    assert F.remainder(Tensor(x), Tensor(y)).tolist() == (x % y).tolist()


def test_the_ends_of_the_whole_range():
    assert_allclose(F.linspace(-3e38, 3e38, 2).numpy(), [-3e38, 3e38], 1e-6)
    x = random.uniform(-3e38, 3e38, 1001).numpy().astype(float)
    assert -3e38 <= x.min() < -2e38 < 2e38 < x.max() < 3e38


LAYERS = {
    "BatchNorm1d": (lambda: nn.BatchNorm1d(3), (0, 3)),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(3), (2, 3, 0, 5)),
    "SyncBatchNorm": (lambda: nn.SyncBatchNorm(3), (0, 3, 5)),
    "GroupNorm": (lambda: nn.GroupNorm(1, 3), (0, 3, 5)),
    "LayerNorm": (lambda: nn.LayerNorm(3), (0, 3)),
    "GRU": (lambda: nn.GRU(3, 3, batch_first=True), (0, 5, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_empty_batch_moves_nothing(name):
    make, shape = LAYERS[name]
    layer = make()
    before = {key: x.tolist() for key, x in layer.state_dict().items()}
    with GradManager().attach(layer.parameters()) as gm:
        y = layer(F.zeros(shape))
        gm.backward((y := y[0] if isinstance(y, tuple) else y).sum())
    assert y.shape == shape
    assert not any(p.grad.numpy().any() for p in layer.parameters())
    assert {key: x.tolist() for key, x in layer.state_dict().items()} == before


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
def test_a_uniform_draw_keeps_within_its_bounds(dtype):
    """These lie between values of the dtype, or on one, and so close that many draws reach them."""
    step, x = float(ml_dtypes.finfo(dtype).eps), F.zeros(1001, dtype)
    for low, high in (1 + step / 4, 1 + 4 * step), (1 + step, 1 + 3.75 * step):
        nn.init.uniform_(x, low, high)
        assert set(x.tolist()) == {1 + step, 1 + 2 * step, 1 + 3 * step}
    nn.init.trunc_normal_(x, 1, 1, 1 + step / 4, 1 + 3.75 * step)
    assert 1 + step <= min(x.tolist()) < max(x.tolist()) <= 1 + 3 * step


@pytest.mark.parametrize("dtype", HALVES)
def test_draws_in_16_bits_never_reach_their_open_bound(dtype):
    assert F.rand_like(F.zeros(50_001, dtype)).numpy().max() < 1
    with pytest.raises(OverflowError, match=f"{dtype} does not hold every number below 4096"):
        random.permutation(4096, dtype)


@pytest.mark.parametrize(
    ("std", "a", "b"), [(1, 3, INF), (1, 8, 8.25), (2, -INF, -40), (1e12, -2, 2)]
)
def test_a_truncated_normal_far_from_its_bulk(std, a, b):
    nn.init.trunc_normal_(x := F.zeros(10_001), 0, std, a, b)
    side = -1 if b < 0 else 1  # erfc is exact in the upper tail
    low, high, *drawn = (math.erfc(side * v / std / 2**0.5) for v in (a, b, *x.tolist()))
    shares = np.sort((np.array(drawn) - low) / (high - low))
    assert np.abs(shares - np.linspace(0, 1, len(shares))).max() < 0.02  # Kolmogorov's, at 0.1%


def test_a_graph_saved_before_gradients_were_measured_by_their_norm_gets_its_square():
    assert apply(MeasureGradients(2.0), Tensor([3.0, 4.0])).item() == pytest.approx(25)
