"""Other libraries' arrays, reached through torch, which here only views and copies bytes."""

from typing import Any

import numpy as np
import torch

from ...kernels.dtypes import TRITON_TYPES, bfloat16, int64
from ...kernels.layout import Layout
from .base import Device, Storage

HOST, CUDA = 1, 2  # DLPack's device types

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in TRITON_TYPES}


def as_torch(array: Any) -> Any:
    """A torch tensor over the memory of anything that speaks DLPack."""
    return array.detach() if isinstance(array, torch.Tensor) else torch.from_dlpack(array)


def to_host(array: Any) -> np.ndarray:
    """The values of anything that speaks DLPack. They may still be in its memory."""
    if not isinstance(array, torch.Tensor) and array.__dlpack_device__()[0] == HOST:
        try:
            return np.from_dlpack(array)  # torch cannot take negative strides
        except (BufferError, RuntimeError):
            pass  # NumPy cannot take bfloat16
    tensor = as_torch(array).cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(bfloat16))
    return np.asarray(tensor.numpy(force=True))


def copy_in(tensor: Any, device: Device) -> tuple[Storage, Layout] | None:
    """A copy of a torch tensor that is on `device`, or None if its dtype has to change."""
    dtype = _DTYPES.get(tensor.dtype)
    if dtype is None or dtype == int64:
        return None
    layout = Layout(tuple(tensor.shape), tensor.stride(), dtype)
    span = layout.reach[1]  # gaps come along, since closing them is a kernel's work
    storage = device.allocate(span * dtype.itemsize)
    if span:
        storage.memory.copy_(tensor.as_strided((span,), (1,)).view(torch.uint8))
        device.hold(tensor)
    return storage, layout


def copy_out(storage: Storage, offset: int, layout: Layout) -> Any:
    """A torch tensor with row-major data in memory of its own, which no device will reuse."""
    if isinstance(storage.memory, torch.Tensor):
        source = storage.memory[offset : offset + layout.nbytes]
    else:  # no other library can reach a simulated GPU, so its tensors leave through the host
        source = torch.empty(layout.nbytes, dtype=torch.uint8, device="cpu")
        storage.device.download(storage, offset, source.numpy())
    out = torch.empty(layout.shape, dtype=getattr(torch, layout.dtype.name), device=source.device)
    if layout.size:
        out.view(-1).view(torch.uint8).copy_(source)
    return out


def dlpack_place(storage: Storage) -> tuple[int, int]:
    """DLPack's device type and number for this memory."""
    if not isinstance(storage.memory, torch.Tensor):
        return HOST, 0
    kind, index = storage.memory.__dlpack_device__()
    return int(kind), index
