"""Lowers `tt.dot`. Floats go to the register-blocked product of dot.c."""

from dataclasses import replace

from .elementwise import c_type, narrow
from .tiles import Array, Banded, Index, Writer
from .ttir import Op, Value


def _in_memory(w: Writer, value: Value) -> Array:
    """The operand as it is kept, if its rows or its columns are contiguous, and else a copy."""
    kept = w.kept.get(value)
    if not kept and value.op and value.op.name == "tt.trans":
        kept, order = _in_memory(w, value.op.operands[0]), value.op.integers("order")
        kept = replace(kept, strides=tuple(kept.strides[axis] for axis in order))
    return kept if isinstance(kept, Array) and 1 in kept.strides[-2:] else w.copy(value)


def _operand(w: Writer, x: Array, value: Value, batch: Index) -> str:
    """One matrix of a batch, as a `struct operand`."""
    transposed = x.strides[-1] != 1
    if isinstance(x, Banded):
        return f"&(struct operand){{{x.name} /* {x.own} */, {x.run}, {transposed:d}}}"
    across, along = (-1, -2) if transposed else (-2, -1)
    rows, first = w.array((value.shape[across],), "*f32").name, x.at((*batch, "0", "0"))
    w.line(f"tg_point({rows}, &{first}, {value.shape[across]}, {x.strides[across]});")
    return f"&(struct operand){{{rows} /* {x.name} */, {value.shape[along]}, {transposed:d}}}"


def dot(w: Writer, op: Op, routine: str) -> None:
    """Calls the routine, which adds to its accumulator in place."""
    (a, b, total), (result,) = op.operands, op.results
    if c_type(result.element) != "float":
        return _plain_dot(w, op)
    *batch, m, k = a.shape
    n = b.shape[-1]
    left, right, spare = _in_memory(w, a), _in_memory(w, b), w.array((k, n), "f32")
    out = w.kept.get(total)
    carried = total in op.block.arguments and len(total.users) == 1
    if not (carried and isinstance(out, Array)):
        out = w.copy(total)
    w.kept[result] = out
    with w.loops(tuple(batch), independent=False) as index:
        operands = f"{_operand(w, left, a, index)}, {_operand(w, right, b, index)}, {spare.name}"
        w.line(f"{routine}(&{out.at((*index, '0', '0'))}, {operands}, {m}, {n}, {k});")
    if result.element != "f32":
        with w.loops(result.shape) as index:
            w.line(f"{out.at(index)} = {narrow(result.element, out.at(index))};")


def _plain_dot(w: Writer, op: Op) -> None:
    """Of integers or doubles."""
    (a, b, total), (result,) = op.operands, op.results
    left, right, out = _in_memory(w, a), _in_memory(w, b), w.copy(total)
    w.kept[result] = out
    with w.loops(a.shape, independent=False) as (*batch, i, k):
        with w.loop(b.shape[-1], independent=True) as j:
            product = f"{left.at((*batch, i, k))} * {right.at((*batch, k, j))}"
            w.line(f"{out.at((*batch, i, j))} += {product};")
