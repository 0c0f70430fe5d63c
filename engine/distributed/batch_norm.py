"""Batch normalisation by the statistics of all the ranks' batches together.

It is batch norm's own launches, with one exchange between the sums and the pointwise pass.
"""

import math
from typing import Any

from ...kernels import batch_norm as kernels
from ...kernels.dtypes import float32
from ..autodiff.function import snapshots
from ..autodiff.tape import External, no_grad
from ..dispatch import Call, Gradients, Op, apply, is_recorded, observers
from ..mutation import make_state
from ..ops.arguments import tensor_argument
from ..ops.batch_norm import along_channels, batch_norm, checked_vectors
from ..ops.copies import assign, astype
from ..ops.creation import full, zeros_like
from ..ops.join import stack
from ..ops.pointwise import maximum, rsqrt, square, where
from ..ops.views import reshape
from ..tensor import Tensor
from .agreement import Ranks
from .exchange import Exchange
from .groups import WORLD, Group, members

_OP = "sync_batch_norm"


class LocalMoments(Op):
    """This rank's count of values, their mean and 1 / deviation, as (3, C)."""

    planner = kernels.plan_local_moments


class SyncBatchNorm(Op):
    """Normalises by all the ranks' moments. Also gives the mean, 1 / deviation and 1 / count."""

    planner = kernels.plan_merged_batch_norm


class TrackingSyncBatchNorm(SyncBatchNorm):
    writes = (6, 7)


class LocalGradientSums(Op):
    planner = kernels.plan_gradient_sums


class SyncBatchNormBackward(Op):
    planner = kernels.plan_input_gradient


_LOCAL_MOMENTS, _FORWARD, _TRACKING = LocalMoments(), SyncBatchNorm(), TrackingSyncBatchNorm()
_LOCAL_SUMS, _BACKWARD = LocalGradientSums(), SyncBatchNormBackward()


class _Normalised(External, eq=False):
    """What a tape holds of one call. Its inputs are x, and the weight and bias that there are."""

    x: Tensor
    weight: Any  # a number if there is none
    statistics: list[Tensor]
    eps: float
    affine: list[int]  # which of the weight and the bias are inputs
    ranks: Ranks
    shared: bool  # whether some rank wants the gradient of its x, which takes them all

    def _total(self, sums: Tensor) -> Tensor:
        call = f"the gradient of {_OP}({sums.shape[1]} channels)"
        return Exchange(_OP, call, "all_reduce", self.ranks, sums.device)(sums)

    def backward(self, call: Call, dy: Tensor | None) -> Gradients:
        x, reached, dy = self.x, dy is not None, zeros_like(self.x) if dy is None else dy
        dx, sums = self._composed(dy) if is_recorded(dy, x, self.weight) else self._fused(dy)
        return dx, *(sums[row] if reached else None for row in self.affine)

    def _fused(self, dy: Tensor) -> tuple[Tensor | None, Tensor]:
        x, (mean, rstd, share) = self.x, self.statistics
        if x.size:
            sums = apply(_LOCAL_SUMS, dy, x, mean, rstd)
        else:
            sums = full((2, len(mean)), 0.0, float32, x.device)
        if not self.shared:
            return None, sums
        total = self._total(sums)
        vectors = mean, rstd, self.weight, total[0], total[1], share
        return apply(_BACKWARD, dy, x, *vectors), sums

    def _composed(self, dy: Tensor) -> tuple[Tensor | None, Tensor]:
        """In plain ops and collectives, so that it can be differentiated again."""
        x, dy, (mean, rstd, share) = self.x, astype(dy, float32), self.statistics
        if self.shared:
            _, mean, spread = _moments(x, self.ranks)
            rstd = rsqrt(spread * share + self.eps)
        axes, unit = (0, *range(2, x.ndim)), (x - along_channels(mean, x)) * along_channels(rstd, x)
        sums = stack([(dy * unit).sum(axes), dy.sum(axes)])
        if not self.shared:
            return None, sums
        means = self._total(sums) * share
        dx = dy - along_channels(means[1], x) - unit * along_channels(means[0], x)
        return dx * along_channels(rstd * self.weight, x), sums


def _fused(
    x: Tensor, affine: list[Any], running: list[Tensor], momentum: float, eps: float, ranks: Ranks
) -> Tensor:
    """`affine` is the weight and the bias, or a number in the place of each."""
    gather = Exchange(_OP, f"{_OP}({x.shape[1]} channels)", "all_gather", ranks, x.device)
    with no_grad():
        local = apply(_LOCAL_MOMENTS, x, float(math.prod((len(x), *x.shape[2:]))), eps)
    moments, headers = gather.run(local, is_recorded(x))
    op = _TRACKING if running else _FORWARD
    with no_grad():
        y, *statistics = apply(op, x, moments, *affine, eps, 1.0 - momentum, *running)
    if observers.tapes:
        rows = [row for row, v in enumerate(affine) if isinstance(v, Tensor)]
        saved, weight = snapshots((x, affine[0]))
        shared = any(header["tracked"] for header in headers)
        rule = _Normalised(saved, weight, statistics, eps, rows, ranks, shared)
        inputs = [x, *(affine[row] for row in rows)]
        gather.record(rule, inputs, [y], headers)
        for tape in observers.tapes:
            if tape.differentiates and not shared:
                tape.record(rule, inputs, [y])
    return y


def _moments(x: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor, Tensor]:
    """For each channel: the count of values, their mean, and their squared distances from it.

    It is in plain ops. Each rank measures about its own mean. About zero, a large mean would
    cancel the variance away.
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
    vectors = checked_vectors(_OP, x, running_mean, running_var, weight, bias, training)
    affine = [vectors.get("weight", 1.0), vectors.get("bias", 0.0)]
    del vectors  # a view of a running statistic would make the writes below copy it
    running = [tensor_argument(v, x) for v in (running_mean, running_var) if v is not None]
    if additive:
        return _fused(x, affine, running, momentum, float(eps), ranks)
    if training:
        count, mean, spread = _moments(x, ranks)
        var = spread / maximum(count, 1)
    else:
        mean, var = running
    y = batch_norm(x, mean, maximum(var, eps), weight, bias, eps=0.0)
    if training and running:
        with no_grad():
            for old, new in zip(running, (mean, spread / maximum(count - 1, 1)), strict=True):
                make_state(old)
                moved = old * momentum + reshape(new, old.shape) * (1 - momentum)
                assign(old, where(reshape(count, old.shape) > 0, moved, old))
    return y
