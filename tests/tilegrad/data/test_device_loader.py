"""`DeviceLoader`."""

from itertools import islice
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilegrad
from tilegrad.data import DeviceLoader
from tilegrad.data.resident_loader import ResidentLoader


def listed(batches):
    return [rows.tolist() for (rows,) in batches]


@given(st.integers(0, 700), st.sampled_from([8, 300]), st.booleans(), st.booleans())
def test_a_pass_gives_each_row_once(size, batch_size, shuffle, drop_last):
    x = (np.arange(size * 6) % 251).astype(np.uint8).reshape(size, 2, 3)
    options = {"batch_size": batch_size, "shuffle": shuffle, "drop_last": drop_last}
    loader, seen = DeviceLoader(x, range(size), **options), []
    for number, (images, rows) in enumerate(loader, 1):
        np.testing.assert_array_equal(images.numpy(), x[rows.numpy()], strict=True)
        assert len(rows) == batch_size or (number == len(loader) and not drop_last)
        seen += rows.tolist()
    assert len(seen) == len(set(seen)) == (size - size % batch_size if drop_last else size)
    assert shuffle or seen == sorted(seen)


def test_the_order_follows_the_seed_and_the_pass():
    def passes(seed):
        loader = DeviceLoader(range(20), batch_size=8, seed=seed)
        return listed(loader), listed(loader)

    first, second = passes(1)
    assert first != second
    assert passes(1) == (first, second) != passes(2)
    assert passes(None) != passes(None)


@pytest.mark.parametrize("taken", [0, 1, 3, None])
def test_a_loaded_loader_goes_on(taken):
    first, second = (DeviceLoader(range(20), batch_size=8) for _ in range(2))
    list(first)
    batches = iter(first)
    list(islice(batches, taken))
    second.load_state_dict(first.state_dict())
    rest = [] if taken is None else listed(second)
    assert (rest, listed(second)) == (listed(batches), listed(first))


def test_a_resident_loader_gathers_the_same_batches():
    plain = DeviceLoader(np.arange(20), batch_size=8, drop_last=True)
    resident = ResidentLoader(np.arange(20), batch_size=8)
    resident.load_state_dict(plain.state_dict())
    for _ in range(2):
        gathered = (resident.gather(tilegrad.Tensor(i)) for i, _ in enumerate(resident))
        assert listed(gathered) == listed(plain)


def test_a_batch_needs_no_transfer_and_no_new_plan():
    device, batches = tilegrad.get_default_device(), iter(DeviceLoader(range(40), batch_size=8))
    next(batches)
    with mock.patch.multiple(device, read=None, write=None, load=None):
        assert len(list(batches)) == 4


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"got lengths \[2, 1\]"):
        DeviceLoader([1, 2], [1], batch_size=1)
    with pytest.raises(ValueError, match="batch_size must be an integer"):
        DeviceLoader([1], batch_size=0)
