"""A mistake gets a message that names the op and the cause."""

import re

import numpy as np
import pytest

import tilegrad.functional as F
from tilegrad import Tensor, nn

from ..devices import run_python


def x(*shape, dtype="float32"):
    return Tensor(np.ones(shape), dtype)


MISTAKES = {
    "add: the shapes do not broadcast: (2, 3) and (4,)": lambda: x(2, 3) + x(4),
    "matmul: the inner sizes differ: (64, 10) @ (12, 5)": lambda: x(64, 10) @ x(12, 5),
    "inp1 is float32, inp2 is float16": lambda: x(2, 2) @ x(2, 2, dtype="float16"),
    "linear: an input of shape (4, 5) does not fit": lambda: nn.Linear(3, 2)(x(4, 5)),
    "inp is int32, weight is float32": lambda: nn.Linear(3, 2)(x(4, 3, dtype="int32")),
    "(1, 2, 5, 5) has 2 channels": lambda: nn.Conv2d(3, 4, 3)(x(1, 2, 5, 5)),
    "does not fit the input (1, 3, 2, 2)": lambda: nn.Conv2d(3, 4, 3)(x(1, 3, 2, 2)),
    "conv2d: the input must have the shape (N, C, H, W)": lambda: nn.Conv2d(3, 4, 3)(x(3, 5, 5)),
    "max_pool2d: a window of (3, 3) does not fit": lambda: F.max_pool2d(x(1, 1, 2, 2), 3),
    "has 2 channels, but running_mean": lambda: nn.BatchNorm2d(3)(x(4, 2, 2, 2)),
    "more than one value a channel": lambda: nn.BatchNorm1d(3)(x(1, 3)),
    "need labels of shape (4,), got (3,)": lambda: F.cross_entropy(x(4, 2), Tensor([0, 0, 0])),
    "class labels must be integers": lambda: F.cross_entropy(x(4, 2), x(4)),
    "reshape: cannot give the shape (4, -1)": lambda: x(2, 3).reshape(4, -1),
    "sum: there is no axis 2": lambda: x(2, 3).sum(2),
    "max: an empty axis": lambda: x(0, 3).max(0),
    "softmax: needs an axis": lambda: F.softmax(x(2, 2, 2)),
    "the dtype float64 is not supported": lambda: x(2).astype("float64"),
    "there is no device gpu7": lambda: Tensor(1, device="gpu7"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_message_names_the_cause(message, monkeypatch):
    monkeypatch.setenv("TILEGRAD_DEVICE", "cpu")
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        MISTAKES[message]()


def test_devices_do_not_mix(gpu):
    with pytest.raises(ValueError, match=f"add: .* different devices, {gpu} and cpu0"):
        x(2) + Tensor([1.0, 2.0], device="cpu")


@pytest.mark.parametrize("label", [-1, 4, 2**30])
def test_a_bad_label_is_reported_once_by_the_next_read(each_device, label):
    loss = F.cross_entropy(x(2, 4), Tensor([0, label]))
    with pytest.raises(IndexError, match="cross_entropy: a label was out of range"):
        loss.item()
    assert F.cross_entropy(x(2, 4), Tensor([-100, -100])).item() == 0


def test_kernels_compile_in_an_exit_handler():
    code = "import atexit, tilegrad.functional as F; x = F.ones((3, 3000)); "
    done = run_python("-c", code + "atexit.register(lambda: print((x @ x.T)[0, 0].item()))")
    assert done.stdout == "3000.0\n", done.stderr
