"""Reads a classification data set from disk, and checks it. Every fault is a `ValueError`."""

import re
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from .cifar import CIFAR10_FOLDER, CIFAR10_TEST, CIFAR10_TRAIN, read_cifar
from .idx import read_idx

_KEYS = ("x_train", "y_train", "x_test", "y_test")
IDX_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


Named = tuple[str, np.ndarray]  # an array, and what to call it in a message


class Split(NamedTuple):
    """Samples as (N, features) or (N, channels, height, width), and int32 labels from 0."""

    x: np.ndarray
    y: np.ndarray


def read_digits() -> tuple[Split, Split]:
    """The UCI handwritten digits, with every fifth held out. See digits/README.md."""
    table = np.loadtxt(Path(__file__).parent / "digits" / "digits.csv.gz", np.uint8, delimiter=",")
    x, y = table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1].astype(np.int32)
    held_out = np.arange(len(y)) % 5 == 4
    return Split(x[~held_out], y[~held_out]), Split(x[held_out], y[held_out])


def read_splits(path: Path) -> tuple[Split, Split]:
    """The training and the test set, from a folder of IDX or CIFAR-10 files, or an .npz."""
    path = path.expanduser()
    try:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        named = _read_folder(path) if path.is_dir() else _read_npz(path)
    except OSError as error:
        raise ValueError(
            f"cannot read {error.filename or path}: {error.strerror or error}"
        ) from None
    (x_train, y_train), (x_test, y_test) = _checked(*named[:2]), _checked(*named[2:])
    if x_train.shape[1:] != x_test.shape[1:]:
        raise ValueError(
            f"the samples in {named[0][0]} have the shape {named[0][1].shape[1:]}, "
            f"but those in {named[2][0]} have {named[2][1].shape[1:]}"
        )
    # Labels are names: 1 to 26, or -1 and 1, become 0, 1, 2 and so on.
    classes = np.unique(y_train)
    if len(classes) < 2:
        raise ValueError(
            f"{named[1][0]} has only the label {classes[0]}, so there is nothing to learn"
        )
    if (y_train.dtype.kind in "SU") != (y_test.dtype.kind in "SU"):
        raise ValueError(
            f"{named[1][0]} and {named[3][0]} hold labels of different kinds: "
            f"{y_train.dtype} and {y_test.dtype}"
        )
    if (strangers := np.setdiff1d(y_test, classes)).size:
        raise ValueError(
            f"{named[3][0]} has the label {strangers[0]}, which {named[1][0]} never has"
        )
    train, test = (np.searchsorted(classes, y).astype(np.int32) for y in (y_train, y_test))
    return Split(x_train, train), Split(x_test, test)


def find_idx(folder: Path, name: str) -> Path | None:
    """The IDX file with this name, or with one of the names that mirrors give it."""
    # Mirrors differ in a prefix, in "test" for "t10k", and in a dot for a dash.
    pattern = name.replace("t10k", "(t10k|test)").replace("-", "[-._]")
    found = {
        path: match[1]
        for path in sorted(folder.iterdir())
        if (match := re.fullmatch(rf"([^.].*[-_])?{pattern}(\.gz)?", path.name, re.I))
    }
    if len(set(found.values())) > 1:
        raise ValueError(f"{folder} holds several data sets: {', '.join(p.name for p in found)}")
    return next((p / p.name if p.is_dir() else p for p in found), None)  # as some archives unpack


def _read_named_idx(folder: Path, name: str) -> Named:
    if (path := find_idx(folder, name)) is None:
        raise ValueError(f"{folder} has no {name} or {name}.gz")
    array = read_idx(path)
    if (array.ndim == 1) != ("labels" in name):
        holds = "labels" if array.ndim == 1 else "images"
        raise ValueError(f"{path} is mislabelled: it holds {holds}, of shape {array.shape}")
    return str(path), array


def read_idx_pair(folder: Path, images: str, labels: str) -> Split:
    return _checked(_read_named_idx(folder, images), _read_named_idx(folder, labels))


def _read_folder(folder: Path) -> list[Named]:
    inner = folder / CIFAR10_FOLDER if (folder / CIFAR10_FOLDER).is_dir() else folder
    if any((inner / name).exists() for name in CIFAR10_TRAIN + CIFAR10_TEST):
        return [
            (f"{names[0] if len(names) == 1 else 'data_batch_*.bin'} of {inner}", array)
            for names in (CIFAR10_TRAIN, CIFAR10_TEST)
            for array in read_cifar(inner, names)
        ]
    if (folder / "data_batch_1").exists() or (folder / "cifar-10-batches-py").exists():
        raise ValueError(f"{folder} holds CIFAR-10's Python version: use its binary version")
    return [_read_named_idx(folder, name) for name in IDX_NAMES]


def _read_npz(path: Path) -> list[Named]:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(
                f"{path} is not an .npz file. For IDX or CIFAR-10 files, name their folder"
            )
    try:
        with np.load(path, allow_pickle=False) as archive:
            keys = {key.lower(): key for key in archive.files}
            arrays = [
                (f"{key} of {path}", np.asarray(archive[keys[key]])) for key in _KEYS if key in keys
            ]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, TokenError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path} does not hold plain arrays: {error}") from None
    if missing := [key for key in _KEYS if key not in keys]:
        raise ValueError(
            f"{path} lacks {', '.join(missing)}: it has {', '.join(keys.values()) or 'nothing'}"
        )
    return arrays


def _checked(samples: Named, labels: Named) -> Split:
    (x_name, x), (y_name, y) = samples, labels
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{x_name} must hold numbers, not {x.dtype}")
    if not 1 <= x.ndim <= 4 or not x.size:
        raise ValueError(
            f"{x_name} must hold rows of features or images, but has the shape {x.shape}"
        )
    if x.dtype.kind == "f" and not (usable := np.abs(x) <= np.finfo(np.float32).max).all():
        raise ValueError(f"{x_name} holds {x[~usable][0]} in sample {np.argwhere(~usable)[0, 0]}")
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.ndim == 0 or y.shape[1:] not in ((), (1,)):
        raise ValueError(f"{y_name} must hold one label a sample, but has the shape {y.shape}")
    if len(x) != len(y):
        raise ValueError(f"{x_name} has {len(x):,} samples, but {y_name} has {len(y):,} labels")
    if y.dtype.kind == "f" and not (whole := np.isfinite(y) & (y == np.round(y))).all():
        raise ValueError(f"{y_name} must hold class labels, but has the value {y[~whole][0]}")
    if x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:  # channels come last in most image files
        x = x.transpose(0, 3, 1, 2)
    return Split(x[:, None] if x.ndim in (1, 3) else x, y.reshape(-1))
