"""What a body declares that it writes is what it writes."""

import pytest

import tilegrad.functional as F
from tilegrad import Tensor
from tilegrad.engine.device.cpu.device import CpuDevice
from tilegrad.kernels.softmax import softmax
from tilegrad.testing import KernelFault, checked

from ..devices import default_device


def test_checked_mode_catches_a_store_that_is_not_declared(monkeypatch):
    monkeypatch.setattr(softmax, "writes", frozenset({"x"}))
    with (
        default_device(CpuDevice()),
        checked(),
        pytest.raises(KernelFault, match="writes element 0 of y"),
    ):
        F.softmax(Tensor([[1.0, 2.0]]))
