"""The task of telling images, or rows of features, apart by class."""

import hashlib
from pathlib import Path

import numpy as np

from ... import functional as F
from ...data import DeviceLoader
from ...data.files import Split, read_digits, read_splits
from ...engine.tensor import Tensor
from ...models import WORKLOADS
from ...nn import Module
from .settings import Settings

# Small data sets are soon learnt by heart. On the digits, this is worth a point of accuracy.
_LABEL_SMOOTH = 0.1


def _compact(split: Split) -> Split:
    """Bytes stay bytes on the device, where they take a quarter of the room."""
    dtype = np.uint8 if split.x.dtype == np.uint8 else np.float32
    return Split(np.ascontiguousarray(split.x, dtype), split.y)


class Classification:
    """Samples are scaled so that the training set has mean 0 and deviation 1."""

    def __init__(self, settings: Settings) -> None:
        splits = read_splits(Path(settings.data)) if settings.data else read_digits()
        train, test = map(_compact, splits)
        self._workload = WORKLOADS[settings.model]
        self._shape, self._classes = train.x.shape[1:], int(train.y.max()) + 1
        self.summary = (
            f"{len(train.y):,} training and {len(test.y):,} test samples of {self._shape}, "
            f"{self._classes} classes"
        )
        digest = hashlib.sha256(str(train.x.shape).encode())
        for array in (*train, *test):
            digest.update(array.data)
        self.fingerprint = digest.hexdigest()

        # A last, smaller batch would unsettle batch norm.
        self.batch_size = size = min(settings.batch_size, len(train.y))
        self.batches = DeviceLoader(*train, batch_size=size, drop_last=True)
        self._test, self._tests = DeviceLoader(*test, batch_size=size, shuffle=False), len(test.y)

        # Images are scaled as a whole. The columns of a table each have their own units.
        axis = 0 if train.x.ndim == 2 else None
        sample = train.x[:: max(1, len(train.x) // 10_000)].astype(np.float64)
        deviation = sample.std(axis)
        self._mean = Tensor(sample.mean(axis))
        self._scale = Tensor(1 / np.where(deviation > 1e-30, deviation, 1))

    def network(self) -> Module:
        return self._workload.network(self._shape, self._classes)

    def _logits(self, model: Module, x: Tensor) -> Tensor:
        return model((x - self._mean) * self._scale)

    def loss(self, model: Module, batch: tuple[Tensor, ...]) -> Tensor:
        x, labels = batch
        return F.cross_entropy(self._logits(model, x), labels, label_smooth=_LABEL_SMOOTH)

    def evaluate(self, model: Module) -> dict[str, float]:
        right = sum((F.argmax(self._logits(model, x), 1) == y).sum() for x, y in self._test)
        return {"test_accuracy": int(right) / self._tests}

    def preprocessing(self) -> dict[str, np.ndarray]:
        return {"mean": self._mean.numpy(), "scale": self._scale.numpy()}

    def sample(self, model: Module) -> None:
        return None
