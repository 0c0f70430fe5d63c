"""Writes the C that computes tiles.

A tile is lazy: an expression of its indices, written out inside whichever loop reads it. So a
chain of elementwise ops becomes one loop, which the C compiler vectorises. Only loads, dots,
reductions, costly ops and loop-carried values are kept in arrays.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from . import elementwise
from .elementwise import c_type
from .ttir import Op, Shape, Value

Index = tuple[str, ...]

# Ops that only move elements about. Each result axis is an axis of the operand, or a new one.
REARRANGING = frozenset({"tt.splat", "tt.broadcast", "tt.expand_dims", "tt.trans"})
INDEXING = REARRANGING | {"tt.reshape", "tt.unsplat", "tt.join", "tt.split", "tt.cat", "tt.gather"}
_SOURCES = frozenset({"arith.constant", "tt.make_range", "ub.poison"})
_FREE = REARRANGING | {"tt.reshape", "arith.constant"}  # they need no variable of their own
_LONG_CHAIN = 16  # operations on floats, each of which needs the one before
_VARIABLE = re.compile(r"\bv\d+")
_LONG_BODY = 16  # lines
_DEEPEST = 100  # ops in a lazy tile, each on the one before, since reading an element recurses


class _Bits(str):
    """An index that is some of the bits of a flat one. Every size is a power of two."""

    flat: str
    step: int
    size: int

    def __new__(cls, flat: str, step: int, size: int) -> _Bits:
        self = super().__new__(cls, f"({flat} >> {step.bit_length() - 1} & {size - 1})")
        self.flat, self.step, self.size = flat, step, size
        return self


def _unflattened(flat: str, shape: Shape) -> Index:
    steps = zip(row_major(shape), shape, strict=True)
    return tuple(_Bits(flat, step, n) if n > 1 else "0" for step, n in steps)


def _offset(index: Index, strides: Shape) -> str:
    """Neighbouring bits are joined again, so that the C compiler sees a plain run."""
    terms: list[tuple[str, int]] = []
    for i, stride in zip(index, strides, strict=True):
        last, last_stride = terms[-1] if terms else ("", 0)
        if (
            isinstance(i, _Bits)
            and isinstance(last, _Bits)
            and (last.flat, last.step, last_stride) == (i.flat, i.step * i.size, stride * i.size)
        ):
            terms[-1] = _Bits(i.flat, i.step, last.size * i.size), stride
        elif i != "0":
            terms.append((i, stride))
    return " + ".join(f"{i} * {stride}" for i, stride in terms) or "0"


def _is_hypercube(shape: Shape) -> bool:
    """`tl.sort` and `tl.flip` give a tile an axis for each bit of its indices."""
    return shape.count(2) >= 3


@dataclass(frozen=True, eq=False)
class Array:
    """A C array, or a C variable if it has no axes."""

    name: str
    strides: Shape

    def at(self, index: Index) -> str:
        return f"{self.name}[{_offset(index, self.strides)}]" if self.strides else self.name


@dataclass(frozen=True, eq=False)
class Borrowed(Array):
    """A loaded tile that is a table of its rows' addresses. A row is in memory, or in `own`."""

    own: str
    shape: Shape
    span: str  # the variable that bounds the rows in memory

    def at(self, index: Index) -> str:
        # Naming `own` keeps other arrays out of its place.
        return f"((float *){super().at((*index[:-1], '0'))} /* {self.own} */)[{index[-1]}]"

    @property
    def arguments(self) -> str:
        """How the routines of rows.c take it."""
        return f"{self.name}, {self.own}, {math.prod(self.shape[:-1])}, {self.shape[-1]}"


@dataclass(frozen=True, eq=False)
class Banded(Array):
    """A loaded matrix that is a table of its runs' addresses. See `struct operand`.

    Its strides only tell the axis of the runs. A run is in memory, or in `own`.
    """

    own: str
    run: int
    count: int  # of the runs in a band

    def at(self, index: Index) -> str:
        row, along = index if self.strides[-1] == 1 else index[::-1]
        start = f"{self.name}[{along} / {self.run} * {self.count} + {row}]"
        return f"((float *){start} /* {self.own} */)[{along} % {self.run}]"


@dataclass(frozen=True)
class Shifted:
    """A loop-carried tile that is its first value plus one scalar, held in `amount`."""

    first: Value
    amount: str


def source_axes(op: Op) -> list[int | None]:
    """For each axis of a rearranged tile, the operand's axis, or None where it repeats."""
    before, after = op.operands[0].shape, op.results[0].shape
    if op.name == "tt.trans":
        return [*op.integers("order")]
    if op.name == "tt.expand_dims":
        axes: list[int | None] = [*range(len(before))]
        axes.insert(op.integer("axis"), None)
        return axes
    return [axis if before and before[axis] > 1 else None for axis in range(len(after))]


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def with_axis(index: Index, axis: int, position: str) -> Index:
    return (*index[:axis], position, *index[axis + 1 :])


