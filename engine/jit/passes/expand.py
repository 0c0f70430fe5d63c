"""Replaces each op with its launches, keeping together those that can be fused."""

from collections.abc import Iterator, Sequence
from typing import Any

from ....kernels.plan import Launch, Plan
from ....kernels.pointwise import Chain
from ....kernels.target import Target
from ..graph import Graph, Node


def chain_node(name: str, chain: Chain) -> Node:
    return Node(name, chain, chain.operands, (chain.out,), frozenset({chain.out.slot}))


def launches_node(name: str, work: Any, launches: Sequence[Launch]) -> Node:
    seen = tuple(x for launch in launches for x in launch.buffers)
    writes = frozenset(x.slot for launch in launches for x in launch.written)
    return Node(name, work, seen, (), writes)


def plan_from(target: Target, slot: int) -> Plan:
    """A plan whose new buffers take the slots from this one on."""
    return Plan(target, range(slot))  # type: ignore[arg-type]


def _expanded(graph: Graph, node: Node) -> Iterator[Node]:
    plan = plan_from(node.target or graph.target, min(node.writes - node.reads, default=0))
    node.work.plan(plan, *node.inputs)
    first = 0
    while first < len(plan.launches):
        end, work = plan.fusible.get(first, (first + 1, plan.launches[first]))
        if isinstance(work, Chain):
            yield chain_node(node.name, work)
        else:
            yield launches_node(node.name, work, plan.launches[first:end])
        first = end


def expand(graph: Graph) -> Graph:
    return graph.with_nodes([part for node in graph.nodes for part in _expanded(graph, node)])
