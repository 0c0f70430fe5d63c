"""Trains a reference workload on random batches."""

from contextlib import nullcontext

import numpy as np

import tilegrad
import tilegrad.functional as F
from tilegrad import Tensor
from tilegrad.amp import autocast
from tilegrad.autodiff import GradManager
from tilegrad.models import WORKLOADS


class Training:
    def __init__(
        self,
        name: str,
        batch_size: int | None = None,
        lr: float | None = None,
        bfloat16: bool = False,
    ) -> None:
        self.name, self._precision = name, autocast(True, "bfloat16") if bfloat16 else nullcontext()
        self.workload = workload = WORKLOADS[name]
        self.batch_size = batch_size or workload.batch_size
        tilegrad.random.seed(0)
        self.model = workload.network()
        self.optimizer = workload.optimizer(self.model.parameters(), lr=lr or workload.lr)
        self.gm = GradManager().attach(self.model.parameters())

    def batch(self, number: int) -> tuple[np.ndarray, ...]:
        rng = np.random.default_rng(number)
        if self.workload.tokens:
            shape = (2, self.batch_size, *self.workload.shape)
            return tuple(rng.integers(0, self.workload.classes, shape))
        x = rng.normal(size=(self.batch_size, *self.workload.shape)).astype(np.float32)
        return x, rng.integers(0, self.workload.classes, self.batch_size)

    def backward(self, x: Tensor, labels: Tensor) -> Tensor:
        with self.gm, self._precision:
            loss = F.cross_entropy(self.model(x), labels, axis=-1)
            self.gm.backward(loss)
        return loss

    def step(self, x: Tensor, labels: Tensor) -> Tensor:
        loss = self.backward(x, labels)
        self.optimizer.step().clear_grad()
        return loss

    def losses(self, steps: int) -> list[float]:
        """Reads them only at the end, so that a GPU's queue fills."""
        losses = [self.step(*map(Tensor, self.batch(number))) for number in range(steps)]
        return [loss.item() for loss in losses]
