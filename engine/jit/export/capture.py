"""Makes a listing of the ops that the recorder kept of a traced function's last call."""

from collections.abc import Iterator, Sequence
from typing import Any

from ....kernels.dtypes import DType
from ....kernels.plan import Buffer
from ...autodiff.tape import no_grad
from ...device import get_device
from ...nested import map_leaves
from ...observers import observers
from ...ops.converting import Converting
from ...ops.copies import Cast
from ...tensor import Tensor, wrap
from ..graph import Node
from ..passes.rewrites import rewrite
from ..static.guards import Guards
from ..static.recorder import AMBIGUOUS
from ..static.recording import Recording, Value
from ..traced import Call, Options, Traced
from ..tracer import TraceError
from .listing import Listing

Names = Sequence[str] | None


def _named(what: str, names: Names, values: list[Buffer]) -> dict[str, Buffer]:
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


def called_again(traced: Traced, tensors: Sequence[Tensor]) -> Traced:
    """A twin that has made the last call with other tensors."""
    assert traced._call
    rest, outer = iter(tensors), observers.autocast
    args, kwargs = map_leaves(lambda x: next(rest) if x is Tensor else x, traced._call.nest)
    twin = Traced(traced._function, Options(keeps_ops=True, opt_level=traced._options.opt_level))
    try:
        observers.autocast = traced._call.autocast
        with no_grad():
            twin(*args, **kwargs)
    finally:
        observers.autocast = outer
    return twin


def _refusals(function: Any, recording: Recording, call: Call) -> Iterator[str | None]:
    yield from (
        f"{x.op.name} changes state, as training and random numbers do: trace a forward pass "
        "after model.eval()"
        for x in recording.ops
        if x.op.writes
    )
    if len(set(recording.inputs)) < len(recording.inputs):
        yield "it was last called with one tensor as two arguments"
    yield recording.not_saveable
    if not recording.outputs:
        yield "it returns no tensor"
    (reached := Guards()).reach(function, "")
    if any(id(x()) in reached.tensors for x in call.tensors):
        yield AMBIGUOUS
    for value, x in recording.outside.items():
        if (x.shape, x.dtype) != (value.layout.shape, value.layout.dtype):
            yield f"a tensor of shape {value.layout.shape} has changed its shape or dtype since"


def listing_of(traced: Traced, arg_names: Names, output_names: Names) -> Listing:
    """Tensors from outside are held as themselves, and so saved as they are by now."""
    recording, call = traced._ran, traced._call
    assert isinstance(recording, Recording) and call
    if why := next(filter(None, _refusals(traced._function, recording, call)), None):
        raise TraceError(f"the function cannot be saved, because {why}")
    listing = Listing(get_device(), single=call.returns_one)
    known = {x: listing.value(x.layout) for x in recording.inputs}

    def buffer(x: Any) -> Any:
        if type(x) is not Value:
            return None if x is None else listing.constant(float(x()) if callable(x) else x)
        if x not in known and x in recording.outside:
            known[x] = listing.constant(recording.outside[x])
        elif x not in known:
            known[x] = listing.constant(wrap(recording.constants[x.register][0], *x[1:]))
        return known[x]

    for op, device, inputs, outputs in recording.ops:
        listing.device = device
        for value, y in zip(outputs, listing.add(op, *map(buffer, inputs)), strict=True):
            known.setdefault(value, y)
    listing.inputs = _named("arg", arg_names, [*map(buffer, recording.inputs)])
    listing.outputs = _named("output", output_names, [*map(buffer, recording.outputs)])
    if traced._options.opt_level:
        listing.nodes = rewrite(listing.as_graph()).nodes
    return listing.translated(_with_casts).translated(_without_copies)
