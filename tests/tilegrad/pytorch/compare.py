"""Trains a PyTorch model beside its conversion."""

import numpy as np
import torch
from torch import nn

import tilegrad
from tilegrad import Tensor, optim
from tilegrad.autodiff import GradManager
from tilegrad.engine.nested import leaves

TOLERANCE = 1e-4  # of the largest value


def assert_close(found, expected, what="", least=0.0):
    expected = expected.detach().numpy()
    assert found.shape == expected.shape, what
    assert np.asarray(found).dtype.kind == expected.dtype.kind, what
    largest = max(
        np.abs(np.nan_to_num(expected.astype(float), posinf=0, neginf=0)).max(initial=0), least
    )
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


def settle_kinks(model, original):
    """Has PyTorch take our side of a kink where only rounding decides. Returns the hooks' handles.

    Of a million activations, one is that near 0, and its slope changes the gradients by far more
    than the tolerance. PyTorch's own float32 and float64 differ in the same way.
    """
    ours, kinks = [], torch.tensor([-3.0, 0.0, 3.0])

    def settle(module, inputs):
        (x,), found = inputs, torch.from_numpy(ours.pop(0))
        assert_close(found, x, "the input of an activation")
        sides = [(y[..., None] - kinks).sign() for y in (x, found)]
        moves = (sides[0] != sides[1]).any(-1) | isinstance(module, nn.MaxPool2d)
        return torch.where(moves, x - x.detach() + found, x)

    handles, twins = [], dict(model.named_modules())
    for key, module in original.named_modules():
        if isinstance(module, nn.ReLU | nn.Hardswish | nn.Hardsigmoid | nn.MaxPool2d):
            note = twins[key].register_forward_pre_hook(lambda _, xs: ours.append(xs[0].numpy()))
            handles += [note, module.register_forward_pre_hook(settle)]
    return handles


def check_training(original, *args, steps=3, lr=0.01, **kwargs):
    """The outputs and the gradients of each step, and then the state. Returns the conversion."""
    model = tilegrad.from_torch(original, args, kwargs)
    gm, ours = GradManager().attach(model.parameters()), optim.SGD(model.parameters(), lr)
    theirs = torch.optim.SGD(original.parameters(), lr)
    handles = settle_kinks(model, original)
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
    for handle in handles:
        handle.remove()
    assert_all_close(model.state_dict(), original.state_dict(), "the value")
    return model


def without_chance(model):
    """The two libraries draw other numbers, so no layer may drop anything."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "drop" in name or (name == "p" and "Pool" not in type(module).__name__)
            if is_rate and isinstance(value, float):
                setattr(module, name, 0.0)
    return model
