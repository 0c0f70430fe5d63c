"""Batch normalisation across ranks."""

from typing import Any, ClassVar

from ..engine.distributed.batch_norm import sync_batch_norm
from ..engine.distributed.groups import WORLD, Group
from ..engine.tensor import Tensor
from .batch_norm import _BatchNorm


class SyncBatchNorm(_BatchNorm):
    """As `BatchNorm2d`, for (N, C, ...), with the statistics of all the group's batches together.

    In training, every rank of the group must call it. Evaluation needs no other rank.
    """

    _shapes: ClassVar = {2: "(N, C)", 3: "(N, C, L)", 4: "(N, C, H, W)", 5: "(N, C, D, H, W)"}

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        track_running_stats: bool = True,
        freeze: bool = False,
        group: Group | None = WORLD,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, freeze, name=name
        )
        self.group = group

    def _normalize(self, *arguments: Any) -> Tensor:
        return sync_batch_norm(*arguments, group=self.group)  # type: ignore[misc]
