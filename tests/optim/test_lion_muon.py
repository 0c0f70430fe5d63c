"""Lion and Muon follow their formulas, and PyTorch's Muon as far as its bfloat16 goes."""

import numpy as np
import pytest
import torch

from tilegrad import Parameter, Tensor, optim
from tilegrad.amp import GradScaler
from tilegrad.autodiff import GradManager
from tilegrad.jit import trace

pytestmark = pytest.mark.usefixtures("checked_cpu")

SHAPES = [(5, 7), (5, 7), (7, 5, 1, 1)]


def lion(p, g, m, lr):
    return p - lr * (np.sign(0.9 * m + 0.1 * g) + 0.1 * p), 0.99 * m + 0.01 * g


def muon(p, g, m, lr):
    """The iteration acts on the singular values alone."""
    m = 0.95 * m + 0.05 * g
    u, s, v = np.linalg.svd((0.95 * m + 0.05 * g).reshape(len(p), -1), full_matrices=False)
    s /= np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    scale = max(1, len(u) / v.shape[1]) ** 0.5
    return p - lr * (scale * (u * s @ v).reshape(p.shape) + 0.1 * p), m


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(("kind", "rule"), [(optim.Lion, lion), (optim.Muon, muon)])
def test_steps_follow_the_formula(kind, rule, static):
    rng = np.random.default_rng(0)
    exact = [(rng.normal(size=shape), 0.0) for shape in SHAPES]
    ours = [Parameter(p) for p, _ in exact]
    optimizer = kind(ours, lr=0.1, weight_decay=0.1)

    def step(grads):
        for p, g in zip(ours, grads, strict=True):
            p.grad = g
        optimizer.step().clear_grad()

    step = trace(step, static=True) if static else step
    for lr in (0.1, 0.1, 0.05, 0.02):
        optimizer.param_groups[0]["lr"] = lr
        grads = [rng.normal(size=shape) for shape in SHAPES]
        step([*map(Tensor, grads)])
        exact = [rule(p, g, m, lr) for (p, m), g in zip(exact, grads, strict=True)]
    for p, (expected, _) in zip(ours, exact, strict=True):
        np.testing.assert_allclose(p.numpy(), expected, atol=1e-5)


def test_muon_is_pytorchs():
    settings = {"lr": 0.1, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}
    ours, theirs = Parameter(np.ones((5, 7))), torch.ones(5, 7)
    optimizers = optim.Muon([ours], **settings), torch.optim.Muon([theirs], **settings)
    for grad in np.random.default_rng(0).normal(size=(2, 5, 7)).astype(np.float32):
        ours.grad, theirs.grad = Tensor(grad), torch.tensor(grad)
        for optimizer in optimizers:
            optimizer.step()
    np.testing.assert_allclose(ours.numpy(), theirs, atol=3e-3)  # the steps are near 0.05


@pytest.mark.parametrize("kind", [optim.Lion, optim.Muon, optim.RMSprop])
def test_a_step_that_the_scaler_skips_changes_nothing(kind):
    p = Parameter(np.ones((5, 7)))
    optimizer, scaler = kind([p]), GradScaler()
    before, gm = optimizer.state_dict(), GradManager().attach([p])
    with gm:
        scaler.backward(gm, (p * np.inf).sum())
    optimizer.step()
    assert (p.numpy() == 1).all()
    np.testing.assert_equal(optimizer.state_dict(), before)


def test_muon_refuses_a_vector():
    with pytest.raises(ValueError, match=r"shape \(1,\): give it to AdamW"):
        optim.Muon([Parameter([1.0])])
