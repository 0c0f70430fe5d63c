"""The one small vector that these tests share, so that they share their kernels too."""

import numpy as np

from tilegrad import Tensor

X = np.array([0.5, -1.0, 2.0], np.float32)


def vector():
    return Tensor(X)


def assert_close(tensor, expected):
    assert isinstance(tensor, Tensor)
    assert tensor.shape == np.shape(expected)
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-5, atol=1e-6)


def every(number):
    return np.full(3, number)
