"""Schedules follow PyTorch's."""

import numpy as np
import pytest
import torch

from tilegrad import Parameter, Tensor, optim

STEPS = 20
SCHEDULES = [
    ("MultiStepLR", {"milestones": [9, 3, 9], "gamma": 0.5}),
    ("LambdaLR", {"lr_lambda": lambda step: 1 / (1 + step)}),
    ("LambdaLR", {"lr_lambda": [lambda step: 0.9**step, lambda step: step]}),
    ("CosineAnnealingLR", {"T_max": 12, "eta_min": 0.01}),
    ("OneCycleLR", {"max_lr": [1, 2], "total_steps": STEPS}),
    ("OneCycleLR", {"max_lr": 1, "epochs": 4, "steps_per_epoch": 5, "anneal_strategy": "linear"}),
    ("OneCycleLR", {"max_lr": 1, "total_steps": STEPS, "three_phase": True, "pct_start": 0.33}),
    ("OneCycleLR", {"max_lr": 1, "total_steps": STEPS, "cycle_momentum": False, "pct_start": 0.0}),
]


def two_groups(kind, parameter=Parameter):
    return kind([{"params": [parameter([1.0])]}, {"params": [parameter([1.0])], "lr": 0.3}], 0.1)


def numbers(optimizer):
    return [[g["lr"], *g.get("betas", [g.get("momentum")])] for g in optimizer.param_groups]


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@pytest.mark.parametrize(("name", "settings"), SCHEDULES)
def test_schedules_match_pytorch(kind, name, settings):
    ours = two_groups(getattr(optim, kind))
    theirs = two_groups(getattr(torch.optim, kind), torch.tensor)
    schedule = getattr(optim, name)(ours, **settings)
    reference = getattr(torch.optim.lr_scheduler, name)(theirs, **settings)
    for _ in range(STEPS):
        np.testing.assert_allclose(numbers(ours), numbers(theirs), rtol=1e-9)
        theirs.step()
        schedule.step()
        reference.step()


@pytest.mark.parametrize(("name", "settings"), SCHEDULES)
def test_a_loaded_schedule_goes_on(name, settings):
    first, second = (getattr(optim, name)(two_groups(optim.Adam), **settings) for _ in range(2))
    first.step(7)
    second.load_state_dict(first.state_dict())
    for _ in range(STEPS):
        assert numbers(second.optimizer) == numbers(first.optimizer)
        assert min(second.get_lr()) > 0
        first.step()
        second.step()


def test_the_optimizer_steps_by_the_schedule():
    p = Parameter([0.0])
    schedule = optim.MultiStepLR(optim.SGD([p], 1), [1, 2], 0.5)
    p.grad = Tensor([1.0])
    for _ in range(3):
        schedule.optimizer.step()
        schedule.step()
    assert p.item() == -1.75


def test_a_later_group_joins_the_schedule():
    schedule = optim.MultiStepLR(optim.SGD([Parameter([1.0])], 1), [1], 0.5)
    schedule.optimizer.add_param_group({"params": [Parameter([1.0])], "lr": 4})
    schedule.step()
    assert [group["lr"] for group in schedule.optimizer.param_groups] == [0.5, 2]


def test_a_schedule_starts_late_from_a_loaded_optimizer():
    first, fresh = optim.MultiStepLR(two_groups(optim.SGD), [2, 4], 0.5), two_groups(optim.SGD)
    first.step(3)
    with pytest.raises(KeyError, match="initial_lr"):
        optim.MultiStepLR(fresh, [2, 4], 0.5, current_epoch=3)
    fresh.load_state_dict(first.optimizer.state_dict())
    assert optim.MultiStepLR(fresh, [2, 4], 0.5, current_epoch=3).get_lr() == [0.025, 0.075]


def test_bad_arguments_are_named():
    optimizer = two_groups(optim.Adagrad)
    with pytest.raises(TypeError, match="needs an Optimizer, got list"):
        optim.MultiStepLR([], [1])
    with pytest.raises(ValueError, match="T_max must be above 0"):
        optim.CosineAnnealingLR(optimizer, 0)
    with pytest.raises(ValueError, match="needs total_steps"):
        optim.OneCycleLR(optimizer, 1, epochs=3)
    with pytest.raises(ValueError, match="Adagrad has no momentum"):
        optim.OneCycleLR(optimizer, 1, 10)
    with pytest.raises(ValueError, match="lr_lambda has 1 items for 2 groups"):
        optim.LambdaLR(optimizer, [abs])
    other = optim.CosineAnnealingLR(optimizer, 5).state_dict()
    with pytest.raises(KeyError, match="MultiStepLR has no T_max"):
        optim.MultiStepLR(optimizer, [1]).load_state_dict(other)
