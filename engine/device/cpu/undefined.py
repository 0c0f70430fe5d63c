"""Finds out whether a lane uses an undefined result: a division by zero, or a gather out of range.

Both are harmless in a lane that is masked or selected away later on. So a value that may hold such
a result gets a twin, its blame, which is 0 in a sound lane and else the number of the op at fault.
The twins are ordinary ops, added to the kernel, and a `tg.uses` op stands wherever a value has an
effect. A blame that is the same in all lanes is a scalar, and costs next to nothing.
"""

from dataclasses import replace

from . import flow
from .memory import mask_of
from .tiles import INDEXING
from .ttir import Block, Op, Shape, Value

_DIVISIONS = frozenset({"arith.divsi", "arith.remsi", "arith.divui", "arith.remui"})

_CONTROL_FLOW = ("scf.for", "scf.while", "scf.if")
_EQUAL, _NOT_BELOW = "predicate = 0", "predicate = 9"
_LANEWISE = (
    *("arith.", "math.", "tt.addptr", "tt.bitcast", "tt.extern_elementwise", "tt.fp_to_fp"),
    *("tt.clampf", "tt.mulhiui", "tt.precise_", "tt.int_to_ptr", "tt.ptr_to_int"),
)


def _may_be_undefined(op: Op | None) -> bool:
    if op is None or op.name not in _DIVISIONS:
        return op is not None and op.name == "tt.gather"
    source = op.operands[1].op
    return not source or source.name != "arith.constant" or source.attribute("value") == "0"


def _may_be_blamed(value: Value) -> bool:
    found = flow.origins([value], lambda x: not (x.op and x.op.name in flow.ACCESSES))
    makers = [x.op for x in found if x.op]
    mapped = (y for op in makers if op.name == "tt.map_elementwise" for y in flow.ops_in(op))
    return any(map(_may_be_undefined, (*makers, *mapped)))


