"""DLPack, both ways. Each way copies, since tensors are values."""

from typing import Any

import numpy as np

from ...kernels.pointwise import plan_dense
from ..device import DeviceLike, get_device
from ..dispatch import Op, apply
from ..tensor import Tensor, layout_of, memory_of, readable, wrap


class RowMajor(Op):
    planner = plan_dense


_ROW_MAJOR = RowMajor()


def _refuse_sharing(copy: bool | None) -> None:
    if copy is not None and not copy:
        raise BufferError("DLPack: copy=False is not possible, as a tensor never shares its memory")


def to_dlpack(tensor: Tensor, *, copy: bool | None = None, **kwargs: Any) -> Any:
    """A capsule with a row-major copy. The other arguments are those of `__dlpack__`."""
    from ..device import foreign  # it imports torch

    _refuse_sharing(copy)
    dense = apply(_ROW_MAJOR, tensor.detach())
    with dense.device.current():  # torch exports from no other
        return foreign.copy_out(*readable(dense), layout_of(dense)).__dlpack__(**kwargs)


def dlpack_device(tensor: Tensor) -> tuple[int, int]:
    """DLPack's device type and number."""
    from ..device import foreign

    return foreign.dlpack_place(memory_of(tensor)[0])


def from_dlpack(x: Any, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor with a copy of an array from PyTorch, NumPy, JAX or CuPy.

    It is on the array's own device unless `device` names another, and an array on a GPU does not
    pass through the host. As with `Tensor(x)`, float64 becomes float32 and int64 becomes int32;
    those two do pass through the host, where their values are checked.
    """
    from ..device import foreign

    _refuse_sharing(copy)
    if isinstance(x, Tensor):
        return Tensor(x, device=device)
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"from_dlpack: needs an array with __dlpack__, got {type(x).__name__}")
    kind, index = (foreign.HOST, 0) if isinstance(x, np.ndarray) else x.__dlpack_device__()
    own = f"gpu{index}" if kind == foreign.CUDA else "cpu"
    target = get_device(device or own)
    stays = kind == foreign.CUDA and target == own
    if stays and (copied := foreign.copy_in(foreign.as_torch(x), target)):
        return apply(_ROW_MAJOR, wrap(copied[0], 0, copied[1]))
    return Tensor(x, device=target)
