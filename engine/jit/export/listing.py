"""A listing: a function's ops before any fusion, views included. It is what a file holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ....kernels.layout import Layout
from ....kernels.plan import Buffer
from ...device.base import Device
from ...dispatch import NUMBERS, Op, apply, planned
from ...tensor import Tensor, layout_of
from ..graph import Graph, Node
from ..passes.dead_code import eliminate_dead_code

# Is given a new listing, a node, and that node's inputs there. Returns its outputs there.
Translate = Callable[["Listing", Node, list[Any]], Sequence[Buffer]]


@dataclass(frozen=True)
class PerBatch:
    """The number `each * batch size + more`."""

    each: Any
    more: Any


@dataclass
class Listing:
    """Each value is a buffer with a slot of its own, and none is ever overwritten."""

    device: Device
    inputs: dict[str, Buffer] = field(default_factory=dict)
    constants: dict[Buffer, Any] = field(default_factory=dict)  # tensors and numbers
    nodes: list[Node] = field(default_factory=list)
    outputs: dict[str, Buffer] = field(default_factory=dict)
    single: bool = False  # whether the function returned a bare tensor
    slots: int = 0
    # With a free batch axis: each value's shape. These, fields and numbers may hold a `PerBatch`.
    shapes: dict[Buffer, tuple[Any, ...]] = field(default_factory=dict)

    def value(self, layout: Layout, by_value: bool = False) -> Buffer:
        if min(layout.shape, default=0) < 0:
            raise ValueError(f"a size cannot be below 0, and a value has the shape {layout.shape}")
        self.slots += 1
        return Buffer(self.slots - 1, layout, 0, by_value)

    def constant(self, x: Tensor | float) -> Buffer:
        is_number = not isinstance(x, Tensor)
        layout = layout_of(x) if isinstance(x, Tensor) else Layout((), (), NUMBERS[type(x)])
        self.constants[value := self.value(layout, is_number)] = x
        return value

    def add(self, op: Op, *inputs: Buffer | None) -> tuple[Buffer, ...]:
        """Plans the op, which checks it and gives its outputs' layouts. Nothing is compiled."""
        given = (x and (self.constants[x] if x.by_value else x.layout) for x in inputs)
        kinds = [x if isinstance(x, Layout) else type(x) for x in given]
        plan = planned((op, *kinds), self.device).plan
        for y in plan.outputs:
            whole, skip = plan.slots[y.slot], y.offset // y.dtype.itemsize
            low, high = whole.layout.reach if whole else (0, 0)
            if y.size and not low <= skip + y.layout.reach[0] < skip + y.layout.reach[1] <= high:
                raise ValueError(f"{op.name}: a view reaches outside its tensor")
        outputs = tuple(self.value(y.layout) for y in plan.outputs)
        self.nodes.append(Node(op.name, op, inputs, outputs, frozenset(y.slot for y in outputs)))
        return outputs

    def shape(self, x: Buffer) -> tuple[Any, ...]:
        return self.shapes.get(x, x.shape)

    def as_graph(self) -> Graph:
        kept = frozenset(y.slot for y in self.outputs.values())
        return Graph(self.device.target, self.nodes, {}, kept)

    def translated(self, translate: Translate) -> Listing:
        """A new listing, built node by node, without what its outputs do not need."""
        new = replace(self, constants=dict(self.constants), nodes=[], shapes={})
        values: dict[Any, Buffer] = {}
        for node in eliminate_dead_code(self.as_graph()).nodes:
            outputs = translate(new, node, [values.get(x, x) for x in node.inputs])
            values.update(zip(node.outputs, outputs, strict=True))
        new.outputs = {name: values.get(y, y) for name, y in self.outputs.items()}
        new.nodes = eliminate_dead_code(new.as_graph()).nodes
        used = {*new.outputs.values(), *(x for node in new.nodes for x in node.inputs)}
        new.constants = {x: value for x, value in new.constants.items() if x in used}
        return new

    def run(self, *inputs: Tensor) -> list[Tensor]:
        values = self.constants | dict(zip(self.inputs.values(), inputs, strict=True))
        for node in self.nodes:
            values.update(zip(node.outputs, self.compute(node, values), strict=True))
        return [+values[y] for y in self.outputs.values()]

    def compute(self, node: Node, values: dict[Any, Any]) -> tuple[Tensor, ...]:
        result = apply(node.work, *map(values.get, node.inputs), device=self.device)
        return result if isinstance(result, tuple) else (result,)
