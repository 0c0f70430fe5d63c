"""Batch normalisation layers."""

import warnings
from typing import Any, ClassVar

from ..engine.mutation import make_state
from ..engine.ops.batch_norm import batch_norm
from ..engine.ops.creation import ones, zeros
from ..engine.tensor import Parameter, Tensor
from .module import Module


class _BatchNorm(Module):
    _shapes: ClassVar[dict[int, str]]  # what the input may look like, by its number of dimensions

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        track_running_stats: bool = True,
        freeze: bool = False,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        if momentum < 0.5:
            warnings.warn(
                f"momentum={momentum} is the weight of the old running value. PyTorch means the "
                f"opposite: for its momentum={momentum}, pass {1 - momentum:g}",
                stacklevel=2,
            )
        if freeze and not track_running_stats:
            raise ValueError("freeze=True needs track_running_stats=True")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats, self.freeze = affine, track_running_stats, freeze
        self.weight = Parameter(ones(num_features)) if affine else None
        self.bias = Parameter(zeros(num_features)) if affine else None
        self.running_mean = zeros(num_features) if track_running_stats else None
        self.running_var = ones(num_features) if track_running_stats else None
        for buffer in self.buffers():
            make_state(buffer)  # they are state from the start, so a static trace records once

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim not in self._shapes:
            shapes = " or ".join(self._shapes.values())
            raise ValueError(f"{type(self).__name__}: the input must be {shapes}, got {x.shape}")
        weight, bias = (
            p.detach() if self.freeze and p is not None else p for p in (self.weight, self.bias)
        )
        training = (self.training and not self.freeze) or self.running_mean is None
        tracked = self.track_running_stats or not training
        running = (self.running_mean, self.running_var) if tracked else (None, None)
        return self._normalize(x, *running, weight, bias, training, self.momentum, self.eps)

    def _normalize(self, *arguments: Any) -> Tensor:
        return batch_norm(*arguments)

    def _settings(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"


class BatchNorm1d(_BatchNorm):
    """As `BatchNorm2d`, for (N, C) or (N, C, L)."""

    _shapes: ClassVar = {2: "(N, C)", 3: "(N, C, L)"}


class BatchNorm2d(_BatchNorm):
    """(x - mean) / sqrt(var + eps) * weight + bias, for each channel of (N, C, H, W).

    Training uses the batch's statistics, and moves the running ones, which are (C,) like the weight
    and the bias: running = momentum * running + (1 - momentum) * batch. Evaluation uses the running
    ones. With `freeze`, nothing is learnt or moved.
    """

    _shapes: ClassVar = {4: "(N, C, H, W)"}
