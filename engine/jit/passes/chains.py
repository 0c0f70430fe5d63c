"""Fuses pointwise launches into one another."""

from dataclasses import replace

from ....kernels.plan import Buffer
from ....kernels.pointwise import Chain
from ..graph import Graph, Node
from .expand import chain_node
from .fusion import carried, fills, fuse_pairs, joined


def _fuse(maker: Node, user: Node, view: Buffer) -> Node | None:
    first: Chain = maker.work
    unrepeated = tuple(
        n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True)
    )
    view = view.view(unrepeated, view.strides)
    operands = carried(first.operands, first.out, view) if fills(view, first.out) else None
    chain = operands is not None and joined(replace(first, operands=operands), user.work)
    # A chain may overwrite what it reads only if each element is read where it is written.
    if not chain or any(x.slot == chain.out.slot and x != chain.out for x in chain.operands):
        return None
    return chain_node(f"{maker.name}+{user.name}", chain)


def fuse_chains(graph: Graph) -> Graph:
    return fuse_pairs(graph, Chain, _fuse)
