"""List scheduling: each launch goes into the earliest group that takes it, if memory allows."""

from collections.abc import Mapping, Sequence

import numpy as np

from ....kernels.bodies import Branch
from ....kernels.plan import Launch
from ..arena import Lifetimes
from ..dependencies import dependencies
from .rules import LAUNCH_BYTES, Rules, alone, in_turn

# These bound how far a launch moves from its place, and so from what the cache holds.
_LOOKAHEAD = 16  # launches
_REACH = 2  # groups
_FEW_BYTES = 1 << 20  # a peak below this is not worth a launch to lower
_SLACK = 1.005  # nor is so small a share of a peak


class _Schedule:
    """The groups so far, and after them the other launches in their order. That always fits."""

    def __init__(
        self, launches: Sequence[Launch], rules: Rules, lives: Lifetimes, allowed: int
    ) -> None:
        self.launches, self.rules = launches, rules
        self.groups: list[list[Branch]] = []
        self._numbers = {x: number for number, x in enumerate(launches)}
        # A launch's group, plus a fraction for its turn if one program runs them all.
        self._times = np.arange(len(launches), 2.0 * len(launches))
        self._lives, self._most_bytes = lives, max(_SLACK * max(lives.peak(), allowed), _FEW_BYTES)

    def is_placed(self, number: int) -> bool:
        return bool(self._times[number] < len(self.groups))

    def place(self, number: int, waits: set[int]) -> bool:
        """Returns False if it would raise the peak, which the first of those left never does."""
        launch, groups, rules = self.launches[number], self.groups, self.rules
        last, floor = int(max(self._times[[*waits]], default=-1)), 0
        if sum(x.layout.nbytes for x in launch.written) > LAUNCH_BYTES:
            floor = next((int(self._times[i]) for i in range(number)[::-1] if self.is_placed(i)), 0)
        needed = {self.launches[i] for i in waits}
        # Each is a group's position, the branches that it would keep, and the one with this launch.
        options: list[tuple[int, list[Branch], Branch | None]]
        near = range(len(groups))[max(last + 1, floor) :][:_REACH]
        options = [(i, groups[i], alone(launch)) for i in near]
        if last >= max(floor - _REACH, 0):
            rest = [x for x in groups[last] if needed.isdisjoint(rules.originals(x.launches))]
            before = [x for x in groups[last] if x not in rest]
            options.insert(0, (last, rest, rules.with_second_stage(before, launch)))
            in_tail = any(x.tail and not needed.isdisjoint(x.tail.launches) for x in before)
            options.append((last, rest, rules.extended(before, launch, in_tail)))
        return any(
            branch and rules.may_share_a_grid([*kept, branch]) and self._put(i, [*kept, branch])
            for i, kept, branch in options
        ) or any(
            self._put(i, [alone(launch)], is_new=True)
            for i in (max(last + 1, floor + bool(floor)), len(groups))
        )

    def _put(self, position: int, group: list[Branch], is_new: bool = False) -> bool:
        """Replaces the group at `position`, or goes before it if new, unless memory forbids."""
        times = self._times + (is_new & (self._times >= position))
        members = [self._numbers[x] for y in group for x in self.rules.originals(y.launches)]
        times[members] = position
        if sum(x.head.programs for x in group) == 1:  # no order is faster, and theirs frees soonest
            group = [Branch(in_turn([self.launches[i] for i in sorted(members)]))]
            times[members] += np.array(members) / len(times)
        if self._lives.peak(times) > self._most_bytes:
            return False
        self._times = times
        if is_new:
            self.groups.insert(position, group)
        else:
            self.groups[position] = group
        return True


def grouped(
    launches: Sequence[Launch],
    rules: Rules,
    sizes: Mapping[int, int] | None = None,
    allowed: int = 0,
) -> list[list[Branch]]:
    """Each group is to be one launch.

    Temporaries, with `sizes` by slot, may take about the bytes `allowed`, or their peak unjoined.
    The critical path goes first, so that what can wait, such as a weight gradient, rides along.
    """
    lives = Lifetimes([x.slots for x in launches], sizes or {})
    waits, schedule = dependencies(launches), _Schedule(launches, rules, lives, allowed)
    heights = [0] * len(waits)
    for number in reversed(range(len(waits))):
        for earlier in waits[number]:
            heights[earlier] = max(heights[earlier], heights[number] + 1)
    for first in range(len(waits)):
        while not schedule.is_placed(first):
            near = range(len(waits))[first : first + _LOOKAHEAD]
            for i in sorted(near, key=lambda i: (heights[i], i), reverse=True):
                is_ready = not schedule.is_placed(i) and all(map(schedule.is_placed, waits[i]))
                if is_ready and schedule.place(i, waits[i]):
                    break
    return schedule.groups
