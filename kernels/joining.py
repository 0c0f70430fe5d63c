"""What a planner says of a launch, so that a trace may join it with others."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from .layout import Layout, merge_axes

if TYPE_CHECKING:
    from .plan import Buffer


class Rows(NamedTuple):
    """Each run of `programs` programs keeps to the next `share` of some arguments' memory."""

    share: Fraction
    programs: int
    # By argument, for each of its buffers: the bytes of which that is a share, or 0 if it is none.
    extents: Mapping[str, Sequence[int]]


class Joining(NamedTuple):
    """Checked mode holds a joined launch to these promises, since a false one is a race."""

    rows: Rows | None = None
    turns: int = 1  # of a program's loop, each of which waits for memory
    # For a second stage: its programs are this many equal runs. Of its first buffer, the nth run
    # reads only what the first stage's programs n, n + groups, n + 2 groups and so on have written.
    groups: int = 0
    pieces: tuple[Variant, ...] = ()  # the same work as launches that are easier to join
    strips: Variant | None = None  # the same in tiles of whole rows, which may round otherwise


class Variant(NamedTuple):
    """A launch with another grid, and some other arguments and options."""

    programs: int
    changes: Mapping[str, Any]
    joining: Joining = Joining()


def by_rows(
    axes: Sequence[int], height: int, programs: int = 1, **views: Buffer | Sequence[Buffer] | None
) -> Rows | None:
    """For a launch in which each run of `programs` programs takes the next `height` rows.

    `views` are arguments by name, each seen with its rows along `axes`, the slowest first.
    """
    given = {name: x if isinstance(x, Sequence) else [x] for name, x in views.items() if x}
    count = math.prod(next(iter(given.values()))[0].shape[axis] for axis in axes)
    extents = {name: [count * _row_bytes(x, axes) for x in xs] for name, xs in given.items()}
    return Rows(Fraction(height, count), programs, extents) if count else None


def _row_bytes(x: Buffer, axes: Sequence[int]) -> int:
    """The distance between rows, if each lies in a stretch of its own from the slot's start on."""
    _, (strides,) = merge_axes(x.shape, [x.strides], axes)
    first_row = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    reach = Layout(first_row, x.strides, x.dtype).reach
    low, high = (x.offset + n * x.dtype.itemsize for n in reach)
    pitch = strides[0] * x.dtype.itemsize
    return pitch if len(strides) == 1 and low >= 0 and high <= pitch else 0
