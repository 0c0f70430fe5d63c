"""Ops that combine the elements of a tile: dots, reductions and scans."""

import math
from collections.abc import Callable

from .elementwise import c_type, unsupported
from .tiles import Array, Writer, row_major, with_axis
from .ttir import Block, Op, Value

# Writes the ops of a region, and returns the values that it yields.
LowerBlock = Callable[[Block], list[Value]]


def _in_array(w: Writer, value: Value) -> Array:
    kept = w.kept.get(value)
    if isinstance(kept, Array):
        return kept
    if value.op and value.op.name == "tt.trans":
        source = _in_array(w, value.op.operands[0])
        return Array(source.name, tuple(source.strides[a] for a in value.op.integers("order")))
    return w.copy(value)


def dot(w: Writer, op: Op, routine: str) -> None:
    """Calls the runtime's register-blocked product, which adds to its accumulator in place."""
    (a, b, total), (result,) = op.operands, op.results
    if result.element != "f32":
        raise unsupported(f"a dot that accumulates in {result.element}", op)
    *batch, m, k = a.shape
    n = b.shape[-1]
    left, right = _in_array(w, a), _in_array(w, b)
    if right.strides != row_major(b.shape):
        if batch:
            right = w.copy(b)
        else:
            transposed, right = right, w.array(b.shape, b.element)
            w.line(f"tg_transpose({right.name}, {transposed.name}, {n}, {k});")
    out = w.kept.get(total)
    carried = total in op.block.arguments and len(total.users) == 1
    if not (carried and isinstance(out, Array)):
        out = w.copy(total)
    w.kept[result] = out
    with w.loops(tuple(batch), independent=False) as index:
        c, x, y = (f"&{array.at((*index, '0', '0'))}" for array in (out, left, right))
        w.line(f"{routine}({c}, {x}, {left.strides[-2]}, {left.strides[-1]}, {y}, {m}, {n}, {k});")


def _apply(w: Writer, op: Op, lower: LowerBlock, operands: list[str], into: list[str]) -> None:
    """Writes the op's region once, on these operands."""
    region = op.regions[0][0]
    for argument, operand in zip(region.arguments, operands, strict=True):
        w.kept[argument] = Array(w.variable(c_type(argument.element), operand), ())
    for place, value in zip(into, lower(region), strict=True):
        w.line(f"{place} = {w.element(value, ())};")


def reduce(w: Writer, op: Op, lower: LowerBlock) -> None:
    """Folds the axis in halves. Unlike a running sum, that vectorises without reordering."""
    shape, axis = op.operands[0].shape, op.integer("axis")
    length, inner = shape[axis], math.prod(shape[axis + 1 :])
    rows = [w.array(shape[axis:], x.element) for x in op.operands]
    results = [w.array(y.shape, y.element) for y in op.results]
    with w.loops(shape[:axis], independent=False) as outer:
        with w.loops(shape[axis:]) as index:
            for row, x in zip(rows, op.operands, strict=True):
                w.line(f"{row.at(index)} = {w.element(x, outer + index)};")
        while length := length // 2:
            with w.loop(length * inner, independent=True) as i:
                low = [f"{row.name}[{i}]" for row in rows]
                high = [f"{row.name}[{i} + {length * inner}]" for row in rows]
                _apply(w, op, lower, low + high, low)
        with w.loops(shape[axis + 1 :]) as index:
            for row, result in zip(rows, results, strict=True):
                w.line(f"{result.at(outer + index)} = {row.at(('0', *index))};")
    w.kept.update(zip(op.results, results, strict=True))


def scan(w: Writer, op: Op, lower: LowerBlock) -> None:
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
            _apply(w, op, lower, done + next_, next_)
    w.kept.update(zip(op.results, results, strict=True))
