"""Autocast. Loss scaling is tested with the optimizers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import tilegrad.functional as F
from tilegrad import Parameter, Tensor, nn, random
from tilegrad.amp import autocast
from tilegrad.autodiff import GradManager, checkpoint


def product_dtype():
    x = F.ones((2, 2))
    return (x @ x).dtype


@pytest.mark.parametrize(
    ("f", "given", "result"),
    [
        (lambda x: x @ x, "float32", "float16"),
        (lambda x: F.linear(x, x.astype("float32"), x[0]), "float16", "float16"),
        (lambda x: F.conv2d(x.reshape(1, 1, 2, 2), F.ones((1, 1, 1, 1))), "float32", "float16"),
        (lambda x: F.cross_entropy(x, Tensor([0, 1])), "float16", "float32"),
        (lambda x: x**3, "float16", "float32"),
        (lambda x: F.square_loss(x * 300, x), "float16", "float32"),
        *((f, "float16", "float32") for f in (F.softmax, F.sum, F.prod, F.exp, F.log, F.rsqrt)),
        (F.relu, "float16", "float16"),
        (F.relu, "float32", "float32"),
        (F.sum, "int32", "int32"),
    ],
)
def test_each_op_runs_in_its_precision(f, given, result):
    values = [[1, 2], [3, 4]]
    with autocast():
        y = f(Tensor(values, given))
    assert y.dtype == result
    np.testing.assert_allclose(y.numpy(), f(Tensor(values, "float32")).numpy(), rtol=1e-6)


def test_regions_nest_and_end():
    outer = autocast()
    with outer:
        with autocast(low_prec_dtype="bfloat16"):
            assert product_dtype() == "bfloat16"
            with outer:
                assert product_dtype() == "float16"
        with pytest.raises(ZeroDivisionError), autocast(False):
            assert product_dtype() == "float32"
            raise ZeroDivisionError
        assert product_dtype() == "float16"
        with ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(product_dtype).result() == "float32"
    assert autocast()(product_dtype)() == "float16"
    assert product_dtype() == "float32"


@pytest.mark.parametrize("forward", [autocast, nullcontext])
def test_backward_uses_its_forwards_dtypes(forward):
    fine = 1 + 2.0**-15  # float16 takes it for 1
    for backward in (autocast, nullcontext):
        w = Parameter([[1.0]])
        with GradManager().attach(w) as gm:
            with forward():
                y = Tensor([[fine]]) @ w
            with backward():
                gm.backward(y)
        assert (w.grad.dtype, w.grad.item()) == ("float32", 1 if forward is autocast else fine)


def test_a_checkpoint_runs_again_in_its_own_precision():
    w, dtypes = Parameter([[2.0]]), []

    def f(x):
        dtypes.append((y := x @ w).dtype)
        return y

    with GradManager().attach(w) as gm:
        with autocast():
            y = checkpoint(f, Tensor([[3.0]]))
        gm.backward(y)
    assert (dtypes, w.grad.item()) == (["float16", "float16"], 3)


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "bits"), [("float16", 11), ("bfloat16", 8)])
def test_a_network_keeps_float32_weights_and_nearly_its_gradients(dtype, bits):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3)
    )
    x, labels, grads = random.normal(size=(8, 2, 4, 4)), random.randint(3, (8,)), []
    for enabled in (False, True):
        with GradManager().attach(model.parameters()) as gm, autocast(enabled, dtype):
            gm.backward(F.cross_entropy(model(x), labels))
        grads.append(np.concatenate([p.grad.numpy().ravel() for p in model.parameters()]))
        for p in model.parameters():
            assert p.dtype == p.grad.dtype == "float32"
            p.grad = None
    assert 0 < np.linalg.norm(grads[1] - grads[0]) < 4 * 2.0**-bits * np.linalg.norm(grads[0])
    assert {array.dtype.name for array in model.state_dict().values()} == {"float32"}


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="needs float dtypes, got int8"):
        autocast(low_prec_dtype="int8")
    for mistake in ("cuda", product_dtype):
        with pytest.raises(TypeError, match=r"write autocast\(\)"):
            autocast(mistake)
