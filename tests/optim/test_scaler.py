"""Loss scaling."""

import math

import numpy as np
import pytest

import tilegrad.functional as F
from tilegrad import Parameter, Tensor, optim
from tilegrad.amp import GradScaler, autocast
from tilegrad.autodiff import GradManager

from .test_optimizer import KINDS


def backward(scaler, params, slopes, **options):
    with GradManager().attach(params) as gm:
        losses = [p * slope for p, slope in zip(params, slopes, strict=True)]
        scaler.backward(gm, losses, **options)


def test_scaling_rescues_a_gradient_that_float16_would_lose():
    grads = []
    for scale in (1, 2**20):
        w = Parameter([[1.0]])
        with GradManager().attach(w) as gm, autocast():
            loss = F.linear(Tensor([[3.0]]), w).sum() * 2.0**-30
            GradScaler(scale).backward(gm, loss)
        grads.append(w.grad.item())
    assert grads == [0, 3 * 2.0**-30]


@pytest.mark.parametrize("kind", [*KINDS, optim.AdamW, optim.Adagrad])
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_bad_step_is_as_if_it_had_not_been(kind, bad, no_reads):
    results = []
    for slopes in ([1, 2], [bad, 1, bad, 2]):
        params, scaler = [Parameter([1.0]), Parameter(np.ones(1500))], GradScaler()
        optimizer = kind(params, lr=0.1)
        with no_reads():
            for slope in slopes:
                backward(scaler, params, [3.0, Tensor(np.r_[np.ones(1499), slope])])
                optim.clip_grad_norm(params, 10)
                optimizer.step().clear_grad()
        results.append([[p.numpy() for p in params], optimizer.state_dict()])
    np.testing.assert_equal(results[0], results[1])
    assert params[0].item() < 1
    assert scaler.scale_factor == 4


def test_every_device_skips_and_steps(each_device):
    p, scaler = Parameter(np.zeros(1500)), GradScaler()
    optimizer = optim.Adam([p], lr=1, eps=1)
    for grad in (math.inf, 8):
        p.grad = Tensor(np.full(1500, grad), "float32")
        scaler.unscale([p]).update()
        optimizer.step().clear_grad()
    np.testing.assert_allclose(p.numpy(), -0.5, rtol=1e-6)
    assert scaler.scale_factor == 8


def test_the_scale_grows_and_backs_off():
    p, scaler, scales = Parameter([1.0]), GradScaler(8, 4, 0.5, growth_interval=2), []
    for slope in (1, math.inf, 1, 1, 1, 1):
        p.grad = None
        backward(scaler, [p], [slope])
        scales.append((scaler.scale_factor, p.grad.item()))
    assert scales == [(8, 1), (4, 0), (4, 1), (16, 1), (16, 1), (64, 1)]
    scaler.update(3)
    assert scaler.scale_factor == 3


def test_the_scale_stays_finite_and_above_zero():
    p = Parameter([1.0])
    for slope, end in ((0.0, 2.0**64), (math.nan, 2.0**-64)):
        scaler = GradScaler(1, 2.0**50, 2.0**-50, growth_interval=1)
        for _ in range(4):
            p.grad = None
            backward(scaler, [p], [slope])
        assert scaler.scale_factor == end


def test_a_fixed_scale_still_skips():
    p, scaler = Parameter([1.0]), GradScaler(growth_interval=0)
    backward(scaler, [p], [math.inf])
    optim.SGD([p], 1, weight_decay=1).step()
    assert (p.item(), scaler.scale_factor) == (1, 16)


@pytest.mark.parametrize("unscales", [(True, True), (False, True), (True, False), (False, False)])
@pytest.mark.parametrize(
    ("slopes", "after"), [((1, 2), -3), ((math.inf, 2), 1), ((1, math.nan), 1)]
)
def test_gradients_accumulate(unscales, slopes, after):
    p, scaler = Parameter([1.0]), GradScaler(growth_interval=1)
    for slope, unscale in zip(slopes, unscales, strict=True):
        backward(scaler, [p], [slope], unscale_grad=unscale)
    if not unscales[-1]:
        scaler.unscale([p]).update()
    optim.SGD([p], 1, weight_decay=1).step()
    assert p.item() == after


def test_found_inf_on_a_part_holds_for_the_whole_sum():
    a, b, scaler = Parameter([1.0]), Parameter([1.0]), GradScaler()
    backward(scaler, [b], [math.inf])
    backward(scaler, [a, b], [1, 1])
    optim.SGD([a, b], 1, weight_decay=1).step()
    assert (a.item(), b.item(), scaler.scale_factor) == (1, 1, 8)


def test_parameters_on_two_devices_share_found_inf(gpu):
    params, scaler = [Parameter(np.zeros(1500), device=x) for x in (gpu, "cpu")], GradScaler()
    for grads in ((1, math.inf), (8, 24)):
        for p, grad in zip(params, grads, strict=True):
            p.grad = Tensor(np.full(1500, grad), "float32", p.device)
        scaler.unscale(params).update()
        optim.Adam(params, lr=1, eps=1).step()
    assert [p.numpy()[-1] for p in params] == pytest.approx([-0.5, -0.75])


def test_two_networks_get_their_own_found_inf():
    a, b, scaler = Parameter([1.0]), Parameter([1.0]), GradScaler()
    backward(scaler, [a], [math.inf], update_scale=False)
    backward(scaler, [b], [1])
    optim.SGD([a, b], 1, weight_decay=1).step()
    assert (a.item(), b.item(), scaler.scale_factor) == (1, -1, 8)


@pytest.mark.parametrize("end", ["step", "clear_grad"])
def test_found_inf_does_not_outlast_its_step(end):
    optimizer = optim.SGD([p := Parameter([1.0])], 1)
    backward(GradScaler(), [p], [math.inf])
    getattr(optimizer, end)()
    p.grad = Tensor([1.0])
    optimizer.step()
    assert p.item() == 0


def test_a_loaded_scaler_goes_on():
    first, second = GradScaler(4, 8, 0.25, 2), GradScaler()
    backward(first, [Parameter([1.0])], [1])
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == first.state_dict()
    backward(second, [Parameter([1.0])], [1])
    assert second.scale_factor == 32


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="the scale must be from"):
        GradScaler(0)
    with pytest.raises(ValueError, match=r"got 2\.0, 2 and 2000"):
        GradScaler(backoff_factor=2)
    with pytest.raises(KeyError, match="not a GradScaler's state: it lacks scale_factor"):
        GradScaler().load_state_dict({})


def test_gradients_are_not_unscaled_twice():
    p, scaler = Parameter([1.0]), GradScaler()
    backward(scaler, [p], [3])
    with pytest.raises(RuntimeError, match="unscaled already"):
        scaler.unscale([p])
    assert p.grad.item() == 3


def test_an_exception_leaves_true_gradients():
    p, scaler = Parameter([1.0]), GradScaler()
    backward(scaler, [p], [3])
    with pytest.raises(RuntimeError, match="needs a recording"):
        scaler.backward(GradManager().attach(p), p)
    assert p.grad.item() == 3
