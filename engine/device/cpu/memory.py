"""Loads, stores and atomics.

Where a tile of pointers has contiguous runs and its mask is an interval of each, a run is moved as
a whole, in vectors. Any other access goes element by element.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from . import flow
from .borrowing import is_only_multiplied, last_of_rows
from .elementwise import bits, c_type, narrow, size_of, unsupported
from .runs import Runs
from .tiles import REARRANGING, Array, Banded, Borrowed, Index, Writer, with_axis
from .ttir import Op, Value

_SHORTEST_BORROWED = 16  # a shorter row is copied as fast as it is pointed at
_PIECE = 128
_LEAST_PREFETCHED = 1024  # elements of a tile

# For a < b, a <= b, a > b and a >= b where a counts up: the bound, and what to add to b - a.
_BOUNDS = {2: ("end", 0), 3: ("end", 1), 4: ("first", 1), 5: ("first", 0)}
_MIRRORED = {2: 4, 3: 5, 4: 2, 5: 3}

# The new value of an atomic, by TTIR's number for its operation.
_ATOMICS = {
    1: "{0} & {1}",
    2: "{0} | {1}",
    3: "{0} ^ {1}",
    4: "{0} + {1}",
    5: "{0} + {1}",
    6: "{0} > {1} ? {0} : {1}",
    7: "{0} < {1} ? {0} : {1}",
    8: "(uint64_t){0} > (uint64_t){1} ? {0} : {1}",
    9: "(uint64_t){0} < (uint64_t){1} ? {0} : {1}",
    10: "{1}",
}


def mask_of(op: Op) -> Value | None:
    position = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2}.get(op.name, len(op.operands))
    return op.operands[position] if position < len(op.operands) else None


def stored_type(op: Op) -> str:
    """What an access moves. A pointer is moved as an integer."""
    kind = op.operands[0].element[1:]
    if kind == "tensor":
        raise unsupported("a block pointer", op)
    return "i64" if c_type(kind) == "pointer" else kind


def _is_plain(other: Value | None) -> bool:
    """Whether a load's masked lanes all get one value."""
    return other is None or bool(other.op and other.op.name in ("arith.constant", "tt.splat"))


def _terms(mask: Value | None) -> list[Value]:
    """The conditions that a mask is the conjunction of, each in the shape of the mask."""
    if mask is None:
        return []
    op = mask.op
    if op and op.name == "arith.andi":
        return [term for operand in op.operands for term in _terms(operand)]
    if op and op.name in REARRANGING and op.operands[0].shape:
        return [_rearranged(term, op) for term in _terms(op.operands[0])]
    return [mask]


def _rearranged(value: Value, move: Op) -> Value:
    """`value` put through `move`. A comparison stays outermost, so that it can be recognised."""
    result = Value(move.results[0].shape, value.element)
    if value.op and value.op.name == "arith.cmpi":
        operands = [_rearranged(x, move) for x in value.op.operands]
        result.op = replace(value.op, operands=operands, results=[result])
    else:
        result.op = replace(move, operands=[value], results=[result])
    return result


