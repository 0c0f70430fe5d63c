"""The log of one traced call, from which `dump` makes a listing."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from ....kernels.dtypes import DType
from ....kernels.plan import Buffer
from ...autodiff.tape import no_grad
from ...device import get_device
from ...device.base import Storage
from ...dispatch import LoadedPlan
from ...nested import leaves, map_leaves
from ...observers import observers
from ...ops.converting import Converting
from ...ops.copies import Cast
from ...tensor import Tensor, new_key, wrap
from ..graph import Node
from ..passes.rewrites import rewrite
from ..static.guards import Guards
from ..traced import Traced
from ..tracer import TraceError
from .listing import Listing

_AMBIGUOUS = "an argument of its last call is also a tensor that it names: call it with new data"


def _named(what: str, names: Sequence[str] | None, values: list[Buffer]) -> dict[str, Buffer]:
    names = [f"{what}_{i}" for i in range(len(values))] if names is None else names
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != len(values) or len({x for x in names if isinstance(x, str)}) != len(names):
        raise ValueError(f"dump: {what}_names must be {len(values)} different strings, got {names}")
    return dict(zip(names, values, strict=True))


def _without_copies(listing: Listing, node: Node, inputs: list[Any]) -> Sequence[Buffer]:
    if isinstance(node.work, Cast) and node.outputs[0].dtype == inputs[0].dtype:
        return inputs
    return listing.add(node.work, *inputs)


def _with_casts(listing: Listing, node: Node, inputs: list[Any]) -> Sequence[Buffer]:
    """A file spells a product's conversions out, so that those of its weights can be folded."""
    if not isinstance(node.work, Converting):
        return listing.add(node.work, *inputs)

    def cast(x: Any, dtype: DType) -> Any:
        return listing.add(Cast(dtype), x)[0] if x and x.dtype != dtype else x

    rounding = node.work.rounding
    outputs = listing.add(node.work.op, *(cast(x, rounding.dtype) for x in inputs))
    return [cast(y, rounding.result(i)) for i, y in enumerate(outputs)]


class Log:
    """Knows a value by its place in memory, since `detach` and `assign` apply no op."""

    def note_call(self, args: Any, kwargs: Any) -> None:
        """Keeps the call without its tensors, for `again`."""
        self._call = map_leaves(lambda x: Tensor if isinstance(x, Tensor) else x, (args, kwargs))
        self._autocast = observers.autocast

    def again(self, tensors: Sequence[Tensor]) -> "Log":
        """The log of the same call on other tensors."""
        rest = iter(tensors)
        args, kwargs = map_leaves(lambda x: next(rest) if x is Tensor else x, self._call)
        traced = Traced(self._function, False, False, 0, False, Log)
        outer, observers.autocast = observers.autocast, self._autocast
        try:
            with no_grad():
                traced(*args, **kwargs)
        finally:
            observers.autocast = outer
        assert traced._log
        return traced._log

    def begin(self, function: Any, arguments: Sequence[Tensor]) -> None:
        self._listing = Listing(arguments[0].device if arguments else get_device())
        self._values: WeakKeyDictionary[Storage, dict[Any, Buffer]] = WeakKeyDictionary()
        self._function, self._first_key = function, new_key()
        self._refusal: str | None = None
        self._arguments = [weakref.ref(x) for x in arguments]
        self._inputs = [self._listing.value(x._layout) for x in arguments]
        self._outside = dict(zip(map(id, arguments), self._inputs, strict=True))
        for x, value in zip(arguments, self._inputs, strict=True):
            if self._known(x).setdefault((x._offset, x._layout), value) != value:
                self.refuse("it was last called with one tensor as two arguments")

    def refuse(self, why: str) -> None:
        self._refusal = self._refusal or why

    def _known(self, x: Tensor) -> dict[Any, Buffer]:
        return self._values.setdefault(x._storage, {})

    def note_use(self, x: Tensor) -> None:
        """A tensor from outside is held as itself, so that `dump` saves what it holds by then."""
        if x._born < self._first_key and id(x) not in self._outside:
            self._outside[id(x)] = value = self._listing.constant(x)
            if self._known(x).setdefault((x._offset, x._layout), value) in self._inputs:
                self.refuse(_AMBIGUOUS)

    def note_move(self, x: Tensor, value: Tensor) -> None:
        self.note_use(value)
        if x._born < self._first_key and self._outside.get(id(x)) not in self._inputs:
            self.refuse(f"it writes to a tensor of shape {x.shape} from outside")

    def _value(self, x: Any) -> Buffer:
        if not isinstance(x, Tensor):
            return self._listing.constant(x)
        self.note_use(x)
        if (value := self._outside.get(id(x))) in self._listing.constants:
            return value
        known, place = self._known(x), (x._offset, x._layout)
        if place not in known:
            known[place] = self._listing.constant(wrap(x._storage, *place))
        return known[place]

    def add(self, loaded: LoadedPlan, inputs: Sequence[Any], made: Sequence[Storage]) -> None:
        if loaded.op.writes:
            self.refuse(
                f"{loaded.op.name} changes state, as training and random numbers do: trace a "
                "forward pass after model.eval()"
            )
        if self._refusal:
            return
        self._listing.device = loaded.device
        outputs = self._listing.add(
            loaded.op, *(x if x is None else self._value(x) for x in inputs)
        )
        for (slot, offset, layout), y in zip(loaded.outputs, outputs, strict=True):
            storage = made[slot] if slot < 0 else inputs[slot]._storage
            start = 0 if slot < 0 else inputs[slot]._offset
            self._values.setdefault(storage, {}).setdefault((start + offset, layout), y)

    def finish(self, result: Any) -> None:
        tensors = [y for y in leaves(result) if isinstance(y, Tensor)]
        if not tensors:
            self.refuse("it returns no tensor")
        self._outputs = [] if self._refusal else [*map(self._value, tensors)]
        self._listing.single = isinstance(result, Tensor)

    def listing(
        self, arg_names: Sequence[str] | None, output_names: Sequence[str] | None, opt_level: int
    ) -> Listing:
        (reached := Guards()).reach(self._function, "")
        if any(id(x()) in reached.tensors for x in self._arguments):
            self.refuse(_AMBIGUOUS)
        for value, x in self._listing.constants.items():
            if isinstance(x, Tensor) and (x.shape, x.dtype) != (value.shape, value.dtype):
                self.refuse(f"a tensor of shape {value.shape} has changed its shape or dtype since")
        if self._refusal:
            raise TraceError(f"the function cannot be saved, because {self._refusal}")
        inputs = _named("arg", arg_names, self._inputs)
        listing = replace(
            self._listing, inputs=inputs, outputs=_named("output", output_names, self._outputs)
        )
        if opt_level:
            listing.nodes = rewrite(listing.as_graph()).nodes
        return listing.translated(_with_casts).translated(_without_copies)
