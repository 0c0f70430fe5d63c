"""Tensors made from nothing."""

import math
from typing import Any

import numpy as np

from ...kernels.dtypes import FLOATS, DType, int32, int64
from ...kernels.layout import Ints
from ...kernels.plan import Buffer, Plan
from ...kernels.pointwise import plan_copy, plan_count_up
from ..conversion import as_dtype, check_fits
from ..device import DeviceLike, get_device
from ..dispatch import Op, apply
from ..tensor import Tensor, layout_of
from .arguments import as_count, as_shape, tensor_argument
from .copies import as_tensor, astype
from .pointwise import where
from .views import broadcast_to


class Fill(Op):
    shape: Ints
    dtype: DType
    order: Ints | None = None

    def plan(self, plan: Plan, value: Buffer) -> Buffer:
        return plan_copy(plan, value, plan.empty(self.shape, self.dtype, self.order))


def as_number(op: str, value: Any, dtype: DType) -> float:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float):
        raise TypeError(f"{op}: the value must be a number, got {value!r}")
    if dtype in FLOATS:
        return float(value)
    if dtype.kind == "b":
        return int(bool(value))
    check_fits(op, int(value), dtype)
    return int(value)


def full(shape: Any, value: Any, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """A tensor of this shape with `value` everywhere. The dtype follows the value by default."""
    shape = as_shape("full", shape)
    if isinstance(value, Tensor):
        dtype = value.dtype if dtype is None else as_dtype(dtype)
        return broadcast_to(as_tensor(value, dtype, get_device(device or value.device)), shape)
    value = value.item() if isinstance(value, np.generic) else value
    dtype = as_dtype(type(value) if dtype is None else dtype)
    return apply(Fill(shape, dtype), as_number("full", value, dtype), device=get_device(device))


def zeros(shape: Any, dtype: Any = "float32", device: DeviceLike = None) -> Tensor:
    """A tensor of zeros with this shape."""
    return full(shape, 0.0, dtype, device)


def ones(shape: Any, dtype: Any = "float32", device: DeviceLike = None) -> Tensor:
    """A tensor of ones with this shape."""
    return full(shape, 1.0, dtype, device)


def full_like(inp: Tensor, value: float) -> Tensor:
    """`value` everywhere, with the shape, dtype and device of `inp`."""
    inp = tensor_argument(inp)
    fill = Fill(inp.shape, inp.dtype, layout_of(inp).order)
    return apply(fill, as_number("full_like", value, inp.dtype), device=inp.device)


def zeros_like(inp: Tensor) -> Tensor:
    """Zeros with the shape, dtype and device of `inp`."""
    return full_like(inp, 0)


def ones_like(inp: Tensor) -> Tensor:
    """Ones with the shape, dtype and device of `inp`."""
    return full_like(inp, 1)


class CountUp(Op):
    size: int
    dtype: DType

    planner = plan_count_up


def arange(
    start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None, device: DeviceLike = None
) -> Tensor:
    """start, start + step, and so on, up to but not including `stop`.

    The result is int32 if all three are integers, and float32 otherwise.

    >>> F.arange(1, 7, 2).tolist()
    [1, 3, 5]
    """
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = (x.item() if hasattr(x, "item") else x for x in (start, stop, step))
    if not step:
        raise ValueError("arange: the step cannot be 0")
    whole = all(isinstance(x, int) for x in (start, stop, step))
    dtype = as_dtype((int if whole else float) if dtype is None else dtype)
    size = max(0, -((start - stop) // step) if whole else math.ceil((stop - start) / step))
    for end in (start, start + (size - 1) * step) if size else ():
        check_fits("arange", int(end), dtype)
    if (start, step) == (0, 1):
        return apply(CountUp(size, dtype), device=get_device(device))
    small = max(abs(start), abs(stop), size * abs(step)) < 2**31
    steps = apply(CountUp(size, int32 if small else int64), device=get_device(device))
    return astype(steps * step + start, dtype)


def linspace(
    start: Any, stop: Any, num: Any, dtype: Any = "float32", device: DeviceLike = None
) -> Tensor:
    """A vector of `num` evenly spaced values from `start` to `stop`, both included."""
    count, start, stop = as_count("linspace", "num", num), float(start), float(stop)
    index = arange(count, device=device)
    step = (stop - start) / (count - 1) if count > 2 else 0.0  # that of two ends may not fit
    # Each half is measured from its own end, so that both ends are exact.
    rising, falling = index * step + start, stop - (count - 1 - index) * step
    return astype(where(index < (count + 1) // 2, rising, falling), dtype)
