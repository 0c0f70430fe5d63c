"""Batch normalisation."""

from typing import Any

from ...kernels.batch_norm import plan_batch_norm, plan_batch_norm_backward
from ...kernels.dtypes import float32
from ..dispatch import Call, Gradients, Op, apply, is_recorded
from ..tensor import Tensor
from .arguments import check_floats, tensor_argument
from .conv import per_channel
from .copies import astype
from .pointwise import normalize, rsqrt
from .reduce import inverse_deviation, mean, sum
from .views import reshape


class BatchNorm(Op):
    """Normalises by the batch's own statistics."""

    outputs = "y", "mean", "rstd"
    saved = "x", "weight", "mean", "rstd"
    planner = plan_batch_norm

    def backward(self, call: Call, dy: Tensor, *_: None) -> Gradients:
        x, weight, _bias, eps = call.inputs[:4]
        if is_recorded(dy, x, weight):
            return _composed_backward(dy, x, weight, eps)
        return apply(_BACKWARD, dy, x, weight, *call.outputs[1:], x.shape[1] / x.size)


class TrackingBatchNorm(BatchNorm):
    """Also assigns the running mean and variance, in the same launches."""

    writes = (5, 6)


class CountingBatchNorm(BatchNorm):
    """Also adds 1 to a count of the batches, such as PyTorch's layers keep."""

    writes = (5, 6, 7)


class BatchNormBackward(Op):
    planner = plan_batch_norm_backward


_FORWARD, _TRACKING, _BACKWARD = BatchNorm(), TrackingBatchNorm(), BatchNormBackward()


def along_channels(vector: Any, x: Tensor) -> Any:
    return reshape(vector, (-1,) + (1,) * (x.ndim - 2)) if isinstance(vector, Tensor) else vector


def _composed_backward(dy: Tensor, x: Tensor, weight: Any, eps: float) -> Gradients:
    """The gradients in plain ops, so that they can be differentiated again."""
    axes = (0, *range(2, x.ndim))
    dy, x = astype(dy, float32), astype(x, float32)
    centered = x - mean(x, axes, True)
    rstd = inverse_deviation(centered, axes, eps)
    unit = centered * rstd
    dx = (dy - mean(dy, axes, True) - unit * mean(dy * unit, axes, True)) * rstd
    return dx * along_channels(weight, x), sum(dy * unit, axes), sum(dy, axes)


def checked_vectors(
    op: str, x: Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any, training: bool
) -> dict[str, Tensor]:
    """By name, those of the four that are there, each as (C,)."""
    check_floats(op, inp=x)
    if x.ndim < 2:
        raise ValueError(f"{op}: the input must have the shape (N, C, ...), got {x.shape}")
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError(
            f"{op}: needs both running_mean and running_var, or neither and training=True"
        )
    names = "running_mean", "running_var", "weight", "bias"
    given = zip(names, (running_mean, running_var, weight, bias), strict=True)
    vectors = {name: per_channel(v, x) for name, v in given if v is not None}
    for name, vector in vectors.items():
        check_floats(op, **{name: vector})
        if vector.shape != x.shape[1:2]:
            raise ValueError(
                f"{op}: the input {x.shape} has {x.shape[1]} channels, "
                f"but {name} has the shape {vector.shape}"
            )
    return vectors


def batch_norm(
    inp: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    eps: float = 1e-5,
    inplace: bool = True,
) -> Any:
    """(inp - mean) / sqrt(var + eps) * weight + bias, for each channel of (N, C, ...).

    In training the statistics are the batch's, and the running ones become
    `momentum * running + (1 - momentum) * batch`, with the unbiased variance. With `inplace=False`
    they are left alone, and the result is (output, new mean, new variance). An empty batch moves
    nothing.

    The statistics, `weight` and `bias` have C elements each, and the output has the input's shape.

    >>> F.batch_norm(Tensor([[1.0], [3.0]]), training=True, eps=0).tolist()
    [[-1.0], [1.0]]
    """
    x = tensor_argument(inp)
    vectors = checked_vectors("batch_norm", x, running_mean, running_var, weight, bias, training)
    scale, shift = vectors.get("weight", 1.0), vectors.get("bias", 0.0)
    if not training:
        scale = scale * rsqrt(astype(vectors["running_var"], float32) + eps)
        y = normalize(x, *(along_channels(v, x) for v in (vectors["running_mean"], scale, shift)))
        return astype(y, x.dtype)
    if 0 < x.size <= x.shape[1]:
        raise ValueError(f"batch_norm: training needs more than one value a channel, got {x.shape}")
    del vectors  # a view of a running statistic would make the write below copy it
    running = [tensor_argument(v, x) for v in (running_mean, running_var) if v is not None]
    running = running if inplace else [v.detach() for v in running]
    if x.size:
        op = _TRACKING if running else _FORWARD
        y = apply(op, x, scale, shift, float(eps), 1.0 - momentum, *running)[0]
    else:  # there are no statistics, but the weight and the bias get their gradients of 0
        y = astype(normalize(x, 0.0, along_channels(scale, x), along_channels(shift, x)), x.dtype)
    return (y, *running) if running and not inplace else y
