"""CIFAR's binary format: records of one or two label bytes, and then three 32×32 planes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .limits import read_fitting

CIFAR10_FOLDER = "cifar-10-batches-bin"
CIFAR10_TRAIN = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
CIFAR10_TEST = ("test_batch.bin",)


def read_cifar(
    folder: Path, names: Sequence[str], classes: Sequence[int] = (10,)
) -> tuple[np.ndarray, np.ndarray]:
    """RGB images as (N, 3, 32, 32), and int32 labels with a column for each of `classes`."""
    records = np.concatenate([_read_records(folder / name, classes) for name in names])
    labels, pixels = np.hsplit(records, [len(classes)])
    return pixels.reshape(-1, 3, 32, 32), labels.astype(np.int32)


def _read_records(path: Path, classes: Sequence[int]) -> np.ndarray:
    if not path.exists():
        raise ValueError(f"{path.parent} has no {path.name}")
    data, size = np.frombuffer(read_fitting(path, 8), np.uint8), len(classes) + 3 * 32 * 32
    if not data.size or data.size % size:
        raise ValueError(
            f"{path} is truncated or is not CIFAR-{max(classes)}: "
            f"it has {data.size:,} bytes, and a record takes {size:,}"
        )
    records = data.reshape(-1, size)
    if (strange := np.argwhere(records[:, : len(classes)] >= classes)).size:
        row, column = strange[0]
        raise ValueError(
            f"{path} is mislabelled: record {row} has the label {records[row, column]}, "
            f"and there are {classes[column]} classes"
        )
    return records
