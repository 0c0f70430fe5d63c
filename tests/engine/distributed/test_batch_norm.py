"""SyncBatchNorm's own kernel, checked. test_data_parallel.py runs it between ranks."""

import numpy as np
from numpy.testing import assert_allclose

import tilegrad.functional as F
from tilegrad import Tensor
from tilegrad.engine.dispatch import apply
from tilegrad.engine.distributed.batch_norm import LocalMoments, SyncBatchNorm
from tilegrad.testing import checked


def test_the_moments_of_uneven_shares_merge_into_those_of_the_whole():
    x, eps = np.random.default_rng(0).normal(5, 2, size=(6, 4)), 1e-5
    with checked():
        parts = x[:2], x[:0], x[2:]
        shares = [apply(LocalMoments(), Tensor(rows), float(len(rows)), eps) for rows in parts]
        y, mean, rstd, share = apply(
            SyncBatchNorm(), Tensor(x), F.stack(shares), 1.0, 0.0, eps, 0.1
        )
    assert_allclose(mean.numpy(), x.mean(0), 1e-6)
    assert_allclose(rstd.numpy(), (x.var(0) + eps) ** -0.5, 1e-5)
    assert_allclose(share.numpy(), 1 / 6, 1e-6)
    assert_allclose(y.numpy(), (x - x.mean(0)) / np.sqrt(x.var(0) + eps), atol=1e-5)
