"""Lets the products that read a cast convert its source instead, as they load it."""

from dataclasses import replace

from ....kernels.dtypes import FLOATS
from ....kernels.plan import Buffer, Plan
from ...ops.converting import Converting, Gemm, Rounding
from ...ops.copies import Cast
from ..graph import Graph, Node


def _planned(graph: Graph, node: Node) -> Plan:
    plan = Plan(node.target or graph.target, node.inputs)
    node.work.plan(plan, *node.inputs)
    return plan


def _reading(graph: Graph, node: Node, cast: Buffer, source: Buffer) -> Node | None:
    """The node with `source` for `cast`, if it is a product that keeps its buffers and tiles."""
    op = Converting(node.work, Rounding(cast.dtype)) if isinstance(node.work, Gemm) else node.work
    if not isinstance(op, Converting) or op.rounding.dtype != cast.dtype:
        return None
    inputs = tuple(
        source.view(x.shape, x.strides, x.offset // x.dtype.itemsize)
        if x and x.slot == cast.slot
        else x
        for x in node.inputs
    )
    new = replace(node, work=op, inputs=inputs)
    before, after = _planned(graph, node), _planned(graph, new)
    # A depthwise convolution has no choices, and its sums follow the layout of its loads.
    return new if after.choices and after.allocations == before.allocations else None


def fuse_casts(graph: Graph) -> Graph:
    """Under autocast, these are the gradients that float32 ops hand to 16-bit products."""
    nodes = [*graph.nodes]
    readers, writers = graph.positions("reads"), graph.positions("writes")
    for start, node in enumerate(graph.nodes):
        if not (isinstance(node.work, Cast) and (source := node.inputs[0])):
            continue
        cast, users = node.outputs[0], readers[node.outputs[0].slot]
        if (
            {source.dtype, cast.dtype} <= FLOATS
            and source.dtype.itemsize > cast.dtype.itemsize
            and source.strides == cast.strides
            and cast.slot not in graph.kept
            and not any(start < i <= max(users, default=0) for i in writers[source.slot])
        ):
            changed = {i: new for i in users if (new := _reading(graph, nodes[i], cast, source))}
            if len(changed) == len(users):
                nodes = [changed.get(i, x) for i, x in enumerate(nodes)]
    return graph.with_nodes(nodes)
