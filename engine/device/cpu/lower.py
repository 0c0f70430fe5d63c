"""Lowers a kernel's TTIR to a C function that runs a range of its programs.

The function takes a grid and an array of parameters, as a CUDA kernel does. Each parameter fills
eight bytes: an address, an integer, or a double for any float.
"""

import math
import re
from collections.abc import Callable

from . import combine, dots, flow, scratch
from .elementwise import c_string, c_type, narrow, size_of
from .memory import Memory, stored_type
from .prints import device_print
from .runs import Runs
from .tiles import Array, Shifted, Writer
from .ttir import Block, Op, Value, parse

_FUNCTION = """\
struct tiles {{
  _Alignas(64) char bytes[64]; /* see INTERLEAVED */
  {fields}
}};

static const char name[] = {name};

/* Returns whether the launch is to end. Inlined, it keeps no constant in a register. */
static __attribute__((noinline)) int program(const int64_t *parameters, const int32_t *grid,
                                             int64_t number, struct tiles *restrict t) {{
  int64_t above = number < grid[0] ? 0 : number / grid[0]; /* most grids have one axis */
  int32_t id[3] = {{number - above * grid[0], above % grid[1], above / grid[1]}};
{body}
  return 0;
}}

static void run(const int64_t *parameters, const int32_t *grid, int64_t first, int64_t end) {{
  struct tiles *t = tg_scratch(sizeof *t);
  while (first < end && !program(parameters, grid, first, t)) first++;
}}

void kernel(const int64_t *parameters, const int32_t *grid, int64_t first, int64_t end) {{
  {start};
}}
"""

_TERMINATORS = ("scf.yield", "scf.condition", ".return")


