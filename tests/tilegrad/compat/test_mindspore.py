import importlib

import numpy as np
import pytest
import torch

from tests.engine.autodiff.values import X, assert_close, every, vector
from tilegrad import Tensor

IMAGES = np.random.default_rng(0).normal(size=(2, 4, 5, 5)).astype(np.float32)
GRID = np.arange(9, dtype=np.float32).reshape(3, 3)


@pytest.fixture
def ms():
    return importlib.import_module("mindspore")


@pytest.fixture
def affine(ms):
    class Affine(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.w, self.b = ms.Parameter(vector(), name="w"), ms.Parameter(vector())
            self.fixed = ms.Parameter(vector(), requires_grad=False)

        def construct(self, x, flag=None):
            return ms.ops.Mul()(x, self.w) + self.b * 3.0

    return Affine()


def test_a_cell_starts_in_evaluation_mode_and_calls_no_mixin(ms):
    class Mixin:
        def __init__(self):
            pytest.fail("a mixin is its subclass's to initialise")

    class Net(ms.nn.Cell, Mixin):
        pass

    net = ms.nn.SequentialCell([Net(), ms.nn.ReLU()])
    assert not any(cell.training for cell in net.modules())
    assert all(cell.training for cell in net.set_grad().set_train().modules())
    with pytest.raises(NotImplementedError, match="Net does not define construct"):
        net(vector())


def test_grad_operation(ms, affine):
    GradOperation, weights = ms.ops.GradOperation, ms.ParameterTuple(affine.trainable_params())
    assert_close(GradOperation()(affine)(vector()), X)
    dx, dflag = GradOperation(True, sens_param=True)(affine)(vector(), Tensor(1), vector())
    assert_close(dx, X * X)
    assert dflag.dtype == ms.int32 and dflag.asnumpy() == 0
    (dx,), (dw, db) = GradOperation(True, True)(affine, weights)(vector() * 2.0)
    assert_close(dw, 2 * X)
    assert_close(db, every(3))
    assert affine.w.grad is None
    assert_close(GradOperation()(GradOperation()(ms.ops.sin))(vector()), -np.sin(X))


def test_a_hook_gets_the_outputs_gradients_first(ms, affine):
    seen = []

    def hook(cell_id, of_outputs, of_inputs):
        seen.append(cell_id)
        return of_outputs[0] + of_inputs[0] * 10.0

    affine.register_backward_hook(hook)
    assert_close(ms.grad(affine)(vector()), 1 + 10 * X)
    assert seen == [f"Affine({id(affine)})"]


@pytest.mark.parametrize(
    ("name", "settings", "change"),
    [("SGD", (0.5,), X), ("Momentum", (0.5, 0.9), X), ("Adam", (0.5,), 0.5 * np.sign(X))],
)
def test_a_training_step(ms, affine, name, settings, change):
    optimizer = getattr(ms.nn, name)(affine.trainable_params(), *settings)
    step = ms.value_and_grad(lambda x: (affine(x).sum(), x), None, optimizer.parameters, True)
    (loss, _), grads = step(vector() * 2.0)
    optimizer(grads)
    assert_close(loss, (2 * X * X + 3 * X).sum())
    assert_close(affine.w, X - change)
    with pytest.raises(ValueError, match="needs 2 gradients, got 1"):
        optimizer(grads[:1])


@pytest.mark.parametrize(
    ("settings", "sides"),
    [
        ({"kernel_size": 3}, (1, 1, 1, 1)),
        ({"kernel_size": (2, 4)}, (1, 2, 0, 1)),
        ({"kernel_size": 2, "stride": 2}, (0, 1, 0, 1)),
        ({"kernel_size": 3, "pad_mode": "valid"}, (0, 0, 0, 0)),
        ({"kernel_size": 3, "pad_mode": "pad", "padding": (0, 1, 2, 2)}, (2, 2, 0, 1)),
    ],
)
def test_convolution_pads_the_bottom_and_right_more(ms, settings, sides):
    conv = ms.nn.Conv2d(4, 4, **settings)
    padded = torch.nn.functional.pad(torch.tensor(IMAGES), sides)
    expected = torch.conv2d(padded, torch.tensor(conv.weight.asnumpy()), None, conv.stride)
    assert conv.bias is None
    assert_close(conv(Tensor(IMAGES)), expected.numpy())


def test_pooling_leaves_its_padding_out(ms):
    padded = np.pad(IMAGES, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    windows = padded.reshape(2, 4, 3, 2, 3, 2)
    assert_close(ms.nn.MaxPool2d(2, 2, "same")(Tensor(IMAGES)), np.nanmax(windows, (3, 5)))
    assert_close(ms.nn.AvgPool2d(2, 2, "same")(Tensor(IMAGES)), np.nanmean(windows, (3, 5)))


def test_dense_batch_norm_and_losses(ms):
    dense = ms.nn.Dense(3, 3, Tensor(GRID - 4), "ones", activation="relu")
    assert_close(dense(Tensor(GRID)), np.maximum(GRID @ (GRID - 4).T + 1, 0))
    norm = ms.nn.BatchNorm1d(3)
    assert [id(p) for p in norm.trainable_params()] == [id(norm.gamma), id(norm.beta)]
    norm.set_train()(Tensor(GRID))
    assert_close(norm.moving_mean, 0.1 * GRID.mean(0))
    losses = ms.nn.SoftmaxCrossEntropyWithLogits(sparse=True)(Tensor(GRID), Tensor([0, 1, 2]))
    assert_close(losses, np.log(np.exp(GRID).sum(1)) - GRID.diagonal())
    assert_close(ms.nn.MSELoss("sum")(vector(), vector() * 2.0), X @ X)
    with pytest.raises(NotImplementedError, match=r"'orthogonal' is not supported .* normal"):
        ms.nn.Dense(3, 3, "orthogonal")


def test_ops_are_made_and_then_called(ms):
    import mindspore.ops.operations as P

    x = ms.Tensor(GRID, ms.float32)
    assert_close(P.ReduceSum()(x), GRID.sum())
    assert_close(P.ReduceMean(keep_dims=True)(x, 0), GRID.mean(0, keepdims=True))
    assert_close(P.MatMul(transpose_b=True)(x, x), GRID @ GRID.T)
    assert_close(P.Squeeze()(P.ExpandDims()(x, 0)), GRID)


def test_any_device_target_means_the_default_device(ms):
    before = vector().device
    ms.context.set_context(mode=ms.context.PYNATIVE_MODE, device_target="Ascend")
    assert ms.get_context("device_target") == "Ascend" and vector().device is before


def test_a_list_of_inputs_gets_a_list_of_gradients(ms):
    x = vector()
    grads = ms.grad(lambda xs: xs[0] * xs[1] * 2 + xs[0])([x, x])
    assert_close(grads[0], 2 * X + 1)
    assert_close(grads[1], 2 * X)


def test_a_step_cell_trains_at_the_rate_that_is_set(ms):
    net = ms.nn.SequentialCell()
    net.append(ms.nn.Dense(1, 1, weight_init="ones", has_bias=False))
    optimizer = ms.nn.SGD(net.trainable_params(), 0.1)
    optimizer.learning_rate = 0.25
    step = ms.nn.TrainOneStepCell(ms.nn.WithLossCell(net, ms.nn.MSELoss()), optimizer).set_train()
    assert [step(Tensor([[1.0]]), Tensor([[3.0]])).item() for _ in range(3)] == [4, 1, 0.25]
    assert net[0].training and isinstance(net[:1], ms.nn.Cell)


def test_one_hot_labels_may_be_integers(ms):
    loss = ms.nn.SoftmaxCrossEntropyWithLogits()(Tensor([[0.0, 0.0]]), Tensor([[0, 1]]))
    assert_close(loss, [np.log(2)])


def test_an_empty_list_of_axes_means_all(ms):
    assert ms.ops.ReduceSum()(vector(), []).item() == pytest.approx(X.sum())
