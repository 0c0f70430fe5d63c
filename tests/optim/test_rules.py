"""The built-in optimizers follow PyTorch's, which run in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilegrad
from tilegrad import Parameter, Tensor, optim

pytestmark = pytest.mark.usefixtures("checked_cpu")

RULES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adam", {"lr": 0.01}),
    ("Adam", {"lr": 0.01, "betas": (0.0, 0.5), "eps": 1e-3}),
    ("Adam", {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.1}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.5, "weight_decay": 0.001, "eps": 0.01}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.5, "eps": 0.01, "weight_decay": 0.1}),
    ("RMSprop", {"eps": 1e-3, "weight_decay": 0.1}),
    ("RMSprop", {"alpha": 0.5, "eps": 1e-3, "momentum": 0.5, "centered": True}),
]
# Around the size of a block, and with nothing or one number in them.
shapes = st.sampled_from([(), (0,), (1,), (5, 3), (1023,), (32, 32), (1025,), (3, 700)])


def follow(name, settings, shapes, steps, seed=0, skipped=0.0):
    rng = np.random.default_rng(seed)
    values = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    ours = [Parameter(x) for x in values]
    theirs = [torch.tensor(x, dtype=torch.float64) for x in values]
    optimizer = getattr(optim, name)(ours, **settings)
    head_start = 0
    if name == "Adagrad":  # our eps is under the root, which is where PyTorch's first sum is
        head_start = settings["eps"]
        settings = settings | {"eps": 0, "initial_accumulator_value": head_start}
    reference = getattr(torch.optim, name)(theirs, **settings)
    for _ in range(steps):
        for p, q in zip(ours, theirs, strict=True):
            if rng.random() >= skipped:
                grad = rng.normal(size=p.shape).astype(np.float32)
                p.grad, q.grad = Tensor(grad), torch.tensor(grad, dtype=torch.float64)
        optimizer.step().clear_grad()
        reference.step()
        reference.zero_grad()
        for group in (*optimizer.param_groups, *reference.param_groups):
            group["lr"] *= 0.9
    state = optimizer.state_dict()["state"]
    for i, (p, q) in enumerate(zip(ours, theirs, strict=True)):
        np.testing.assert_allclose(p.numpy(), q.numpy(), rtol=1e-5, atol=1e-6)
        for key, value in reference.state[q].items():
            own = state[i]["square_avg"] + head_start if key == "sum" else state[i][key]
            np.testing.assert_allclose(own, value.numpy(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "settings"), RULES)
@given(st.lists(shapes, min_size=1, max_size=4), st.integers(0, 1000))
@pytest.mark.filterwarnings("ignore:.*is never trained")
def test_steps_match_pytorch(name, settings, shapes, seed):
    follow(name, settings, shapes, 5, seed, skipped=0.2)


@pytest.mark.parametrize(("name", "settings"), RULES)
def test_a_whole_block_and_a_part_of_one(name, settings):
    follow(name, settings, [(1025,), (5, 3)], 3)


@pytest.mark.parametrize(("name", "settings"), [RULES[i] for i in (2, 6, 7, 9, 11)])
def test_steps_match_pytorch_on_a_gpu(gpu, name, settings):
    follow(name, settings, [(3, 700), (5,)], 3)


def test_adam_stays_with_pytorch_for_many_steps():
    follow("Adam", {"lr": 0.01}, [(7,)], 200)


def test_more_parameters_than_one_launch_takes():
    with tilegrad.profile() as profile:
        follow("SGD", {"lr": 0.1}, [(n * 40,) for n in range(66)], 1)
    assert [launch.kernel for launch in profile.launches].count("update") == 2


def test_a_gradient_may_lie_otherwise_than_its_weight():
    weight, grad = np.random.default_rng(0).normal(size=(2, 6, 5)).astype(np.float32)
    layouts = [
        (Parameter(Tensor(weight.T).T), Tensor(grad)),
        (Parameter(weight), Tensor(grad.T).T),
        (Parameter(weight), Tensor(np.r_[0, grad.ravel()])[1:].reshape(6, 5)),
    ]
    for p, g in layouts:
        optimizer = optim.SGD([p], lr=1, momentum=0.5)
        p.grad = g
        optimizer.step().step()
        np.testing.assert_allclose(p.numpy(), weight - 2.5 * grad, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.full)])
def test_half_precision_weights_have_float32_state(dtype):
    half, full = Parameter([1.0, 2.0], dtype), Parameter([1.0, 2.0])
    optimizer = optim.SGD([half, full], lr=0.5, momentum=0.5)
    half.grad, full.grad = Tensor([1.0, -1.0], dtype), Tensor([1.0, -1.0])
    optimizer.step().step()
    assert half.dtype == dtype
    assert half.tolist() == full.tolist() == [-0.25, 3.25]
    assert optimizer.state_dict()["state"][0]["momentum_buffer"].dtype == np.float32


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("SGD", {"lr": -1}, "lr must be 0 or more, got -1"),
        ("SGD", {"lr": float("nan")}, "lr must be 0 or more, got nan"),
        ("SGD", {"lr": 1e39}, "lr is past float32's limit of 3.4e"),
        ("SGD", {"lr": 1, "nesterov": True}, "needs a momentum"),
        ("Adam", {"lr": 1, "betas": (0.9, 1)}, "betas must be two numbers"),
        ("AdamW", {"lr": 1, "weight_decay": -1}, "AdamW: weight_decay must be 0 or more"),
        ("Adagrad", {"lr_decay": -1}, "lr_decay must be 0 or more"),
        ("Adadelta", {"rho": 2}, "rho must be from 0 to 1"),
    ],
)
def test_bad_settings_are_named(name, settings, message):
    with pytest.raises(ValueError, match=message):
        getattr(optim, name)([Parameter([1.0])], **settings)
