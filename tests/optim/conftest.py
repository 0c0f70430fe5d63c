from functools import partial
from unittest import mock

import pytest

import tilegrad
from tilegrad.testing import checked

from ..devices import default_device


@pytest.fixture
def checked_cpu():
    with default_device("cpu"), checked():
        yield


@pytest.fixture
def no_reads():
    """A context in which waiting for a value from the device fails the test."""
    device = tilegrad.get_default_device()
    return partial(mock.patch.object, device, "read", side_effect=AssertionError("a host read"))
