"""Concatenation: several copies in one launch."""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from .layout import merge_axes
from .plan import Buffer, Multiple, Plan, hint_strides, vector_width, writes
from .target import TILE, cdiv, fit
from .tiles import at, tile_of, unravel

_PIECES = 8  # in one launch. Each has its own code, so more would compile slowly.


@writes("targets")
@triton.jit
def copy_pieces(
    program: tl.tensor,
    shapes: tl.tuple,
    sources: tl.tuple,
    targets: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program copies a tile of one piece. The pieces' tiles are numbered one after another."""
    tile = program
    for i in tl.static_range(len(shapes)):
        rows, columns, row_sizes = shapes[i]
        source, target = sources[i], targets[i]
        tiles = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS)
        if (tile >= 0) & (tile < tiles):
            row, column = tile_of(tile, columns, ROWS, COLUMNS)
            where, inside = unravel(row, row_sizes) + (column,), (row < rows) & (column < columns)
            values = tl.load(at(source, where), inside, other=0)
            tl.store(at(target, where), values, inside)
        tile -= tiles


def _piece(source: Buffer, target: Buffer) -> tuple[Any, ...]:
    sizes, strides = merge_axes(target.shape, [source.strides, target.strides], target.layout.order)
    if len(sizes) == 1:
        sizes, strides = (1, *sizes), [(0, *s) for s in strides]
    width = vector_width(target.dtype, sizes[-1])
    ends = [(x, hint_strides(s, width)) for x, s in zip((source, target), strides, strict=True)]
    return (math.prod(sizes[:-1]), Multiple(sizes[-1], width), sizes[:-1]), *ends


def plan_concat(plan: Plan, sources: Sequence[Buffer], axis: int, out: Buffer) -> Buffer:
    """Fills `out` with the sources, one after another along `axis`."""
    pieces, start = [], 0
    for source in sources:
        if source.size:
            pieces.append(_piece(source, out.slice(axis, range(start, start + source.shape[axis]))))
        start += source.shape[axis]
    for first in range(0, len(pieces), _PIECES):
        shapes, reads, targets = zip(*pieces[first : first + _PIECES], strict=True)
        columns = fit(max(shape[1].value for shape in shapes), (4, 32, 128, TILE))
        rows = TILE // columns
        programs = sum(cdiv(shape[0], rows) * cdiv(shape[1].value, columns) for shape in shapes)
        plan.launch(copy_pieces, programs, shapes, reads, targets, ROWS=rows, COLUMNS=columns)
    return out
