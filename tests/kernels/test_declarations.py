"""What a body declares that it writes is what it writes."""

import pytest

import tilegrad.functional as F
from tilegrad import Tensor
from tilegrad.engine.device.cpu.device import CpuDevice
from tilegrad.kernels.plan import Plan
from tilegrad.kernels.pointwise import count_up
from tilegrad.kernels.softmax import softmax
from tilegrad.kernels.target import CHIPS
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


def test_a_launch_drops_no_argument_in_silence():
    plan = Plan(CHIPS["sm_90"], [])
    out = plan.empty((4,), Tensor(0).dtype)
    with pytest.raises(TypeError, match="size"):
        plan.launch(count_up, 1, out, 4, size=5, BLOCK=4)
    with pytest.raises(ValueError, match="longer"):
        plan.launch(count_up, 1, out, 4, 4, 4)
