"""Fuses a pointwise launch into the matmul or the convolution before it."""

from dataclasses import replace
from functools import partial

from ....kernels.plan import Buffer
from ....kernels.pointwise import Chain, Epilogue, Product
from ..graph import Graph, Node
from .fusion import carried, fills, fuse_pairs, joined


def _fuse(graph: Graph, maker: Node, user: Node, view: Buffer) -> Node | None:
    product: Product = maker.work
    chain: Chain = user.work
    out, whole = chain.out, graph.made.get(chain.out.slot)
    # The product's own order in memory must be that of the chain's result.
    if not (fills(out, whole) and fills(view, product.out)) or out.slot in maker.reads | user.reads:
        return None
    operands = carried(chain.operands, out, product.out)
    if operands is None or (view.shape, view.strides) != (out.shape, out.strides):
        return None
    raw = replace(product.out, slot=-1)
    so_far = Chain(product.epilogue.steps, (raw, *product.epilogue.operands), product.out)
    both = joined(so_far, replace(chain, operands=operands))
    if both is None:
        return None
    fused = Product(product.plan, Epilogue(both.steps, both.operands[1:]), out)
    inputs = tuple(x for x in (*maker.inputs, *user.inputs) if x and x.slot != view.slot)
    writes = maker.writes - {view.slot} | user.writes
    return Node(f"{maker.name}+{user.name}", fused, inputs, (), writes)


def fuse_epilogues(graph: Graph) -> Graph:
    return fuse_pairs(graph, Product, partial(_fuse, graph))
