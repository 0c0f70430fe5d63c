"""Each layer's `reset_parameters`, which draws its parameters again as tilegrad first drew them."""

import math
from collections.abc import Callable
from typing import Any

from ... import nn
from ...nn import init
from ...nn.conv import _Conv


def _product(layer: Any, fan_in: int) -> None:
    init.normal_(layer.weight, 0.0, max(fan_in, 1) ** -0.5)
    if layer.bias is not None:
        init.zeros_(layer.bias)


def _linear(layer: Any) -> None:
    _product(layer, layer.in_features)


def convolution(layer: Any) -> None:
    _product(layer, math.prod(layer.kernel_size) * layer.in_channels // layer.groups)


def _embedding(layer: Any) -> None:
    init.normal_(layer.weight)
    if layer.padding_idx is not None:
        layer.weight[layer.padding_idx] = 0.0


def norm(layer: Any) -> None:
    if layer.weight is not None:
        init.ones_(layer.weight)
        init.zeros_(layer.bias)


def _recurrent(layer: Any) -> None:
    bound = layer.hidden_size**-0.5
    for x in layer.parameters():
        init.uniform_(x, -bound, bound)


def _attention(layer: Any) -> None:
    for x in layer.parameters():
        (init.xavier_uniform_ if x.ndim > 1 else init.zeros_)(x)


_RESETS: dict[Any, Callable[[Any], None]] = {
    nn.Linear: _linear,
    _Conv: convolution,
    nn.Embedding: _embedding,
    nn.LayerNorm | nn.GroupNorm | nn.InstanceNorm: norm,
    nn.RNN | nn.LSTM | nn.RNNCell | nn.LSTMCell: _recurrent,
    nn.MultiHeadAttention: _attention,
}


def reset_of(kind: type) -> Callable[[Any], None] | None:
    return next((reset for kinds, reset in _RESETS.items() if issubclass(kind, kinds)), None)
