"""The kernels that are really launched. Every other one is a body, which these run.

A body takes its program's number as its first argument, and `plan.writes` marks what it stores to.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from .dtypes import int32
from .layout import Layout
from .plan import Buffer, Launch

# What comes before a body of a joined launch.
BESIDE, BARRIER, TICKET = map(tl.constexpr, range(3))

# Zeros, which each launch leaves so. A program that has joins gives this slot its memory.
TICKETS = Buffer(-2, Layout.dense((1024,), int32))

# The compiled function takes its body's name, which NVIDIA's profilers then show.
_named = triton.jit(repr=lambda specialization: specialization.constants["NAME"])


@_named
def alone(arguments: tl.tuple, BODY: tl.constexpr, INDEX: tl.constexpr, NAME: tl.constexpr) -> None:
    """The number is as wide as the sizes: 64 bits only in launches that need them."""
    BODY(tl.program_id(0).to(INDEX), *arguments)


@triton.jit
def last_to_arrive(ticket: tl.tensor, arrivals: tl.tensor) -> tl.tensor:
    """Whether all the others have been here, and so have stored their results. None waits."""
    tl.debug_barrier()  # one thread takes the ticket, for the stores of all
    last = tl.atomic_add(ticket, 1, sem="acq_rel") == arrivals - 1
    tl.debug_barrier()
    if last:
        tl.store(ticket, 0)  # for the next launch
    return last


@triton.jit
def joined(
    arguments: tl.tuple,
    starts: tl.tuple,
    counts: tl.tuple,
    tickets: tl.tensor,
    BODIES: tl.constexpr,
    BEFORE: tl.constexpr,
) -> None:
    """Runs several bodies. `own` is this program's number among those that run one, or negative.

    Before a body comes one of three things:
    - BESIDE, with (first, programs): it takes the next stretch of the grid.
    - BARRIER: the programs that ran the body before it go on with this one.
    - TICKET, with (first ticket, groups, arrivals): only the last of each group goes on.
    With a count (each, total), a program does the work of that many of the body's own.
    """
    own = tl.program_id(0)
    for s in tl.static_range(len(BODIES)):
        if BEFORE[s] == BESIDE:
            own = tl.program_id(0) - starts[s][0]
            own = tl.where(own < starts[s][1], own, -1)
        elif BEFORE[s] == BARRIER:
            tl.debug_barrier()
        elif own >= 0:
            own %= starts[s][1]
            own = tl.where(last_to_arrive(tickets + starts[s][0] + own, starts[s][2]), own, -1)
        if own >= 0:
            if len(counts[s]) == 0:
                BODIES[s](own, *arguments[s])
            else:
                first = own * counts[s][0]
                for number in range(first, tl.minimum(first + counts[s][0], counts[s][1])):
                    BODIES[s](number, *arguments[s])


def is_body(launch: Launch) -> bool:
    """A user's kernel is not: it asks for its own program's number."""
    return hasattr(launch.kernel, "writes")


class Run(NamedTuple):
    """Launches that the same programs run in turn. One program stands for `each` of their own."""

    programs: int
    launches: tuple[Launch, ...]
    each: tuple[int, ...]


class Branch(NamedTuple):
    """A run, and perhaps a second, whose programs are the last to arrive of the first one's."""

    head: Run
    tail: Run | None = None

    @property
    def launches(self) -> tuple[Launch, ...]:
        return self.head.launches + (self.tail.launches if self.tail else ())


def tickets_of(branches: Sequence[Branch]) -> int:
    return sum(tail.programs for _, tail in branches if tail)


def join(branches: Sequence[Branch]) -> Launch:
    """One launch, with the branches side by side."""
    steps: list[tuple[int, tuple[int, ...]]] = []
    counts: list[tuple[int, ...]] = []
    programs = 0
    for number, (head, tail) in enumerate(branches):
        entries = [(head, BESIDE, (programs, head.programs))]
        if tail:
            ticket = tickets_of(branches[:number]), tail.programs, head.programs // tail.programs
            entries.append((tail, TICKET, ticket))  # type: ignore[arg-type]
        for run, before, start in entries:
            steps += [(before.value, start)] + [(BARRIER.value, ())] * (len(run.launches) - 1)
            for x, each in zip(run.launches, run.each, strict=True):
                assert run.programs * each >= x.grid[0], f"{x.name} has programs beyond its rows"
                counts.append(() if x.grid[0] == run.programs and each == 1 else (each, x.grid[0]))
        programs += head.programs
    members = tuple(x for branch in branches for x in branch.launches)
    args = {
        "arguments": members,
        "starts": tuple(start for _, start in steps),
        "counts": tuple(counts),
        "tickets": TICKETS.slice(0, range(tickets_of(branches))) if tickets_of(branches) else None,
        "BODIES": tuple(x.kernel for x in members),
        "BEFORE": tuple(before for before, _ in steps),
    }
    options = {name: max(x.options[name] for x in members) for name in members[0].options}
    launch = Launch(joined, (programs, 1, 1), args, frozenset({"tickets"}), options)
    return replace(launch, frozen=members[0].frozen, op=", ".join(x.op for x in members))
