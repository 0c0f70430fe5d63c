"""A training set and a test set, and what the readers of their formats share."""

import hashlib
from dataclasses import dataclass

import numpy as np

from ...data.files import Split
from ...data.labels import Labels
from .preparation import Preparation, measure


@dataclass
class Data:
    """Samples as the files have them, with class numbers or with values."""

    train: Split
    test: Split
    preparation: Preparation
    notes: list[str]  # what was made of the files, for people
    test_rows: np.ndarray | None = None  # their numbers in a table's file

    def fingerprint(self) -> str:
        digest = hashlib.sha256(str(self.train.x.shape).encode())
        for x, y in (self.train, self.test):
            dtype = np.uint8 if x.dtype == np.uint8 else np.float32
            digest.update(np.ascontiguousarray(x, dtype).data)
            digest.update(y.data)
        return digest.hexdigest()


def numbered(where: str, labels: Labels, classes: list[str]) -> np.ndarray:
    """The class of each sample, or NaN if it has none."""
    y = labels.numbered(classes)
    if (y == -1).any():
        stranger = labels.spellings[labels.places[(y == -1).argmax()]]
        raise ValueError(f"{where} has the label {stranger:.60}, which the training set never has")
    return y


def with_targets(where: str, y: np.ndarray, notes: list[str]) -> np.ndarray:
    """Which samples have a target."""
    if not (kept := np.isfinite(y)).any():
        raise ValueError(f"{where} has no labels or values")
    if not kept.all():
        notes.append(f"left out: {(~kept).sum():,} samples for which {where} is empty or nan")
    return kept


def assembled(train: Split, test: Split, classes: list[str], notes: list[str]) -> Data:
    dtype = np.int32 if classes else np.float64
    train, test = (Split(x, y.astype(dtype)) for x, y in (train, test))
    preparation = Preparation(train.x.shape[1:], *measure(train.x), classes)
    if not classes:
        if train.y.min() == train.y.max():
            raise ValueError(f"the target is always {train.y[0]:g}, so there is nothing to learn")
        preparation.target_mean, preparation.target_scale = map(float, measure(train.y))
    return Data(train, test, preparation, notes)