class Writer:
    """The body of one C function, and where each TTIR value lives in it."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.arrays: dict[str, tuple[str, int]] = {}  # the C type and size of each
        self.kept: dict[Value, Array | Shifted] = {}
        self._scopes: list[dict[tuple[Value, Index], str]] = [{}]
        self._numbers = itertools.count()
        self._depths: dict[Value, int] = {}  # of the lazy tiles
        self._chains: dict[str, int] = {}  # the operations on floats that lead to each variable
        self._longest_chain = 0
        self._last_copies: list[tuple[Value, Array]] = []
        self._last_loop = range(0)  # their lines

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._scopes) + text)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def variable(self, kind: str, value: str) -> str:
        name = self.name("v")
        self.line(f"{kind} {name} = {value};")
        return name

    @contextmanager
    def scope(self, head: str) -> Iterator[None]:
        self.line(head + " {")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    @contextmanager
    def loop(self, count: int, step: int = 1, *, independent: bool = False) -> Iterator[str]:
        if count <= step:
            with self.scope(""):
                yield "0"
            return
        i = self.name("i")
        head = f"for (int64_t {i} = 0; {i} < {count}; {i} += {step})"
        first, self._longest_chain = len(self.lines), 0
        with self.scope(head):
            yield i
        if not independent:
            return
        if count >= 64 and self._longest_chain >= _LONG_CHAIN:
            vectorised = f"INTERLEAVED({i}, {count})"
        else:
            vectorised = f"{'ROLLED' if len(self.lines) - first > _LONG_BODY else 'VECTOR'} {head}"
        self.lines[first] = self.lines[first].replace(head, vectorised)

    @contextmanager
    def loops(self, shape: Shape, *, independent: bool = True) -> Iterator[Index]:
        """Loops over every index of `shape`."""
        if _is_hypercube(shape):  # the C compiler would unroll nested loops whole
            with self.loop(math.prod(shape)) as flat:
                yield _unflattened(flat, shape)
            return
        innermost = max((axis for axis, n in enumerate(shape) if n > 1), default=None)
        with ExitStack() as stack:
            yield tuple(
                stack.enter_context(self.loop(n, independent=independent and axis == innermost))
                for axis, n in enumerate(shape)
            )

    def array(self, shape: Shape, element: str, fastest: int | None = None) -> Array:
        """New storage, row-major but for the axis `fastest`."""
        name = self.name("a")
        if not shape:
            self.line(f"{c_type(element)} {name};")
            return Array(name, ())
        self.arrays[name] = c_type(element), math.prod(shape)
        order = sorted(range(len(shape)), key=lambda axis: axis == fastest)
        strides = row_major(tuple(shape[axis] for axis in order))
        return Array(f"t->{name}", tuple(strides[order.index(a)] for a in range(len(shape))))

    def buffer(self, shape: Shape, kind: str) -> tuple[str, Array]:
        """The address of new row-major storage of a C type, and that storage as an array."""
        name = self.name("a")
        self.arrays[name] = kind, math.prod(shape)
        return f"t->{name}", Array(f"t->{name}{'' if shape else '[0]'}", row_major(shape))

    def fill(self, array: Array, value: Value) -> Array:
        with self.loops(value.shape) as index:
            self.line(f"{array.at(index)} = {self.element(value, index)};")
        return array

    def copy(self, value: Value) -> Array:
        """The value in a new row-major array."""
        return self.fill(self.array(value.shape, value.element), value)

    def copy_beside_last(self, value: Value) -> Array:
        """`copy`, in the loop just written if it can be, where a division overlaps other work."""
        copies, lines = self._last_copies, self._last_loop
        moved = {array for array, is_moved in self.arrays_read(value) if is_moved}
        if lines.stop != len(self.lines) or any(
            x.shape != value.shape or array in moved for x, array in copies
        ):
            copies, lines = [], range(len(self.lines), 0)
        del self.lines[lines.start :]
        for x, _ in copies:
            del self.kept[x]
        new = self.array(value.shape, value.element)
        with self.loops(value.shape) as index:
            for x, array in (*copies, (value, new)):
                self.line(f"{array.at(index)} = {self.element(x, index)};")
        self.kept.update(copies)
        self._last_copies = [*copies, (value, new)]
        self._last_loop = range(lines.start, len(self.lines))
        return new

    def define(self, op: Op) -> None:
        """Notes a pure op. Scalars and costly tiles are computed now, the rest when read."""
        computes = op.name not in INDEXING | _SOURCES
        if computes:
            elementwise.check_supported(op)
        lazy = (x for x in op.operands if x not in self.kept)
        depth = 1 + max((self._depths.get(x, 0) for x in lazy), default=0)
        for result in op.results:
            self._depths[result] = depth
            self.kept.pop(result, None)  # a reduction's region is written many times
            self._scopes[-1].pop((result, ()), None)
            if not result.shape:
                self.kept[result] = Array(self.element(result, ()), ())
            elif elementwise.is_division(op) and not _is_hypercube(result.shape):
                self.kept[result] = self.copy_beside_last(result)
            elif elementwise.is_costly(op) or (computes and depth > _DEEPEST):
                self.kept[result] = self.copy(result)
            elif computes and _is_hypercube(result.shape) and len(result.users) > 1:
                # Each step of a sort would otherwise repeat all the steps before it.
                self.kept[result] = self.copy(result)

    def element(self, value: Value, index: Index) -> str:
        """C for one element of a value."""
        kept = self.kept.get(value)
        if isinstance(kept, Borrowed):  # read within one arm of a select, it would not vectorise
            return self.variable("float", kept.at(index))
        if isinstance(kept, Array):
            return kept.at(index)
        if isinstance(kept, Shifted):
            return f"({self.element(kept.first, index)} + {kept.amount})"
        for scope in self._scopes if index else ():
            if (value, index) in scope:
                return scope[value, index]
        name = self.compute(value, index)
        if not (value.op and value.op.name in _FREE):
            before = max((self._chains.get(x, 0) for x in _VARIABLE.findall(name)), default=0)
            name = self.variable(c_type(value.element), name)
            if index and c_type(value.element) == "float":
                self._chains[name] = before + 1
                self._longest_chain = max(self._longest_chain, before + 1)
        self._scopes[-1][value, index] = name
        return name

    def compute(self, value: Value, index: Index) -> str:
        op = value.op
        assert op
        match op.name:
            case "arith.constant":
                return elementwise.literal(value.element, op.attribute("value"))
            case "ub.poison":
                return "0"
            case "tt.make_range":
                return f"{op.integer('start')} + (int32_t){index[0]}"
            case "tt.reshape" | "tt.unsplat":
                return self.element(
                    op.operands[0], _reshaped(index, value.shape, op.operands[0].shape)
                )
            case "tt.join":
                first, second = (self.element(x, index[:-1]) for x in op.operands)
                return f"{index[-1]} ? {second} : {first}"
            case "tt.split":
                return self.element(op.operands[0], (*index, str(op.results.index(value))))
            case "tt.cat":
                half = op.operands[0].shape[0]
                first, second = (self.element(x, (f"({index[0]} % {half})",)) for x in op.operands)
                return f"{index[0]} < {half} ? {first} : {second}"
            case "tt.gather":
                source, axis = op.operands[0], op.integer("axis")
                position = f"({self.element(op.operands[1], index)} & {source.shape[axis] - 1})"
                return self.element(source, with_axis(index, axis, position))
            case name if name in REARRANGING:
                moved = dict(zip(source_axes(op), index, strict=True))
                source = op.operands[0]
                return self.element(
                    source, tuple(moved.get(a, "0") for a in range(len(source.shape)))
                )
        operands = [self.element(x, index if x.shape else ()) for x in op.operands]
        return elementwise.expression(op, operands)

    def arrays_read(self, value: Value) -> set[tuple[Array, bool]]:
        """The arrays that a lazy tile reads, each with whether it is read at other indices."""
        found, seen, pending = set(), set(), [(value, False)]
        while pending:
            value, moved = item = pending.pop()
            if item in seen:
                continue
            seen.add(item)
            kept = self.kept.get(value)
            if isinstance(kept, Array):
                found.add((kept, moved))
            elif kept:
                pending.append((kept.first, moved))
            elif value.op:
                pending += [(x, moved or value.op.name in INDEXING) for x in value.op.operands]
        return found

    def assign(self, arrays: Sequence[Array], values: Sequence[Value]) -> None:
        """Overwrites the arrays all at once, although the values may read them."""
        by_shape: dict[Shape, dict[Array, Value]] = {}
        for array, value in zip(arrays, values, strict=True):
            if self.kept.get(value) is not array:
                by_shape.setdefault(value.shape, {})[array] = value
        overwritten: set[Array] = set()
        for changes in by_shape.values():
            for array, value in changes.items():
                reads = self.arrays_read(value)
                if any(x in overwritten or (moved and x in changes) for x, moved in reads):
                    changes[array] = Value(value.shape, value.element)
                    self.kept[changes[array]] = self.copy(value)
            overwritten.update(changes)
        for shape, changes in by_shape.items():
            with self.loops(shape) as index:
                new = [
                    self.variable(c_type(x.element), self.element(x, index))
                    for x in changes.values()
                ]
                for array, name in zip(changes, new, strict=True):
                    self.line(f"{array.at(index)} = {name};")


def _reshaped(index: Index, shape: Shape, source: Shape) -> Index:
    if [n for n in shape if n > 1] == [n for n in source if n > 1]:
        moving = (i for i, n in zip(index, shape, strict=True) if n > 1)
        return tuple(next(moving) if n > 1 else "0" for n in source)
    return _unflattened(f"({_offset(index, row_major(shape))})", source)
