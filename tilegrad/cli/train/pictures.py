"""A folder with a subfolder of pictures for each class."""

from pathlib import Path
from typing import Any

import numpy as np

from ...data.files import Split
from ...data.labels import Labels, find_classes, hold_out, key_of, some
from ...data.pictures import is_picture, read_pictures, subfolders, usual_shape, walk
from .data import Data, assembled, numbered, with_targets
from .settings import TABLE_OPTIONS, Settings

TRAINING = ("train", "training")
_TESTING = ("test", "testing", "val", "valid", "validation")


def _list_pictures(folder: Path, notes: list[str]) -> tuple[np.ndarray, Labels]:
    paths, places, others, folders = list[str](), list[int](), list[str](), subfolders(folder)
    for place, inner in enumerate(folders):
        files = list(walk(inner))
        pictures = [*filter(is_picture, files)]
        paths += pictures
        places += [place] * len(pictures)
        others += [x for x in files if not is_picture(x)] if pictures else [f"{inner}/"]
    if not paths:
        files = sorted(x.name for x in folder.iterdir() if not x.name.startswith("."))
        raise ValueError(
            f"{folder} has no train-images-idx3-ubyte, CIFAR-10 files or subfolders with pictures"
            + (f": it has {some(files)}" if files else "")
        )
    others += [str(x) for x in folder.iterdir() if is_picture(x) and not x.name.startswith(".")]
    if others:
        shown = some((Path(x).relative_to(folder.parent) for x in others), 3)
        notes.append(f"passed over: {shown}")
    return np.array(paths, object), Labels([x.name for x in folders], np.array(places))


def _check_no_test_set(training: Path, testing: Path | None) -> None:
    """Among the classes' folders, it would be trained on as one more class."""
    folders = subfolders(training)
    names = {key_of(x.name) for x in folders}
    for x in folders:
        has_classes = key_of(x.name) in _TESTING and names & {key_of(y.name) for y in subfolders(x)}
        if has_classes or (testing and testing.resolve().is_relative_to(x.resolve())):
            raise ValueError(f"{x} holds test pictures: move the classes beside it into train/")


def _with_classes(parts: dict[str, Path], names: tuple[str, ...]) -> Path | None:
    return next((parts[x] for x in names if x in parts and subfolders(parts[x])), None)


def read_folder(folder: Path, settings: Settings) -> Data:
    settings.refuse("a folder of pictures", *TABLE_OPTIONS)
    if settings.task == "regression":
        raise ValueError("--task regression does not apply to a folder of pictures")
    notes: list[str] = []
    parts = {key_of(x.name): x for x in subfolders(folder)}
    training = _with_classes(parts, TRAINING) or folder
    testing = None if training == folder else _with_classes(parts, _TESTING)
    testing = Path(settings.test) if settings.test else testing
    if unused := [x.name for x in parts.values() if training not in (x, folder) and x != testing]:
        notes.append(f"not used: the folders {some(unused)}")

    _check_no_test_set(training, testing)
    paths, labels = _list_pictures(training, notes)
    classes = find_classes(str(training), labels, settings.exact_labels, notes)
    if {*map(key_of, classes)} <= {*TRAINING, *_TESTING}:
        raise ValueError(
            f"the folders {some(classes)} of {training} need a subfolder for each class"
        )
    y = numbered(str(training), labels, classes)
    rows = with_targets(f"the subfolder's name in {training}", y, notes)
    paths, y = paths[rows], y[rows].astype(np.int32)
    if testing:
        test_paths, labels = _list_pictures(testing, notes)
        test_y = numbered(str(testing), labels, classes)
        rows = with_targets(f"the subfolder's name in {testing}", test_y, notes)
        splits: Any = (paths, y), (test_paths[rows], test_y[rows])
    else:
        splits = [(paths[rows], y[rows]) for rows in hold_out(y, settings.seed, classes=True)]
    channels, *size = usual_shape(splits[0][0])
    shape = channels, *(settings.image_size or size)
    train, test = (Split(read_pictures(paths, shape), y) for paths, y in splits)
    return assembled(train, test, classes, notes)
