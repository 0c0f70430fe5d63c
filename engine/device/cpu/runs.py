"""Finds the stretches of a tile of pointers that are contiguous in memory.

A tile is cut along one axis into aligned runs of equal length. A value's slope is 0 if it is
constant within every run, and 1 if it counts up by one. These are the facts from which Triton makes
wide loads, so a hint that speeds a kernel up on a GPU does so here too.
"""

import math
from functools import cache

from .tiles import REARRANGING, Shifted, Writer, source_axes
from .ttir import Value

_ANY = 1 << 30  # zero is a multiple of everything
_CASTS = frozenset({"arith.extsi", "arith.extui", "arith.trunci", "tt.bitcast"})
_NOT_ELEMENTWISE = ("tt.", "scf.")
_ELEMENTWISE = frozenset({"tt.addptr", "tt.bitcast"})


class Runs:
    """The analysis of one kernel."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.factors: dict[Value, int] = {}  # of arguments and loop counters
        self.slope = cache(self._slope)
        self.factor = cache(self._factor)

    def _slope(self, value: Value, axis: int | None, run: int) -> int | None:
        """0, 1, or None if it is neither or unknown."""
        if axis is None or not value.shape or value.shape[axis] == 1:
            return 0
        if isinstance(kept := self.writer.kept.get(value), Shifted):
            return self.slope(kept.first, axis, run)
        op = value.op
        if op is None:
            return None
        if op.name == "tt.make_range":
            return 1
        if op.name in REARRANGING:
            return self.slope(op.operands[0], source_axes(op)[axis], run)
        if op.name.startswith(_NOT_ELEMENTWISE) and op.name not in _ELEMENTWISE:
            return None
        slopes = [self.slope(x, axis, run) for x in op.operands]
        if all(slope == 0 for slope in slopes):
            return 0
        if op.name in ("arith.addi", "tt.addptr") and slopes in ([0, 1], [1, 0]):
            return 1
        if op.name == "arith.subi" and slopes == [1, 0]:
            return 1
        if op.name in _CASTS and _keeps_slope(op.operands[0].element, value.element):
            return slopes[0]
        if op.name in ("arith.divsi", "arith.remsi") and slopes == [1, 0]:
            # No run crosses a multiple of the divisor. See `dividends` for the one condition.
            whole = all(self.factor(x, axis, run) % run == 0 for x in op.operands)
            return int(op.name == "arith.remsi") if whole else None
        return None

    def _factor(self, value: Value, axis: int | None, run: int) -> int:
        """A number that divides the first element of every run, or every element with no axis."""
        op = value.op
        if op is None:
            return self.factors.get(value, 1)
        if op.name == "arith.constant" and value.element in ("i32", "i64"):
            return math.gcd(int(op.attribute("value")), _ANY)
        if op.name == "tt.make_range":
            return math.gcd(op.integer("start"), 1 if axis is None else run)
        if op.name in REARRANGING:
            return self.factor(op.operands[0], None if axis is None else source_axes(op)[axis], run)
        if op.name in ("arith.addi", "arith.subi", "arith.remsi", "arith.extsi", "arith.muli"):
            factors = [self.factor(x, axis, run) for x in op.operands]
            return min(math.prod(factors), _ANY) if op.name == "arith.muli" else math.gcd(*factors)
        return 1

    def longest(self, pointers: Value) -> tuple[int, int] | None:
        """The axis and length of the longest contiguous runs, if they are worth a vector."""
        for run in (1 << power for power in range(20, 1, -1)):
            for axis in reversed(range(len(pointers.shape))):
                if pointers.shape[axis] >= run and self.slope(pointers, axis, run) == 1:
                    return axis, run
        return None

    def dividends(self, values: list[Value], axis: int, run: int) -> list[Value]:
        """The tiles that must not be negative for the slopes of `values` to hold.

        C rounds a negative quotient up, which moves the edges of its runs by one.
        """
        found, seen = [], set()
        pending: list[tuple[Value, int | None]] = [(value, axis) for value in values]
        while pending:
            value, along = item = pending.pop()
            if item in seen or along is None or not value.shape:
                continue
            seen.add(item)
            if isinstance(kept := self.writer.kept.get(value), Shifted):
                pending.append((kept.first, along))
            elif (op := value.op) and op.name in REARRANGING:
                pending.append((op.operands[0], source_axes(op)[along]))
            elif op and (op.name in _ELEMENTWISE or not op.name.startswith(_NOT_ELEMENTWISE)):
                divides = op.name in ("arith.divsi", "arith.remsi")
                if divides and self.slope(op.operands[0], along, run) == 1:
                    found.append(op.operands[0])
                pending += [(x, along) for x in op.operands]
        return list(dict.fromkeys(found))


def _keeps_slope(before: str, after: str) -> bool:
    """Casts between 32 and 64 bits do, and so does the cast of a pointer to bools."""
    return {before, after} in ({"i32", "i64"}, {"*i1", "*i8"})
