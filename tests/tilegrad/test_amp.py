"""Autocast. Loss scaling is tested with the optimizers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import triton
import triton.language as tl

import tilegrad.functional as F
from tilegrad import Out, Parameter, Tensor, launch, nn, random
from tilegrad.amp import autocast
from tilegrad.autodiff import GradManager, checkpoint, grad
from tilegrad.jit import load_graph, trace

from ..engine.jit.modes import bits, kernels_of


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


@triton.jit
def softplus(x, bits):
    tl.store(bits, x.dtype.element_ty.primitive_bitwidth)


def test_a_users_kernel_is_not_taken_for_an_op_of_its_name():
    with autocast():
        assert launch(softplus, 1, F.ones(1, "float16"), Out((), "int32"))[0].item() == 16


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
@pytest.mark.parametrize(("dtype", "digits"), [("float16", 11), ("bfloat16", 8)])
def test_a_network_keeps_float32_weights_and_nearly_its_gradients(dtype, digits):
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
    assert 0 < np.linalg.norm(grads[1] - grads[0]) < 4 * 2.0**-digits * np.linalg.norm(grads[0])
    assert {array.dtype.name for array in model.state_dict().values()} == {"float32"}


PRODUCTS = {
    "linear": (F.linear, [(3, 5, 24), (7, 24), (7,)]),
    "split linear": (F.linear, [(1100, 5), (7, 5), (7,)]),
    "matmul": (F.matmul, [(2, 5, 9), (2, 9, 3)]),
    "conv2d": (F.conv2d, [(2, 3, 6, 5), (4, 3, 3, 3), (4,)]),
    "transposed": (F.conv_transpose2d, [(2, 3, 6, 5), (3, 4, 3, 3)]),
    "depthwise": (lambda x, w: F.conv2d(x, w, groups=4), [(2, 4, 6, 5), (4, 1, 3, 3)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_has_the_bits_of_one_between_casts_and_launches_none(name):
    f, shapes = PRODUCTS[name]
    xs = [random.normal(size=shape) for shape in shapes]

    def both_ways(f):
        with GradManager().attach(xs) as gm:
            y = f(*xs)
            return y, gm.grad(y, xs, y.detach())

    converting = autocast(low_prec_dtype="bfloat16")(f)
    expected = both_ways(lambda *xs: f(*(x.astype("bfloat16") for x in xs)))
    assert bits(both_ways(converting)) == bits(expected)
    assert "pointwise" not in kernels_of(both_ways, converting)


def test_a_trace_gives_a_cast_gradient_to_the_products_that_read_it():
    def gradients(x, w):
        with GradManager().attach([x, w]) as gm, autocast():
            return gm.grad(x + x @ w, [x, w], x.detach())

    xs = [random.normal(size=(8, 8)) for _ in range(2)]
    assert bits(trace(gradients)(*xs)) == bits(gradients(*xs))
    assert kernels_of(trace(gradients), *xs) == ["matmul", "matmul"]


def test_a_second_derivative_is_in_the_weights_dtype():
    with autocast():
        curvature = grad(grad(lambda w: (w.reshape(1, 1) @ w.reshape(1, 1)).sum()))(Tensor(3.0))
    assert (curvature.dtype, curvature.item()) == ("float32", 2)


def test_a_graph_saved_under_autocast_keeps_its_bits(tmp_path):
    f, x = trace(autocast()(nn.Linear(8, 8)), capture_as_const=True), random.normal(size=(8, 8))
    expected = f(x)
    for folded in (False, True):
        f.dump(tmp_path / "graph", optimize_for_inference=folded)
        assert bits(load_graph(tmp_path / "graph")(x)) == bits(expected)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="needs float dtypes, got int8"):
        autocast(low_prec_dtype="int8")
    for mistake in ("cuda", product_dtype):
        with pytest.raises(TypeError, match=r"write autocast\(\)"):
            autocast(mistake)
