"""The calls, classes and files that MegEngine's public programs use."""

import copy
import importlib
import io
import logging
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilegrad.functional as ours
from tilegrad import Tensor, nn

IMAGES = np.random.default_rng(0).normal(size=(2, 4, 5, 5)).astype(np.float32)


@pytest.fixture
def mge():
    return importlib.import_module("megengine")


def test_scalars_and_numbers_are_joined(mge):
    F, half = mge.functional, Tensor([1.0], "float16")
    assert F.concat([Tensor(2), 3, Tensor([4, 5])]).tolist() == [2, 3, 4, 5]
    assert F.stack([Tensor(2), 3]).tolist() == [2, 3]
    assert (y := F.stack([half, 3])).tolist() == [[1], [3]]
    assert y.dtype == "float16"


def test_topk_takes_any_k(mge):
    def values(*args, **kwargs):
        return mge.functional.topk(Tensor([2.0, 1.0, 5.0]), *args, **kwargs)[0].tolist()

    assert values(2) == values(-2, descending=True) == [1, 2]
    assert values(Tensor(-2)) == values(2, True) == [5, 2]
    assert values(9, descending=True) == values(-9) == [5, 2, 1]
    assert values(9, kth_only=True) == 5


def test_argmax_goes_axis_by_axis(mge):
    found = mge.functional.argmax(Tensor(IMAGES), (1, -1), keepdims=True)
    assert_array_equal(found.numpy(), IMAGES.argmax(3, keepdims=True).argmax(1, keepdims=True))


def test_none_keeps_an_axis_in_broadcast_to(mge):
    assert mge.functional.broadcast_to(ours.ones((3, 1)), (2, None, 4)).shape == (2, 3, 4)
    with pytest.raises(ValueError, match="a new axis"):
        mge.functional.broadcast_to(ours.ones((3, 1)), (None, 3, 4))


def test_a_convolution_takes_mixed_dtypes_and_its_modes_by_position(mge):
    pixels = Tensor(abs(IMAGES) * 9).astype("uint8")
    modes = "CROSS_CORRELATION", "float32"
    layer = mge.module.Conv2d(4, 4, 3, 1, 0, 1, 2, True, *modes, "reflect")
    expected = ours.conv2d(pixels.astype("float32"), layer.weight, layer.bias, groups=2).numpy()
    found = mge.functional.conv2d(pixels, layer.weight, layer.bias, 1, 0, 1, 2, *modes)
    assert layer.padding_mode == "reflect"
    assert_array_equal(found.numpy(), expected)
    assert_array_equal(layer(pixels).numpy(), expected)
    with pytest.raises(ValueError, match="conv_mode must be one of cross_correlation"):
        mge.module.Conv2d(4, 4, 3, 1, 0, 1, 2, True, "convolution")


def test_yuv_takes_the_first_channel_for_blue(mge):
    pixel = Tensor([[[[1.0, 0, 0]]]])
    assert mge.functional.vision.cvt_color(pixel, "RGB2YUV")[..., 0].item() == pytest.approx(0.114)


def test_joined_layers_are_their_parts(mge):
    M = mge.module
    layer = M.ConvBnRelu2d(4, 4, 3, 1, 0, 1, 2, True, "cross_correlation", "default", 0.5)
    assert layer.bn.eps == 0.5
    assert M.ConvBn2d(4, 4, 3, momentum=0.75, bias=False).bn.momentum == 0.75
    expected = M.Elemwise("RELU")(layer.bn(layer.conv(Tensor(IMAGES))))
    assert_array_equal(pickle.loads(pickle.dumps(layer))(Tensor(IMAGES)).numpy(), expected.numpy())
    assert M.Elemwise("fuse_add_relu")(Tensor([1.0, -3.0]), 1).tolist() == [2, 0]
    assert M.SlidingWindow(3, stride=2)(Tensor(IMAGES)).shape == (2, 4, 2, 2, 3, 3)
    assert M.LocalConv2d(4, 6, 5, 7, 3, groups=2).weight.shape == (2, 3, 5, 2, 3, 3, 3)
    assert M.Conv3d(4, 6, 3, groups=2).bias.shape == (1, 6, 1, 1, 1)


