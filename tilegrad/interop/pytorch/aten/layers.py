"""Norms, dropout, attention and recurrent layers, each of which stays one fused op."""

from functools import partial
from typing import Any

from .... import functional as F
from ....engine.dispatch import apply
from ....engine.nested import leaves
from ....engine.ops.batch_norm import CountingBatchNorm
from ....engine.tensor import Tensor
from ....kernels.layout import Ints
from ....nn.recurrent import CELLS, Cell, State, run_cell, run_layers
from .table import TABLE, maps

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


def _one_step(cell: Cell, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, *biases: Any) -> Any:
    return run_cell(cell, x, tuple(leaves(hx)), w_ih, w_hh, *biases)


def _sequence(cell: Cell, x: Tensor, hx: Any, weights: list[Tensor], *settings: Any) -> State:
    """The weights of a layer in one direction are w_ih, w_hh, any biases, and any projection."""
    first, has_biases = tuple(leaves(hx)), settings[0]
    each = len(weights) // len(first[0])
    parts: list[Any] = [weights[start : start + each] for start in range(0, len(weights), each)]
    parts = parts if has_biases else [(*part[:2], None, None, *part[2:]) for part in parts]
    return run_layers(cell, x, first, parts, *settings[1:])


for _name, _cell in CELLS.items():
    TABLE[f"{_name}.input"] = partial(_sequence, _cell)
    TABLE[f"{_name}_cell"] = partial(_one_step, _cell)
