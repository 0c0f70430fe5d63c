"""What follows the matrix products in a step of an LSTM or a GRU, forward and backward.

A cell maps a tuple of (batch, hidden) tiles to another. Its gates come as one tile each.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from .indexing import tiling
from .plan import Buffer, Multiple, Plan, hint_strides, vector_width, writes
from .scalar import safe_mul, sigmoid, tanh
from .tiles import offset, tile_of


@triton.jit
def lstm_gates(x: tl.tuple) -> tl.tuple:
    """The gates and the new memory, from four parts of input, four of state, and the memory."""
    keep, forget, new = sigmoid(x[0] + x[4]), sigmoid(x[1] + x[5]), tanh(x[2] + x[6])
    return keep, forget, new, sigmoid(x[3] + x[7]), forget * x[8] + keep * new


@triton.jit
def lstm(x: tl.tuple) -> tl.tuple:
    _, _, _, show, memory = lstm_gates(x)
    return show * tanh(memory), memory


@triton.jit
def lstm_backward(x: tl.tuple) -> tl.tuple:
    """Also takes the gradients of both results. Gives those of the gates and of the old memory."""
    keep, forget, new, show, memory = lstm_gates(x)
    shown, dh = tanh(memory), x[9]
    dc = x[10] + dh * show * (1 - shown * shown)
    dkeep, dforget = dc * new * keep * (1 - keep), safe_mul(dc * forget * (1 - forget), x[8])
    return dkeep, dforget, dc * keep * (1 - new * new), dh * shown * show * (1 - show), dc * forget


@triton.jit
def gru_gates(x: tl.tuple) -> tl.tuple:
    """The gates, from the input's three parts and the state's three."""
    reset = sigmoid(x[0] + x[3])
    return reset, sigmoid(x[1] + x[4]), tanh(x[2] + reset * x[5])


@triton.jit
def gru(x: tl.tuple) -> tl.tuple:
    _, stay, new = gru_gates(x)
    return (new + stay * (x[6] - new),)


@triton.jit
def gru_backward(x: tl.tuple) -> tl.tuple:
    """Also takes the result's gradient. Gives one for each operand of `gru`."""
    reset, stay, new = gru_gates(x)
    dh = x[7]
    dnew = dh * (1 - stay) * (1 - new * new)
    dreset = safe_mul(dnew * reset * (1 - reset), x[5])
    dstay = dh * stay * (1 - stay) * (x[6] - new)
    return dreset, dstay, dnew, dreset, dstay, dnew * reset, dh * stay


@writes("outputs")
@triton.jit
def run_cell(
    program: tl.tensor,
    inputs: tl.tuple,
    outputs: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    CELL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program per tile. An input is (pointer, strides), or (number,)."""
    place = tile_of(program, columns, ROWS, COLUMNS)
    inside = (place[0] < rows) & (place[1] < columns)
    values: tl.tuple = ()
    for i in tl.static_range(len(inputs)):
        value = inputs[i][0]
        if len(inputs[i]) > 1:
            value = tl.load(value + offset(place, inputs[i][1]), inside, other=0)
        values = values + (value.to(tl.float32),)
    results = CELL(values)
    for i in tl.static_range(len(outputs)):
        tl.store(outputs[i][0] + offset(place, outputs[i][1]), results[i], inside)


def plan_cell(plan: Plan, cell: Any, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
    """Fills `outputs`. The last is (batch, hidden), and a wider buffer is cut into such parts."""
    rows, columns = outputs[-1].shape
    width = vector_width(outputs[-1].dtype, columns)

    def parts(x: Buffer) -> list[Any]:
        if x.by_value:
            return [(x,)]
        cut = (x.slice(1, range(i, i + columns)) for i in range(0, x.shape[1], columns))
        return [(part, hint_strides(part.strides, width)) for part in cut]

    programs, tile = tiling(rows, columns)
    ends = (tuple(part for x in buffers for part in parts(x)) for buffers in (inputs, outputs))
    plan.launch(run_cell, programs, *ends, rows, Multiple(columns, width), CELL=cell, **tile)