def test_a_program_builds_on_the_base_of_the_batch_norms(mge):
    class Norm(mge.module.batchnorm._BatchNorm):
        def _check_input_ndim(self, inp):
            assert inp.ndim == 4

    for kind in (Norm, mge.module.BatchNorm2d, mge.module.SyncBatchNorm):
        norm = kind(4)
        assert isinstance(norm, mge.module.batchnorm._BatchNorm)
        assert norm.weight.shape == (1, 4, 1, 1)
        assert_allclose(norm(Tensor(IMAGES)).numpy().std((0, 2, 3)), 1, 1e-4)
        norm.reset_running_stats()
        assert norm.state_dict()["running_mean"].tolist() == [0] * 4


def test_an_embedding_from_weights_is_frozen(mge):
    layer = mge.module.Embedding.from_pretrained(Tensor(IMAGES[0, 0]))
    assert_array_equal(layer.weight.numpy(), IMAGES[0, 0])
    assert not layer.weight.requires_grad


def test_a_recurrent_layers_flat_weight_loads(mge):
    source = nn.LSTM(2, 3, 2, bidirectional=True).state_dict()
    parts = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    order = [f"{x}_l{layer}{way}" for layer in (0, 1) for way in ("", "_reverse") for x in parts]
    flat = np.concatenate([source[key].ravel() for key in order]).reshape(12, -1)
    model = mge.module.Sequential(mge.module.LSTM(2, 3, 2, bidirectional=True))
    model.load_state_dict({"0._flatten_weights": flat, "0.cells.0.0.bias_hh": np.zeros(12)})
    for key, x in source.items():
        assert_array_equal(model.state_dict()[f"0.{key}"], x)
    with pytest.raises(ValueError, match="has 432 values, but its layer needs 21"):
        mge.module.RNN(2, 3, 1, True, True).load_state_dict({"_flatten_weights": flat})


def test_attentions_flat_weight_loads(mge):
    layer, flat = mge.module.MultiHeadAttention(2, 1), np.arange(24.0)
    layer.load_state_dict({"io_weight_bias": flat[None]})
    assert layer.in_proj_weight.tolist() == [[0, 2], [1, 3], [4, 6], [5, 7], [8, 10], [9, 11]]
    assert layer.out_proj.weight.tolist() == [[12, 14], [13, 15]]
    assert layer.in_proj_bias.tolist() + layer.out_proj.bias.tolist() == [*range(16, 24)]


def test_a_programs_transform_composes_with_ours(mge):
    T = mge.data.transform

    class Swap(T.VisionTransform):
        def _apply_image(self, image):
            return image.swapaxes(0, 1)

        def _apply_coords(self, coords):
            return coords[:, ::-1]

    order = "image", "boxes", "keypoints", "boxes_category", "info"
    transform = T.Compose([T.ShortestEdgeResize(8, 12), Swap(), T.Lighting(0.1)], order=order)
    sample = np.zeros((2, 4, 3), "uint8"), [[0.0, 0, 2, 1]], [[[1.0, 2, 1]]], [7], "name"
    image, boxes, keypoints, *rest = transform.apply(sample)
    assert (image.shape, image.dtype, rest) == ((12, 6, 3), "uint8", [[7], "name"])
    assert (boxes.tolist(), keypoints.tolist()) == ([[0, 0, 3, 6]], [[[6, 3, 1]]])
    assert T.Normalize([1, 2], [2, 4]).apply((np.array([3, 2]), 5))[0].tolist() == [1, 0]


def test_an_infinite_sampler_stands_for_its_own(mge):
    sampler = copy.deepcopy(mge.data.Infinite(mge.data.SequentialSampler(range(3), 2)))
    assert (sampler.batch_size, sampler.drop_last) == (2, False)
    assert [next(sampler) for _ in range(3)] == [[0, 1], [2], [0, 1]]


def test_a_logger_prints_and_writes_its_file(mge, tmp_path, capsys):
    logger = mge.get_logger("a program")
    with (tmp_path / "log.txt").open("w") as file:
        mge.set_log_file(file)
        logger.info("epoch %d", 1)
        logger.debug("hidden")
        before = mge.set_log_level(logging.ERROR)
        logger.info("hidden")
        mge.set_log_level(before)
        mge.set_log_file(None)
    for text in (capsys.readouterr().err, (tmp_path / "log.txt").read_text()):
        assert [line.endswith(" epoch 1") for line in text.splitlines()] == [True]


def test_the_settings_of_pickle_and_dtr_are_accepted(mge):
    mge.dtr.eviction_threshold = "5GB"
    mge.dtr.enable()
    mge.save({"step": 3}, file := io.BytesIO(), pickle_protocol=4)
    assert mge.load(io.BytesIO(file.getvalue()), pickle_module=pickle) == {"step": 3}
