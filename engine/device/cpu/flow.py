"""Follows a kernel's values back to what they are computed from."""

from collections.abc import Callable, Iterable, Iterator
from graphlib import TopologicalSorter

from .ttir import Block, Op, Value

ACCESSES = frozenset({"tt.load", "tt.store", "tt.atomic_rmw", "tt.atomic_cas"})


def ops_in(op: Op) -> Iterator[Op]:
    """The ops of its regions, at any depth."""
    for region in op.regions:
        for block in region:
            for inner in block.ops:
                yield inner
                yield from ops_in(inner)


def last_ops(op: Op) -> list[Op]:
    """What ends each region of a loop or a branch."""
    return [region[0].ops[-1] for region in op.regions if region]


def in_order(region: list[Block]) -> Iterable[Block]:
    """The blocks, so that every jump goes forward."""
    before = {x: [y for y in region if x.label in y.ops[-1].successors] for x in region}
    return TopologicalSorter(before).static_order()


def _inputs(value: Value) -> list[Value]:
    if block := value.block:
        op, position = block.op, block.arguments.index(value)
        assert op
        if block is not (region := next(x for x in op.regions if block in x))[0]:
            jumps = (x.ops[-1] for x in region if block.label in x.ops[-1].successors)
            return [operand for jump in jumps for operand in jump.operands]
        if op.name == "scf.for" and not position:
            return op.operands[:3]
        position, is_first = position - (op.name == "scf.for"), region is op.regions[0]
    else:
        assert value.op
        op, position, is_first = value.op, value.op.results.index(value), False
    match op.name:
        case "scf.for":
            return [op.operands[3 + position], last_ops(op)[0].operands[position]]
        case "scf.while" if is_first:
            return [op.operands[position], last_ops(op)[1].operands[position]]
        case "scf.while":
            return [last_ops(op)[0].operands[1 + position]]
        case "scf.if":
            return [*op.operands, *(x.operands[position] for x in last_ops(op))]
    return op.operands


def origins(values: Iterable[Value], through: Callable[[Value], bool] = bool) -> set[Value]:
    """The values and all that flows into them. The search goes on only `through` some."""
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += _inputs(value) if through(value) else []
    return found


def _carried(loop: Op) -> set[Value]:
    return {x for region in loop.regions for x in region[0].arguments}


def _deciding(loop: Op) -> set[Value]:
    return origins(last_ops(loop)[0].operands[:1])


def counts_its_turns(loop: Op) -> bool:
    """Whether a `while` loop's condition depends on something that it updates, like a counter."""
    return any(x in origins(_inputs(x)) for x in _carried(loop) & _deciding(loop))


def awaited(loop: Op) -> list[Value]:
    """What a `while` loop reads from memory in the hope that another program will change it."""
    deciding, counts = _deciding(loop), counts_its_turns(loop)
    return [
        op.results[0]
        for op in ops_in(loop)
        if op.name in ACCESSES - {"tt.store"} and op.results[0] in deciding
        if op.attribute("isVolatile") != "false" or not counts  # or it is a search, or a bound
    ]


def is_polled(load: Op) -> bool:
    """Whether a load is of a flag: it is volatile, and a loop or a branch depends on it."""
    if load.attribute("isVolatile") != "true":
        return False
    function = load
    while function.name != "tt.func":
        assert function.block.op
        function = function.block.op
    deciders = ("scf.condition", "scf.if", "cf.cond_br")
    return load.results[0] in origins(x.operands[0] for x in ops_in(function) if x.name in deciders)


def is_only_assumed(op: Op) -> bool:
    """Whether an op is a comparison that nothing but `tl.assume` reads."""
    return op.name == "arith.cmpi" and all(
        user.name == "llvm.intr.assume" for user in op.results[0].users
    )


def written_parameters(function: Op) -> list[bool]:
    """For each parameter of a kernel, whether it may write through it."""
    parameters = function.regions[0][0].arguments
    ops = list(ops_in(function))
    targets = [op.operands[0] for op in ops if op.name in ACCESSES - {"tt.load"}]
    found = origins(targets, lambda x: x.element.startswith("*"))
    makers = {x.op.name for x in found if x.op and x.element.startswith("*")}
    lost = makers & {"tt.int_to_ptr", "tt.load"} or any(op.name == "tt.call" for op in ops)
    return [bool(lost) or x in found for x in parameters]
