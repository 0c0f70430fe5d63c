"""`detect_anomaly` and `summary`."""

import math

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tilegrad
import tilegrad.functional as F
from tilegrad import Tensor, nn, optim
from tilegrad.autodiff import GradManager, no_grad
from tilegrad.jit import trace

MODES = {"eager": lambda f: f, "traced": trace, "static": trace(static=True)}


class Root(nn.Module):
    def forward(self, x):
        return F.sqrt(x)


LINE = rf"test_debug.py:{Root.forward.__code__.co_firstlineno + 1}: return F.sqrt\(x\)"


def training(wrap):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Sequential(Root()))
    model[0].weight.set_value(np.eye(2) + 1)
    gm, optimizer = GradManager().attach(model.parameters()), optim.SGD(model.parameters(), 1e-3)

    @wrap
    def step(x):
        with gm:
            loss = model(x).sum()
            gm.backward(loss)
        optimizer.step().clear_grad()
        return loss

    return step, model


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1.0, r"sqrt gave 2 NaN in the shape \(1, 2\)"),
        (0.0, "gradient of sqrt for its input 0 has 2 inf .*"),
    ],
)
def test_it_names_the_op_its_module_and_the_line(mode, value, message):
    step, model = training(MODES[mode])
    for _ in range(3):
        step(Tensor([[1.0, 1.0]]))
    expected = rf"{message}\n  in 1.0 \(Root\)\n  at .*{LINE}"
    with pytest.raises(FloatingPointError, match=expected), tilegrad.detect_anomaly():
        step(Tensor([[value, value]]))
    assert math.isfinite(step(Tensor([[1.0, 1.0]])).item())
    assert np.isfinite(model[0].weight.numpy()).all()


@pytest.mark.parametrize("mode", MODES)
def test_it_works_inside_a_traced_function_and_under_no_grad(mode):
    @MODES[mode]
    def f(x):
        with tilegrad.detect_anomaly(), no_grad():
            return F.log(x * 2.0)

    assert [f(Tensor([0.5])).item() for _ in range(2)] == [0, 0]
    with pytest.raises(FloatingPointError, match="log gave 1 -inf"):
        f(Tensor([0.0]))


def test_it_changes_no_result():
    (plain, _), (watched, _), x = training(trace), training(trace), Tensor([[1.0, 2.0]])
    with tilegrad.detect_anomaly():
        found = [watched(x).item() for _ in range(3)]
    assert found == [plain(x).item() for _ in range(3)]


def test_a_mask_may_hold_infinities_but_data_and_weights_may_not():
    x, weight = Tensor([[1.0, 2.0]]), tilegrad.Parameter([1.0])
    with tilegrad.detect_anomaly():
        assert F.softmax(F.where(x > 1, -math.inf, x) + x).tolist() == [[1, 0]]
        with pytest.raises(FloatingPointError, match="its input 1 already had 1 inf"):
            x * Tensor([[math.inf, 1.0]])
        weight.grad = Tensor([3e38])
        with pytest.raises(FloatingPointError, match="Update gave 1 -inf"):
            optim.SGD([weight], 10.0).step()


def test_it_names_the_line_of_a_model_from_pytorch():
    class Log(torch.nn.Module):
        def forward(self, x):
            return x.log()

    model = tilegrad.from_torch(torch.nn.Sequential(torch.nn.ReLU(), Log()), torch.ones(1))
    expected = r"in 1 \(Log\)\n  at .*: return x.log\(\)\n  at .*: model\(torch.zeros\(1\)\)"
    with pytest.raises(FloatingPointError, match=expected), tilegrad.detect_anomaly():
        model(torch.zeros(1))


def test_a_summary_lists_shapes_parameters_and_flops_and_changes_nothing():
    model = tilegrad.models.cnn()
    model[2][3].bias.requires_grad = False
    before = model.state_dict()
    summary = tilegrad.summary(model, np.ones((4, 1, 28, 28), np.float32))
    layers = {x.name: (x.kind, x.shapes, x.parameters, x.flops) for x in summary.layers}
    assert layers["1.0"] == ("Conv2d", [(4, 64, 14, 14)], 18432, 2 * 18432 * 4 * 14 * 14)
    assert layers["2.3"] == ("Linear", [(4, 10)], 1290, 2 * 1280 * 4)
    assert summary.flops == sum(layers[name][3] for name in "012")
    assert summary.parameters == summary.trainable + 10 == sum(p.size for p in model.parameters())
    assert "    2.3 (Linear)" in str(summary)
    np.testing.assert_equal(model.state_dict(), before)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: torch.nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), (3, 7, 32)),
        (lambda: torch.nn.ConvTranspose2d(3, 5, 3, 2), (2, 3, 5, 7)),
    ],
)
def test_flops_are_those_that_pytorch_counts(make, shape):
    original, x = make(), torch.randn(shape)
    with FlopCounterMode(display=False) as counter:
        original(x)
    assert tilegrad.summary(tilegrad.from_torch(original, x), x).flops == counter.get_total_flops()
