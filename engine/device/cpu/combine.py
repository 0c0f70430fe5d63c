"""Ops that combine the elements of a tile: reductions, scans, histograms and maps."""

import math
from collections.abc import Callable

from .elementwise import c_type
from .tiles import Array, Writer, with_axis
from .ttir import Op, Value

# Writes the ops of an op's region, and returns the values that it yields.
LowerRegion = Callable[[Op], list[Value]]

_PARTS = 4  # of an axis, that one loop folds into one


def _apply(w: Writer, op: Op, lower: LowerRegion, operands: list[str]) -> list[str]:
    """Writes the op's region once, on these operands, and returns its results."""
    region = op.regions[0][0]
    for argument, operand in zip(region.arguments, operands, strict=True):
        w.kept[argument] = Array(w.variable(c_type(argument.element), operand), ())
    return [w.element(value, ()) for value in lower(op)]


def _put(w: Writer, places: list[str], values: list[str]) -> None:
    for place, value in zip(places, values, strict=True):
        w.line(f"{place} = {value};")


def reduce(w: Writer, op: Op, lower: LowerRegion) -> None:
    """Folds the axis in halves. Unlike a running sum, that vectorises without reordering."""
    shape, axis = op.operands[0].shape, op.integer("axis")
    length, inner = shape[axis], math.prod(shape[axis + 1 :])
    if length == 2:  # as in each of a sort's many steps
        results = [w.array(y.shape, y.element) for y in op.results]
        w.kept.update(zip(op.results, results, strict=True))
        with w.loops(op.results[0].shape) as index:
            places = [(*index[:axis], i, *index[axis:]) for i in "01"]
            pairs = [w.element(x, place) for place in places for x in op.operands]
            _put(w, [y.at(index) for y in results], _apply(w, op, lower, pairs))
        return

    def fold(values: list[list[str]], into: list[str]) -> None:
        """Halves the parts down to one, in registers."""
        while half := len(values) // 2:
            pairs = zip(values[:half], values[half:], strict=True)
            values = [_apply(w, op, lower, low + high) for low, high in pairs]
        _put(w, into, values[0])

    def fold_in_place(rows: list[Array], length: int, left: int, inner: int) -> None:
        while (parts := min(length // left, _PARTS)) > 1:
            length //= parts
            with w.loop(length * inner, independent=True) as i:
                places = [
                    [f"{x.name}[{i} + {j * length * inner}]" for x in rows] for j in range(parts)
                ]
                fold(places, places[0])

    # A row's last folds are too short for a vector, so they are made across the rows instead.
    count = math.prod(op.results[0].shape)
    left = min(length, 4) if inner == 1 and count >= 8 else 1
    parts = min(length // left, _PARTS) if length * inner >= 32 * _PARTS else 1
    folded = (length // parts, *shape[axis + 1 :])
    rows = [w.array(folded, x.element) for x in op.operands]
    tails = [w.array((left, *y.shape), y.element) for y in op.results]
    with w.loops(shape[:axis], independent=False) as outer:
        with w.loops(folded) as (i, *rest):
            places = [(*outer, f"({i} + {j * folded[0]})", *rest) for j in range(parts)]
            values = [[w.element(x, place) for x in op.operands] for place in places]
            fold(values, [row.at((i, *rest)) for row in rows])
        fold_in_place(rows, folded[0], left, inner)
        with w.loops((left, *shape[axis + 1 :])) as index:
            for row, tail in zip(rows, tails, strict=True):
                w.line(f"{tail.at((index[0], *outer, *index[1:]))} = {row.at(index)};")
    fold_in_place(tails, left, 1, count)
    for y, tail in zip(op.results, tails, strict=True):
        first = Array(tail.name, tail.strides[1:])
        w.kept[y] = first if y.shape else Array(w.variable(c_type(y.element), tail.at(("0",))), ())


def scan(w: Writer, op: Op, lower: LowerRegion) -> None:
    shape, axis = op.operands[0].shape, op.integer("axis")
    results = [w.copy(x) for x in op.operands]
    steps = tuple(n - (a == axis) for a, n in enumerate(shape))
    if shape[axis] > 1:
        with w.loops(steps, independent=False) as index:
            before, here = index[axis], f"({index[axis]} + 1)"
            if op.attribute("reverse") == "true":
                before, here = (f"({shape[axis] - 1} - {i})" for i in (before, here))
            done, next_ = (
                [y.at(with_axis(index, axis, i)) for y in results] for i in (before, here)
            )
            _put(w, next_, _apply(w, op, lower, done + next_))
    w.kept.update(zip(op.results, results, strict=True))


def histogram(w: Writer, op: Op) -> None:
    """A value that has no bin is left out."""
    (values, *mask), (result,) = op.operands, op.results
    counts = w.kept[result] = w.array(result.shape, result.element)
    with w.loops(result.shape) as index:
        w.line(f"{counts.at(index)} = 0;")
    with w.loops(values.shape, independent=False) as index:
        value, counted = w.element(values, index), w.element(mask[0], index) if mask else "1"
        w.line(f"if ({counted} && (uint64_t){value} < {result.shape[0]}) {counts.at((value,))}++;")


def map_elementwise(w: Writer, op: Op, lower: LowerRegion) -> None:
    """The region takes `pack` neighbouring elements of each operand, and gives as many."""
    pack, shape = op.integer("pack"), op.results[0].shape
    operands = [w.copy(x) for x in op.operands]
    results = [w.array(y.shape, y.element) for y in op.results]
    with w.loop(math.prod(shape), pack) as i:
        taken, given = (
            [f"{x.name}[{i} + {j}]" if shape else x.name for x in arrays for j in range(pack)]
            for arrays in (operands, results)
        )
        _put(w, given, _apply(w, op, lower, taken))
    w.kept.update(zip(op.results, results, strict=True))
