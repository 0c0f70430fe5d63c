"""Reads a data set of arrays from disk, and checks it. Every fault is a `ValueError`."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from .cifar import CIFAR10_FOLDER, CIFAR10_TEST, CIFAR10_TRAIN, read_cifar
from .idx import read_idx
from .limits import check_fits

ARRAYS = (".npy", ".npz")
_CIFAR10_PICKLED = ("data_batch_1", "cifar-10-batches-py")
_KEYS = ("x_train", "y_train", "x_test", "y_test")
_IDX_PAIR = "images-idx3-ubyte", "labels-idx1-ubyte"
IDX_NAMES = tuple(f"{part}-{name}" for part in ("train", "t10k") for name in _IDX_PAIR)


Named = tuple[str, np.ndarray]  # an array, and what to call it in a message


class Split(NamedTuple):
    """Samples as (N, features) or (N, channels, height, width), and their targets."""

    x: np.ndarray
    y: np.ndarray


def read_digits() -> tuple[Split, Split]:
    """The UCI handwritten digits, with every fifth held out. See digits/README.md."""
    table = np.loadtxt(Path(__file__).parent / "digits" / "digits.csv.gz", np.uint8, delimiter=",")
    x, y = table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1].astype(np.int32)
    held_out = np.arange(len(y)) % 5 == 4
    return Split(x[~held_out], y[~held_out]), Split(x[held_out], y[held_out])


def read_splits(path: Path, classes: bool = True) -> tuple[Split, Split]:
    """The training and the test set, from a folder of IDX or CIFAR-10 files, or an .npz.

    The labels are as the files have them. Without `classes`, they are values to predict.
    """
    path = path.expanduser()
    with reading(path):
        named = _read_folder(path) if path.is_dir() else _read_npz(path, _KEYS)
    train, test = (_checked(named[i], named[i + 1], classes) for i in (0, 2))
    if train.x.shape[1:] != test.x.shape[1:]:
        raise ValueError(
            f"the samples in {named[0][0]} have the shape {named[0][1].shape[1:]}, "
            f"but those in {named[2][0]} have {named[2][1].shape[1:]}"
        )
    return train, test


def read_samples(path: Path) -> np.ndarray:
    """The array in an .npy file, or an .npz's `x_test`, `x` or only array."""
    with reading(path):
        if path.suffix.lower() == ".npz":
            ((_, x),) = _read_npz(path, None)
        else:
            with _decoding(path):
                x = np.lib.format.open_memmap(path, "r")
    check_samples(str(path), x)
    return np.asarray(x)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        yield
    except OSError as error:
        where = error.filename or path
        raise ValueError(f"cannot read {where}: {error.strerror or error}") from None


def holds_arrays(folder: Path) -> bool:
    """Whether it has IDX or CIFAR-10 files."""
    cifar = CIFAR10_FOLDER, *CIFAR10_TRAIN, *CIFAR10_TEST, *_CIFAR10_PICKLED
    return any((folder / x).exists() for x in cifar) or any(find_idx(folder, x) for x in IDX_NAMES)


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
    if any((folder / name).exists() for name in _CIFAR10_PICKLED):
        raise ValueError(f"{folder} holds CIFAR-10's Python version: use its binary version")
    return [_read_named_idx(folder, name) for name in IDX_NAMES]


@contextmanager
def _decoding(path: Path, array: str = "it") -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, TokenError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    except (ValueError, MemoryError, OverflowError) as error:
        objects = f"{array} holds Python objects: save it with .astype(str) or .astype(float)"
        reason = objects if "object" in str(error).lower() else error
        raise ValueError(f"{path} does not hold plain arrays: {reason}") from None


def _read_npz(path: Path, wanted: Sequence[str] | None) -> list[Named]:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(
                f"{path} is not an .npz file. For IDX or CIFAR-10 files, name their folder"
            )
        file.seek(0)
        with _decoding(path):
            archive = np.load(file, allow_pickle=False)
        check_fits(f"{path}, unpacked,", sum(x.file_size for x in archive.zip.infolist()), 4)
        keys = {key.strip().lower(): key for key in archive.files}
        only = [*keys] if len(keys) == 1 else ["x"]
        wanted = wanted or (["x_test"] if "x_test" in keys else only)
        if missing := [key for key in wanted if key not in keys]:
            raise ValueError(
                f"{path} lacks {', '.join(missing)}: it has {', '.join(keys.values()) or 'nothing'}"
            )
        arrays = []
        for key in wanted:
            with _decoding(path, key):
                arrays.append((f"{key} of {path}", np.asarray(archive[keys[key]])))
    return arrays


def check_samples(name: str, x: np.ndarray) -> None:
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {x.dtype}")
    if not 1 <= x.ndim <= 4 or not x.size:
        raise ValueError(
            f"{name} must hold rows of features or images, but has the shape {x.shape}"
        )
    if x.dtype.kind == "f" and not (usable := np.abs(x) <= np.finfo(np.float32).max).all():
        raise ValueError(f"{name} holds {x[~usable][0]} in sample {np.argwhere(~usable)[0, 0]}")


def channels_first(x: np.ndarray) -> np.ndarray:
    """Samples as (N, features) or (N, channels, height, width)."""
    if x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:  # channels come last in most image files
        x = x.transpose(0, 3, 1, 2)
    return x[:, None] if x.ndim in (1, 3) else x


def _checked(samples: Named, labels: Named, classes: bool = True) -> Split:
    (x_name, x), (y_name, y) = samples, labels
    check_samples(x_name, x)
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.ndim == 0 or y.shape[1:] not in ((), (1,)):
        raise ValueError(f"{y_name} must hold one label a sample, but has the shape {y.shape}")
    if len(x) != len(y):
        raise ValueError(f"{x_name} has {len(x):,} samples, but {y_name} has {len(y):,} labels")
    if not classes and y.dtype.kind not in "biuf":
        raise ValueError(f"{y_name} must hold numbers, not {y.dtype}")
    if classes and y.dtype.kind == "f" and (odd := np.isinf(y) | (np.floor(y) < y)).any():
        raise ValueError(
            f"{y_name} must hold class labels, but has the value {y[odd][0]}: "
            "to predict values, give --task regression"
        )
    return Split(channels_first(x), y.reshape(-1))
