"""The lowering for checked mode: every access is watched, and arithmetic is as loose as a GPU's."""

import json

from . import combine
from .elementwise import size_of
from .lower import Lowering
from .memory import Memory
from .tiles import Index, Writer
from .ttir import Op, Value

# Triton compiles these to approximate instructions, in float32.
_APPROXIMATE = frozenset({"arith.divf", "math.exp", "math.exp2", "math.rsqrt", "math.sqrt"})
_DOTS = {"0": "tg_dot_tf32", "1": "tg_dot_tf32x3"}  # by TTIR's number for the input precision


class _LooseWriter(Writer):
    def compute(self, value: Value, index: Index) -> str:
        text, op = super().compute(value, index), value.op
        if op and op.name in _APPROXIMATE and value.element == "f32":
            return f"tg_approximate({text})"
        if op and op.name in ("arith.maxnumf", "arith.minnumf") and value.element != "f64":
            a, b = (self.element(x, index) for x in op.operands)
            return f"tg_unless_poison({a}, {b}, {text})"
        return text


class _WatchedMemory(Memory):
    vectorises = False

    def address(self, op: Op, index: Index, access: str) -> str:
        pointer, size = super().address(op, index, access), size_of(op.operands[0].element[1:])
        return (
            f"tg_access({pointer}, {size}, {access}, {json.dumps(op.source, ensure_ascii=False)})"
        )

    def unspecified(self, kind: str) -> str:
        if kind.startswith("i"):
            return "1" if kind == "i1" else f"from_{kind}((bits_{kind})0x5a5a5a5a5a5a5a5aull)"
        return "from_f32(POISON)"

    def barrier(self, op: Op) -> None:
        self.writer.line("tg_barrier();")


class CheckedLowering(Lowering):
    writer_type, memory_type = _LooseWriter, _WatchedMemory
    headers = (*Lowering.headers, "check.h")
    flags = (*Lowering.flags, "-O1")  # a call for each element leaves little to vectorise

    def dot(self, op: Op) -> None:
        lossy = op.operands[0].element == "f32" and _DOTS.get(op.attribute("inputPrecision"))
        combine.dot(self.w, op, lossy or "tg_dot")
