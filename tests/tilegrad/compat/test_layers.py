"""The layers beyond a CNN's, under MegEngine's and MindSpore's names."""

import importlib

import numpy as np
import pytest

import tilegrad.functional as F
from tilegrad import Tensor, nn

IMAGES = np.random.default_rng(0).normal(size=(3, 9, 5, 5)).astype(np.float32)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "args", "shape", "x"),
    [
        ("PReLU", [9], (1, 9, 1, 1), IMAGES),
        ("Conv1d", [9, 9, 3, 1, 0, 1, 9], (9, 1, 1, 3), IMAGES[:, :, 0]),
        ("ConvTranspose2d", [9, 9, 3, 1, 0, 0, 1, 9], (9, 1, 1, 3, 3), IMAGES),
    ],
    ids=lambda x: x if type(x) is str else "",
)
def test_megengines_shapes_give_tilegrads_numbers(name, args, shape, x):
    theirs = getattr(importlib.import_module("megengine.module"), name)(*args)
    ours = getattr(nn, name)(*args)
    assert theirs.weight.shape == shape
    ours.weight.set_value(theirs.weight.numpy().reshape(ours.weight.shape))
    np.testing.assert_allclose(theirs(Tensor(x)).numpy(), ours(Tensor(x)).numpy(), atol=1e-6)


def test_megengines_warp_affine_has_its_channels_last():
    warp_affine = importlib.import_module("megengine.functional.vision").warp_affine
    x, one_right = IMAGES[:, :, :, :3], Tensor([[[1.0, 0, 1], [0, 1, 0]]] * 3)
    np.testing.assert_array_equal(warp_affine(Tensor(x), one_right, (9, 4)).numpy(), x[:, :, 1:])


def test_mindspores_layers_have_its_defaults():
    cells, x = importlib.import_module("mindspore.nn"), Tensor(IMAGES[0, :, 0])
    embedding, norm, dropout = (
        cells.Embedding(9, 5, embedding_table=x),
        cells.LayerNorm([5]),
        cells.Dropout(1.0),
    )
    for found, expected in [
        (cells.GELU()(x), F.gelu(x, "tanh")),
        (cells.LeakyReLU()(x), F.leaky_relu(x, 0.2)),
        (cells.SiLU()(x), F.silu(x)),
        (norm(x), F.layer_norm(x, 5, False, eps=1e-7)),
        (embedding(F.arange(9)), x),
        (dropout.set_train()(x), x),
        (importlib.import_module("mindspore.ops").Concat(0)([x, x]), F.concat([x, x])),
    ]:
        np.testing.assert_array_equal(found.numpy(), expected.numpy())
