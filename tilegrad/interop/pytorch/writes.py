"""PyTorch's in-place ops, for tensors that are values.

A write makes a new value. If its target is a view, the tensor that it shows gets a new value too,
and that tensor's other views are taken again when they are next read.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...engine.observers import observers
from ...engine.ops.indexing import with_item
from ...engine.ops.take import put
from ...engine.ops.views import Alias
from ...engine.tensor import Tensor, layout_of, memory_of
from .aten import TABLE, choosing, shapes
from .program import Slot, Step

_RESHAPES = {
    TABLE[x] for x in ("flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view_as")
}


@dataclass(eq=False)
class Variable:
    """What a node of PyTorch's graph holds at this point in the graph."""

    slot: Slot
    base: Variable | None = None  # of a view
    view: Step | None = None  # how it is made from that, which is the step's first argument
    version: int = 0  # the root's count of writes, as of `slot`
    role: str = "result"  # or "state", "input" or "constant"

    @property
    def root(self) -> Variable:
        return self if self.base is None else self.base.root

    def path(self) -> list[list[Any]]:
        """The views that lead here from the root: each a function, and its other arguments."""
        if self.base is None or self.view is None:
            return []
        return [*self.base.path(), [self.view.function, self.view.args[1:], self.view.kwargs]]


def written(base: Tensor, value: Tensor, path: list[list[Any]]) -> Tensor:
    """What `base` holds once `value` is written to the view at the end of `path`."""
    if not path:
        return +value
    (function, args, kwargs), *rest = path
    view = function(base, *args, **kwargs)
    piece = None if isinstance(view, Tensor) else rest.pop(0)[1][0]  # of a split
    view = view if piece is None else view[piece]
    value = written(view, value, rest)
    is_whole = memory_of(view) == memory_of(base) and layout_of(view) is layout_of(base)
    if function in _RESHAPES or is_whole:
        return value.reshape(base.shape)
    if function is shapes.select:
        return with_item(base, shapes.along(base, *args), value)
    if function is shapes.part:
        start, end, step = [*args[1:], None, None, None][:3]
        return with_item(base, shapes.along(base, args[0], slice(start, end, step)), value)
    places = function(choosing.places_of(base), *args, **kwargs)
    return put(base, places if piece is None else places[piece], value, base.ndim)


def with_gradient_of(old: Tensor, new: Tensor) -> Tensor:
    """After a write that autograd did not see, gradients still flow to the old value."""
    y = new.detach()
    for tape in observers.tapes:
        tape.record(Alias(), [old], [y])
    return y
