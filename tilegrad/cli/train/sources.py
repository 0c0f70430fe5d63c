"""`--data`: tells a table, pictures and arrays apart, and reads the arrays."""

from pathlib import Path
from typing import Any

import numpy as np

from ...data.files import Split, holds_arrays, read_digits, read_splits, reading
from ...data.labels import Labels, find_classes, key_of, some
from ...data.pictures import subfolders
from .data import Data, assembled, numbered, with_targets
from .pictures import TRAINING, read_folder
from .settings import TABLE_OPTIONS, Settings


def _is_of_first_version(run: dict[str, Any]) -> bool:
    """Whether version 0.1 started it. Only that scaled in float32."""
    return bool(run["preprocessing"]["mean"].dtype == np.float32)


def read_data(settings: Settings, run: dict[str, Any] | None = None) -> Data:
    """`run` is the checkpoint to go on from, if there is one."""
    if not run or not _is_of_first_version(run):
        return _read(settings)
    # Version 0.1 took each spelling for a class, and scaled by a sample of the rows.
    path = Path(settings.data) if settings.data else None
    train, test = read_splits(path) if path else read_digits()
    labels = np.unique(train.y)
    train, test = (Split(x, np.searchsorted(labels, y)) for x, y in (train, test))
    data = assembled(train, test, Labels.of(labels).spellings, [])
    data.preparation.mean = run["preprocessing"]["mean"]
    data.preparation.scale = run["preprocessing"]["scale"]
    return data


def _read(settings: Settings) -> Data:
    if not settings.data:
        return _read_arrays(None, settings)
    with reading(path := Path(settings.data)):
        if path.is_dir():
            path = _data_folder(path)
            return (_read_arrays if holds_arrays(path) else read_folder)(path, settings)
        if settings.has_table:
            from .tables import read_tables  # it imports pyarrow

            settings.refuse("a table", "image_size", "augment")
            return read_tables(path, settings)
        return _read_arrays(path, settings)


def _data_folder(folder: Path) -> Path:
    """The folder, or the one in which an archive or another tool has left the data."""
    inner = subfolders(folder)
    if holds_arrays(folder):
        return folder
    if len(inner) == 1 and (holds_arrays(inner[0]) or subfolders(inner[0])):
        is_split = key_of(inner[0].name) in TRAINING
        return folder if is_split else _data_folder(inner[0])
    if others := [x for x in inner if holds_arrays(x)]:
        raise ValueError(f"{folder} holds data further down: name one of {some(others)}")
    return folder


def _read_arrays(path: Path | None, settings: Settings) -> Data:
    settings.refuse(str(path or "the digits"), *TABLE_OPTIONS, "test", "image_size")
    regression, notes = settings.task == "regression", list[str]()
    splits = read_splits(path, not regression) if path else read_digits()
    classes = []
    if not regression:
        labels = Labels.of(splits[0].y)
        classes = find_classes(f"y_train of {path}", labels, settings.exact_labels, notes)
    kept = []
    for name, (x, y) in zip(("y_train", "y_test"), splits, strict=True):
        y = y if regression else numbered(f"{name} of {path}", Labels.of(y), classes)
        rows = with_targets(f"{name} of {path}", y, notes)
        kept.append(Split(x, y) if rows.all() else Split(x[rows], y[rows]))
    return assembled(kept[0], kept[1], classes, notes)
