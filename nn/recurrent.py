"""Recurrent layers. Their parameters have PyTorch's names, shapes and order of gates."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ..engine.ops.arguments import as_choice, as_count, check_probability, tensor_argument
from ..engine.ops.cells import gru_cell, lstm_cell
from ..engine.ops.creation import zeros
from ..engine.ops.dropout import dropout
from ..engine.ops.join import concat, stack, unstack
from ..engine.ops.matmul import linear
from ..engine.ops.pointwise import relu, tanh
from ..engine.ops.random import global_rng
from ..engine.tensor import Parameter, Tensor
from ..kernels.layout import Ints
from .module import Module

State = tuple[Tensor, ...]

Cell = Callable[[Tensor, Tensor, State], State]  # of the two projections, and the state

CELLS: dict[str, Cell] = {
    "gru": lambda inputs, states, state: (gru_cell(inputs, states, state[0]),),
    "lstm": lambda inputs, states, state: lstm_cell(inputs, states, state[1]),
    "rnn_relu": lambda inputs, states, state: (relu(inputs + states),),
    "rnn_tanh": lambda inputs, states, state: (tanh(inputs + states),),
}
_NONLINEARITIES = "tanh", "relu"
_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def run_cell(cell: Cell, x: Tensor, state: State, w_ih: Tensor, w_hh: Tensor, *biases: Any) -> Any:
    """The next state, which is bare if it has one part."""
    b_ih, b_hh = (*biases, None, None)[:2]
    state = cell(linear(x, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def run_layers(
    cell: Cell,
    x: Tensor,
    first: State,
    weights: list[Sequence[Any]],
    layers: int,
    drop_prob: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> State:
    """The output, and then the parts of the last state.

    `weights` has w_ih, w_hh, b_ih, b_hh and any projection, for each layer in each direction. All
    of a layer's inputs are projected at once, in one large product.
    """
    walks, time = (1, -1) if bidirectional else (1,), int(batch_first)
    starts = zip(zip(*map(unstack, first), strict=True), weights, strict=True)
    lasts = []
    for layer in range(layers):
        x, runs = dropout(x, drop_prob if layer else 0.0, training), []
        for walk in walks:
            state, (w_ih, w_hh, b_ih, b_hh, *projection) = next(starts)
            outputs = []
            for inputs in unstack(linear(x, w_ih, b_ih), time)[::walk]:
                state = cell(inputs, linear(state[0], w_hh, b_hh), state)
                state = (linear(state[0], *projection), state[1]) if projection else state
                outputs.append(state[0])
            runs.append(stack(outputs[::walk], time))
            lasts.append(state)
        x = concat(runs, 2) if bidirectional else runs[0]
    return x, *map(stack, zip(*lasts, strict=True))


class _Recurrent(Module):
    _gates: ClassVar[int]
    _state_parts: ClassVar[int] = 1
    _cell_name: Any  # in `CELLS`

    def __init__(self, input_size: int, hidden_size: int, bias: bool, name: str | None) -> None:
        super().__init__(name)
        self.input_size, self.bias = input_size, bias
        self.hidden_size = as_count(type(self).__name__, "hidden_size", hidden_size, least=1)

    def _add_weights(self, suffix: str, inputs: int) -> None:
        rows, bound = self._gates * self.hidden_size, self.hidden_size**-0.5
        shapes: list[Ints] = [(rows, inputs), (rows, self.hidden_size)]
        shapes += [(rows,), (rows,)] if self.bias else []
        for name, shape in zip(_WEIGHTS, shapes, strict=False):
            setattr(self, name + suffix, Parameter(global_rng.uniform(-bound, bound, shape)))

    def _weights_of(self, suffix: str) -> Sequence[Any]:
        return [getattr(self, name + suffix, None) for name in _WEIGHTS]

    def _check_input(self, x: Tensor, axes: str) -> None:
        if x.shape[len(axes.split()) :] != (self.input_size,):
            raise ValueError(
                f"{type(self).__name__}: the input must have the shape "
                f"({axes}, {self.input_size}), got {x.shape}"
            )

    def _first_state(self, given: Any, shape: Ints, x: Tensor) -> State:
        if given is None:
            return (zeros(shape, x.dtype, x.device),) * self._state_parts
        parts = given if isinstance(given, tuple | list) else [given]
        state = tuple(tensor_argument(part, x) for part in parts)
        if [part.shape for part in state] != [shape] * self._state_parts:
            needs = "have" if self._state_parts == 1 else "be a pair (h, c), each of"
            raise ValueError(
                f"{type(self).__name__}: the state must {needs} the shape {shape}, "
                f"got {' and '.join(str(part.shape) for part in state)}"
            )
        return state

    def _settings(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class _Plain(_Recurrent):
    _gates = 1
    nonlinearity: str

    @property
    def _cell_name(self) -> str:
        return f"rnn_{self.nonlinearity}"


class _Lstm(_Recurrent):
    _cell_name, _gates, _state_parts = "lstm", 4, 2


class _Gru(_Recurrent):
    _cell_name, _gates = "gru", 3


class _Cell(_Recurrent):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, *, name: str | None = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias, name)
        self._add_weights("", input_size)

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        x = tensor_argument(input)
        self._check_input(x, "N")
        state = self._first_state(hx, (len(x), self.hidden_size), x)
        return run_cell(CELLS[self._cell_name], x, state, *self._weights_of(""))


class _Layers(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, name)
        check_probability(type(self).__name__, "dropout", dropout)
        self.num_layers = as_count(type(self).__name__, "num_layers", num_layers, least=1)
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            for direction in self._directions:
                inputs = hidden_size * len(self._directions) if layer else input_size
                self._add_weights(f"_l{layer}{direction}", inputs)

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        x, time = tensor_argument(input), int(self.batch_first)
        self._check_input(x, "N, L" if time else "L, N")
        if not x.shape[time]:
            raise ValueError(f"{type(self).__name__}: the input {x.shape} has no steps")
        layers = range(self.num_layers)
        weights = [
            self._weights_of(f"_l{layer}{way}") for layer in layers for way in self._directions
        ]
        first = self._first_state(hx, (len(weights), x.shape[1 - time], self.hidden_size), x)
        cell = CELLS[self._cell_name]
        settings = self.num_layers, self.dropout, self.training, self.bidirectional
        out, *last = run_layers(cell, x, first, weights, *settings, self.batch_first)
        return out, tuple(last) if len(last) > 1 else last[0]


class RNNCell(_Cell, _Plain):
    """h = tanh(W x + b + U h + c), or with "relu": `cell(x, h)` with x as (N, input_size).

    It returns the new h, (N, hidden_size).
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, name=name)
        self.nonlinearity = as_choice("RNNCell", "nonlinearity", nonlinearity, _NONLINEARITIES)


