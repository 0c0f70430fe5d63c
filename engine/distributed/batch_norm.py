"""Batch normalisation by the statistics of all the ranks' batches together."""

import math

from ...kernels.dtypes import float32
from ..autodiff.tape import no_grad
from ..mutation import make_state
from ..ops.arguments import check_floats, tensor_argument
from ..ops.batch_norm import batch_norm
from ..ops.copies import assign, astype
from ..ops.creation import full
from ..ops.pointwise import maximum, square
from ..ops.views import reshape
from ..tensor import Tensor
from .exchange import Exchange
from .groups import WORLD, Group, members

_OP = "sync_batch_norm"


def _moments(x: Tensor, ranks: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """For each channel: the count of values, their mean, and their squared distances from it.

    Each rank measures about its own mean. About zero, a large mean would cancel the variance away.
    """
    axes, channels = (0, *range(2, x.ndim)), x.shape[1]
    count = math.prod(x.shape[axis] for axis in axes)
    x = astype(x, float32)
    mean = x.sum(axes, True) / max(count, 1)
    local = full((3, channels), count, float32, x.device)
    local[1], local[2] = reshape(mean, channels), square(x - mean).sum(axes)
    gathered = Exchange(_OP, f"{_OP}({channels} channels)", "all_gather", ranks, x.device)(local)
    counts, means, spreads = gathered[:, 0].detach(), gathered[:, 1], gathered[:, 2]
    total = counts.sum(0)
    center = (means * (counts / maximum(total, 1))).sum(0)
    return total, center, (spreads + counts * square(means - center)).sum(0)


def sync_batch_norm(
    inp: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    eps: float = 1e-5,
    eps_mode: str = "additive",
    group: Group | None = WORLD,
) -> Tensor:
    """`batch_norm` of (N, C, ...), as if the group's batches were one. Their sizes may differ.

    With `eps_mode="max"` it divides by sqrt(max(var, eps)) instead of sqrt(var + eps).
    """
    additive = str(eps_mode).lower() == "additive"
    if not additive and str(eps_mode).lower() != "max":
        raise ValueError(f'{_OP}: eps_mode must be "additive" or "max", not {eps_mode!r}')
    ranks = members(_OP, group) if training else ()
    if additive and len(ranks) <= 1:
        return batch_norm(inp, running_mean, running_var, weight, bias, training, momentum, eps)
    x = tensor_argument(inp)
    check_floats(_OP, inp=x)
    running = [tensor_argument(v, x) for v in (running_mean, running_var) if v is not None]
    if len(running) == 1 or not (running or training):
        raise ValueError(f"{_OP}: needs both running statistics, or neither and training=True")
    if x.ndim < 2 or any(v.size != x.shape[1] for v in running):
        raise ValueError(
            f"{_OP}: needs an input of (N, C, ...) and running statistics of (C,), "
            f"got {', '.join(str(v.shape) for v in (x, *running))}"
        )
    if training:
        count, mean, spread = _moments(x, ranks)
        var = spread / maximum(count, 1)
    else:
        mean, var = running
    y = batch_norm(x, mean, var + eps if additive else maximum(var, eps), weight, bias, eps=0.0)
    if training and running:
        with no_grad():
            for old, new in zip(running, (mean, spread / maximum(count - 1, 1)), strict=True):
                make_state(old)
                assign(old, old * momentum + reshape(new, old.shape) * (1 - momentum))
    return y
