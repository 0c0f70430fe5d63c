"""Reading and writing rows by number, which indexing by arrays comes down to.

A tensor's leading axes count as one axis of rows. The row -1 reads zeros and writes nothing.
"""

import numpy as np

from ...kernels import indexing as kernels
from ...kernels.layout import Ints
from ...kernels.plan import Buffer, Plan
from ...kernels.scatter import plan_scatter_add
from ..dispatch import Call, Gradients, Op, apply, is_recorded
from ..tensor import Tensor, readable
from .copies import astype
from .creation import arange
from .pointwise import where
from .reduce import sum
from .views import reshape


class RowNumbers(Op):
    """The rows that integer indices, one for each axis, name. A bad index sets the fault flag."""

    bounds: Ints
    blamed: str  # which of `INDEXING_OPS` the error names

    planner = kernels.plan_row_numbers


class Nonzero(Op):
    count: int

    planner = kernels.plan_nonzero


def _as_size(count: Tensor) -> int:
    count.device.download(*readable(count, is_size=True), size := np.empty((), count.dtype))
    return int(size)


def nonzero(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The rows where `mask` is set, and each row's place among them. It waits for the device."""
    count = sum(mask if mask.size < 2**31 else astype(mask, "int64"))
    return apply(Nonzero(_as_size(count)), mask)


class LastPlaces(Op):
    shape: Ints

    planner = kernels.plan_last_places


class Take(Op):
    """x[rows]. If no row repeats, `places` may say where each went: the gradient is then a take."""

    axes: int

    saved = "rows", "places"

    def plan(self, plan: Plan, x: Buffer, rows: Buffer, places: Buffer | None) -> Buffer:
        return kernels.plan_take(plan, x, rows, self.axes)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        x, rows, places = call.inputs
        if places is None:
            return (apply(ScatterAdd(x.shape[: self.axes]), dy, rows),)
        return (take(dy, places, rows.ndim, rows),)


def take(x: Tensor, rows: Tensor, axes: int = 1, places: Tensor | None = None) -> Tensor:
    """x[rows], where the first `axes` axes of `x` are its rows."""
    return apply(Take(axes), x, rows, places)


class ScatterAdd(Op):
    """Zeros whose rows have `shape`, with out[rows[i]] += values[i]."""

    shape: Ints

    saved = ("rows",)
    planner = plan_scatter_add

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (take(dy, call.inputs[1], len(self.shape)),)


def take_pixels(x: Tensor, h: Tensor, w: Tensor, inside: Tensor) -> Tensor:
    """x[n, :, h, w] where `inside`, and else zeros: (..., N, H', W') -> (..., N, H', W', C)."""
    count, _, height, width = x.shape
    image = arange(count, dtype=kernels.index_dtype(x.size), device=x.device).reshape(count, 1, 1)
    return take(x.transpose(0, 2, 3, 1), where(inside, (image * height + h) * width + w, -1), 3)


def put(x: Tensor, rows: Tensor, values: Tensor, axes: int = 1) -> Tensor:
    """What `x` holds after `x[rows] = values`. Where a row repeats, the last value wins."""
    places, winners = apply(LastPlaces(x.shape[:axes]), rows), None
    if is_recorded(values):  # a value that was overwritten gets no gradient
        own = arange(rows.size, dtype=kernels.index_dtype(rows.size), device=x.device)
        winners = where(take(places, rows, axes) == reshape(own, rows.shape), rows, -1)
    return where_rows(places >= 0, take(values, places, rows.ndim, winners), x)


def where_rows(mask: Tensor, values: Tensor, x: Tensor) -> Tensor:
    """`values` in the rows of `x` where `mask` is set."""
    return where(reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim)), values, x)
