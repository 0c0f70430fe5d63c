"""Reading and writing by index, with NumPy's rules.

Integers and slices make a view. Arrays and masks then choose rows of it, once the axes that they
index have been moved to the front.
"""

import math
import operator
from typing import Any

import numpy as np

from ...kernels.dtypes import DType, bool_
from ...kernels.indexing import index_dtype, plan_put_row
from ...kernels.layout import Ints, broadcast_shapes
from ...kernels.plan import Buffer, Plan
from ...kernels.pointwise import plan_copy
from ..dispatch import Call, Gradients, Op, apply, is_recorded
from ..mutation import may_write_part, writing_part
from ..tensor import Tensor
from .copies import as_tensor, assign
from .reduce import sum_to
from .take import RowNumbers, nonzero, put, take, where_rows
from .views import broadcast_to, check_broadcasts, reshape, transpose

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


class Slice(Op):
    picks: Picks

    def plan(self, plan: Plan, x: Buffer) -> Buffer:
        return _picked(x, self.picks)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (apply(Paste(self.picks, call.inputs[0].shape, dy.dtype), 0.0, dy),)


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


class OverwritePart(Op):
    """`Paste` in place. Indices, of one element each, choose along `axes` of the view."""

    picks: Picks
    axes: Ints

    writes = (0,)

    def plan(self, plan: Plan, x: Buffer, value: Buffer, *indices: Buffer) -> tuple[()]:
        view = _picked(x, self.picks)
        if indices:
            order = self.axes + tuple(a for a in range(view.ndim) if a not in self.axes)
            plan_put_row(plan, view.permute(order), indices, value)
        else:
            plan_copy(plan, value, view)
        return ()


def _entry(entry: Any) -> Any:
    """One entry of an index, as None, ..., a slice, an int, or an array or tensor."""
    if entry is None or entry is Ellipsis or type(entry) in (int, slice):
        return entry
    array: Any = entry if isinstance(entry, Tensor) else np.asarray(entry)
    if isinstance(entry, list | tuple | range) and not array.size:
        return array.astype(int)
    if array.dtype.kind not in "biu":
        if array.dtype.kind == "O" and hasattr(entry, "__index__"):
            return operator.index(entry)
        got = f"{array.dtype} values" if array is entry or array.ndim else repr(entry)
        raise IndexError(
            f"indexing: takes integers, slices, None, ... and integer or bool arrays, got {got}"
        )
    is_number = isinstance(array, np.ndarray) and not array.ndim and array.dtype != bool_
    return int(array) if is_number else array


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Tensor | np.ndarray)


