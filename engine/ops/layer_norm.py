"""Layer, RMS, group and instance norm, in which each sample has its own statistics."""

import math
from typing import Any

from ...kernels.dtypes import float32
from ...kernels.layer_norm import plan_layer_norm, plan_layer_norm_backward
from ...kernels.layout import Ints
from ..dispatch import Call, Gradients, Op, apply, is_recorded
from ..tensor import Tensor
from .arguments import as_count, as_shape, check_floats, tensor_argument
from .copies import astype
from .pointwise import normalize
from .reduce import inverse_deviation, mean, sum_to
from .views import reshape


class LayerNorm(Op):
    """Normalises over the last `axes` axes."""

    axes: int
    center: bool

    outputs = "y", "statistics"
    saved = "x", "weight", "statistics"
    planner = plan_layer_norm

    def backward(self, call: Call, dy: Tensor, _: None) -> Gradients:
        x, weight, _bias, eps = call.inputs
        if not is_recorded(dy, x, weight):
            op = LayerNormBackward(self.axes, self.center, any(call.wanted[1:]))
            return apply(op, dy, x, weight, call.outputs[1])
        axes, shape = tuple(range(x.ndim - self.axes, x.ndim)), x.shape[x.ndim - self.axes :]
        dy, x = astype(dy, float32), astype(x, float32)
        for _pass in range(2 * self.center):  # the second takes off the first's rounding error
            x = x - mean(x, axes, True)
        rstd = inverse_deviation(x, axes, eps)
        unit, gradient = x * rstd, dy if weight is None else dy * weight
        dx = gradient - unit * mean(gradient * unit, axes, True)
        dx = dx - mean(gradient, axes, True) if self.center else dx
        return dx * rstd, sum_to(dy * unit, shape), sum_to(dy, shape)


class LayerNormBackward(Op):
    axes: int
    center: bool
    parameters: bool

    planner = plan_layer_norm_backward


def _parameter(op: str, name: str, value: Any, x: Tensor, shape: Ints) -> Tensor | None:
    """A weight or a bias in this shape. It may come flattened, or with more axes of size 1."""
    if value is None:
        return None
    value = tensor_argument(value, x)
    check_floats(op, **{name: value})
    if value.shape == shape:
        return value
    if not value.size == math.prod(shape) == max(value.shape, default=1):
        raise ValueError(
            f"{op}: for the input {x.shape}, {name} must have the shape {shape}, got {value.shape}"
        )
    return reshape(value, shape)


def _over_last_axes(
    op: str, inp: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float
) -> Tensor:
    x, shape = tensor_argument(inp), as_shape(op, normalized_shape)
    check_floats(op, inp=x)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{op}: the input's shape must end with {shape}, got {x.shape}")
    weight = _parameter(op, "weight", weight, x, shape)
    bias = _parameter(op, "bias", bias, x, shape)
    return apply(LayerNorm(len(shape), op == "layer_norm"), x, weight, bias, float(eps))[0]


def _if_affine(op: str, affine: bool, weight: Any, bias: Any) -> tuple[Any, Any]:
    if not isinstance(affine, int):  # PyTorch has the weight in this place
        raise TypeError(f"{op}: affine must be True or False, got a {type(affine).__name__}")
    return (weight, bias) if affine else (None, None)


def layer_norm(
    inp: Tensor,
    normalized_shape: Any,
    affine: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(var + eps) over the last axes, whose sizes are `normalized_shape`.

    With `affine`, that is multiplied by `weight` and `bias` is added, both of that shape.

    The input and the result are (..., *normalized_shape).

    >>> F.layer_norm(Tensor([[1.0, 3.0]]), (2,), affine=False, eps=0).tolist()
    [[-1.0, 1.0]]
    """
    weight, bias = _if_affine("layer_norm", affine, weight, bias)
    return _over_last_axes("layer_norm", inp, normalized_shape, weight, bias, eps)


def rms_norm(
    inp: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """x / sqrt(mean(x ** 2) + eps) * weight over the last axes, whose sizes are `normalized_shape`.

    `eps` defaults to that of float32, in which the mean is taken.

    The input and the result are (..., *normalized_shape), and `weight` is `normalized_shape`.
    """
    eps = 2.0**-23 if eps is None else eps
    return _over_last_axes("rms_norm", inp, normalized_shape, weight, None, eps)


def _in_groups(
    op: str, x: Tensor, groups: int | None, weight: Any, bias: Any, eps: float
) -> Tensor:
    check_floats(op, inp=x)
    if x.ndim < (3 if groups is None else 2):
        raise ValueError(f"{op}: the input must have the shape (N, C, ...), got {x.shape}")
    count, channels, *rest = x.shape
    groups = groups or max(channels, 1)
    if channels % groups:
        raise ValueError(f"{op}: {channels} channels do not divide into {groups} groups")
    weight = _parameter(op, "weight", weight, x, (channels,))
    bias = _parameter(op, "bias", bias, x, (channels,))
    grouped = reshape(x, (count, groups, channels // groups, *rest))
    unit = reshape(apply(LayerNorm(x.ndim - 1, True), grouped, None, None, float(eps))[0], x.shape)
    if weight is None and bias is None:
        return unit
    scale, shift = (
        absent if vector is None else reshape(vector, (channels,) + (1,) * len(rest))
        for vector, absent in ((weight, 1.0), (bias, 0.0))
    )
    return astype(normalize(unit, 0.0, scale, shift), unit.dtype)


def group_norm(
    inp: Tensor,
    num_groups: int,
    affine: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each sample of (N, C, ...) by groups of channels. Weight and bias are (C,).

    It is (x - mean) / sqrt(var + eps) * weight + bias, with the statistics of each group.
    """
    groups = as_count("group_norm", "num_groups", num_groups, least=1)
    weight, bias = _if_affine("group_norm", affine, weight, bias)
    return _in_groups("group_norm", tensor_argument(inp), groups, weight, bias, eps)


def instance_norm(
    inp: Tensor,
    affine: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel in each sample of (N, C, ...). `weight` and `bias` are (C,).

    It is `group_norm` with one channel in each group.
    """
    weight, bias = _if_affine("instance_norm", affine, weight, bias)
    return _in_groups("instance_norm", tensor_argument(inp), None, weight, bias, eps)
