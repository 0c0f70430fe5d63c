"""Trains a reference workload on random batches."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

import tilegrad
import tilegrad.functional as F
from tilegrad import Tensor
from tilegrad.amp import autocast
from tilegrad.autodiff import GradManager
from tilegrad.jit import trace
from tilegrad.models import WORKLOADS


def batch_sizes(quick: bool) -> dict[str, int]:
    return {name: 4 if quick else workload.batch_size for name, workload in WORKLOADS.items()}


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
        self.adopt(workload.network(), lr)

    def adopt(self, model: tilegrad.nn.Module, lr: float | None) -> None:
        self.model, self.gm = model, GradManager().attach(model.parameters())
        self.optimizer = self.workload.optimizer(model.parameters(), lr=lr or self.workload.lr)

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

    def on_one_batch(self, number: int = 0, **mode: Any) -> partial[Any]:
        """A step that takes no arguments. It is eager unless `mode` has options of `trace`."""
        step = trace(self.step, **mode) if mode else self.step
        return partial(step, *map(Tensor, self.batch(number)))

    def losses(self, steps: int) -> list[float]:
        """Reads them only at the end, so that a GPU's queue fills."""
        losses = [self.step(*map(Tensor, self.batch(number))) for number in range(steps)]
        return [loss.item() for loss in losses]
