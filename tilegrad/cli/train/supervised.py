"""The task of predicting a class or a value for each sample."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from ... import Tensor, get_default_device
from ... import functional as F
from ...data import transform as T
from ...data.labels import some
from ...data.resident_loader import ResidentLoader
from ...data.streamed_loader import StreamedLoader
from ...models import Tabular
from ...nn import Module
from .networks import build_network, output_of
from .preparation import Features, Preparation
from .reports import report_classes, report_values
from .settings import Settings
from .sources import read_data

Batches = ResidentLoader | StreamedLoader

# Small data sets are soon learnt by heart. On the digits, this is worth a point of accuracy.
_LABEL_SMOOTH = 0.1

_MOST_RESIDENT = 1 << 30  # bytes of data, which leaves the smallest GPU room for the model


def _augmentation(x: np.ndarray) -> T.Transform:
    if x.ndim != 4:
        raise ValueError(f"--augment needs images, but a sample has the shape {x.shape[1:]}")
    height, width = x.shape[2:]
    ratios = 0.85 * width / height, 1.18 * width / height
    moves = [T.RandomResizedCrop((height, width), (0.7, 1), ratios), T.RandomHorizontalFlip()]
    return T.Compose(moves + [T.ColorJitter(0.2, 0.2, 0.2)] * (x.dtype == np.uint8))


def _batches(x: np.ndarray, y: np.ndarray, size: int, augment: bool) -> Batches:
    """A last, smaller batch would unsettle batch norm, and so is dropped."""
    if not augment and x.nbytes <= _MOST_RESIDENT:
        with suppress(MemoryError):
            return ResidentLoader(np.ascontiguousarray(x), y, batch_size=size)
    # On the CPU device, the kernels have the cores.
    workers = 0 if get_default_device() == "cpu" else min(os.cpu_count() or 1, 4)
    change = _augmentation(x) if augment else None
    return StreamedLoader(x, y, batch_size=size, augment=change, workers=workers)


def outputs(model: Module, preparation: Preparation, x: np.ndarray, size: int) -> Iterator[Tensor]:
    """The logits or the scaled values for what `for_device` gave, a batch at a time."""
    features = Features(preparation)
    for start in range(0, len(x), size):
        batch = features(Tensor(x[start : start + size]))
        yield output_of(model, batch, (preparation.outputs,)).astype("float32")


def answers(preparation: Preparation, y: Tensor) -> np.ndarray:
    """The classes' numbers, or the values in the target's units."""
    if preparation.classes:
        return F.argmax(y, 1).numpy()
    return y.numpy()[:, 0] / np.float64(preparation.target_scale) + preparation.target_mean


def measures(preparation: Preparation, predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    if preparation.classes:
        return {"accuracy": float((predicted == true).mean())}
    errors, spread = predicted - true, true.var()
    found = {"rmse": np.sqrt(np.square(errors).mean()), "mae": np.abs(errors).mean()}
    found |= {"r2": 1 - found["rmse"] ** 2 / spread} if spread else {}
    return {name: float(value) for name, value in found.items()}


class Supervised:
    """A data set with its loss and its measures. A pass over its `batches` is an epoch.

    `summary` describes the data for people, and `fingerprint` differs if the data does.
    """

    def __init__(self, settings: Settings, run: dict[str, Any] | None) -> None:
        """`run` is the checkpoint to go on from, if there is one."""
        data = read_data(settings, run)
        train, test, self._preparation = data.train, data.test, (preparation := data.preparation)
        self._settings, self._samples, self._rows = settings, len(train.y), data.test_rows
        self.fingerprint, self._features = data.fingerprint(), Features(preparation)
        self.batch_size = min(settings.batch_size, len(train.y))
        y, classes = train.y, preparation.classes
        if not classes:
            y = ((y - preparation.target_mean) * preparation.target_scale).astype(np.float32)
        x = preparation.for_device(train.x)
        self.batches = _batches(x, y, self.batch_size, settings.augment)
        self._example = np.array(x[: self.batch_size])
        self._test, self._true = preparation.for_device(test.x), test.y
        streamed = isinstance(self.batches, StreamedLoader)
        self.summary = [
            f"{len(train.y):,} training and {len(test.y):,} test samples of "
            f"{preparation.input_shape}, "
            + (f"{len(classes)} classes ({some(classes, 10)})" if classes else "regression")
            + (", augmented" if settings.augment else ", streamed" * streamed),
            *data.notes,
        ]

    def network(self) -> Module:
        example, settings = self._features(Tensor(self._example)), self._settings
        return build_network(settings.model, example, self._preparation.outputs, settings.seed)

    def loss(self, model: Module, batch: tuple[Tensor, ...]) -> Tensor:
        x, true = batch
        y = output_of(model, self._features(x), (self._preparation.outputs,))
        if self._preparation.classes:
            smooth = 0.0 if self._preparation.columns else _LABEL_SMOOTH
            loss = F.cross_entropy(y, true, label_smooth=smooth)
        else:
            loss = F.square(y[:, 0].astype("float32") - true).mean()
        # A prior counts once for the whole data set, so more samples outweigh it.
        return loss + model.penalty() / self._samples if isinstance(model, Tabular) else loss

    def _predicted(self, model: Module) -> np.ndarray:
        batches = outputs(model, self._preparation, self._test, self.batch_size)
        return np.concatenate([answers(self._preparation, y) for y in batches])

    def evaluate(self, model: Module) -> dict[str, float]:
        """Measures on the test set, by name. One that ends in "accuracy" shows as a percentage."""
        found = measures(self._preparation, self._predicted(model), self._true)
        return {f"test_{name}": value for name, value in found.items()}

    def report(self, model: Module) -> dict[str, bytes]:
        """Files that show how the model does on the test set, by name."""
        preparation, predicted = self._preparation, self._predicted(model)
        if preparation.classes:
            return report_classes(preparation.classes, self._true, predicted)
        return report_values(preparation.target, self._true, predicted, self._rows)

    def preprocessing(self) -> dict[str, Any]:
        """What someone who uses the saved weights needs, to prepare inputs in the same way."""
        return asdict(self._preparation)
