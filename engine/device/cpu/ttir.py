"""Reads TTIR from MLIR's generic text, which has one grammar for every op."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

Shape = tuple[int, ...]


@dataclass(eq=False)
class Value:
    """A scalar (shape `()`) or a tile. `element` is a type such as `f32`, `i1` or `*f16`."""

    shape: Shape
    element: str
    op: Op | None = None  # None for a block's argument
    users: list[Op] = field(default_factory=list, repr=False)
    block: Block | None = field(default=None, repr=False)  # None for an op's result


@dataclass(eq=False)
class Block:
    label: str
    op: Op | None = field(default=None, repr=False)
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    successors: list[str]
    attributes: str
    block: Block = field(repr=False)
    regions: list[list[Block]] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    source: str = ""  # "file:line" in the kernel

    def attribute(self, name: str) -> str:
        """The text of an attribute, without its type or quotes. Empty if it is absent."""
        pattern = (
            rf'(?<![\w.]){name} = (?:@?"([^"]*)"|array<\w+:? ?([^>]*)>|dense<([^>]*)>|([^ ,}}]+))'
        )
        found = re.search(pattern, self.attributes)
        return found[found.lastindex or 0] if found else ""

    def text(self, name: str) -> str:
        """A string attribute, with MLIR's escapes undone."""
        escaped = self.attribute(name).replace("\\\\", "\\5C").encode()
        return re.sub(rb"\\(\w\w)", lambda x: bytes.fromhex(x[1].decode()), escaped).decode()

    def integers(self, name: str) -> list[int]:
        return [int(n) for n in self.attribute(name).split(",")]

    def integer(self, name: str) -> int:
        return int(self.attribute(name))


_OP = re.compile(r'(?:(%[^=]+) = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])?(.*)')
_TYPE = re.compile(r"""(?:tensor<((?:\d+x)*))?((?:!tt\.ptr<)*)(!?[a-z][\w.]*)(?:, [\w"]+>)?>*""")
_ALIAS = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)


def parse(text: str) -> Op:
    """Returns the kernel's `tt.func`. Those that it calls are in the same block."""
    parser = _Parser(text)
    module = parser.op(next(line for line in parser.lines if line.startswith('"')), Block(""))
    functions = module.regions[0][0].ops
    return next(f for f in functions if f.attribute("sym_visibility") != "private")


def _value(type_text: str) -> Value:
    found = _TYPE.match(type_text)
    assert found, type_text
    shape = tuple(int(n) for n in (found[1] or "").split("x") if n)
    return Value(shape, "*" * found[2].count("<") + found[3])


class _Parser:
    def __init__(self, text: str) -> None:
        self.lines: Iterator[str] = (line.strip() for line in text.splitlines() if line.strip())
        self.locations = dict(_ALIAS.findall(text))
        self.values: dict[str, Value] = {}

    def op(self, line: str, block: Block) -> Op:
        found = _OP.match(line)
        assert found, line
        names, name, operands, successors, rest = (group or "" for group in found.groups())
        op = Op(
            name,
            [self.values[v] for v in re.findall(r"%[^\s,]+", operands)],
            re.findall(r"\^(\w+)", successors),
            rest,
            block,
        )
        for operand in op.operands:
            operand.users.append(op)
        while rest.endswith("{"):
            rest = self.region(op)
        types, _, location = rest.rpartition(" -> ")[2].partition(" loc(")
        op.source = next(self.sources(location), "")
        op.results = [_value(found[0]) for found in _TYPE.finditer(types)]
        results = iter(op.results)
        for group, count in re.findall(r"(%[^\s,:]+)(?::(\d+))?", names):
            for label in [f"{group}#{i}" for i in range(int(count))] if count else [group]:
                self.values[label] = next(results)
                self.values[label].op = op
        return op

    def region(self, op: Op) -> str:
        """Reads one region of `op`, and returns the line that closes it."""
        blocks: list[Block] = []
        op.regions.append(blocks)
        while not (line := next(self.lines)).startswith("}"):
            if line.startswith("^"):
                blocks.append(Block(re.split(r"\W", line[1:])[0], op))
                for name, type_text in re.findall(r"(%[^\s:]+): (\S+)", line):
                    self.values[name] = _value(type_text)
                    self.values[name].block = blocks[-1]
                    blocks[-1].arguments.append(self.values[name])
            else:
                blocks += [] if blocks else [Block("", op)]
                blocks[-1].ops.append(self.op(line, blocks[-1]))
        return line

    def sources(self, location: str) -> Iterator[str]:
        """The source lines in a location, innermost call first, leaving out Triton's own."""
        for alias, file, line in re.findall(r'(#loc\d*)|"([^"]+)":(\d+)', location):
            if alias:
                yield from self.sources(self.locations.get(alias, ""))
            elif "/triton/language/" not in file:
                yield f"{file}:{line}"
