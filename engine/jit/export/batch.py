"""Frees the batch axis: joins the listings of one function at three batch sizes.

Two of them tell how a size follows the batch's, and the third checks that it does.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ...tensor import Tensor
from ..graph import Node
from ..traced import Traced
from ..tracer import TraceError
from .capture import called_again, listing_of
from .listing import Listing, PerBatch
from .table import fields_of, name_of

Probes = dict[int, Listing]  # by batch size


def _not_free(why: str) -> TraceError:
    return TraceError(f"the batch axis cannot be free, because {why}: pass free_batch=False")


def probe(traced: Traced, recorded: Listing, names: Any, settings: Any) -> Probes:
    """Traces the last call again at other batch sizes. It has none if no input has an axis."""
    lengths = {name: x.shape[0] for name, x in recorded.inputs.items() if x.ndim}
    if names in (None, True):
        names = [name for name, n in lengths.items() if n == next(iter(lengths.values()))]
    names = [names] if isinstance(names, str) else names
    if not set(names) <= set(lengths):
        raise ValueError(f"dump: free_batch must name some of {[*lengths]}, got {names}")
    if not names:
        return {}
    # Not 1, which broadcasts, nor the recorded size, for which a model may keep its own program.
    length, probes = lengths[names[0]], {}
    for size in [n for n in (2, 3, 4) if n != length][:2] + [max(length, 16) + 1]:
        zeros = []
        for name, x in recorded.inputs.items():
            shape = (size, *x.shape[1:]) if name in names else x.shape
            zeros.append(Tensor(np.zeros(shape), x.dtype, recorded.device))
        try:
            probes[size] = listing_of(called_again(traced, zeros), *settings)
        except Exception as error:
            raise _not_free(f"the function fails on a batch of {size} ({error})") from error
    return probes


def _steps(probes: Probes) -> list[tuple[Node, ...]]:
    """Each node, as all the listings have it."""

    def outline(listing: Listing) -> Any:
        """Values go by their places, since slots differ where a model's first call makes more."""
        made = (y for node in listing.nodes for y in node.outputs)
        places: dict[Any, Any] = {x: i for i, x in enumerate([*listing.inputs.values(), *made])}
        places |= dict.fromkeys(listing.constants, "constant")
        nodes = [(name_of(node.work), [*map(places.get, node.inputs)]) for node in listing.nodes]
        return nodes, [*map(places.get, listing.outputs.values())]

    first, *others = map(outline, probes.values())
    if any(other != first for other in others):
        raise _not_free("the function applies other ops to a batch of another size")
    return list(zip(*(listing.nodes for listing in probes.values()), strict=True))


def varying(probes: Probes) -> set[int]:
    """The ids of the nodes whose fields or numbers follow the batch size."""

    def settings(listing: Listing, node: Node) -> str:
        numbers = [listing.constants[x] for x in node.inputs if x and x.by_value]
        return repr((fields_of(node.work), numbers))

    return {
        id(node)
        for nodes in _steps(probes)
        if len(set(map(settings, probes.values(), nodes))) > 1
        for node in nodes
    }


def _joined(values: Any, sizes: list[int], op: str) -> Any:
    """One value for these, with a `PerBatch` wherever they differ."""
    first = values[0]
    if isinstance(first, Tensor):
        if all(x is first or _contents(x) == _contents(first) for x in values):
            return first
    elif isinstance(first, range) and all(isinstance(x, range) for x in values):
        return slice(*_joined([(x.start, x.stop, x.step) for x in values], sizes, op))
    elif isinstance(first, tuple) and len({len(x) for x in values}) == 1:
        items = [_joined(item, sizes, op) for item in zip(*values, strict=True)]
        return getattr(first, "_make", tuple)(items)
    elif len(set(map(repr, values))) == 1:
        return first
    elif type(first) in (int, float):
        each = type(first)((values[1] - first) / (sizes[1] - sizes[0]))
        more = first - each * sizes[0]
        if np.allclose([each * size + more for size in sizes], values, 1e-12, 0):
            return PerBatch(each, more)
    raise _not_free(f"{op} gets a value that depends on the batch size, and not in proportion")


def _contents(x: Tensor) -> tuple[Any, bytes]:
    return x.shape, x.numpy().tobytes()


def with_free_batch(probes: Probes) -> Listing:
    """A listing to write to a file. It cannot be run."""
    sizes, listings = list(probes), list(probes.values())
    free = replace(listings[0], nodes=[], constants=dict(listings[0].constants), shapes={})

    def join_values(group: Any, op: str) -> None:
        if group[0] in listings[0].constants:
            values = [listing.constants[x] for listing, x in zip(listings, group, strict=True)]
            free.constants[group[0]] = _joined(values, sizes, op)
        elif group[0]:
            free.shapes[group[0]] = _joined([x.shape for x in group], sizes, op)

    for ends in ("inputs", "outputs"):
        for name in getattr(free, ends):
            join_values([getattr(listing, ends)[name] for listing in listings], name)
    for nodes in _steps(probes):
        op = nodes[0].work
        for group in zip(*(node.inputs for node in nodes), strict=True):
            join_values(group, op.name)
        join_values([node.outputs[0] for node in nodes], op.name)
        fields = {
            key: _joined([getattr(node.work, key) for node in nodes], sizes, op.name)
            for key in fields_of(op)
        }
        free.nodes.append(replace(nodes[0], work=replace(op, **fields) if fields else op))
    return free
