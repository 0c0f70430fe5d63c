"""Writes one row of a tensor in place, at indices that only the device knows."""

from collections.abc import Sequence

import triton
import triton.language as tl

from .layout import merge_axes
from .plan import Buffer, Plan, hint_strides, writes
from .target import TILE, cdiv
from .tiles import block, offset, report_fault, unravel


@writes("out", "fault")
@triton.jit
def put_row(
    program: tl.tensor,
    out: tl.tuple,
    value: tl.tuple,
    indices: tl.tuple,
    sizes: tl.tuple,
    count: tl.tensor,
    fault: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """One program copies a block of the row. An index comes with its axis's size and stride."""
    place = block(program, BLOCK)
    inside, target = place < count, out[0]
    valid = inside
    for axis in tl.static_range(len(indices)):
        source, bound, stride = indices[axis]
        index = tl.load(source).to(tl.int64)
        index += tl.where(index < 0, bound, 0)
        valid = valid & (index >= 0) & (index < bound)
        target += index * stride
    report_fault(fault, inside & ~valid)
    coordinates = unravel(place, sizes)
    row = tl.load(value[0] + offset(coordinates, value[1]), inside)
    tl.store(target + offset(coordinates, out[1]), row, valid)


def plan_put_row(plan: Plan, x: Buffer, indices: Sequence[Buffer], value: Buffer) -> None:
    """x[indices] = value, with an index for each leading axis. `value` ends in the row's axes."""
    axes = len(indices)
    strides = x.strides[axes:], value.strides[value.ndim - (x.ndim - axes) :]
    sizes, (out_strides, value_strides) = merge_axes(x.shape[axes:], strides, range(x.ndim - axes))
    plan.launch(
        put_row,
        cdiv(value.size, TILE),
        out=(x, hint_strides(out_strides, 1)),
        value=(value, hint_strides(value_strides, 1)),
        indices=tuple(zip(indices, x.shape, x.strides, strict=False)),
        sizes=sizes,
        count=value.size,
        fault=plan.fault_flag("indexing"),
        BLOCK=TILE,
    )
