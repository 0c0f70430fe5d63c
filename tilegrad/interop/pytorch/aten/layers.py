"""Norms, dropout, attention and recurrent layers, each of which stays one fused op."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .... import functional as F
from ....engine.dispatch import apply
from ....engine.ops.batch_norm import CountingBatchNorm
from ....engine.ops.cells import gru_cell, lstm_cell
from ....engine.ops.join import unstack
from ....engine.tensor import Tensor
from ....kernels.layout import Ints
from .table import TABLE, maps

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]  # of the two projections, and the state

_COUNTING = CountingBatchNorm()

TABLE |= {
    "dropout": F.dropout,
    "rms_norm": F.rms_norm,
    "scaled_dot_product_attention": F.scaled_dot_product_attention,
}


@maps("feature_dropout")
def feature_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not train or not p:
        return +x
    return x * F.dropout(F.ones(x.shape[:2] + (1,) * (x.ndim - 2), x.dtype, x.device), p)


@maps("layer_norm")
def layer_norm(
    x: Tensor, shape: Ints, weight: Any = None, bias: Any = None, eps: float = 1e-5, _: bool = True
) -> Tensor:
    return F.layer_norm(x, shape, True, weight, bias, eps)


@maps("group_norm")
def group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, _: bool = True
) -> Tensor:
    return F.group_norm(x, groups, True, weight, bias, eps)


@maps("batch_norm")
def batch_norm(x: Tensor, *settings: Any, count: Tensor | None = None) -> Tensor:
    """`count` is the layer's number of batches, if this launch is to add 1 to it."""
    weight, bias, mean, variance, training, momentum, eps, _cudnn = settings
    if count is None or not x.size:
        return F.batch_norm(x, mean, variance, weight, bias, training, 1 - momentum, eps)
    scale, shift = 1.0 if weight is None else weight, 0.0 if bias is None else bias
    return apply(_COUNTING, x, scale, shift, float(eps), float(momentum), mean, variance, count)[0]


@maps("instance_norm")
def instance_norm(x: Tensor, *settings: Any) -> Tensor:
    weight, bias, mean, variance, own_statistics, momentum, eps, _cudnn = settings
    if not own_statistics:
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)
    if mean is not None and x.size:
        samples = x.detach().flatten(2)
        unbiased = samples.var(2).mean(0) * (samples.shape[2] / (samples.shape[2] - 1))
        mean += (samples.mean((0, 2)) - mean) * momentum
        variance += (unbiased - variance) * momentum
    return F.instance_norm(x, True, weight, bias, eps)


@maps("_weight_norm")
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / F.norm(v, 2, [axis for axis in range(v.ndim) if axis != dim], True))


_CELLS: dict[str, Cell] = {
    "gru": lambda inputs, states, state: (gru_cell(inputs, states, state[0]),),
    "lstm": lambda inputs, states, state: lstm_cell(inputs, states, state[1]),
    "rnn_relu": lambda inputs, states, state: (F.relu(inputs + states),),
    "rnn_tanh": lambda inputs, states, state: (F.tanh(inputs + states),),
}


def _one_step(cell: Cell, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, *biases: Any) -> Any:
    b_ih, b_hh = (*biases, None, None)[:2]
    state = tuple(hx) if isinstance(hx, list) else (hx,)
    state = cell(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def _sequence(cell: Cell, x: Tensor, hx: Any, weights: list[Tensor], *settings: Any) -> State:
    """The weights of a layer in one direction are w_ih, w_hh, any biases, and any projection."""
    has_biases, layers, dropout, train, bidirectional, batch_first = settings
    walks, time = (1, -1) if bidirectional else (1,), int(batch_first)
    each = len(weights) // (layers * len(walks))
    firsts = list(zip(*map(unstack, hx if isinstance(hx, list) else [hx]), strict=True))
    lasts: list[State] = []
    for layer in range(layers):
        x, runs = F.dropout(x, dropout if layer else 0.0, train), []
        for walk in walks:
            state, outputs = firsts[len(lasts)], []
            w_ih, w_hh, *rest = weights[len(lasts) * each :][:each]
            b_ih, b_hh, *projection = rest if has_biases else (None, None, *rest)
            for inputs in unstack(F.linear(x, w_ih, b_ih), time)[::walk]:
                state = cell(inputs, F.linear(state[0], w_hh, b_hh), state)
                state = (F.linear(state[0], *projection), state[1]) if projection else state
                outputs.append(state[0])
            runs.append(F.stack(outputs[::walk], time))
            lasts.append(state)
        x = F.concat(runs, 2) if bidirectional else runs[0]
    return x, *map(F.stack, zip(*lasts, strict=True))


for _name, _cell in _CELLS.items():
    TABLE[f"{_name}.input"] = partial(_sequence, _cell)
    TABLE[f"{_name}_cell"] = partial(_one_step, _cell)
