"""Groups, state, and optimizers of one's own."""

import copy
from functools import partial

import numpy as np
import pytest

from tilegrad import Parameter, Tensor, optim
from tilegrad.autodiff import GradManager


class Momentum(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def _create_state(self, group):
        for p in group["params"]:
            self._add_state(p, "velocity")

    def _updates(self, group):
        for p in group["params"]:
            if p.grad is not None:
                velocity = self._state[p]["velocity"]
                velocity *= 0.5
                velocity += p.grad
                p -= group["lr"] * velocity


class LazyMomentum(Momentum):
    """Makes its state on first use, as PyTorch's optimizers do."""

    def _create_state(self, group):
        pass

    def _updates(self, group):
        if not self._state:
            super()._create_state(group)
        super()._updates(group)


KINDS = [partial(optim.SGD, momentum=0.5), optim.Adam, Momentum, LazyMomentum]


def step(optimizer, grad=1.0):
    for group in optimizer.param_groups:
        for p in group["params"]:
            p.grad = Tensor(np.full(p.shape, grad))
    optimizer.step().clear_grad()


def test_groups_have_their_own_settings():
    a, b, c = (Parameter([1.0]) for _ in range(3))
    optimizer = optim.SGD([{"params": [a]}, {"params": b, "lr": 0.25}], lr=0.5)
    optimizer.add_param_group({"params": [c], "weight_decay": 1.0})
    step(optimizer)
    assert [p.item() for p in (a, b, c)] == [0.5, 0.75, 0.0]
    optimizer.param_groups[1]["lr"] = 1
    step(optimizer)
    assert [p.item() for p in (a, b, c)] == [0.0, -0.25, -0.5]


def test_momentum_can_be_turned_on_later():
    p = Parameter([0.0])
    optimizer = optim.SGD([p], lr=1)
    step(optimizer)
    optimizer.param_groups[0]["momentum"] = 0.5
    step(optimizer)
    step(optimizer)
    assert p.item() == -3.5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:.*is never trained")
def test_frozen_and_unreached_parameters_stay(kind):
    frozen, unreached, trained = params = [Parameter([1.0]) for _ in range(3)]
    optimizer = kind(params, lr=0.5)
    frozen.requires_grad = False
    frozen.grad = trained.grad = Tensor([1.0])
    optimizer.step()
    assert [frozen.item(), unreached.item(), frozen.grad.item()] == [1, 1, 1]
    assert trained.item() == pytest.approx(0.5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_leaves_earlier_values_and_recordings_alone(kind):
    p = Parameter([3.0])
    before, optimizer = p.detach(), kind([p], lr=1)
    with GradManager().attach(p) as gm:
        y = p * p
        step(optimizer)
        gm.backward(y)
    assert (before.item(), p.grad.item()) == (3, 6)
    assert p.item() == pytest.approx(2)


@pytest.mark.parametrize("kind", KINDS)
def test_loaded_and_copied_optimizers_go_on_with_the_same_bits(kind):
    first = kind([Parameter([1.0, 2.0])], lr=0.1)
    step(first)
    loaded = kind([Parameter(first.param_groups[0]["params"][0])], lr=7)
    loaded.load_state_dict(first.state_dict())
    results = []
    for optimizer in (first, loaded, copy.deepcopy(first)):
        step(optimizer, -0.3)
        results.append(optimizer.param_groups[0]["params"][0].tolist())
    assert results[0] == results[1] == results[2]


def test_loading_brings_state_that_the_saved_settings_need():
    saved, fresh = optim.SGD([Parameter([0.0])], 1, 0.5), optim.SGD([p := Parameter([0.0])], 1)
    step(saved)
    fresh.load_state_dict(saved.state_dict())
    step(fresh)
    assert p.item() == -1.5


def test_state_loads_from_megengines_shapes():
    optimizer = optim.Adam([Parameter(np.zeros(4))], lr=1)
    state = optimizer.state_dict()
    ones = np.ones((1, 4, 1, 1), np.float32)
    state["state"][0] = {"exp_avg": ones, "exp_avg_sq": ones, "step": np.float32([3])}
    optimizer.load_state_dict(state)
    loaded = optimizer.state_dict()["state"][0]
    assert (loaded["exp_avg"].tolist(), loaded["step"].tolist()) == ([1, 1, 1, 1], 3)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s["state"][1].update(exp_avg=np.ones(3)), "exp_avg of parameter 1 needs"),
        (lambda s: s["state"][1].pop("step"), "parameter 1 needs"),
        (lambda s: s["param_groups"][0]["params"].pop(), r"hold \[2\] parameters"),
        (lambda s: s["param_groups"][0].update(lr=-1), "lr must be 0 or more"),
        (lambda s: s["param_groups"][0].pop("betas"), "not Adam's state: it lacks betas"),
        (lambda s: s["param_groups"][0].update(maximize=True), "cannot follow maximize=True"),
        (lambda s: s["state"].update({"0": s["state"].pop(0)}), "state of '0' is no listed"),
        (lambda s: s.pop("param_groups"), "not an optimizer's state"),
    ],
)
def test_a_failed_load_changes_nothing(spoil, message):
    optimizer = optim.Adam([Parameter([1.0]), Parameter([1.0, 2.0])], lr=1)
    state = optimizer.state_dict()
    step(optimizer)
    optimizer.param_groups[0]["lr"] = 2
    before = optimizer.state_dict()
    spoil(state)
    with pytest.raises((KeyError, ValueError), match=message):
        optimizer.load_state_dict(state)
    np.testing.assert_equal(optimizer.state_dict(), before)


