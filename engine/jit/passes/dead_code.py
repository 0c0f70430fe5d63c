"""Drops what nothing needs."""

from ..graph import Graph


def eliminate_dead_code(graph: Graph) -> Graph:
    needed, alive = set(graph.kept), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.writes):
            needed |= node.reads
            alive.append(node)
    return graph.with_nodes(alive[::-1])
