"""The graph that passes work on: nodes in the order of their running, over numbered slots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...kernels.plan import Buffer, Launch, Multiple
from ...kernels.target import Target


@dataclass(frozen=True)
class Node:
    """An `Op` at first. Once ops are expanded: a `Launch`, or what `Plan.fusible` calls some."""

    name: str
    work: Any
    inputs: tuple[Buffer | None, ...]
    outputs: tuple[Buffer, ...]
    writes: frozenset[int]  # for an op: what it overwrites, and all that it allocates
    target: Target | None = None  # for an op: what those allocations were planned for

    @cached_property
    def reads(self) -> frozenset[int]:
        return frozenset(x.slot for x in self.inputs if x)


@dataclass(frozen=True)
class Graph:
    """Slots are blocks of memory or numbers. They may be overwritten, so order matters."""

    target: Target
    nodes: list[Node]
    made: dict[int, Buffer]  # each slot that a node allocates, as a whole
    kept: frozenset[int]  # the slots that matter afterwards: results, state and fault flags
    exact: bool = True  # whether every bit must stay as eager ops give it
    eager_bytes: int = 0  # the least memory in which those ops would run one by one
    frozen: bool = False  # whether its kernels are compiled for their very sizes and strides

    @property
    def joins(self) -> bool:
        """A join is a kernel of its own, so it is for traces that pay for such compiles anyway."""
        return self.frozen or not self.exact

    def with_nodes(self, nodes: list[Node]) -> Graph:
        return replace(self, nodes=nodes)

    def temporaries(self) -> dict[int, int]:
        """The bytes of each, by slot."""
        return {slot: x.layout.nbytes for slot, x in self.made.items() if slot not in self.kept}

    def positions(self, relation: str) -> defaultdict[int, list[int]]:
        """For each slot, the nodes whose "reads" or "writes" hold it."""
        found = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for slot in getattr(node, relation):
                found[slot].append(position)
        return found


def bytes_of(x: Buffer) -> int:
    return min(x.size, x.layout.reach[1] - x.layout.reach[0]) * x.dtype.itemsize


def bytes_moved(launch: Launch) -> int:
    """What a launch reads and writes, counting each stretch of memory once."""
    return sum(size for *_, size in {(x.slot, x.offset, bytes_of(x)) for x in launch.buffers})


def renamed(value: Any, slots: Mapping[int, int]) -> Any:
    """A launch, a buffer or a tuple of its arguments, with these slots for the old ones."""
    if isinstance(value, Buffer):
        return replace(value, slot=slots[value.slot]) if value.slot in slots else value
    if isinstance(value, Multiple):
        return replace(value, value=renamed(value.value, slots))
    if isinstance(value, Launch):
        return replace(value, args={name: renamed(x, slots) for name, x in value.args.items()})
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(renamed(item, slots) for item in value)
    return value