class LSTMCell(_Cell, _Lstm):
    """One step of an LSTM: `h, c = cell(x, (h, c))`. The state starts at zero if it is left out.

    x is (N, input_size), and h and c are (N, hidden_size).

    The sum `W x + b + U h + b'` is cut into the gates i, f, g and o. The new c is
    `sigmoid(f) * c + sigmoid(i) * tanh(g)`, and the new h is `sigmoid(o) * tanh(c)`.

    >>> [y.shape for y in nn.LSTMCell(7, 9)(F.ones((5, 7)))]
    [(5, 9), (5, 9)]
    """


class GRUCell(_Cell, _Gru):
    """One step of a GRU: `h = cell(x, h)`, with x as (N, input_size) and h as (N, hidden_size).

    `W x + b` is cut into xr, xz and xn, and `U h + b'` into hr, hz and hn. With
    `z = sigmoid(xz + hz)`, the new h is `z * h + (1 - z) * tanh(xn + sigmoid(xr + hr) * hn)`.
    """


class RNN(_Layers, _Plain):
    """Layers of `RNNCell` over a sequence: `out, h = rnn(x, h)`. For the shapes, see `LSTM`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        name: str | None = None,
    ) -> None:
        options = bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, num_layers, *options, name=name)
        self.nonlinearity = as_choice("RNN", "nonlinearity", nonlinearity, _NONLINEARITIES)


class LSTM(_Layers, _Lstm):
    """Layers of `LSTMCell` over a sequence: `out, (h, c) = lstm(x, (h, c))`.

    x is (L, N, input_size) and out is (L, N, directions * hidden_size), with N first if
    `batch_first`. h and c are (num_layers * directions, N, hidden_size), and start at zero if they
    are left out. `dropout` applies between layers. Parameters start uniform within
    ±1 / sqrt(hidden_size).
    """


class GRU(_Layers, _Gru):
    """Layers of `GRUCell` over a sequence: `out, h = gru(x, h)`. For the shapes, see `LSTM`."""
