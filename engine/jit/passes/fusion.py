"""What both kinds of fusion share: finding the pairs, and joining two chains."""

from collections.abc import Callable
from dataclasses import replace

from ....kernels.layout import reshaped_strides
from ....kernels.plan import Buffer
from ....kernels.pointwise import Chain, Step
from ..graph import Graph, Node

# A kernel's registers and its time to compile grow with these.
_MOST_STEPS, _MOST_OPERANDS = 32, 16


def fills(view: Buffer, whole: Buffer | None) -> bool:
    return bool(whole and view.offset == 0 and view.size == whole.size and view.layout.is_dense)


def carried(operands: tuple[Buffer, ...], old: Buffer, new: Buffer) -> tuple[Buffer, ...] | None:
    """Operands that match `old` element for element, made to match `new` instead.

    Both are dense views of one block. The result is None if some operand would need a copy.
    """
    order, views = new.layout.order, []
    for x in operands:
        in_memory_order = x.broadcast(old.shape).permute(old.layout.order)
        strides = reshaped_strides(in_memory_order.layout, new.permute(order).shape)
        if strides is None:
            return None
        views.append(x.view(new.shape, tuple(strides[order.index(a)] for a in range(new.ndim))))
    return tuple(views)


def joined(first: Chain, second: Chain) -> Chain | None:
    """One chain, with the result of `first` wherever `second` reads its slot."""
    others = [x for x in second.operands if x.slot != first.out.slot]
    operands = list(dict.fromkeys([*first.operands, *others]))
    if len(first.steps) + len(second.steps) > _MOST_STEPS or len(operands) > _MOST_OPERANDS:
        return None
    steps: list[Step] = []
    result = 0  # with no steps, a chain gives its first operand
    for chain in (first, second):
        places = [result if x.slot == first.out.slot else operands.index(x) for x in chain.operands]
        for step in chain.steps:
            places.append(len(operands) + len(steps))
            steps.append(replace(step, reads=tuple(places[i] for i in step.reads)))
        result = places[-1] if chain.steps else 0
    return Chain(tuple(steps), tuple(operands), second.out)


def fuse_pairs(
    graph: Graph, kind: type, fuse: Callable[[Node, Node, Buffer], Node | None]
) -> Graph:
    """Calls `fuse(maker, chain, view)` wherever a chain alone reads what a node of this kind made.

    The fused node stands where the chain stood.
    """
    nodes: list[Node | None] = [*graph.nodes]
    readers, writers = graph.positions("reads"), graph.positions("writes")
    # The nodes that have been fused into later ones, which now read and write for them.
    moved: dict[int, int] = {}

    def now(positions: list[int]) -> set[int]:
        found = set()
        for position in positions:
            while position in moved:
                position = moved[position]
            found.add(position)
        return found

    def may_move(maker: Node, start: int, end: int) -> bool:
        clashes = [writers[slot] for slot in maker.reads] + [readers[slot] for slot in maker.writes]
        return not any(start < i < end for positions in clashes for i in now(positions))

    for end, user in enumerate(graph.nodes):
        for slot in sorted(user.reads - graph.kept) if isinstance(user.work, Chain) else ():
            if len(made_by := now(writers[slot])) != 1 or now(readers[slot]) - made_by != {end}:
                continue
            start = made_by.pop()
            maker, views = nodes[start], {x for x in user.inputs if x and x.slot == slot}
            if not (maker and isinstance(maker.work, kind) and len(views) == 1):
                continue
            out = maker.work.out  # type: ignore[attr-defined]
            whole = out.slot == slot and fills(out, graph.made.get(slot))
            if whole and may_move(maker, start, end) and (both := fuse(maker, user, views.pop())):
                nodes[start], nodes[end], moved[start], user = None, both, end, both
                if not isinstance(both.work, Chain):
                    break
    return graph.with_nodes([node for node in nodes if node])
