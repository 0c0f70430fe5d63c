"""The inverse of a matrix, by Gauss-Jordan elimination with partial pivoting.

Each step is one launch, which takes the first column off [A | I], and after n steps the inverse
is left. The steps write by columns, so that the search for a pivot reads along memory.
"""

import math
from typing import Any

import triton
import triton.language as tl

from . import scalar
from .dtypes import float32
from .plan import Buffer, Plan, hint_strides, writes
from .pointwise import plan_reshape
from .target import cdiv, fit
from .tiles import block, unravel


@triton.jit
def augmented(matrix: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Past the columns that are stored comes the identity."""
    start, strides, stored = matrix
    place = start + row * strides[1] + column * strides[2]
    value = tl.load(place, inside & (column < stored), other=0).to(tl.float32)
    return tl.where(column - stored == row, 1, value)


@writes("new")
@triton.jit
def eliminate(
    program: tl.tensor,
    old: tl.tuple,
    new: tl.tuple,
    size: tl.tensor,
    step: tl.tensor,
    BLOCK: tl.constexpr,
    SEARCH: tl.constexpr,
) -> None:
    """One program per tile of what the step leaves. Each finds the pivot for itself."""
    width = 2 * size - step - 1
    tiles = (0, tl.cdiv(width, BLOCK), tl.cdiv(size, BLOCK))
    number, tile_column, tile_row = unravel(program, tiles)
    matrix = (old[0] + number * old[1][0], old[1], old[2])
    pivot, largest = step, 0.0
    for start in range(step, size, SEARCH):
        rows = start + tl.arange(0, SEARCH)
        sizes = tl.abs(augmented(matrix, rows, step * 0, rows < size))
        peak = tl.max(sizes)
        pivot = tl.where(peak > largest, tl.min(tl.where(sizes == peak, rows, size)), pivot)
        largest = tl.maximum(largest, peak)

    row, column = block(tile_row, BLOCK)[None, :], block(tile_column, BLOCK)[:, None]
    inside = (row < size) & (column < width)
    lead = augmented(matrix, pivot, column + 1, column < width)
    lead = scalar.div(lead, augmented(matrix, pivot, step * 0, pivot < size))
    source = tl.where(row == pivot, step, row)  # the pivot's row and the step's change places
    factor = augmented(matrix, source, step * 0, row < size)
    rest = augmented(matrix, source, column + 1, inside) - factor * lead
    result = tl.where(row == step, lead, rest)
    tl.store(new[0] + number * new[1] + column * size + row, result, inside)


def plan_inverse(plan: Plan, x: Buffer) -> Buffer:
    """Inverts each matrix of (..., n, n). The results are column-major."""
    count, size = math.prod(x.shape[:-2]), x.shape[-1]
    out = plan.empty(x.shape, x.dtype, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
    if not x.size:
        return out
    old, side = plan_reshape(plan, x, (count, size, size)), fit(size, (8, 32))
    turns = [plan.empty((count, size, 2 * size), float32, (0, 2, 1)) for _ in range(2)]
    tile: dict[str, Any] = {"BLOCK": side, "SEARCH": side * side // 2, "warps": side // 8}
    for step in range(size):
        width = 2 * size - step - 1
        new = turns[step % 2].slice(2, range(width)) if width > size else out
        source = old, hint_strides(old.strides, 1), old.shape[2]
        target = new, new.strides[0] if width > size else size * size
        programs = count * cdiv(width, side) * cdiv(size, side)
        plan.launch(eliminate, programs, source, target, size, step, **tile)
        old = new
    return out
