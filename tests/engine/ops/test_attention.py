"""What the table's rows cannot say of attention: memory, dropout, launches and real chips."""

import gc

import numpy as np
import pytest
import torch

import tilegrad
import tilegrad.functional as F
from tests.devices import Planning, default_device
from tests.kernels.compare import derivative, our_gradients, torch_gradients
from tests.kernels.table.sequence import attention as reference
from tilegrad import Tensor, nn, random
from tilegrad.autodiff import GradManager
from tilegrad.engine.device.compiler import Specialization
from tilegrad.engine.device.report import report
from tilegrad.testing import checked

attention = F.scaled_dot_product_attention


def gradients(qkv, dout, **options):
    qkv = [x.detach() for x in qkv]
    with GradManager().attach(qkv) as gm:
        out = attention(*qkv, **options)
        gm.backward(out, dout)
    return [out, *(x.grad for x in qkv)]


def peak_bytes(length):
    *qkv, dout = (random.normal(size=(length, 32)) for _ in range(4))
    gc.collect()  # or earlier tests' tensors may go while this measures
    tilegrad.reset_max_memory_stats()
    before = tilegrad.get_allocated_memory()
    gradients(qkv, dout, is_causal=True)
    return tilegrad.get_max_allocated_memory() - before


def test_memory_is_linear_in_the_length():
    short, long = peak_bytes(512), peak_bytes(5120)
    assert 4 * 512 * 32 * 4 <= short < 512 * 512 * 4  # the results fit, and the scores would not
    assert long <= 10 * short


def test_dropout_has_one_mask_in_forward_and_backward():
    q, k, dout = (random.normal(size=(3, 37, 37)) for _ in range(3))
    qkv = [q, k, Tensor(np.tile(np.eye(37), (3, 1, 1)))]  # so that the output is the weights
    weights = attention(*qkv).numpy()
    with checked():
        fused = [x.numpy() for x in gradients(qkv, dout, dropout_p=0.25)]
    kept = fused[0] != 0
    assert kept.mean() == pytest.approx(0.75, abs=0.03)
    for axis in range(3):
        alike = np.diff(kept, axis=axis) == 0
        assert alike.mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.04)
    np.testing.assert_allclose(fused[0], weights * kept / 0.75, rtol=1e-5)
    np.testing.assert_allclose(fused[3], fused[0].mT @ dout.numpy(), atol=1e-5)
    assert (kept != (attention(*qkv, dropout_p=0.25).numpy() != 0)).any()


@pytest.mark.full
def test_a_recorded_backward_has_the_kernels_mask():
    *qkv, dout = (random.normal(size=(3, 37, 37)) for _ in range(4))
    random.seed(1)
    fused = gradients(qkv, dout, dropout_p=0.25)[1:]
    random.seed(1)
    with GradManager().attach(qkv) as gm:
        composed = gm.grad(attention(*qkv, dropout_p=0.25), qkv, dout)
    for found, expected in zip(fused, composed, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5)


@pytest.mark.full
def test_a_saturated_softmax_loses_about_as_many_digits_as_in_pytorch():
    """Each query is its own key, so the derivatives are small differences of large terms."""

    def twice(f, gradients, x):
        once = derivative(lambda *qkv: [f(*qkv)], 3, gradients)
        return [y.detach().numpy() for y in derivative(once, 4, gradients)(*[x] * 7)]

    x = random.normal(size=(16, 3, 3, 128))
    single = torch.tensor(x.numpy())
    for ours, theirs, exact in zip(
        twice(attention, our_gradients, x),
        twice(reference, torch_gradients, single),
        twice(reference, torch_gradients, single.double()),
        strict=True,
    ):
        assert np.linalg.norm(ours - exact) <= 2 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize(
    ("mask", "blind"),
    [
        ([[True, False], [False, False]], 0.0),
        ([[0, -np.inf], [-np.inf] * 2], 0.0),
        ([[0, -1e9], [-1e9] * 2], 0.5),
    ],
)
def test_a_row_that_is_wholly_masked(mask, blind):
    """A large finite mask hides nothing from a row that has it everywhere."""
    ones = F.ones((2, 3))
    out, dq, dk, dv = gradients([ones, ones, ones], ones, attn_mask=Tensor(mask))
    assert out.tolist() == [[1] * 3, [2 * blind] * 3]
    assert dv.tolist() == [[1 + blind] * 3, [blind] * 3]
    assert not dq.numpy().any() and not dk.numpy().any()


def test_self_attention_copies_nothing():
    layer, x = nn.MultiHeadAttention(128, 4), random.normal(size=(4, 64, 128))
    with GradManager().attach(layer.parameters()) as gm, tilegrad.profile() as profile:
        gm.backward(layer(x, x, x, is_causal=True)[0], x)
    names = [launch.kernel for launch in profile.launches]
    assert [x for x in names if x not in ("matmul", "reduce")] == ["attend", "attend_backward"]


@pytest.mark.full
@pytest.mark.parametrize("head", [16, 64, 128])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("chip", ["sm_80", "sm_89", "sm_90"])
def test_every_head_size_suits_the_chip(chip, dtype, head):
    with default_device(Planning(chip)) as device:
        *qkv, dout = (Tensor(np.zeros((2, 4, 256, head)), dtype) for _ in range(4))
        gradients(qkv, dout, is_causal=True)
    binaries = [Specialization(x).binary(device.target.arch) for _, x in device.launches]
    assert {x.name for x in binaries} == {"attend", "attend_backward"}
    for kernel in map(report, binaries):
        assert kernel.shared_bytes <= device.target.shared_bytes
        assert (kernel.spill_bytes, kernel.widest_load_bits) == (0, 128)
        assert kernel.tensor_cores or dtype == "float32"


def test_a_nan_in_keys_that_no_query_sees_reaches_no_gradient():
    keys = np.ones((80, 8), np.float32)
    keys[64:] = np.nan
    xs = [Tensor(x) for x in (keys[:3], keys, keys)]
    with GradManager().attach(xs) as gm:
        gm.backward(F.scaled_dot_product_attention(*xs, is_causal=True))
    assert all(np.isfinite(x.grad.numpy()).all() for x in xs)
