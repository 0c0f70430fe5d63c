"""Copies, casts, and `assign`, through which a tensor changes."""

from typing import Any

from ...kernels.dtypes import DType
from ...kernels.plan import Buffer, Plan
from ...kernels.pointwise import plan_copy
from ..conversion import as_dtype
from ..device import DeviceLike, get_device
from ..device.base import Device
from ..dispatch import Call, Gradients, Op, apply, is_recorded, observers
from ..mutation import keeps_address, move, rekey
from ..tensor import Tensor
from .arguments import check_constant, tensor_argument
from .views import alias, broadcast_to, check_broadcasts


class Cast(Op):
    """A dense copy. The tape casts its gradient back, as it does any other."""

    dtype: DType

    def plan(self, plan: Plan, x: Buffer) -> Buffer:
        return plan_copy(plan, x, plan.empty(x.shape, self.dtype, x.layout.order))

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (dy,)


def astype(inp: Tensor, dtype: Any) -> Tensor:
    dtype = as_dtype(dtype)
    return alias(inp) if dtype == inp.dtype else apply(Cast(dtype), inp)


def as_tensor(value: Any, dtype: DType, device: Device) -> Tensor:
    """A tensor of this dtype on this device. Gradients flow back to a tensor that is given."""
    if not isinstance(value, Tensor):
        check_constant(value)
        return Tensor(value, dtype, device)
    value = value if value.device is device else copy(value, device)
    return value if value.dtype == dtype else astype(value, dtype)


class Transfer(Op):
    """A move between devices. It has no plan, since no kernel takes part."""

    source: Device

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (copy(dy, self.source),)


def copy(inp: Tensor, device: DeviceLike = None) -> Tensor:
    """A copy, in the input's shape, on the same device or another. Gradients flow back through it.

    >>> x = Tensor([1.0, 2.0, 3.0])
    >>> y = F.copy(x)
    >>> x += 1
    >>> y.tolist()
    [1.0, 2.0, 3.0]
    """
    inp = tensor_argument(inp)
    if device is None or get_device(device) is inp.device:
        return apply(Cast(inp.dtype), inp)
    moved = object.__new__(Tensor)
    moved.__setstate__((*inp.__getstate__()[:2], get_device(device), {}))
    for tape in observers.tapes:
        tape.record(Transfer(inp.device), [inp], [moved])
    return moved


class Overwrite(Op):
    writes = (0,)

    def plan(self, plan: Plan, target: Buffer, value: Buffer) -> tuple[()]:
        plan_copy(plan, value, target)
        return ()


_OVERWRITE = Overwrite()


def assign(target: Tensor, value: Tensor) -> None:
    """Makes `target` hold `value`. State is overwritten in place; any other tensor moves."""
    if keeps_address(target, value):
        check_broadcasts("assign", value.shape, target.shape)
        if value.shape != target.shape or value.dtype != target.dtype:
            value = broadcast_to(astype(value, target.dtype), target.shape)
        apply(_OVERWRITE, target, value)
    else:
        move(target, value)
    if observers.tapes:
        rekey(target, alias(value) if is_recorded(value) else None)
