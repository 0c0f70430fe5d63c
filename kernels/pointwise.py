"""Pointwise ops: one kernel runs a chain of scalar functions over strided operands.

A single op, a fused chain and the epilogue of a matmul, convolution or reduction are all chains.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import triton
import triton.language as tl

from . import scalar
from .dtypes import TRITON_TYPES, DType, working_dtype
from .joining import Joining, Variant, by_rows
from .layout import Ints, Layout, axis_order, merge_axes, reshaped_strides
from .plan import Buffer, Const, Multiple, Plan, hint_strides, vector_width, writes
from .target import TILE, cdiv, fit
from .tiles import block, offset, repeat, unravel


@dataclass(frozen=True)
class Step:
    """One function of a chain. `reads` numbers the chain's inputs first, then earlier steps."""

    function: Any
    reads: Ints
    dtype: DType  # the operands are promoted to this
    result: DType


def constant_steps(steps: Sequence[Step]) -> tuple[Any, ...]:
    """Steps as the `STEPS` argument of a kernel."""
    return tuple(
        (s.function, TRITON_TYPES[working_dtype(s.dtype)], TRITON_TYPES[s.result], *s.reads)
        for s in steps
    )


@dataclass(frozen=True)
class Epilogue:
    """A chain applied to a result before it is stored. The result is its input 0."""

    steps: tuple[Step, ...] = ()
    operands: tuple[Buffer, ...] = ()

    def dtype(self, result: DType) -> DType:
        return self.steps[-1].result if self.steps else result

    def map(self, view: Callable[[Buffer], Buffer]) -> "Epilogue":
        """The same chain on other views of its operands."""
        return Epilogue(self.steps, tuple(map(view, self.operands)))


NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class Chain:
    """Steps that fill `out` from the operands."""

    steps: tuple[Step, ...]
    operands: tuple[Buffer, ...]
    out: Buffer


@dataclass(frozen=True)
class Product:
    """What takes an epilogue, as a matmul does. `plan` plans it again, into a new buffer."""

    plan: Callable[[Plan, Epilogue], Buffer]
    epilogue: Epilogue
    out: Buffer


@dataclass(frozen=True)
class Reader:
    """A kernel that computes its input as it loads it. `plan(plan, prologue)` plans it again."""

    plan: Callable[[Plan, Chain], None]
    source: Buffer


def takes_epilogue(planner: Callable[..., Buffer]) -> Callable[..., Buffer]:
    """Marks a planner that has an `epilogue` parameter, so that a trace can lengthen that."""
    signature = inspect.signature(planner)

    @wraps(planner)
    def planned(plan: Plan, *args: Any, **kwargs: Any) -> Buffer:
        first, given = len(plan.launches), signature.bind(plan, *args, **kwargs).arguments

        def again(plan: Plan, epilogue: Epilogue) -> Buffer:
            return planner(**given | {"plan": plan, "epilogue": epilogue})

        out = planner(**given)
        plan.mark_fusible(first, Product(again, given.get("epilogue", NO_EPILOGUE), out))
        return out

    return planned


def operand_strides(strides: Ints, width: int) -> tuple[Const | Multiple | None, ...]:
    """An operand's strides as `run_chain` takes them, with None where it is broadcast."""
    hinted = hint_strides(strides, width)
    return tuple(hint if s else None for s, hint in zip(strides, hinted, strict=True))


@triton.jit
def run_chain(
    values: tl.tuple,
    operands: tl.tuple,
    strides: tl.tuple,
    coordinates: tl.tuple,
    inside: tl.tuple,
    STEPS: tl.constexpr,
) -> tl.tensor:
    """Adds the operands at `coordinates` to `values`, runs the steps, and returns the last value.

    `inside` has a mask for each coordinate, so a bias is loaded once a column, not once an element.
    Every step rounds to its own dtype, so a chain gives the same bits as its ops one by one.
    """
    for i in tl.static_range(len(operands)):
        value = operands[i]
        if value.dtype.is_ptr():
            mask = tl.full((), 1, tl.int1)
            for axis in tl.static_range(len(coordinates)):
                if strides[i][axis] is not None:
                    value = value + coordinates[axis] * strides[i][axis]
                    mask = mask & inside[axis]
            value = tl.load(value, mask, other=0)
        values = values + (value,)
    for s in tl.static_range(len(STEPS)):
        arguments: tl.tuple = ()
        for i in tl.static_range(3, len(STEPS[s])):
            arguments = arguments + (values[STEPS[s][i]].to(STEPS[s][1]),)
        values = values + (STEPS[s][0](*arguments).to(STEPS[s][2]),)
    return values[len(values) - 1]


