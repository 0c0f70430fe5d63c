"""The lowering for checked mode: every access is watched, and arithmetic is as loose as a GPU's."""

import math

from .. import hints
from . import dots, flow
from .elementwise import c_string, narrow, size_of
from .lower import Lowering
from .memory import Memory, mask_of, stored_type
from .tiles import Array, Index, Writer, with_axis
from .ttir import Op, Value
from .undefined import Blame

# Triton compiles these to approximate instructions, in float32. Each is exact in some cases.
_APPROXIMATE = {
    "arith.divf": "is_power_of_two({1})",
    "math.exp": "{0} == 0",
    "math.exp2": "{0} == rintf({0})",
    "math.rsqrt": "0",
    "math.sqrt": "0",
}
_DOTS = {"0": "tg_dot_tf32", "1": "tg_dot_tf32x3"}  # by TTIR's number for the input precision
_ACQUIRING, _RELEASING = ("2", "4"), ("3", "4")  # TTIR's numbers for an atomic's `sem`
_UNDEFINED = (
    ("division", "divides an integer by zero, in a lane whose result is used"),
    ("gather", "gathers from beyond the tile, in a lane whose result is used"),
)

# The lanes of a program exchange values in these, so each has finished its earlier loads.
_MEETINGS = frozenset({"tt.reduce", "tt.scan", "tt.dot", "tt.histogram", "tt.gather"})


class _LooseWriter(Writer):
    def compute(self, value: Value, index: Index) -> str:
        text, op = super().compute(value, index), value.op
        assert op
        if op.name == "tt.ptr_to_int":
            return f"UNTAGGED({text})"
        if op.name in _APPROXIMATE and value.element == "f32":
            exact = _APPROXIMATE[op.name].format(*(self.element(x, index) for x in op.operands))
            return f"approximate({text}, {exact})"
        if op.name in ("arith.maxnumf", "arith.minnumf") and value.element != "f64":
            a, b = (self.element(x, index) for x in op.operands)
            return f"unless_poison({a}, {b}, {text})"
        return text


def _poison(kind: str) -> str:
    """What a masked load with no `other` gives."""
    if kind.startswith("i"):
        return "1" if kind == "i1" else f"from_{kind}((bits_{kind})0x5a5a5a5a5a5a5a5aull)"
    return "from_f32(POISON)"


class _WatchedMemory(Memory):
    """Hands each access to `tg_access`, a whole tile at a time."""

    def _access(
        self, op: Op, access: str, ordering: str = "0", stored: Value | None = None
    ) -> tuple[Array, Array]:
        """Returns the arrays of the addresses and of the values' bits."""
        w, shape, kind, mask = self.writer, op.operands[0].shape, stored_type(op), mask_of(op)
        (first, pointers), (start, values) = (
            w.buffer(shape, x) for x in ("pointer", f"bits_{kind}")
        )
        with w.loops(shape) as index:
            pointer, live = w.element(op.operands[0], index), mask and w.element(mask, index)
            w.line(f"{pointers.at(index)} = {live or 1} ? {pointer} : MASKED;")
            if stored:
                untagged = "UNTAGGED" * stored.element.startswith("*")
                w.line(f"{values.at(index)} = to_{kind}({untagged}({w.element(stored, index)}));")
        what = f"{access}, {ordering}, {first}, {start}, {math.prod(shape)}, {size_of(kind)}"
        w.line(f"if (tg_access(&me, {c_string(op.source)}, {what})) return 1;")
        return pointers, values

    def load(self, op: Op) -> None:
        w, (result,), kind = self.writer, op.results, stored_type(op)
        access, ordering = ("POLL", "ACQUIRE") if flow.is_polled(op) else ("READ", "0")
        pointers, values = self._access(op, access, ordering)
        out = w.kept[result] = w.array(result.shape, result.element)
        with w.loops(result.shape) as index:
            fill = w.element(op.operands[2], index) if op.operands[2:] else _poison(kind)
            loaded = f"from_{kind}({w.variable(f'bits_{kind}', values.at(index))})"
            w.line(f"{out.at(index)} = {pointers.at(index)} == MASKED ? {fill} : {loaded};")

    def store(self, op: Op) -> None:
        self._access(op, "WRITE", stored=op.operands[1])

    def atomic(self, op: Op, addresses: Array | None = None) -> None:
        """An atomic whose result is unused cannot tell a program that it is its turn.

        If it is also of a tile it only accumulates, and is not worth a release for each lane.
        """
        (result,), semantics = op.results, op.attribute("sem")
        used, single = bool(result.users), math.prod(result.shape) == 1
        acquires = used and semantics in _ACQUIRING
        releases = (used or single) and semantics in _RELEASING
        if hints.ATOMICS_HAVE_BARRIERS and semantics in _RELEASING:
            self.barrier(op)
        ordering = f"{acquires:d} * ACQUIRE | {releases:d} * RELEASE"
        super().atomic(op, self._access(op, "ATOMIC_ACCESS", ordering)[0])
        if used and single:  # one thread makes it, and hands the result to the others
            self.barrier(op)

    def barrier(self, op: Op) -> None:
        self.writer.line("tg_barrier(&me);")