class Blame:
    """Adds the twins to functions. The op with number n is `culprits[n - 1]`."""

    def __init__(self) -> None:
        self.culprits: list[Op] = []
        self.of: dict[Value, Value] = {}
        self._block = Block("")
        self._blamable: set[Value] = set()

    def add_to(self, function: Op) -> None:
        ops = list(flow.ops_in(function))
        if any(map(_may_be_undefined, ops)):
            controls = [op for op in ops if op.name in _CONTROL_FLOW]
            joined = [x for op in controls for x in (*op.results, *op.regions[0][0].arguments)]
            self._blamable = set(filter(_may_be_blamed, joined))
            self._regions(function)

    def _regions(self, op: Op) -> None:
        outer = self._block
        for region in op.regions:
            for block in region[1:]:  # which are jumped to
                block.arguments += [self._twin(x, block=block) for x in block.arguments]
            for block in region:
                self._block, ops = block, block.ops
                block.ops = []
                for inner in ops:
                    self._follow(inner)
        self._block = outer

    def _follow(self, op: Op) -> None:
        blames = [self.of.get(x) for x in op.operands]
        if op.name in _CONTROL_FLOW:
            self._control_flow(op)
        elif op.successors:
            self._jump(op)
        elif op.name == "tt.map_elementwise":
            return self._mapped(op, blames)
        elif op.name == "tt.map_elementwise.return":
            assert self._block.op
            op.operands += [self._spread(self._worst(*blames), ())] * self._block.op.integer("pack")
        elif op.name in flow.ACCESSES or op.name == "tt.histogram":
            self._masked(op, blames)
        elif op.name in INDEXING or op.name.startswith((*_LANEWISE, "tt.reduce", "tt.scan")):
            if op.results and (any(blames) or _may_be_undefined(op)):
                pairs = zip(op.results, self._of_results(op, blames), strict=True)
                self.of |= {result: blame for result, blame in pairs if blame}
        elif op.name not in ("scf.yield", "scf.condition", "tt.print"):
            for blame in blames:
                self._uses(blame)
        self._block.ops.append(op)

    def _masked(self, op: Op, blames: list[Value | None]) -> None:
        """The op uses its mask, and its other operands in the live lanes."""
        mask = (*op.operands, None)[1] if op.name == "tt.histogram" else mask_of(op)
        self._uses(self.of.get(mask) if mask else None)
        moved = op.operands[:1] if op.name == "tt.load" else op.operands
        self._uses(self._worst(*(self.of.get(x) for x in moved if x is not mask)), mask)
        has_other = op.name == "tt.load" and len(op.operands) == 3
        if has_other and (filled := self._select(op.operands[1], None, blames[2])):
            self.of[op.results[0]] = filled

    def _mapped(self, op: Op, blames: list[Value | None]) -> None:
        """The function of a `map_elementwise` returns the blame of its results as one more."""
        self._regions(op)
        own = Value(op.results[0].shape, "i32", op)
        self._block.ops.append(op)
        self.of |= dict.fromkeys(op.results, self._spread(self._worst(own, *blames), own.shape))
        op.results.append(own)

    def _of_results(self, op: Op, blames: list[Value | None]) -> list[Value | None]:
        x, y, *_ = (*op.operands, op.operands[0])
        if op.name == "arith.select":
            return [self._worst(blames[0], self._select(x, blames[1], blames[2]))]
        if op.name in ("arith.andi", "arith.ori") and x.element == "i1":
            # A sound operand that settles the result excuses the other one.
            both = self._select(blames[0], blames[1], None) if blames[0] and blames[1] else None
            order = 1 if op.name == "arith.andi" else -1
            sides = [
                self._select(a, *(b, None)[::order]) for a, b in [(x, blames[1]), (y, blames[0])]
            ]
            return [self._worst(both, *sides)]
        if op.name == "tt.gather":
            size = self._constant(x.shape[op.integer("axis")], "i64")
            wide = self._op("arith.extsi", [y], y.shape, "i64")
            moved = blames[0] and self._like(op, [self._spread(blames[0], x.shape), y])[0]
            return [self._worst(self._own(op, wide, _NOT_BELOW, size), moved, blames[1])]
        if _may_be_undefined(op):
            y = y.op.operands[0] if y.op and y.op.name == "tt.splat" else y
            return [self._worst(self._own(op, y, _EQUAL, self._constant(0, y.element)), *blames)]
        if op.name.startswith(_LANEWISE) or not any(b and b.shape for b in blames):
            return [self._worst(*blames)] * len(op.results)
        if op.name in INDEXING:
            return [*self._like(op, [self._spread(b, x.shape) for b in blames])]
        return [self._folded(op, self._spread(self._worst(*blames), x.shape))] * len(op.results)

    def _control_flow(self, op: Op) -> None:
        """Each value that may be blamed is carried, or yielded, with its twin."""
        blocks = [region[0] for region in op.regions if region]
        for bound in op.operands[: {"scf.for": 3, "scf.if": 1}.get(op.name, 0)]:
            self._uses(self.of.get(bound))
        # A `while` loop passes one list of values into its condition, and another out of it.
        is_while = op.name == "scf.while"
        heads = blocks[0].arguments[op.name == "scf.for" :]
        firsts = op.operands[len(op.operands) - len(heads) :]
        carried = [i for i, x in enumerate(heads) if x in self._blamable]
        given = [i for i, x in enumerate(op.results) if x in self._blamable]
        op.operands += [self._spread(self.of.get(firsts[i]), firsts[i].shape) for i in carried]
        blocks[0].arguments += [self._twin(heads[i], block=blocks[0]) for i in carried]
        if is_while:
            body = blocks[1]
            body.arguments += [self._twin(body.arguments[i], block=body) for i in given]
        op.results += [self._twin(op.results[i], op=op) for i in given]
        self._regions(op)
        outer = self._block
        for self._block in blocks:
            end = self._block.ops.pop()
            decides = end.name == "scf.condition"
            self._uses(self.of.get(end.operands[0]) if decides else None)
            values = [end.operands[decides + i] for i in (carried if is_while > decides else given)]
            end.operands += [self._spread(self.of.get(x), x.shape) for x in values]
            self._block.ops.append(end)
        self._block = outer

    def _jump(self, op: Op) -> None:
        """A block takes its values, and then their twins."""
        assert self._block.op
        counts = {x.label: len(x.arguments) // 2 for x in self._block.op.regions[0]}
        decides = op.name == "cf.cond_br"
        op.operands, passed = op.operands[:decides], op.operands[decides:]
        self._uses(self.of.get(op.operands[0]) if decides else None)
        for label in op.successors:
            values, passed = passed[: counts[label]], passed[counts[label] :]
            op.operands += [*values, *(self._spread(self.of.get(x), x.shape) for x in values)]

    def _twin(self, value: Value, op: Op | None = None, block: Block | None = None) -> Value:
        self.of[value] = Value(value.shape, "i32", op, block=block)
        return self.of[value]

    def _op(
        self, name: str, operands: list[Value], shape: Shape, element: str, attributes: str = ""
    ) -> Value:
        op = Op(name, operands, [], attributes, self._block)
        op.results.append(Value(shape, element, op))
        self._block.ops.append(op)
        return op.results[0]

    def _like(self, model: Op, operands: list[Value]) -> list[Value]:
        op = replace(model, operands=operands)
        op.results = [Value(x.shape, "i32", op) for x in model.results]
        self._block.ops.append(op)
        return op.results

    def _constant(self, number: int, element: str = "i32") -> Value:
        return self._op("arith.constant", [], (), element, f"value = {number}")

    def _spread(self, blame: Value | None, shape: Shape) -> Value:
        blame = blame or self._constant(0)
        return blame if blame.shape == shape else self._op("tt.splat", [blame], shape, "i32")

    def _own(self, op: Op, value: Value, predicate: str, limit: Value) -> Value | None:
        self.culprits.append(op)
        wrong = self._op("arith.cmpi", [value, limit], value.shape, "i1", predicate)
        return self._select(wrong, self._constant(len(self.culprits)), None)

    def _select(self, condition: Value, a: Value | None, b: Value | None) -> Value | None:
        if not (a or b):
            return None
        operands = [condition, a or self._constant(0), b or self._constant(0)]
        return self._op("arith.select", operands, max(x.shape for x in operands), "i32")

    def _worst(self, *blames: Value | None) -> Value | None:
        worst: Value | None = None
        for x in filter(None, dict.fromkeys(blames)):
            worst = (
                self._op("arith.maxsi", [worst, x], max(worst.shape, x.shape), "i32")
                if worst
                else x
            )
        return worst

    def _folded(self, model: Op, blame: Value) -> Value:
        """The worst blame among the lanes that a reduction or a scan combines."""
        op = replace(model, operands=[blame], regions=[])
        op.results = [Value(model.results[0].shape, "i32", op)]
        outer, self._block = self._block, Block("", op)
        self._block.arguments += [Value((), "i32", block=self._block) for _ in range(2)]
        worst = self._op("arith.maxsi", [*self._block.arguments], (), "i32")
        self._block.ops.append(Op(f"{op.name}.return", [worst], [], "", self._block))
        op.regions.append([self._block])
        self._block = outer
        outer.ops.append(op)
        return op.results[0]

    def _uses(self, blame: Value | None, mask: Value | None = None) -> None:
        if blame:
            self._block.ops.append(
                Op("tg.uses", [blame, *filter(None, [mask])], [], "", self._block)
            )