def test_bad_parameters_are_named():
    p = Parameter([1.0])
    with pytest.raises(ValueError, match="no parameters"):
        optim.SGD([], 1)
    with pytest.raises(TypeError, match="only optimize Parameters, got Tensor"):
        optim.SGD([Tensor([1.0])], 1)
    with pytest.raises(TypeError, match="only optimize floats, got int32"):
        optim.SGD([Parameter([1])], 1)
    with pytest.raises(ValueError, match="listed twice"):
        optim.SGD([{"params": [p]}, {"params": [p]}], 1)
    with pytest.raises(TypeError, match="a set has no order"):
        optim.SGD({p}, 1)
    with pytest.raises(TypeError, match=r"needs parameters.* got builtin_function"):
        optim.SGD([p].copy, 1)
    with pytest.raises(TypeError, match="lr must be a number, got '1e-3'"):
        optim.SGD([p], "1e-3")
    p.grad = Tensor([1.0, 2.0])
    with pytest.raises(ValueError, match=r"shape \(1,\) has a gradient of shape \(2,\)"):
        optim.SGD([p], 1).step()


@pytest.mark.parametrize("kind", [*KINDS[:3], optim.Muon])
def test_a_rate_may_be_a_tensor(kind, no_reads):
    plain, on_device = (Parameter([[1.0, 2.0]]) for _ in range(2))
    by_number, by_tensor = kind([plain], 0.5), kind([on_device], lr := Tensor(0.5))
    saved = by_tensor.state_dict()
    for value in (0.25, 0.125):
        by_number.param_groups[0]["lr"] = value
        lr.set_value(value)
        with no_reads():
            step(by_number), step(by_tensor)
    assert plain.tolist() == on_device.tolist() != [[1, 2]]
    by_tensor.load_state_dict(saved)
    assert by_tensor.param_groups[0]["lr"] is lr and lr.item() == 0.5
    step(by_tensor)
    before, by_tensor.param_groups[0]["lr"] = on_device.tolist(), 0.0
    step(by_tensor)
    assert on_device.tolist() == before


def test_a_rate_of_several_numbers_is_refused():
    with pytest.raises(ValueError, match=r"lr must be one number, got \(2,\)"):
        optim.SGD([Parameter(1.0)], Tensor([0.1, 0.2]))
