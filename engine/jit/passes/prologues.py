"""Lets a pooling compute the chain before it as it loads, so that its input is never stored."""

from ....kernels.pointwise import Chain, Reader
from ..graph import Graph, Node, bytes_of
from .expand import launches_node, plan_from
from .fusion import fills


def _is_cheap(chain: Chain) -> bool:
    """Whether computing it again reads little more than its result would be."""
    return 8 * sum(map(bytes_of, chain.operands)) <= 9 * bytes_of(chain.out)


def fuse_prologues(graph: Graph) -> Graph:
    """The chain is then dead, or has one reader left to fuse with, such as a ReLU's VJP."""
    nodes, readers, writers = [*graph.nodes], graph.positions("reads"), graph.positions("writes")
    for end, node in enumerate(graph.nodes):
        if not isinstance(node.work, Reader) or len(writers[node.work.source.slot]) != 1:
            continue
        source = node.work.source
        maker: Node = nodes[start := writers[source.slot][0]]
        others = [nodes[i].work for i in readers[source.slot] if i != end]
        if (
            isinstance(maker.work, Chain)
            and source == maker.work.out
            and fills(source, graph.made.get(source.slot))
            and source.slot not in graph.kept
            and (not others or (_is_cheap(maker.work) and [*map(type, others)] == [Chain]))
            and not any(start <= i < end for slot in maker.reads for i in writers[slot])
        ):
            node.work.plan(plan := plan_from(graph.target, 0), maker.work)
            nodes[end] = launches_node(f"{maker.name}+{node.name}", plan.launches[0], plan.launches)
    return graph.with_nodes(nodes)
