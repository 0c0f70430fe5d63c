"""Joining and splitting, which are each other's gradients."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ...kernels.join import plan_concat
from ...kernels.layout import Ints, axis_order
from ...kernels.plan import Buffer, Plan
from ..conversion import promote
from ..device import DeviceLike, get_device
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Tensor
from .arguments import as_axis, as_count, as_ints, tensor_argument
from .copies import as_tensor
from .creation import zeros
from .views import broadcast_to, expand_dims, squeeze


class Concat(Op):
    axis: int
    order: Ints | None = None  # of the result's axes in memory; by default, the pieces'

    def plan(self, plan: Plan, *pieces: Buffer) -> Buffer:
        axis, first = self.axis, pieces[0]
        others = first.shape[:axis] + first.shape[axis + 1 :]
        for x in pieces:
            if x.ndim != first.ndim or x.shape[:axis] + x.shape[axis + 1 :] != others:
                raise ValueError(
                    f"concat: the shapes may differ only along axis {axis}, "
                    f"got {first.shape} and {x.shape}"
                )
        shape = (*first.shape[:axis], sum(x.shape[axis] for x in pieces), *first.shape[axis + 1 :])
        order = self.order or axis_order(shape, [x.strides for x in pieces])
        out = plan.empty(shape, promote(*(x.dtype for x in pieces)), order)
        return plan_concat(plan, pieces, axis, out)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        cuts = accumulate((x.shape[self.axis] for x in call.inputs), initial=0)
        return apply(Split(self.axis, tuple(cuts)), dy)


class Split(Op):
    """Views. Unlike as many slices, their gradients meet in one copy."""

    axis: int
    cuts: Ints  # from 0 to the axis's size

    def plan(self, plan: Plan, x: Buffer) -> tuple[Buffer, ...]:
        return tuple(x.slice(self.axis, range(*ends)) for ends in pairwise(self.cuts))

    def backward(self, call: Call, *dys: Tensor | None) -> Gradients:
        pieces = [dy for dy in dys if dy is not None]
        if len(pieces) < len(dys):
            zero = zeros((), pieces[0].dtype, pieces[0].device)
            pieces = [
                broadcast_to(zero, y.shape) if dy is None else dy
                for y, dy in zip(call.outputs, dys, strict=True)
            ]
        return (apply(Concat(self.axis, call.inputs[0].order), *pieces),)


def _tensors(op: str, inps: Iterable[Any], device: DeviceLike) -> list[Tensor]:
    inps = list(inps)
    if not inps:
        raise ValueError(f"{op}: needs at least one tensor")
    like = next((x for x in inps if isinstance(x, Tensor)), None)
    tensors = [tensor_argument(x, like) for x in inps]
    if device is None:
        return tensors
    return [as_tensor(x, x.dtype, get_device(device)) for x in tensors]


def concat(inps: Iterable[Tensor], axis: int = 0, device: DeviceLike = None) -> Tensor:
    """Joins tensors along an axis, the only one along which their shapes may differ.

    Along axis 0, (A, C) and (B, C) -> (A + B, C).

    >>> F.concat([Tensor([1.0]), Tensor([2.0, 3.0])]).tolist()
    [1.0, 2.0, 3.0]
    """
    tensors = _tensors("concat", inps, device)
    return apply(Concat(as_axis("concat", axis, tensors[0].ndim)), *tensors)


def stack(inps: Iterable[Tensor], axis: int = 0, device: DeviceLike = None) -> Tensor:
    """Joins n tensors of one shape along a new axis: n times (A, B) -> (A, n, B) for axis 1."""
    tensors = _tensors("stack", inps, device)
    shape = tensors[0].shape
    if others := [x.shape for x in tensors if x.shape != shape]:
        raise ValueError(f"stack: the shapes must be equal, got {shape} and {others[0]}")
    axis = as_axis("stack", axis, len(shape) + 1)
    return concat([expand_dims(x, axis) for x in tensors], axis)


def split(inp: Tensor, nsplits_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Cuts an axis into so many parts, or at a list of places. The parts are views.

    For axis 0 and the places [i, j], (A, B) -> (i, B), (j - i, B) and (A - j, B). If a count does
    not divide the axis, the first parts are one longer.
    """
    inp = tensor_argument(inp)
    axis = as_axis("split", axis, inp.ndim)
    size = inp.shape[axis]
    if isinstance(nsplits_or_sections, list | tuple | range) or np.ndim(nsplits_or_sections):
        places = as_ints("split", "the places", nsplits_or_sections)
        cuts = [0, *(place + size if place < 0 else place for place in places), size]
        if cuts != sorted(cuts):
            raise ValueError(f"split: the places must rise from 0 to {size}, got {places}")
    else:
        count = as_count("split", "the number of parts", nsplits_or_sections, least=1)
        cuts = [i * (size // count) + min(i, size % count) for i in range(count + 1)]
    return list(apply(Split(axis, tuple(cuts)), inp))


def unstack(x: Tensor, axis: int = 0) -> list[Tensor]:
    """The inverse of `stack`."""
    return [squeeze(part, axis) for part in split(x, x.shape[axis], axis)]