class Memory:
    """Writes a kernel's accesses to memory."""

    def __init__(self, writer: Writer, runs: Runs) -> None:
        self.writer, self.runs = writer, runs
        self.prefetches = False  # whether the kernel calls a routine that does
        self._accesses = itertools.count()

    def load(self, op: Op) -> None:
        w, pointers, (result,) = self.writer, op.operands[0], op.results
        mask, other, kind = mask_of(op), next(iter(op.operands[2:]), None), stored_type(op)
        volatile = "volatile " * flow.is_polled(op)
        runs = None if volatile else self._runs(pointers, mask, other)
        if runs:
            self._expect(op)
        if runs and result.element == "f32" and runs[1] >= _SHORTEST_BORROWED and _is_plain(other):
            if is_only_multiplied(op):
                return self._borrow_bands(op, *runs)
            whole_rows = runs == (len(result.shape) - 1, result.shape[-1])
            last = whole_rows and last_of_rows(op, self.runs)
            if last and not self.runs.dividends(op.operands[:2], *runs):
                return self._borrow_rows(op, last.name == "tt.store")
        out = w.kept[result] = w.array(result.shape, result.element, runs and runs[0])

        def by_runs(axis: int, run: int) -> None:
            with self._each_run(op, axis, run) as (index, address, first, end):
                fill = w.element(other, index) if other else "0"
                w.line(f"load_{kind}(&{out.at(index)}, {address}, {run}, {first}, {end}, {fill});")

        self._choose(op, runs, by_runs, lambda: self._gather(op, out, volatile))

    def _gather(self, load: Op, out: Array, volatile: str = "") -> None:
        w, (pointers, *masking), kind = self.writer, load.operands, stored_type(load)
        with w.loops(pointers.shape) as index:
            value = f"from_{kind}(*({volatile}bits_{kind} *){w.element(pointers, index)})"
            if masking:
                fill = w.element(masking[1], index) if masking[1:] else "0"
                value = f"{w.element(masking[0], index)} ? {value} : {fill}"
            w.line(f"{out.at(index)} = {value};")

    def _expect(self, access: Op) -> None:
        """Tells the prefetcher of ahead.c where a tile begins and ends."""
        w, pointers, size = self.writer, access.operands[0], size_of(stored_type(access))
        if self.prefetches and (count := math.prod(pointers.shape)) >= _LEAST_PREFETCHED:
            number = next(self._accesses)
            with w.scope(""):
                low = w.element(pointers, ("0",) * len(pointers.shape))
                last = w.element(pointers, tuple(str(n - 1) for n in pointers.shape))
                w.line(f"tg_expect({number}, {low}, {last} + {size}, {count * size});")

    def _borrow(self, load: Op, out: Borrowed | Banded, run: int, first: Array, end: Array) -> None:
        """Copies only the runs that the mask cuts."""
        w, shape = self.writer, load.results[0].shape
        fill = w.element(load.operands[2], ("0",) * len(shape)) if load.operands[2:] else "0"
        runs = f"{out.name}, {out.own}, {math.prod(shape) // run}, {run}"
        w.line(f"borrow({runs}, {first.name}, {end.name}, {fill});")

    def _borrow_rows(self, load: Op, is_stored: bool) -> None:
        w, (result,), shape = self.writer, load.results, load.results[0].shape
        rows, first, end = self._tables(load, len(shape) - 1, shape[-1])
        own, span = w.array(shape, "f32").name, w.name("span")
        out = w.kept[result] = Borrowed(rows.name, rows.strides[1:], own, shape, span)
        if is_stored:
            size = f"{math.prod(shape[:-1])}, {shape[-1]}"
            w.line(f"struct span {span} = span_of({rows.name}, {size}, {end.name});")
        self._borrow(load, out, shape[-1], first, end)

    def _borrow_bands(self, load: Op, axis: int, run: int) -> None:
        w, (result,), shape = self.writer, load.results, load.results[0].shape
        runs, first, end = self._tables(load, axis, run)
        own, strides = w.array(shape, "f32").name, (2, 1) if axis else (1, 2)
        out = w.kept[result] = Banded(runs.name, strides, own, run, shape[1 - axis])

        def by_runs(axis: int, run: int) -> None:
            self._borrow(load, out, run, first, end)

        def by_elements() -> None:
            w.line(f"tg_point({runs.name}, {own}, {math.prod(shape) // run}, {run});")
            self._gather(load, out)

        self._choose(load, (axis, run), by_runs, by_elements)

    def store(self, op: Op) -> None:
        w, (pointers, value, *_) = self.writer, op.operands
        mask, kind = mask_of(op), stored_type(op)
        read = {x for operand in op.operands for x, _ in w.arrays_read(operand)}
        borrowed = sorted((x for x in read if isinstance(x, Borrowed)), key=lambda x: x.name)

        def by_runs(axis: int, run: int) -> None:
            size = min(run, _PIECE)
            row = w.array((size,), value.element)
            self._expect(op)
            with self._each_run(op, axis, run) as (index, address, first, end):
                for x in borrowed:
                    beyond = f"{address} + {run * size_of(kind)}"
                    overlaps = f"{address} < {x.span}.high && {beyond} > {x.span}.low"
                    w.line(f"if ({overlaps}) {x.span} = tg_own({x.arguments});")
                with w.loop(run, size) as at:
                    piece = with_axis(index, axis, f"({index[axis]} + {at})")
                    start = w.variable("pointer", f"{address} + {at} * {size_of(kind)}")
                    first = w.variable("int32_t", f"greatest({first} - {at}, 0)")
                    end = w.variable("int32_t", f"least({end} - {at}, {size})")
                    with w.scope(f"if ({first} < {end})"):
                        write(piece, axis, size, row.name, start, first, end)

        def write(index: Index, axis: int, n: int, row: str, start: str, *interval: str) -> None:
            """A whole piece of float32 is computed straight into memory."""
            (first, end), is_direct = interval, kind == "f32" and n >= _SHORTEST_BORROWED
            whole = f"{end} - {first} == {n}"
            out = w.variable("float *", f"{whole} ? (float *){start} : {row}") if is_direct else row
            with w.loop(n, independent=True) as j:
                element = w.element(value, with_axis(index, axis, f"({index[axis]} + {j})"))
                w.line(f"{out}[{j}] = {element};")
            copy = f"store_{kind}({start}, {row}, {n}, {first}, {end});"
            w.line(f"if (!({whole})) {copy}" if is_direct else copy)

        def by_elements() -> None:
            for x in borrowed:
                w.line(f"tg_own({x.arguments});")
            with w.loops(value.shape, independent=False) as index, self._masked(mask, index):
                place = f"*(bits_{kind} *){w.element(pointers, index)}"
                w.line(f"{place} = to_{kind}({w.element(value, index)});")

        self._choose(op, self._runs(pointers, mask, None), by_runs, by_elements)

    def atomic(self, op: Op, addresses: Array | None = None) -> None:
        """`tt.atomic_rmw` and `tt.atomic_cas`, each as a loop around a compare-and-swap."""
        w, (result,), kind = self.writer, op.results, stored_type(op)
        out = w.kept[result] = w.array(result.shape, result.element)
        with w.loops(result.shape, independent=False) as index:
            w.line(f"{out.at(index)} = 0;")
            with self._masked(mask_of(op), index):
                first, *rest = (w.element(x, index) for x in op.operands[1:])
                old = f"from_{kind}(old)"
                if op.name == "tt.atomic_cas":  # compares bits, so NaN equals NaN, and 0 is not -0
                    new = f"old == to_{kind}({first}) ? {rest[0]} : {old}"
                else:
                    new = narrow(kind, _ATOMICS[op.integer("atomic_rmw_op")].format(old, first))
                address = addresses.at(index) if addresses else w.element(op.operands[0], index)
                w.line(f"ATOMIC({kind}, {address}, {new}, {out.at(index)});")

    def barrier(self, op: Op) -> None:
        """One thread runs a whole program, so there is nothing to wait for."""

    @contextmanager
    def _masked(self, mask: Value | None, index: Index) -> Iterator[None]:
        with self.writer.scope(f"if ({self.writer.element(mask, index)})" if mask else ""):
            yield

    def _runs(
        self, pointers: Value, mask: Value | None, other: Value | None
    ) -> tuple[int, int] | None:
        """The axis and length of runs that can be moved whole."""
        found = self.runs.longest(pointers)
        axis, run = found or (0, 0)
        while run >= 4:
            regular = all(self._bound(term, axis, run) for term in _terms(mask))
            if regular and (other is None or self.runs.slope(other, axis, run) == 0):
                return axis, run
            run //= 2
        return None

    def _choose(
        self,
        op: Op,
        runs: tuple[int, int] | None,
        by_runs: Callable[[int, int], None],
        by_elements: Callable[[], None],
    ) -> None:
        if runs is None:
            return by_elements()
        w = self.writer
        addressing = [x for x in op.operands if x.element == "i1" or x is op.operands[0]]
        if not (dividends := self.runs.dividends(addressing, *runs)):
            return by_runs(*runs)
        signs = w.variable("int64_t", "0")
        for dividend in dividends:
            with w.loops(dividend.shape, independent=False) as index:
                w.line(f"{signs} |= {w.element(dividend, index)};")
        with w.scope(f"if (__builtin_expect({signs} >= 0, 1))"):
            by_runs(*runs)
        with w.scope("else"):
            by_elements()

    def _bound(self, term: Value, axis: int, run: int) -> tuple[Value, Value, int] | Value | None:
        """A term of a mask as itself, if constant in a run, or as (counter, limit, predicate)."""
        if self.runs.slope(term, axis, run) == 0:
            return term
        if not (term.op and term.op.name == "arith.cmpi"):
            return None
        (left, right), predicate = term.op.operands, term.op.integer("predicate")
        slopes = [self.runs.slope(x, axis, run) for x in (left, right)]
        if predicate in _BOUNDS and slopes == [1, 0]:
            return left, right, predicate
        if predicate in _BOUNDS and slopes == [0, 1]:
            return right, left, _MIRRORED[predicate]
        return None

    def _tables(self, access: Op, axis: int, run: int) -> list[Array]:
        """Every run's address, first and end, by its number along the axis and then its index."""
        w, shape = self.writer, access.operands[0].shape
        others, bands = (*shape[:axis], 1, *shape[axis + 1 :]), shape[axis] // run
        kinds = access.operands[0].element, "i32", "i32"
        tables = [w.array((bands, *others), kind) for kind in kinds]
        with w.loop(bands) as band, w.loops(others) as outer:
            start = with_axis(outer, axis, "0" if bands == 1 else f"({band} * {run})")
            for table, value in zip(tables, self._extent(access, start, axis, run), strict=True):
                w.line(f"{table.at((band, *outer))} = {value};")
        return tables

    @contextmanager
    def _each_run(self, access: Op, axis: int, run: int) -> Iterator[tuple[Index, str, str, str]]:
        """Yields a run's first index, its address, and the interval that the mask lets through."""
        w, shape = self.writer, access.operands[0].shape
        others, bands = (*shape[:axis], 1, *shape[axis + 1 :]), shape[axis] // run
        # With many runs, finding them is most of the work, and vectorises in a loop of its own.
        tables = self._tables(access, axis, run) if math.prod(others) >= 8 else []
        with w.loops(others, independent=False) as outer, w.loop(bands) as band:
            index = with_axis(outer, axis, "0" if bands == 1 else f"({band} * {run})")
            found = [x.at((band, *outer)) for x in tables]
            address, first, end = found or self._extent(access, index, axis, run)
            yield index, address, first, end

    def _extent(self, access: Op, index: Index, axis: int, run: int) -> tuple[str, str, str]:
        w, pointers, mask = self.writer, access.operands[0], mask_of(access)
        limits = {"first": w.variable("int32_t", "0"), "end": w.variable("int32_t", str(run))}
        for term in _terms(mask):
            bound = self._bound(term, axis, run)
            if isinstance(bound, tuple):
                counter, limit, predicate = bound
                side, extra = _BOUNDS[predicate]
                high, low = w.element(limit, index), w.element(counter, index)
                gap = f"gap{max(bits(limit.element), 32)}({high}, {low}, {extra}, {run})"
                pick = "least" if side == "end" else "greatest"
                w.line(f"{limits[side]} = {pick}({limits[side]}, {gap});")
            else:
                w.line(f"{limits['end']} &= -{w.element(term, index)};")
        return w.element(pointers, index), limits["first"], limits["end"]
