"""Trains a PyTorch model beside its conversion."""

import numpy as np
import torch

import tilegrad
from tilegrad import Tensor, optim
from tilegrad.autodiff import GradManager
from tilegrad.engine.nested import leaves

TOLERANCE = 1e-4  # of the largest value


def assert_close(found, expected, what="", least=0.0):
    expected = expected.detach().numpy()
    assert found.shape == expected.shape, what
    assert found.dtype.kind == expected.dtype.kind, what
    largest = max(np.abs(np.nan_to_num(expected.astype(float), posinf=0, neginf=0)).max(initial=0), least)
    np.testing.assert_allclose(np.asarray(found), expected, 0, TOLERANCE * largest, err_msg=what)


def assert_all_close(found, expected, what):
    """A tensor that is all rounding error, as a key's bias has for a gradient, goes by the rest."""
    assert found.keys() == expected.keys(), what
    floats = [x for x in expected.values() if x.is_floating_point() and x.numel()]
    least = 0.01 * max((x.abs().max().item() for x in floats), default=0)
    for key, x in expected.items():
        assert_close(found[key], x, f"{what} of {key}", least)


def tensors(result):
    return [y for y in leaves(result) if isinstance(y, Tensor | torch.Tensor)]


def check_outputs(model, original, *args, **kwargs):
    found, expected = tensors(model(*args, **kwargs)), tensors(original(*args, **kwargs))
    assert len(found) == len(expected) > 0
    for i, (y, exact) in enumerate(zip(found, expected, strict=True)):
        assert_close(y, exact, f"output {i}")
    return found, expected


def check_training(original, *args, steps=3, lr=0.01, **kwargs):
    """The outputs and the gradients of each step, and then the state. Returns the conversion."""
    model = tilegrad.from_torch(original, args, kwargs)
    gm, ours = GradManager().attach(model.parameters()), optim.SGD(model.parameters(), lr)
    theirs = torch.optim.SGD(original.parameters(), lr)
    for _ in range(steps):
        with gm:
            pairs = zip(*check_outputs(model, original, *args, **kwargs), strict=True)
            found, expected = zip(*(pair for pair in pairs if pair[1].requires_grad), strict=True)
            dys = [torch.randn_like(y).contiguous() / y.numel() for y in expected]
            gm.backward(list(found), [Tensor(dy) for dy in dys])
        torch.autograd.backward(expected, dys)
        grads = (
            {key: p.grad for key, p in x.named_parameters() if p.grad is not None}
            for x in (model, original)
        )
        assert_all_close(*grads, "the gradient")
        ours.step().clear_grad()
        theirs.step()
        theirs.zero_grad()
    assert_all_close(model.state_dict(), original.state_dict(), "the value")
    return model


def without_chance(model):
    """The two libraries draw other numbers, so no layer may drop anything."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and (name == "p" and "Pool" not in str(type(module)) or "drop" in name):
                setattr(module, name, 0.0)
    return model
