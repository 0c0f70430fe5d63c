"""Lowers a kernel's TTIR to a C function that runs a range of its programs.

The function takes a grid and an array of parameters, as a CUDA kernel does. Each parameter fills
eight bytes: an address, an integer, or a double for any float.
"""

import math
import re
from collections.abc import Callable

from . import combine
from .elementwise import c_type, narrow, size_of
from .memory import Memory
from .runs import Runs
from .tiles import Array, Shifted, Writer
from .ttir import Block, Op, Value, parse

_FUNCTION = """\
struct tiles {{
  char none;
  {fields}
}};

static inline void program(const int64_t *parameters, const int32_t *grid, const int32_t *id,
                           struct tiles *restrict t) {{
{body}
}}

void kernel(const int64_t *parameters, const int32_t *grid, int64_t first, int64_t end) {{
  struct tiles *t = tg_scratch(sizeof *t);
  for (int64_t i = first; i < end; i++) {{
    int32_t id[3] = {{i % grid[0], i / grid[0] % grid[1], i / grid[0] / grid[1]}};
    program(parameters, grid, id, t);
  }}
}}
"""


class Lowering:
    """Walks a function's ops and writes its control flow."""

    writer_type: type[Writer] = Writer
    memory_type: type[Memory] = Memory
    headers: tuple[str, ...] = ("prelude.h",)
    flags: tuple[str, ...] = ("-lm",)

    def __init__(self) -> None:
        self.w = w = self.writer_type()
        self.runs = Runs(w)
        self.memory = self.memory_type(w, self.runs)
        self.blocks: dict[str, Block] = {}
        self.handlers: dict[str, Callable[[Op], None]] = {
            "tt.load": self.memory.load,
            "tt.store": self.memory.store,
            "tt.atomic_rmw": self.memory.atomic,
            "tt.atomic_cas": self.memory.atomic,
            "gpu.barrier": self.memory.barrier,
            "ttg.barrier": self.memory.barrier,
            "tt.dot": self.dot,
            "tt.reduce": lambda op: combine.reduce(w, op, self.block),
            "tt.scan": lambda op: combine.scan(w, op, self.block),
            "tt.get_program_id": lambda op: self.bind(op.results[0], f"id[{op.integer('axis')}]"),
            "tt.get_num_programs": lambda op: self.bind(
                op.results[0], f"grid[{op.integer('axis')}]"
            ),
            "tt.return": lambda op: w.line("return;"),
            "llvm.intr.assume": lambda op: None,
            "scf.for": self.for_loop,
            "scf.while": self.while_loop,
            "scf.if": self.branch,
            "cf.br": self.jump,
            "cf.cond_br": self.jump,
        }

    def source(self, ttir: str) -> str:
        """The C for a kernel."""
        return "".join(f'#include "{name}"\n' for name in self.headers) + self.function(parse(ttir))

    def function(self, function: Op) -> str:
        entry, *others = function.regions[0]
        listed = re.search(r"arg_attrs = \[(.*?)\]", function.attributes)
        attributes = re.findall(r"\{(.*?)\}", listed[1]) if listed else [""] * len(entry.arguments)
        for i, (argument, text) in enumerate(zip(entry.arguments, attributes, strict=True)):
            if factor := re.search(r"tt\.divisibility = (\d+)", text):
                self.runs.factors[argument] = int(factor[1])
            kind = c_type(argument.element)
            cell = (
                f"from_f64(parameters[{i}])" if kind in ("float", "double") else f"parameters[{i}]"
            )
            self.bind(argument, narrow(argument.element, f"({kind}){cell}"))
        for block in others:
            self.blocks[block.label] = block
            self.storage(block.arguments)
        self.block(entry)
        for block in others:
            self.w.line(f"{block.label}:;")
            self.block(block)
        return _FUNCTION.format(fields="\n  ".join(self.w.fields), body="\n".join(self.w.lines))

    def block(self, block: Block) -> list[Value]:
        """Writes the ops, and returns the values that the block yields."""
        for op in block.ops:
            if op.name in ("scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return"):
                return op.operands
            self.handlers.get(op.name, self.w.define)(op)
        return []

    def dot(self, op: Op) -> None:
        combine.dot(self.w, op, "tg_dot")

    def bind(self, scalar: Value, expression: str) -> None:
        self.w.kept[scalar] = Array(self.w.variable(c_type(scalar.element), expression), ())

    def storage(self, values: list[Value]) -> list[Array]:
        arrays = [self.w.array(value.shape, value.element) for value in values]
        self.w.kept.update(zip(values, arrays, strict=True))
        return arrays

    def for_loop(self, op: Op) -> None:
        w, body = self.w, op.regions[0][0]
        (low, high, step), firsts = op.operands[:3], op.operands[3:]
        counter, *arguments = body.arguments
        self.runs.factors[counter] = math.gcd(*(self.runs.factor(x, None, 1) for x in (low, step)))
        arrays, shifts = {}, {}
        for i, (argument, first) in enumerate(zip(arguments, firsts, strict=True)):
            kept: Array | Shifted
            if increment := _uniform_increment(argument, body.ops[-1].operands[i]):
                kept = Shifted(first, w.variable("int64_t", "0"))
                shifts[kept.amount] = increment, size_of(argument.element[1:])
            else:
                kept = arrays[i] = w.copy(first)
            w.kept[argument] = w.kept[op.results[i]] = kept
        k = w.name("k")
        start, end, stride = (w.element(x, ()) for x in (low, high, step))
        with w.scope(f"for (int64_t {k} = {start}; {k} < {end}; {k} += {stride})"):
            self.bind(counter, k)
            yielded = self.block(body)
            amounts = {
                name: w.variable(
                    "int64_t", f"(int64_t){w.element(x, ('0',) * len(x.shape))} * {size}"
                )
                for name, (x, size) in shifts.items()
            }
            w.assign([*arrays.values()], [yielded[position] for position in arrays])
            for name, amount in amounts.items():
                w.line(f"{name} += {amount};")

    def while_loop(self, op: Op) -> None:
        w, before, after = self.w, op.regions[0][0], op.regions[1][0]
        carried, results = self.storage(before.arguments), self.storage(op.results)
        w.kept.update(zip(after.arguments, results, strict=True))
        w.assign(carried, op.operands)
        with w.scope("for (;;)"):
            condition, *passed = self.block(before)
            w.assign(results, passed)
            w.line(f"if (!{w.element(condition, ())}) break;")
            w.assign(carried, self.block(after))

    def branch(self, op: Op) -> None:
        results = self.storage(op.results)
        heads = f"if ({self.w.element(op.operands[0], ())})", "else"
        for head, region in zip(heads, op.regions, strict=True):
            for block in region:
                with self.w.scope(head):
                    self.w.assign(results, self.block(block))

    def jump(self, op: Op) -> None:
        """An early `return` in a kernel leaves its control flow unstructured."""
        w, passed = self.w, list(op.operands)
        heads = (
            [f"if ({w.element(passed.pop(0), ())})", "else"] if op.name == "cf.cond_br" else [""]
        )
        for head, label in zip(heads, op.successors, strict=True):
            arrays = [w.kept[argument] for argument in self.blocks[label].arguments]
            with w.scope(head):
                w.assign(
                    [a for a in arrays if isinstance(a, Array)], [passed.pop(0) for _ in arrays]
                )
                w.line(f"goto {label};")


def _uniform_increment(argument: Value, yielded: Value) -> Value | None:
    """The offsets by which a loop advances a tile of pointers, if they are all the same."""
    op = yielded.op
    if not (argument.shape and op and op.name == "tt.addptr" and op.operands[0] is argument):
        return None
    increment = op.operands[1]
    return (
        increment if increment.op and increment.op.name in ("tt.splat", "arith.constant") else None
    )
