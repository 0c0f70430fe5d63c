"""Running sums along an axis."""

import math

import triton
import triton.language as tl

from .dtypes import FLOATS, TRITON_TYPES, total_dtype, working_dtype
from .layout import merge_axes
from .plan import Buffer, Multiple, Plan, hint_strides, vector_width, writes
from .reduce import add_block
from .target import TILE, cdiv, fit
from .tiles import block, offset, unravel


@writes("out", "totals")
@triton.jit
def running_sums(
    program: tl.tensor,
    x: tl.tensor,
    out: tl.tensor | None,
    totals: tl.tensor | None,
    strides: tl.tuple,
    row_sizes: tl.tuple,
    rows: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    WORKING: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per chunk of a block of rows. It starts from the totals of earlier chunks.

    With no `out`, it finds its own chunk's total instead.
    """
    parts = tl.cdiv(length, chunk)
    part, row = program % parts, block(program // parts, ROWS)[:, None]
    lanes, where = tl.arange(0, BLOCK)[None, :], unravel(row, row_sizes)
    carry = tl.zeros((ROWS, 1), WORKING)
    excess = tl.zeros_like(carry)
    if out is not None and totals is not None:
        for start in range(0, part, BLOCK):
            earlier = (row < rows) & (start + lanes < part)
            found = tl.load(totals + row * parts + start + lanes, earlier, other=0)
            carry, excess = add_block(carry, excess, found)
    for start in range(part * chunk, tl.minimum(part * chunk + chunk, length), BLOCK):
        place, inside = where + (start + lanes,), (row < rows) & (start + lanes < length)
        terms = tl.load(x + offset(place, strides[0]), inside, other=0).to(WORKING)
        if out is not None:
            tl.store(out + offset(place, strides[1]), carry + tl.cumsum(terms, 1), inside)
        carry, excess = add_block(carry, excess, terms)
    if out is None:
        tl.store(totals + row * parts + part, carry, row < rows)


def plan_cumsum(plan: Plan, x: Buffer, axis: int, backwards: bool) -> Buffer:
    result = plan.empty(x.shape, total_dtype(x.dtype), x.layout.order)
    walk = range(x.shape[axis])[:: -1 if backwards else 1]
    x, out = x.slice(axis, walk), result.slice(axis, walk)
    row_axes = [a for a in x.layout.order if a != axis]
    row_sizes, strides = merge_axes(x.shape, [x.strides, out.strides], row_axes)
    rows, length = math.prod(row_sizes), x.shape[axis]
    along_memory = abs(x.strides[axis]) == 1 or rows == 1
    columns = fit(length, (32, 256, TILE)) if along_memory else 32
    height, least = TILE // columns, 8 * columns
    if x.dtype in FLOATS and not plan.target.is_gpu:
        columns = 32  # a CPU scans a block term by term, which drifts, and a GPU in a tree
    blocks, width = cdiv(rows, height), vector_width(x.dtype, length)
    chunk = plan.target.split(length, blocks, columns, least)
    parts = cdiv(length, chunk)
    totals = plan.empty((rows, parts), working_dtype(x.dtype)) if parts > 1 else None
    pairs = zip(strides, (x, out), strict=True)
    hinted = tuple(hint_strides((*s, y.strides[axis]), width) for s, y in pairs)
    sizes = row_sizes, rows, Multiple(length, width), Multiple(chunk, columns)
    tile = {"WORKING": TRITON_TYPES[working_dtype(x.dtype)], "ROWS": height, "BLOCK": columns}
    for target in (None, out) if totals else (out,):
        plan.launch(running_sums, blocks * parts, x, target, totals, hinted, *sizes, **tile)
    return result
