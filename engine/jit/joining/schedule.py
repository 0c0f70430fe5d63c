"""List scheduling: each launch goes into the earliest group that takes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ....kernels.bodies import Branch
from ....kernels.plan import Launch
from ..dependencies import dependencies
from .rules import LAUNCH_BYTES, Rules, alone

# Memory is held for longer when a launch moves. These bound how far it does.
_LOOKAHEAD = 16  # launches
_REACH = 2  # groups


@dataclass(eq=False)
class _Group:
    position: int
    branches: list[Branch]


def _by_urgency(waits: Sequence[set[int]]) -> Iterator[int]:
    """The critical path first, so that what can wait, such as a weight gradient, rides along."""
    heights = [0] * len(waits)
    for number in reversed(range(len(waits))):
        for earlier in waits[number]:
            heights[earlier] = max(heights[earlier], heights[number] + 1)
    left = dict.fromkeys(range(len(waits)))
    for first in range(len(waits)):
        while first in left:
            near = (i for i in range(first, first + _LOOKAHEAD) if i in left)
            # What a launch waits for is higher than it, so the highest is ready.
            del left[number := max(near, key=lambda i: (heights[i], i))]
            yield number


class _Schedule:
    def __init__(self, launches: Sequence[Launch], rules: Rules) -> None:
        self.launches, self.rules = launches, rules
        self.groups: list[_Group] = []
        self._homes: dict[int, _Group] = {}

    def place(self, number: int, waits: set[int]) -> None:
        launch, homes = self.launches[number], self._homes
        last = max((homes[i].position for i in waits), default=-1)
        floor = 0
        if sum(x.layout.nbytes for x in launch.written) > LAUNCH_BYTES:
            floor = next((homes[i].position for i in reversed(range(number)) if i in homes), 0)
        start, needed = max(last + 1, floor), {self.launches[i] for i in waits}
        # Each is a group, the branches that it would keep, and the one with this launch.
        options: list[tuple[_Group, list[Branch], Branch | None]]
        options = [(x, x.branches, alone(launch)) for x in self.groups[start : start + _REACH]]
        if last >= max(floor - _REACH, 0):
            group = self.groups[last]
            rest, before = self._split(group, needed)
            options.insert(0, (group, rest, self.rules.with_second_stage(before, launch)))
            in_tail = any(x.tail and not needed.isdisjoint(x.tail.launches) for x in before)
            options.append((group, rest, self.rules.extended(before, launch, in_tail)))
        for group, kept, branch in options:
            if branch and self.rules.may_share_a_grid([*kept, branch]):
                group.branches, homes[number] = [*kept, branch], group
                return
        start = max(last + 1, floor + bool(floor))
        homes[number] = _Group(start, [alone(launch)])
        self.groups.insert(start, homes[number])
        for group in self.groups[start + 1 :]:
            group.position += 1

    def _split(self, group: _Group, needed: set[Launch]) -> tuple[list[Branch], list[Branch]]:
        """Its branches that hold none of these launches, and the others."""
        rest = [x for x in group.branches if needed.isdisjoint(self.rules.originals(x.launches))]
        return rest, [x for x in group.branches if x not in rest]


def grouped(launches: Sequence[Launch], rules: Rules) -> list[list[Branch]]:
    """Each group is to be one launch."""
    waits, schedule = dependencies(launches), _Schedule(launches, rules)
    for number in _by_urgency(waits):
        schedule.place(number, waits[number])
    return [group.branches for group in schedule.groups]
