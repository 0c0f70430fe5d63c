"""Reading and writing by index, with NumPy's rules."""

import operator
from dataclasses import dataclass
from typing import Any

from ...kernels.dtypes import DType
from ...kernels.layout import Ints
from ...kernels.plan import Buffer, Plan
from ...kernels.pointwise import plan_copy
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Tensor
from .copies import as_tensor
from .reduce import sum_to
from .views import check_broadcasts, reshape

# For each axis: the positions to keep, one position that drops the axis, or None to add one.
Picks = tuple[range | int | None, ...]


def _picked(x: Buffer, picks: Picks) -> Buffer:
    shape, strides, skip = [], [], 0
    source = iter(x.strides)
    for pick in picks:
        stride = 0 if pick is None else next(source)
        if isinstance(pick, int):
            skip += pick * stride
        else:
            pick = range(1) if pick is None else pick
            skip += pick.start * stride if pick else 0
            shape.append(len(pick))
            strides.append(pick.step * stride)
    return x.view(tuple(shape), tuple(strides), skip)


@dataclass(frozen=True)
class Slice(Op):
    picks: Picks

    def plan(self, plan: Plan, x: Buffer) -> Buffer:
        return _picked(x, self.picks)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (apply(Paste(self.picks, call.inputs[0].shape, dy.dtype), 0.0, dy),)


@dataclass(frozen=True)
class Paste(Op):
    """A copy of `base` with `value` in the picked place. Either may be a number."""

    picks: Picks
    shape: Ints
    dtype: DType

    def plan(self, plan: Plan, base: Buffer, value: Buffer) -> Buffer:
        out = plan.empty(self.shape, self.dtype, None if base.by_value else base.layout.order)
        place = _picked(out, self.picks)
        if place.size < out.size:
            plan_copy(plan, base, out)
        plan_copy(plan, value, place)
        return out

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        value = call.inputs[1]
        return (
            apply(self, dy, 0.0) if call.wanted[0] else None,
            sum_to(apply(Slice(self.picks), dy), value.shape) if call.wanted[1] else None,
        )


def _picks(shape: Ints, index: Any) -> Picks:
    entries = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    used = sum(entry is not None and entry is not Ellipsis for entry in entries)
    if len(ellipses) > 1:
        raise IndexError("an index can hold only one ellipsis")
    if used > len(shape):
        raise IndexError(f"{used} indices are too many for a tensor of shape {shape}")
    place = ellipses[0] if ellipses else len(entries)
    entries[place : place + 1] = [slice(None)] * (len(shape) - used)
    picks: list[range | int | None] = []
    axes = iter(enumerate(shape))
    for entry in entries:
        if entry is None:
            picks.append(None)
            continue
        axis, size = next(axes)
        if isinstance(entry, slice):
            picks.append(range(size)[entry])
        elif -size <= (position := operator.index(entry)) < size:
            picks.append(position % size)
        else:
            raise IndexError(f"the index {position} is out of range for axis {axis} of size {size}")
    return tuple(picks)


def get_item(x: Tensor, index: Any) -> Tensor:
    return apply(Slice(_picks(x.shape, index)), x)


def with_item(x: Tensor, index: Any, value: Any) -> Tensor:
    """What `x` holds after `x[index] = value`."""
    picks, value = _picks(x.shape, index), as_tensor(value, x.dtype, x.device)
    shape = tuple(1 if pick is None else len(pick) for pick in picks if not isinstance(pick, int))
    extra = max(0, value.ndim - len(shape))
    if extra and set(value.shape[:extra]) == {1}:
        value = reshape(value, value.shape[extra:])
    check_broadcasts("item assignment", value.shape, shape)
    return apply(Paste(picks, x.shape, x.dtype), x, value)
