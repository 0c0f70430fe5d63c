"""The ops that no reference workload uses: what they compile to, and what their rows leave out."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tilegrad.functional as F
from bench.cases import special_cases
from tilegrad import Tensor, autodiff, nn
from tilegrad.autodiff import GradManager
from tilegrad.engine.device.compiler import Specialization
from tilegrad.engine.device.report import report

from ..devices import Planning, default_device

FAMILIES = "patches", "roi", "warp", "color", "ctc", "inverse"


@pytest.mark.parametrize(
    ("chip", "dtype"),
    [
        pytest.param(
            chip, dtype, marks=pytest.mark.full if (chip, dtype) != ("sm_89", "float32") else ()
        )
        for chip in ("sm_80", "sm_89", "sm_90")
        for dtype in ("float32", "float16")
    ],
)
def test_their_kernels_do_not_spill(chip, dtype):
    with default_device(Planning(chip)) as device:
        for case in special_cases(on_gpu=True):
            xs = [F.zeros(shape, dtype) for shape in case.shapes]
            labels = [F.zeros(case.labels[1], "int32")] if case.labels else []
            case.ours(*xs, *labels)
            with GradManager().attach(xs) as gm:
                gm.backward(case.ours(*xs, *labels))
        x, rois = F.zeros((2, 64, 64, 256), dtype).transpose(0, 3, 1, 2), F.zeros((9, 5))
        with GradManager().attach([x]) as gm:
            gm.backward([F.roi_align(x, rois, 7, "max"), F.roi_pooling(x, rois, 7, "average")])
    own = (x for _, x in device.launches if x.kernel.fn.__module__.endswith(FAMILIES))
    kernels = {(kernel := Specialization(launch)).key: kernel for launch in own}.values()
    assert len({kernel.name for kernel in kernels}) == 8
    reports = [report(kernel.binary(device.target.arch)) for kernel in kernels]
    assert not [x.name for x in reports if x.spill_bytes]


@pytest.mark.parametrize(
    ("name", "options"),
    [("Conv3d", {"padding_mode": "replicate"}), ("ConvTranspose3d", {"output_padding": (1, 0, 0)})],
)
def test_the_3d_layers_are_pytorchs(name, options):
    ours, theirs = (getattr(x, name)(3, 3, 3, (2, 1, 1), 1, **options) for x in (nn, torch.nn))
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    x = torch.randn(2, 3, 3, 5, 3)
    assert_allclose(ours(Tensor(x.numpy())).numpy(), theirs(x).detach().numpy(), atol=1e-5)


def test_a_label_that_does_not_fit_has_no_gradient_and_spoils_no_other():
    pred = np.full((3, 2, 4), 0.25, "float32")
    pred[2, 1] = np.nan  # past the end of its sample
    pred = Tensor(pred)
    with GradManager().attach([pred]) as gm:
        losses = F.ctc_loss(pred, [3, 2], [[1, 1, 2], [3, -7, 99]], [3, 1], reduction="none")
        gm.backward(losses)
    assert_allclose(losses.numpy(), [np.inf, -np.log(3 / 16)], 1e-6)
    assert not pred.grad.numpy()[:, 0].any()
    assert_allclose(pred.grad.numpy()[:, 1], [[-4 / 3, 0, 0, -8 / 3]] * 2 + [[0] * 4], 1e-5)


def test_the_second_derivative_of_ctc_raises():
    first = autodiff.grad(lambda x: F.ctc_loss(x, [3, 2], [[1, 2, 0], [3, 0, 0]], [2, 1]))
    with pytest.raises(NotImplementedError, match="second derivative of ctc_loss"):
        autodiff.grad(lambda x: first(x).sum())(F.full((3, 2, 4), 0.25))


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("roi_align", lambda x: F.roi_align(x, [[2.0, 0, 0, 1, 1]] * 2, 2)),
        ("roi_pooling", lambda x: F.roi_pooling(x, [[np.nan, 0, 0, 1, 1]] * 2, 2)),
        ("ctc_loss", lambda x: F.ctc_loss(x[0, :, :2, :4], [4, 1], [[1, 2, 3]] * 2, [1, 1])),
        ("ctc_loss", lambda x: F.ctc_loss(x[0, :, :2, :4], [3, 1], [[4, 2, 3]] * 2, [1, 1])),
        ("ctc_loss", lambda x: F.ctc_loss(x[0, :, :2, :4], [3, 1], [[1, 2, 3]] * 2, [1, 9])),
    ],
)
def test_a_number_out_of_range_is_reported(op, call):
    with pytest.raises(IndexError, match=op):
        call(F.ones((2, 3, 9, 11))).numpy()


def test_an_endless_region_covers_the_image():
    x = np.random.default_rng(0).normal(size=(2, 3, 9, 11)).astype("float32")
    rois = [[1, -np.inf, -np.inf, np.inf, np.inf]] * 2
    assert_array_equal(F.roi_pooling(Tensor(x), rois, 1).numpy()[0, :, 0, 0], x[1].max((1, 2)))


def test_a_singular_matrix_spoils_only_its_own_inverse():
    y = F.matinv(Tensor([np.ones((3, 3)), 2 * np.eye(3)[::-1]])).numpy()
    assert not np.isfinite(y[0]).all()
    assert_array_equal(y[1], np.eye(3)[::-1] / 2)


@pytest.mark.parametrize(
    ("mode", "chroma"),
    [
        ("NV12", [85, 255, 128, 128]),
        ("NV21", [255, 85, 128, 128]),
        ("YU12", [85, 128, 255, 128]),
        ("YV12", [255, 128, 85, 128]),
    ],
)
def test_a_cameras_planes_give_saturated_bytes(mode, chroma):
    frame = Tensor([[76, 76, 9, 9], [76, 200, 9, 9], chroma], "uint8").reshape(1, 3, 4, 1)
    red, light, gray = [254, 0, 0], [255, 124, 124], [9, 9, 9]
    rows = [[red, red, gray, gray], [red, light, gray, gray]]
    assert F.cvt_color(frame, f"YUV2RGB_{mode}").tolist() == [rows]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.conv3d(x, F.ones((1, 3, 1, 1, 1))), r"conv3d: .* \(N, 3, D, H, W\)"),
        (lambda x: F.conv3d(x[:, :, None], F.ones((1, 3, 2, 1, 1))), "does not fit"),
        (lambda x: F.conv3d(x[:, :, None], F.ones((1, 3, 1, 1, 1)), None, (1, 2)), "one or three"),
        (lambda x: F.sliding_window(x, 12), "does not fit"),
        (lambda x: F.sliding_window_transpose(x, 4, 2), r"needs \(N, C, 3, 3, 2, 2\)"),
        (lambda x: F.local_conv2d(x, F.ones((1, 2, 2, 3, 1, 1, 1))), "positions"),
        (lambda x: F.roi_align(x, F.ones((2, 4)), 2), r"rois must be \(K, 5\)"),
        (lambda x: F.remap(x, F.ones((2, 4, 4, 3))), "map_xy must have the shape"),
        (lambda x: F.matinv(x), "square"),
        (lambda x: F.cvt_color(x, "RGB2GRAY"), r"needs \(N, H, W, 3\)"),
        (lambda x: F.cvt_color(x, "RGB2HSV"), "the mode must be"),
        (lambda x: F.ctc_loss(x[0, :, :2], [3, 3], [1, 2, 3], [1, 1]), "add up to the 3 labels"),
    ],
)
def test_a_wrong_shape_or_mode_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(F.ones((2, 3, 9, 11)))


def test_a_product_is_zero_by_a_factor_but_not_by_an_underflow_on_the_way():
    rows = np.ones((5, 7), np.float32)
    rows[:2], rows[0, 3] = [1e-30] * 4 + [1e38] * 3, 0
    np.testing.assert_allclose(F.prod(Tensor(rows), 1).numpy(), [0, 1e-6, 1, 1, 1], rtol=1e-5)