class CheckedLowering(Lowering):
    writer_type, memory_type = _LooseWriter, _WatchedMemory
    headers = (*Lowering.headers, "check.h", "loose.h")
    # Most checked kernels take longer to compile than to run.
    flags: tuple[str, ...] = (*Lowering.flags, "-Og", "-fno-tree-vectorize")

    def __init__(self) -> None:
        super().__init__()
        self.blame, self.plain_print = Blame(), self.handlers["tt.print"]
        self.handlers |= {"llvm.intr.assume": self.assume, "tt.print": self.hint_or_print}
        self.handlers |= {"tg.uses": self.uses, "math.exp": self.w.define}  # which is approximate

    def body(self, function: Op) -> None:
        w, functions = self.w, function.block.ops
        written = "".join(f"{x:d}" for x in flow.written_parameters(function))
        w.line(f'struct program me = tg_enter(number, "{written}");')
        for x in functions:
            self.blame.add_to(x)
        w.line("int32_t culprit = 0;")
        self.region(function)
        w.line("undefined:;")
        for number, op in enumerate(self.blame.culprits, 1):
            check, what = _UNDEFINED[op.name == "tt.gather"]
            self.stop_unless(f"culprit != {number}", op, what, check)

    def op(self, op: Op) -> None:
        super().op(op)
        if op.name in _MEETINGS:
            self.w.line("me.clock++;")

    def dot(self, op: Op) -> None:
        lossy = op.operands[0].element == "f32" and _DOTS.get(op.attribute("inputPrecision"))
        dots.dot(self.w, op, lossy or "tg_dot")

    def stop_unless(self, holds: str, op: Op, what: str, check: str) -> None:
        excused = f"{holds} || tg_waived({check.upper()})"
        super().stop_unless(excused, op, f"{what} [{check}]", check)

    def assume(self, op: Op) -> None:
        what = "makes a tl.assume that is false"
        self.stop_unless(self.all_true(op.operands[0]), op, what, "assume")

    def uses(self, op: Op) -> None:
        w, (blame, *mask) = self.w, op.operands
        worst = w.variable("int32_t", "0")
        with w.scope("" if blame.shape else f"if (__builtin_expect({w.element(blame, ())}, 0))"):
            with w.loops(max(x.shape for x in op.operands), independent=False) as index:
                live = w.element(mask[0], index) if mask else "1"
                number = w.element(blame, index if blame.shape else ())
                w.line(f"{worst} = greatest({worst}, -{live} & {number});")
            gathers = [n for n, x in enumerate(self.blame.culprits, 1) if x.name == "tt.gather"]
            is_gather = " || ".join(["0", *(f"{worst} == {n}" for n in gathers)])
            with w.scope(f"if ({worst} && !tg_waived({is_gather} ? GATHER : DIVISION))"):
                w.line(f"culprit = {worst};")
                w.line("goto undefined;")

    def hint_or_print(self, op: Op) -> None:
        if not (hint := hints.hint_in(op.text("prefix"))):
            return self.plain_print(op)
        w, (name, claimed), (value,) = self.w, hint, op.operands
        is_pointer = value.element.startswith("*")
        step = size_of(value.element[1:]) if is_pointer else 1
        x, holds = w.copy(value), w.variable("int32_t", "1")

        def follows(index: Index, axis: int, by: int) -> str:
            before = x.at(with_axis(index, axis, f"({index[axis]} - 1)"))
            expected = narrow(value.element, f"{before} + {by}")
            return f"({index[axis]} && {x.at(index)} == ({expected}))"

        with w.loops(value.shape, independent=False) as index:
            axes = range(len(index))
            if name == "multiple_of":  # it speaks of the first element of each contiguous run
                continues = "".join(f" || {follows(index, axis, step)}" for axis in axes)
                w.line(f"{holds} &= {x.at(index)} % {max(*claimed, 1)} == 0{continues};")
            else:
                for axis, length in zip(axes, claimed, strict=True):
                    continues = follows(index, axis, step if name == "max_contiguous" else 0)
                    w.line(f"{holds} &= {index[axis]} % {max(length, 1)} == 0 || {continues};")
        shown = claimed[0] if len(claimed) == 1 else claimed
        self.stop_unless(holds, op, f"makes a tl.{name}(..., {shown}) that is false", "hint")


class VectorisedCheckedLowering(CheckedLowering):
    """Twice as slow to compile and twice as fast, for tests whose sizes were chosen for a GPU."""

    flags = (*Lowering.flags, "-O1")