@writes("out")
@triton.jit
def pointwise(
    program: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    operands: tl.tuple,
    strides: tl.tuple,
    row_sizes: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program per tile. Columns are the fastest axis, so only a row's index is divided."""
    tile = program
    if ROWS == 1 and len(row_sizes) == 0:
        row, column = tl.zeros((1, 1), tile.dtype), block(tile, COLUMNS)[None, :]
    else:
        across = tl.cdiv(columns, COLUMNS)
        row, column = block(tile // across, ROWS)[:, None], block(tile % across, COLUMNS)[None, :]
    coordinates = unravel(row, row_sizes) + (column,)
    inside = repeat(row < rows, len(coordinates) - 1) + (column < columns,)
    result = run_chain((), operands, strides, coordinates, inside, STEPS)
    tl.store(out + offset(coordinates, out_strides), result, (row < rows) & (column < columns))


def _tiled(plan: Plan, buffers: Sequence[Buffer], sizes: Ints, strides: Sequence[Ints]) -> Variant:
    """Cuts up a chain's result and operands, which are walked with these sizes and strides."""
    *row_sizes, columns = sizes
    if not row_sizes:
        strides = [(0, *s) for s in strides]
        tile_columns = TILE
    elif crosswise := [s.index(1) for s in strides if 1 in s[:-1]]:
        # An operand is transposed. With its fast axis along a tile's rows, both sides coalesce.
        axes = sorted(range(len(row_sizes)), key=lambda axis: axis == crosswise[0])
        row_sizes = [sizes[axis] for axis in axes]
        strides = [(*(s[axis] for axis in axes), s[-1]) for s in strides]
        tile_columns = fit(columns, (4, 32))
    elif columns >= TILE and not plan.target.is_gpu:
        tile_columns = TILE  # a core's prefetcher follows one row far better than four
    else:
        tile_columns = fit(columns, (4, 16, 32, 64, 256))
    rows, tile_rows = math.prod(row_sizes), TILE // tile_columns

    narrowest = min((x.dtype for x in buffers if not x.by_value), key=lambda d: d.itemsize)
    width = vector_width(narrowest, columns)
    row_width = vector_width(narrowest, row_sizes[-1]) if any(s[-2] == 1 for s in strides) else 1
    across = cdiv(columns, tile_columns)
    shape = (*(row_sizes or [1]), columns)
    seen = [x.view(shape, s) for x, s in zip(buffers, strides, strict=True)]
    walk = (range(len(row_sizes)), tile_rows, across) if row_sizes else ([1], tile_columns, 1)
    hinted = (operand_strides(s, row_width if s[-2] == 1 else width) for s in strides[1:])
    args = {
        "out_strides": hint_strides(strides[0], width),
        "strides": tuple(hinted),
        "row_sizes": (*row_sizes[:-1], *(Multiple(n, row_width) for n in row_sizes[-1:])),
        "rows": Multiple(rows, row_width),
        "columns": Multiple(columns, width),
        "ROWS": tile_rows,
        "COLUMNS": tile_columns,
    }
    joining = Joining(by_rows(*walk, out=seen[0], operands=seen[1:]))
    return Variant(cdiv(rows, tile_rows) * across, args, joining)


def plan_chain(
    plan: Plan, steps: Sequence[Step], operands: Sequence[Buffer], out: Buffer
) -> Buffer:
    """Fills `out` with the chain's result. Operands broadcast to its shape."""
    if not out.size:
        return out
    buffers = [out, *(x.broadcast(out.shape) for x in operands)]
    sizes, strides = merge_axes(out.shape, [x.strides for x in buffers], out.layout.order)
    programs, tiles, joining = _tiled(plan, buffers, sizes, strides)
    # Flat tiles cut across rows of most widths, and other launches keep to rows.
    width = next((n for axis in reversed(out.layout.order) if (n := out.shape[axis]) > 1), 1)
    if len(sizes) == 1 and width < out.size and TILE % width and width % TILE:
        split = [(width * s, s) for (s,) in strides]
        joining = joining._replace(strips=_tiled(plan, buffers, (out.size // width, width), split))
    args = {"out": out, "operands": tuple(buffers[1:]), "STEPS": constant_steps(steps), **tiles}
    plan.launch(pointwise, programs, joining=joining, **args)
    plan.mark_fusible(len(plan.launches) - 1, Chain(tuple(steps), tuple(operands), out))
    return out


def plan_pointwise(
    plan: Plan, steps: Sequence[Step], operands: Sequence[Buffer], shape: Ints
) -> Buffer:
    """The chain's result in a new buffer, whose axes lie in the order of the operands'."""
    order = axis_order(shape, [x.broadcast(shape).strides for x in operands])
    return plan_chain(plan, steps, operands, plan.empty(shape, steps[-1].result, order))


def plan_copy(plan: Plan, source: Buffer, out: Buffer) -> Buffer:
    """Fills `out` with `source`, broadcast and cast."""
    return plan_chain(plan, [Step(scalar.identity, (0,), source.dtype, out.dtype)], [source], out)


def plan_dense(plan: Plan, x: Buffer, order: Sequence[int] | None = None) -> Buffer:
    """`x` if it is dense with its axes in `order` (row-major by default), or else such a copy."""
    if x.strides == Layout.dense(x.shape, x.dtype, order).strides:
        return x
    return plan_copy(plan, x, plan.empty(x.shape, x.dtype, order))


@writes("out")
@triton.jit
def count_up(program: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = block(program, BLOCK)
    tl.store(out + index, index, index < size)


def plan_count_up(plan: Plan, size: int, dtype: DType) -> Buffer:
    """0, 1, 2 and so on."""
    out = plan.empty((size,), dtype)
    size_hint = Multiple(size, vector_width(dtype, size))
    plan.launch(count_up, cdiv(size, TILE), out=out, size=size_hint, BLOCK=TILE)
    return out


def plan_reshape(plan: Plan, x: Buffer, shape: Ints) -> Buffer:
    """A view of `x` if its strides allow one, or else a copy."""
    strides = reshaped_strides(x.layout, shape)
    if strides is None:
        x, strides = plan_dense(plan, x), Layout.dense(shape, x.dtype).strides
    return x.view(shape, strides)
