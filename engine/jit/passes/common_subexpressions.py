"""Common subexpression elimination: equal ops on equal inputs are computed once."""

from collections import Counter
from dataclasses import replace
from typing import Any

from ..graph import Graph, Node, renamed


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    """Random ops never match, since their counter is overwritten between any two."""
    writers = graph.positions("writes")
    versions: Counter[int] = Counter()
    earlier: dict[Any, Node] = {}
    slots: dict[int, int] = {}
    nodes = []
    for node in graph.nodes:
        node = replace(node, inputs=renamed(node.inputs, slots))
        key = node.work, node.inputs, tuple(versions[x.slot] for x in node.inputs if x)
        versions.update(node.writes)
        pure = not node.work.writes and all(len(writers[slot]) == 1 for slot in node.writes)
        if pure and key in earlier and graph.kept.isdisjoint(node.writes):
            slots.update(zip(sorted(node.writes), sorted(earlier[key].writes), strict=True))
            continue
        if pure:
            earlier[key] = node
        nodes.append(node)
    return graph.with_nodes(nodes)