class Lowering:
    """Walks a function's ops and writes its control flow."""

    writer_type: type[Writer] = Writer
    memory_type: type[Memory] = Memory
    headers: tuple[str, ...] = ("prelude.h",)
    # Linking to the C library takes a fifth of a build, and the runtime has loaded it already.
    flags: tuple[str, ...] = ("-nostdlib", "-lgcc")

    def __init__(self) -> None:
        self.w = w = self.writer_type()
        self.runs = Runs(w)
        self.memory = self.memory_type(w, self.runs)
        self.blocks: dict[str, tuple[str, Block]] = {}  # of the present region, with C's labels
        self.functions: dict[str, Op] = {}
        self.awaited: dict[Value, str] = {}  # what loops wait on, each with its loop's hash
        self.handlers: dict[str, Callable[[Op], None]] = {
            "tt.load": self.memory.load,
            "tt.store": self.memory.store,
            "tt.atomic_rmw": self.memory.atomic,
            "tt.atomic_cas": self.memory.atomic,
            "gpu.barrier": self.memory.barrier,
            "ttg.barrier": self.memory.barrier,
            "tt.dot": self.dot,
            "math.exp": self.function_of_tile,
            "tt.extern_elementwise": self.function_of_tile,
            "tt.reduce": lambda op: combine.reduce(w, op, self.region),
            "tt.scan": lambda op: combine.scan(w, op, self.region),
            "tt.map_elementwise": lambda op: combine.map_elementwise(w, op, self.region),
            "tt.histogram": lambda op: combine.histogram(w, op),
            "tt.print": lambda op: device_print(w, op),
            "tt.assert": self.device_assert,
            "tt.call": self.call,
            "tt.get_program_id": lambda op: self.bind(op.results[0], f"id[{op.integer('axis')}]"),
            "tt.get_num_programs": lambda op: self.bind(
                op.results[0], f"grid[{op.integer('axis')}]"
            ),
            "llvm.intr.assume": lambda op: None,
            "scf.for": self.for_loop,
            "scf.while": self.while_loop,
            "scf.if": self.branch,
            "cf.br": self.jump,
            "cf.cond_br": self.jump,
        }

    def source(self, ttir: str) -> str:
        """The C for a kernel."""
        headers = ("fenv.h", "math.h") * ("tt.extern_elementwise" in ttir) + self.headers
        return "".join(f'#include "{name}"\n' for name in headers) + self.function(parse(ttir))

    def function(self, function: Op) -> str:
        entry = function.regions[0][0]
        self.functions = {x.attribute("sym_name"): x for x in function.block.ops}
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
        self.memory.prefetches = any(
            x.name == "tt.dot" or _is_exp(x) for x in flow.ops_in(function)
        )
        self.body(function)
        together = "if (!first && end) tg_take_turns(name, run, parameters, grid)"
        fields, body = scratch.laid_out(self.w.lines, self.w.arrays)
        return _FUNCTION.format(
            name=c_string(function.text("sym_name")),
            fields=fields,
            body=body,
            start=together if self.awaited else "run(parameters, grid, first, end)",
        )

    def body(self, function: Op) -> None:
        # Without its assumptions, a kernel that is frozen at any sizes has the general one's C.
        entry = function.regions[0][0]
        entry.ops = [op for op in entry.ops if not flow.is_only_assumed(op)]
        self.region(function)

    def region(self, op: Op) -> list[Value]:
        """Writes the body of a function or of a reduction, and returns its results.

        An early `return` leaves it with several blocks, which jump to one another.
        """
        w, blocks, outer = self.w, op.regions[0], self.blocks
        if len(blocks) == 1:
            return self.block(blocks[0])
        self.blocks = {block.label: (w.name("block"), block) for block in flow.in_order(blocks)}
        ends = [x.ops[-1] for x in blocks if x.ops[-1].name.endswith(_TERMINATORS)]
        results = [Value(x.shape, x.element) for end in ends[:1] for x in end.operands]
        arrays, done = self.storage(results), w.name("done")
        for block in blocks[1:]:
            self.storage(block.arguments)
        for label, block in self.blocks.values():
            w.line(f"{label}:;")
            returned = self.block(block)
            if block.ops[-1] in ends:
                w.assign(arrays, returned)
                w.line(f"goto {done};")
        w.line(f"{done}:;")
        self.blocks = outer
        return results

    def block(self, block: Block) -> list[Value]:
        """Writes the ops, and returns the values that the block yields."""
        for op in block.ops:
            if op.name.endswith(_TERMINATORS):
                return op.operands
            self.op(op)
        return []

    def op(self, op: Op) -> None:
        self.handlers.get(op.name, self.w.define)(op)
        if op.results and op.results[0] in self.awaited:
            self.note_awaited(op.results[0])

    def call(self, op: Op) -> None:
        """A function that Triton has not inlined is written out at each call."""
        w, callee = self.w, self.functions[op.attribute("callee").lstrip("@")]
        results = self.storage(op.results)
        with w.scope(""):
            w.assign(self.storage(callee.regions[0][0].arguments), op.operands)
            w.assign(results, self.region(callee))

    def all_true(self, value: Value) -> str:
        holds = self.w.variable("int32_t", "1")
        with self.w.loops(value.shape, independent=False) as index:
            self.w.line(f"{holds} &= {self.w.element(value, index)};")
        return holds

    def stop_unless(self, holds: str, op: Op, what: str, check: str) -> None:
        """Ends the launch with a `KernelFault`. Checked mode lets a user waive the `check`."""
        reason = f"{c_string(op.source)}, {c_string(what)}"
        self.w.line(f"if (!({holds})) return tg_stop(name, grid, number, {reason});")

    def device_assert(self, op: Op) -> None:
        what = f"fails an assertion: {op.text('message')}".removesuffix(": ")
        self.stop_unless(self.all_true(op.operands[0]), op, what, "assert")

    def dot(self, op: Op) -> None:
        dots.dot(self.w, op, "tg_dot")

    def function_of_tile(self, op: Op) -> None:
        """The runtime has an exponential of whole tiles. Any other is elementwise."""
        w, (result,), count = self.w, op.results, math.prod(op.results[0].shape)
        if not _is_exp(op):
            return w.define(op)
        tile = w.kept[result] = w.copy_beside_last(op.operands[0])
        w.line(f"tg_exp_in_place({tile.name}, {count});")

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
        awaited, turn = flow.awaited(op), w.name("turn")
        seen, last = (w.variable("uint64_t", "0") for _ in range(2)) if awaited else ("", "")
        self.awaited |= dict.fromkeys(awaited, seen)
        with w.scope(f"for (uint64_t {turn} = 1;; {turn}++)"):
            condition, *passed = self.block(before)
            w.assign(results, passed)
            w.line(f"if (!{w.element(condition, ())}) break;")
            w.assign(carried, self.block(after))
            if awaited:
                changed, ends = f"{turn} == 1 || {seen} != {last}", flow.counts_its_turns(op)
                w.line(f"if (tg_wait({c_string(op.source)}, {changed}, {ends:d})) return 1;")
                w.line(f"{last} = {seen}, {seen} = 0;")
            else:
                w.line(f"if ({turn} % 1024 == 0 && tg_poll()) return 1;")

    def note_awaited(self, value: Value) -> None:
        """Hashes what a waiting loop has read, which tells it whether anything has changed."""
        assert value.op
        w, seen, kind = self.w, self.awaited[value], stored_type(value.op)
        with w.loops(value.shape, independent=False) as index:
            w.line(f"{seen} = {seen} * 1000003 + to_{kind}({w.element(value, index)});")

    def branch(self, op: Op) -> None:
        results = self.storage(op.results)
        heads = f"if ({self.w.element(op.operands[0], ())})", "else"
        for head, region in zip(heads, op.regions, strict=True):
            for block in region:
                with self.w.scope(head):
                    self.w.assign(results, self.block(block))

    def jump(self, op: Op) -> None:
        w, passed = self.w, list(op.operands)
        heads = (
            [f"if ({w.element(passed.pop(0), ())})", "else"] if op.name == "cf.cond_br" else [""]
        )
        for head, successor in zip(heads, op.successors, strict=True):
            label, block = self.blocks[successor]
            arrays = [w.kept[argument] for argument in block.arguments]
            with w.scope(head):
                w.assign(
                    [a for a in arrays if isinstance(a, Array)], [passed.pop(0) for _ in arrays]
                )
                w.line(f"goto {label};")


def _is_exp(op: Op) -> bool:
    """Whether an op is an exponential that exp.c can take."""
    named = op.name == "math.exp" or op.attribute("symbol") == "__nv_expf"
    return named and op.results[0].element == "f32" and math.prod(op.results[0].shape) >= 64


def _uniform_increment(argument: Value, yielded: Value) -> Value | None:
    """The offsets by which a loop advances a tile of pointers, if they are all the same."""
    op = yielded.op
    if not (argument.shape and op and op.name == "tt.addptr" and op.operands[0] is argument):
        return None
    increment = op.operands[1]
    return (
        increment if increment.op and increment.op.name in ("tt.splat", "arith.constant") else None
    )
