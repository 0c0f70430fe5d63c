"""Random crops and flips draw anew for each image, and in each replay."""

import numpy as np
import pytest

import tilegrad.functional as F
from tilegrad import Tensor
from tilegrad.jit import trace

IMAGE = np.arange(1, 10, dtype=np.uint8).reshape(1, 1, 3, 3)


def test_every_crop_and_flip_comes_about_as_often():
    augment = trace(lambda x: F.random_flip(F.random_crop(x, 3, padding=1), 0.25), static=True)
    images, padded = Tensor(IMAGE.repeat(901, 0)), np.pad(IMAGE[0, 0], 1)
    batches = np.array([augment(images).numpy()[:, 0] for _ in range(4)])
    assert batches.dtype == np.uint8 and (batches[2] != batches[3]).any()
    windows = [padded[i : i + 3, j : j + 3] for i in range(3) for j in range(3)]
    shares = [[(batches == x[:, ::way]).all((2, 3)).mean() for x in windows] for way in (1, -1)]
    assert np.sum(shares) == pytest.approx(1)
    np.testing.assert_allclose(shares, [[0.75 / 9] * 9, [0.25 / 9] * 9], atol=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.random_crop(x, 6, 1), "does not fit"),
        (lambda x: F.random_flip(x, axis=0), "that of the samples"),
        (lambda x: F.crop(x, [0, 1], 0, 2), "top must be one integer or 1"),
        (lambda x: F.grid_sample(x * 1.0, F.zeros((1, 2, 2))), r"shape \(1, H, W, 2\)"),
        (lambda x: F.index_add(x, 1, [0, 0], x), r"a source of shape \(1, 2, 3, 3\)"),
        (
            lambda x: F.scaled_dot_product_attention(
                x, *[F.zeros((1, 2, 3, 3))] * 2, enable_gqa=True
            ),
            "divides",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(Tensor(IMAGE))
