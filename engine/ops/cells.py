"""The steps of an LSTM and a GRU, given the projections of the input and of the state."""

from ...kernels import cells
from ...kernels.plan import Buffer, Plan
from ..conversion import promote
from ..dispatch import Call, Gradients, Op, apply, is_recorded
from ..tensor import Tensor
from .join import concat, split
from .pointwise import sigmoid, tanh


def _like(plan: Plan, *buffers: Buffer) -> tuple[Buffer, ...]:
    return tuple(plan.empty(x.shape, x.dtype) for x in buffers)


class LstmCell(Op):
    saved = "inputs", "states", "c"  # the gates cost less to compute again than to store

    def plan(self, plan: Plan, inputs: Buffer, states: Buffer, c: Buffer) -> tuple[Buffer, ...]:
        outputs = tuple(plan.empty(c.shape, promote(inputs.dtype, c.dtype)) for _ in range(2))
        cells.plan_cell(plan, cells.lstm, (inputs, states, c), outputs)
        return outputs

    def backward(self, call: Call, *grads: Tensor | None) -> Gradients:
        dh, dc = (0.0 if grad is None else grad for grad in grads)
        if not is_recorded(dh, dc, *call.inputs):
            dgates, dmemory = apply(_LSTM_BACKWARD, *call.inputs, dh, dc)
            return dgates, dgates, dmemory
        inputs, states, c = call.inputs
        keep, forget, new, show = split(inputs + states, 4, 1)
        keep, forget, new, show = sigmoid(keep), sigmoid(forget), tanh(new), sigmoid(show)
        shown = tanh(forget * c + keep * new)
        dshown = show * dh
        dc = dshown * (1.0 - shown * shown) + dc
        dkeep, dforget = dc * new * keep * (1.0 - keep), dc * c * forget * (1.0 - forget)
        dnew, dshow = dc * keep * (1.0 - new * new), dshown * shown * (1.0 - show)
        dgates = concat([dkeep, dforget, dnew, dshow], 1)
        return dgates, dgates, dc * forget


class LstmCellBackward(Op):
    def plan(self, plan: Plan, *inputs: Buffer) -> tuple[Buffer, ...]:
        outputs = _like(plan, inputs[0], inputs[2])
        cells.plan_cell(plan, cells.lstm_backward, inputs, outputs)
        return outputs


class GruCell(Op):
    saved = "inputs", "states", "h"

    def plan(self, plan: Plan, inputs: Buffer, states: Buffer, h: Buffer) -> Buffer:
        out = plan.empty(h.shape, promote(inputs.dtype, h.dtype))
        cells.plan_cell(plan, cells.gru, (inputs, states, h), [out])
        return out

    def backward(self, call: Call, dh: Tensor) -> Gradients:
        if not is_recorded(dh, *call.inputs):
            return apply(_GRU_BACKWARD, *call.inputs, dh)
        inputs, states, h = split(call.inputs[0], 3, 1), split(call.inputs[1], 3, 1), call.inputs[2]
        reset, stay = sigmoid(inputs[0] + states[0]), sigmoid(inputs[1] + states[1])
        new = tanh(inputs[2] + reset * states[2])
        dnew = dh * (1.0 - stay) * (1.0 - new * new)
        shared = dnew * states[2] * reset * (1.0 - reset), dh * (h - new) * stay * (1.0 - stay)
        return concat([*shared, dnew], 1), concat([*shared, dnew * reset], 1), dh * stay


class GruCellBackward(Op):
    def plan(self, plan: Plan, *inputs: Buffer) -> tuple[Buffer, ...]:
        outputs = _like(plan, *inputs[:3])
        cells.plan_cell(plan, cells.gru_backward, inputs, outputs)
        return outputs


_LSTM, _LSTM_BACKWARD = LstmCell(), LstmCellBackward()
_GRU, _GRU_BACKWARD = GruCell(), GruCellBackward()


def lstm_cell(inputs: Tensor, states: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """(N, 4H), (N, 4H) and the memory (N, H) -> the new state and memory."""
    return apply(_LSTM, inputs, states, c)


def gru_cell(inputs: Tensor, states: Tensor, h: Tensor) -> Tensor:
    """(N, 3H), (N, 3H) and the state (N, H) -> the new state."""
    return apply(_GRU, inputs, states, h)
