"""Torch tensors for the testing tools: making them, and measuring the device that they are on."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from ..engine.device import synchronize
from ..testing.timer import side_by_side
from .kernels import have_a_device


def is_tensor(x: Any) -> bool:
    return isinstance(x, torch.Tensor)


def as_torch(whole: np.ndarray, view: np.ndarray, device: Any) -> Any:
    """A copy of an array, seen as `view` sees it. With no device, where Triton's kernels run."""
    if device is None:
        device = "cuda" if have_a_device() else "cpu"
    copy = torch.empty(whole.size, dtype=getattr(torch, whole.dtype.name), device=device)
    copy.view(torch.uint8).copy_(torch.from_numpy(whole.reshape(-1).view(np.uint8)))
    skip = (view.ctypes.data - whole.ctypes.data) // whole.itemsize if view.size else 0
    return copy.as_strided(view.shape, [n // whole.itemsize for n in view.strides], skip)


def widened(x: Any) -> Any:
    """A row-major copy, in float64 if it holds floats."""
    dtype = torch.float64 if x.is_floating_point() else x.dtype
    return x.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def waiting_for(device: str) -> Callable[[], None]:
    def wait() -> None:
        synchronize()
        if device != "cpu":
            torch.cuda.synchronize(device)

    return wait


def describe(device: str) -> str:
    return str(torch.cuda.get_device_name(device))


@cache
def roofline(device: str, dtype: str, side: int | None = None) -> tuple[float, float]:
    """The bytes a second of a large copy, and the FLOP/s of a large matmul, both PyTorch's."""
    on_gpu = device != "cpu"
    side = side or (8192 if on_gpu else 2048)
    kind = getattr(torch, dtype) if on_gpu else torch.float32  # which the CPU computes in
    a = torch.randn(side, side, device=device, dtype=kind)
    source, target = torch.zeros(2, 32 * side**2, dtype=torch.uint8, device=device)
    contestants = {"copy": lambda: target.copy_(source), "matmul": lambda: a @ a}
    times = side_by_side(contestants, 0.2, waiting_for(device))
    return 2 * source.numel() / times["copy"], 2 * side**3 / times["matmul"]
