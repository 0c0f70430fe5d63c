"""Cuts the one flat weight that MegEngine keeps for some layers into their parameters."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ... import nn
from ...kernels.layout import Ints

_PARTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def _cut(key: str, flat: Any, shapes: Mapping[str, Ints]) -> dict[str, np.ndarray]:
    flat, ends = np.ravel(flat), [*itertools.accumulate(map(math.prod, shapes.values()))]
    if flat.size != ends[-1]:
        raise ValueError(
            f"load_state_dict: {key} has {flat.size:,} values, but its layer needs {ends[-1]:,}"
        )
    pieces = zip(shapes, np.split(flat, ends[:-1]), strict=True)
    return {name: piece.reshape(shapes[name]) for name, piece in pieces}


def _recurrent(key: str, flat: Any, layer: Any) -> dict[str, np.ndarray]:
    ways = ("", "_reverse") if layer.bidirectional else ("",)
    places = itertools.product(range(layer.num_layers), ways, _PARTS[: 4 if layer.bias else 2])
    names = [f"{part}_l{number}{way}" for number, way, part in places]
    return _cut(key, flat, {name: getattr(layer, name).shape for name in names})


def _attention(key: str, flat: Any, layer: Any) -> dict[str, np.ndarray]:
    """The four weights come first, each as (inputs, outputs), and then the biases."""
    width = layer.embed_dim
    shapes: dict[str, Ints] = {
        "q_proj_weight": (width, width),
        "k_proj_weight": (layer.kdim, width),
        "v_proj_weight": (layer.vdim, width),
        "out_proj.weight": (width, width),
    }
    if layer.in_proj_bias is not None:
        shapes |= {"in_proj_bias": (3 * width,), "out_proj.bias": (width,)}
    parts = {name: x.T for name, x in _cut(key, flat, shapes).items()}
    if layer.in_proj_weight is not None:
        parts["in_proj_weight"] = np.concatenate([parts.pop(f"{x}_proj_weight") for x in "qkv"])
    return parts


def unflattened(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """`state`, under the keys that `module` has."""
    state = dict(state)
    for path, layer in [("", module), *((f"{key}.", x) for key, x, _ in module._walk())]:
        unused: tuple[str, ...] = ()
        if isinstance(layer, nn.RNN | nn.LSTM):
            key, cut = f"{path}_flatten_weights", _recurrent
            unused = (f"{path}cells.",)  # which MegEngine saves too, and never reads
        elif isinstance(layer, nn.MultiHeadAttention):
            key, cut = f"{path}io_weight_bias", _attention
        else:
            if isinstance(layer, nn.RNNCell | nn.LSTMCell) and not layer.bias:
                for zeros in _PARTS[2:]:
                    state.pop(path + zeros, None)
            continue
        if (flat := state.pop(key, None)) is not None:
            state = {name: x for name, x in state.items() if not str(name).startswith(unused)}
            state |= {path + name: x for name, x in cut(key, flat, layer).items()}
    return state
