"""Joins a program's launches: in turn, by rows, side by side, and through the last to arrive."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ....kernels.bodies import Branch, join
from ....kernels.dtypes import float32
from ....kernels.plan import Choice, Launch, Plan
from ...device.base import Device
from ...device.compiler import in_parallel
from ...device.report import fits
from ..graph import Graph
from .rules import Rules, in_turn
from .schedule import grouped


class Join(NamedTuple):
    """A candidate for the tuner."""

    joined: int


def _pieces(launch: Launch) -> list[Launch]:
    first, *others = [*map(launch.varied, launch.joining.pieces)] or [launch]
    return [first, *(replace(x, choices=()) for x in others)]


def _choice(branches: Sequence[Branch], apart: Sequence[Launch]) -> Choice:
    together = replace(join(branches), choices=tuple(c for x in apart for c in x.choices))
    facts = [(x.name, x.grid, [y.layout for y in x.buffers]) for x in together.members]
    digest = hashlib.sha256(repr((facts, together.args["starts"])).encode()).hexdigest()[:12]

    def fill(plan: Plan, candidate: Join) -> None:
        plan.launches += [together] if candidate.joined else apart

    return Choice(f"join {' '.join(x.name for x in apart)} {digest}", _JOINS, fill, (), float32)


_JOINS = Join(1), Join(0)


def joined(launches: Sequence[Launch], graph: Graph, device: Device) -> list[Launch]:
    """Fewer launches that do the same. A join that would spill is cut in two, and tried again."""
    rules = Rules(device.target, graph.exact)

    def planned(branches: Sequence[Branch]) -> list[Launch]:
        apart = rules.originals([x for branch in branches for x in branch.launches])
        if len(apart) == 1:
            return apart
        plan = Plan(device.target, ())
        plan.choose(_choice(branches, apart))
        if len(plan.launches) > 1 or fits(device, plan.launches[0]):
            return plan.launches
        halves = apart[: len(apart) // 2], apart[len(apart) // 2 :]
        if plan.launches[0].grid[0] == 1:  # side by side, its bodies could not share memory
            return [x for half in halves for x in planned([Branch(in_turn(half))])]
        return [x for half in halves for group in grouped(half, rules) for x in planned(group)]

    pieces = [x for launch in launches for x in _pieces(launch)]
    groups = grouped(pieces, rules, graph.temporaries(), graph.eager_bytes)
    return [x for found in in_parallel(planned, groups) for x in found]