def _axes_used(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if _is_array(entry) and entry.dtype == bool_ else 1


def _check_range(position: int, axis: int, size: int) -> None:
    if not -size <= position < size:
        raise IndexError(f"the index {position} is out of range for axis {axis} of size {size}")


class _Index:
    """An index of `x`, taken apart."""

    def __init__(self, x: Tensor, index: Any) -> None:
        entries = [_entry(entry) for entry in (index if isinstance(index, tuple) else [index])]
        self.picks: Picks = ()
        self.shape: Ints = ()  # of the view that the picks make
        self.arrays: list[Tensor] = []
        self.bounds: Ints = ()  # for each array, the number of rows that it chooses among
        self.axes: Ints = ()  # those of the view that the arrays index

        spare = x.ndim - sum(map(_axes_used, entries))
        ellipses = sum(entry is Ellipsis for entry in entries)
        if ellipses > 1:
            raise IndexError("an index can hold only one ellipsis")
        if spare < 0:
            raise IndexError(f"{x.ndim - spare} indices are too many for the shape {x.shape}")
        axis = 0
        for entry in entries if ellipses else [*entries, Ellipsis]:
            sizes = x.shape[axis : axis + (spare if entry is Ellipsis else _axes_used(entry))]
            if entry is Ellipsis:
                self._keep(*map(range, sizes))
            elif entry is None:
                self._keep(None)
            elif isinstance(entry, slice):
                self._keep(range(sizes[0])[entry])
            elif isinstance(entry, int):
                _check_range(entry, axis, sizes[0])
                self.picks += (entry % sizes[0],)
            else:
                self._add_array(x, entry, axis, sizes)
            axis += len(sizes)

        # The arrays' axes of the result stay in place if the arrays and integers are neighbours.
        chosen = [i for i, entry in enumerate(entries) if _is_array(entry) or type(entry) is int]
        together = self.arrays and chosen[-1] - chosen[0] < len(chosen)
        self.place = min(self.axes) if together else 0

    def _keep(self, *picks: range | None) -> None:
        self.picks += picks
        self.shape += tuple(1 if pick is None else len(pick) for pick in picks)

    def _add_array(self, x: Tensor, array: Any, axis: int, sizes: Ints) -> None:
        dtype = array.dtype
        if dtype == bool_ and array.shape != sizes:
            raise IndexError(
                f"a mask of shape {array.shape} does not fit axis {axis} on of the shape {x.shape}"
            )
        if dtype != bool_ and isinstance(array, np.ndarray):  # what the host has, it checks at once
            for end in (array.min(), array.max()) if array.size else ():
                _check_range(int(end), axis, sizes[0])
            dtype = index_dtype(sizes[0])
        array, first = as_tensor(array, dtype, x.device), len(self.shape)
        if sizes:
            self._keep(*map(range, sizes))
        else:  # True or False indexes a new axis
            self._keep(None)
            array = reshape(array, 1)
        self.arrays.append(array)
        self.bounds += (math.prod(sizes),)
        self.axes += tuple(range(first, len(self.shape)))

    @property
    def mask(self) -> Tensor | None:
        """The mask, if it is the only array."""
        return self.arrays[0] if len(self.arrays) == 1 and self.arrays[0].dtype == bool_ else None

    @property
    def order(self) -> Ints:
        """The view's axes, with the indexed ones first."""
        return self.axes + tuple(a for a in range(len(self.shape)) if a not in self.axes)

    def is_whole(self, x: Tensor) -> bool:
        return self.picks == tuple(map(range, x.shape))

    def view_as_rows(self, x: Tensor) -> Tensor:
        return transpose(x if self.is_whole(x) else apply(Slice(self.picks), x), self.order)

    def rows(self) -> Tensor:
        indices = [nonzero(a)[0] if a.dtype == bool_ else a for a in self.arrays]
        try:
            broadcast_shapes("indexing", *(index.shape for index in indices))
        except ValueError as error:
            raise IndexError(str(error)) from None
        if self.mask is not None:
            return indices[0]
        return apply(RowNumbers(self.bounds, "indexing"), *indices)

    def result_order(self, row_axes: int) -> Ints:
        """Turns (the rows' axes, the others) into the order of the result."""
        others = range(row_axes, row_axes + len(self.shape) - len(self.axes))
        return (*others[: self.place], *range(row_axes), *others[self.place :])


def _undo(order: Ints) -> Ints:
    return tuple(map(order.index, range(len(order))))


def get_item(x: Tensor, key: Any) -> Tensor:
    index = _Index(x, key)
    if not index.arrays:
        return apply(Slice(index.picks), x)
    rows, places = (index.rows(), None) if index.mask is None else nonzero(index.mask)
    taken = take(index.view_as_rows(x), rows, len(index.axes), places)
    return transpose(taken, index.result_order(rows.ndim))


def _fitted(value: Tensor, shape: Ints) -> Tensor:
    """`value` without the leading axes of size 1 that it has beyond `shape`."""
    extra = max(0, value.ndim - len(shape))
    if extra and set(value.shape[:extra]) == {1}:
        value = reshape(value, value.shape[extra:])
    check_broadcasts("item assignment", value.shape, shape)
    return value


def _as_rows(value: Tensor, index: _Index, rows: Ints) -> Tensor:
    """`value` for the rows of this shape, with their axes first."""
    order = index.result_order(len(rows))
    taken = rows + tuple(index.shape[axis] for axis in index.order[len(index.axes) :])
    shape = tuple(taken[axis] for axis in order)
    return transpose(broadcast_to(_fitted(value, shape), shape), _undo(order))


def _with_rows(view: Tensor, index: _Index, value: Tensor) -> Tensor:
    """The view, whose indexed axes come first, with `value` in the chosen rows."""
    if index.mask is not None and value.size == 1:  # then the host need not count the rows
        return where_rows(index.mask, reshape(value, ()), view)
    rows = index.rows()
    return put(view, rows, _as_rows(value, index, rows.shape), len(index.axes))


def with_item(x: Tensor, key: Any, value: Any) -> Tensor:
    """What `x` holds after `x[key] = value`."""
    index = key if isinstance(key, _Index) else _Index(x, key)
    value = as_tensor(value, x.dtype, x.device)
    if index.arrays:
        value = transpose(_with_rows(index.view_as_rows(x), index, value), _undo(index.order))
        if index.is_whole(x):
            return value
    return apply(Paste(index.picks, x.shape, x.dtype), x, _fitted(value, index.shape))


def set_item(x: Tensor, key: Any, value: Any) -> None:
    """A slice or one row is written in place, unless a gradient is to flow through the write."""
    index, value = _Index(x, key), as_tensor(value, x.dtype, x.device)
    is_one_place = all(a.size == 1 and a.dtype != bool_ for a in index.arrays)
    if not (is_one_place and x.size and may_write_part(x)) or is_recorded(x, value):
        return assign(x, with_item(x, index, value))
    if index.arrays:
        value = _as_rows(value, index, max((a.shape for a in index.arrays), key=len))
    else:
        value = _fitted(value, index.shape)
    # The kernel must not read what it writes, so `x` as an operand becomes an alias.
    operands = [y.detach() if y is x else y for y in (value, *index.arrays)]
    with writing_part(x):
        apply(OverwritePart(index.picks, index.axes), x, *operands)
