"""Index arithmetic that the kernels share."""

import triton
import triton.language as tl


@triton.jit
def block(number: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The indices of the block with this number."""
    return number * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def tile_of(
    number: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The rows and the columns of the tile with this number, in row-major order."""
    across = tl.cdiv(columns, COLUMNS)
    return block(number // across, ROWS)[:, None], block(number % across, COLUMNS)[None, :]


@triton.jit
def grouped_tile(
    tile: tl.tensor, down: tl.tensor, across: tl.tensor, BAND: tl.constexpr
) -> tl.tuple:
    """Walks the tiles in bands of rows, so that programs which run together share loads."""
    first_row = tile // (BAND * across) * BAND
    height = tl.minimum(down - first_row, BAND)
    within = tile % (BAND * across)
    return first_row + within % height, within // height


@triton.jit
def unravel(index: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """The coordinates of a flat index. The first size is not needed, so one axis costs nothing."""
    coordinates: tl.tuple = ()
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        coordinates = (index % sizes[axis],) + coordinates
        index = index // sizes[axis]
    return (index,) + coordinates


@triton.jit
def offset(coordinates: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The distance from a tensor's first element. Coordinates broadcast against each other."""
    total = coordinates[0] * strides[0]
    for axis in tl.static_range(1, len(coordinates)):
        total = total + coordinates[axis] * strides[axis]
    return total


@triton.jit
def at(x: tl.tuple, coordinates: tl.tuple) -> tl.tensor:
    """Pointers into an operand that comes as (pointer, strides)."""
    return x[0] + offset(coordinates, x[1])


@triton.jit
def repeat(value: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    copies: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        copies = copies + (value,)
    return copies


@triton.jit
def at_least_one(length: tl.tensor) -> tl.tensor:
    """The end of a dot's loop, whose masks must make a first turn harmless if `length` is 0.

    If the loop might be skipped, the accumulator has a second definition while `wgmma` may be
    running, and ptxas then makes each `wgmma` wait for the last (its warnings C7514 and C7515).
    """
    return tl.maximum(length, 1)


@triton.jit
def report_fault(fault: tl.tuple, bad: tl.tensor) -> None:
    """Raises the device's fault flag if any of `bad` is set. See `Plan.fault_flag`."""
    if tl.max(bad.to(tl.int32)) != 0:
        tl.atomic_max(fault[0], fault[1])
