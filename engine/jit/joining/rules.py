"""Which launches can share programs or a grid, and whether that is likely to pay.

Costs are in bytes that one multiprocessor moves. They only guess, and the tuner has the last word.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import combinations

from ....kernels.bodies import TICKETS, Branch, Run, is_body, tickets_of
from ....kernels.plan import Buffer, Const, Launch, buffers_in, leaves
from ....kernels.target import Target
from ..dependencies import overlap
from ..graph import bytes_moved

# 64 bytes a cycle, for the 1.3 µs that NVIDIA gives between dependent nodes of a graph.
LAUNCH_BYTES = 128 << 10
_TURN_BYTES = LAUNCH_BYTES // 8  # a turn of a loop waits for memory, however little it moves
_MOST_BODIES = 20  # the time to compile grows with them
_MOST_PARAMETER_BYTES = 4096  # CUDA's limit


def alone(launch: Launch) -> Branch:
    return Branch(Run(launch.grid[0], (launch,), (1,)))


def in_turn(launches: Sequence[Launch]) -> Run:
    return Run(1, tuple(launches), tuple(x.grid[0] for x in launches))


def _work(launch: Launch) -> int:
    return max(bytes_moved(launch), launch.grid[0] * launch.joining.turns * _TURN_BYTES)


def _accesses(launch: Launch) -> Iterator[tuple[Buffer, bool, int]]:
    """Each buffer, whether it is written, and the extent that its rows share out."""
    assert launch.joining.rows
    for name, value in launch.args.items():
        extents = launch.joining.rows.extents.get(name)
        for i, x in enumerate(buffers_in([value])):
            yield x, name in launch.writes, extents[i] if extents else 0


def _meet_by_rows(a: Launch, b: Launch) -> bool:
    theirs = [*_accesses(b)]
    return all(
        extent == other_extent != 0
        for x, written, extent in _accesses(a)
        for y, other_written, other_extent in theirs
        if (written or other_written) and overlap(x, y)
    )


class Rules:
    """If `exact`, a body keeps its tiles and its warps, and so the order of its sums."""

    def __init__(self, target: Target, exact: bool) -> None:
        self._target, self._exact = target, exact
        self._originals: dict[Launch, Launch] = {}
        self._strips = cache(self._in_strips)
        self._work, self._meet = cache(_work), cache(_meet_by_rows)

    def originals(self, launches: Sequence[Launch]) -> list[Launch]:
        return [self._originals.get(x, x) for x in launches]

    def _in_strips(self, launch: Launch) -> Launch:
        if self._exact or not launch.joining.strips:
            return launch
        strips = launch.varied(launch.joining.strips)
        self._originals[strips] = launch
        return strips

    def _delay(self, branch: Branch) -> float:
        """What its launches lose by running on fewer programs than their own."""
        most = 2 * self._target.multiprocessors
        return sum(
            self._work(x) * max(0, 1 / min(run.programs, most) - 1 / min(x.grid[0], most))
            for run in branch
            if run
            for x in self.originals(run.launches)
        )

    def _by_rows(self, launches: Sequence[Launch]) -> Run | None:
        rows = [x.joining.rows for x in launches if x.joining.rows]
        if len(rows) < len(launches) or not all(self._meet(*x) for x in combinations(launches, 2)):
            return None
        numerators, denominators = zip(*(x.share.as_integer_ratio() for x in rows), strict=True)
        share = Fraction(math.lcm(*numerators), math.gcd(*denominators))
        each = tuple(int(share / x.share) * x.programs for x in rows)
        return Run(math.ceil(1 / share), tuple(launches), each) if share < 1 else None

    def _heads(self, launches: Sequence[Launch]) -> Iterator[Run]:
        launches = self.originals(launches)
        runs = self._by_rows(launches), self._by_rows([*map(self._strips, launches)])
        return filter(None, (*runs, in_turn(launches)))

    def extended(self, branches: Sequence[Branch], launch: Launch, in_tail: bool) -> Branch | None:
        """One branch with these and then `launch`, if that costs less than a launch of its own."""
        head, tail = branches[0]
        found = []
        # A tail's groups hold only for its own first stage.
        tails = [x.tail.programs for x in branches if x.tail]
        if not in_tail and (not tails or (tails == [1] and len(branches) == 1)):
            launches = [*(x for branch in branches for x in branch.head.launches), launch]
            found += [Branch(run, tail) for run in self._heads(launches)]
        if len(branches) == 1 and head.programs > 1:
            found.append(Branch(head, in_turn([*(tail.launches if tail else ()), launch])))
        limit = sum(map(self._delay, branches)) + LAUNCH_BYTES
        # A tail ends a run by rows, which a later launch might lengthen.
        return next((x for x in sorted(found, key=self._rank) if self._delay(x) <= limit), None)

    def _rank(self, branch: Branch) -> tuple[int, float]:
        return len(branch.tail.launches) if branch.tail else 0, self._delay(branch)

    def with_second_stage(self, branches: Sequence[Branch], second: Launch) -> Branch | None:
        """None unless these hold its first stage, and nothing else."""
        (first, *others), groups = [x for y in branches for x in y.launches], second.joining.groups
        if not groups or others or second.buffers[0] not in first.written:
            return None
        branch = Branch(alone(first).head, Run(groups, (second,), (second.grid[0] // groups,)))
        return branch if self._delay(branch) <= LAUNCH_BYTES else None

    def may_share_a_grid(self, branches: Sequence[Branch]) -> bool:
        launches = [x for branch in branches for x in branch.launches]
        if len(launches) > _MOST_BODIES or not all(map(_is_joinable, launches)):
            return False
        warps = {max(x.options["num_warps"], 1 if self._exact else 4) for x in launches}
        parameters, tickets = sum(map(_parameter_bytes, launches)), tickets_of(branches)
        if len(warps) > 1 or parameters > _MOST_PARAMETER_BYTES or tickets > TICKETS.size:
            return False
        # All programs get the registers and shared memory of the hungriest body, and beside a
        # product about a quarter as many are resident.
        resident, light = self._target.resident_programs, [x for x in branches if _is_light(x)]
        if len(light) < len(branches) and any(x.head.programs > resident // 4 for x in light):
            return False
        busy = [x for x in branches if 2 * x.head.programs > resident]
        return len({tuple(x.kernel for x in branch.launches) for branch in busy}) < 2


def _is_joinable(launch: Launch) -> bool:
    """The tuner times a join with indices of zero, which lie outside an empty buffer."""
    return is_body(launch) and not launch.wide and all(x.size for x in launch.buffers)


def _is_light(branch: Branch) -> bool:
    return all(x.options["num_stages"] == 1 for x in branch.launches)


def _parameter_bytes(launch: Launch) -> int:
    """At most what it adds to a joined launch, with padding and the five that say where it runs."""
    passed = (launch.args[p.name] for p in launch.kernel.params[1:] if not p.is_constexpr)
    count = sum(not (x is None or isinstance(x, Const)) for x in leaves(tuple(passed)))
    return 4 * (5 + count) + 8 * len(launch.buffers)
