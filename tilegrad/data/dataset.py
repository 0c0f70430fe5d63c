"""Data sets: anything with a length, whose items are samples."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ..engine.conversion import on_host
from . import download as downloads
from .arguments import common_length
from .cifar import CIFAR10_FOLDER, CIFAR10_TEST, CIFAR10_TRAIN, read_cifar
from .files import IDX_NAMES, find_idx, read_digits, read_idx_pair
from .pictures import is_picture, read_picture, subfolders, walk

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "MNIST",
    "ArrayDataset",
    "ConcatDataset",
    "Dataset",
    "Digits",
    "FashionMNIST",
    "ImageFolder",
]

Root = str | os.PathLike[str] | None


class Dataset:
    """A subclass defines `__len__` and `__getitem__`, which gives arrays and numbers."""

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} does not define __len__")


class ArrayDataset(Dataset):
    """Sample `i` is a tuple with row `i` of each array. They are kept in `arrays`."""

    def __init__(self, *arrays: Any) -> None:
        common_length(self, arrays)
        # Tensors move to the host, since a loader's workers cannot use a device.
        self.arrays = tuple(on_host(x) if hasattr(x, "device") else x for x in arrays)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(array[index] for array in self.arrays)

    def __len__(self) -> int:
        return len(self.arrays[0])


class ConcatDataset(Dataset):
    """The samples of several data sets, one set after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        self._starts = [0, *accumulate(map(len, self.datasets))]

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(f"ConcatDataset: there is no sample {index} among {len(self)}")
        index = int(index) % len(self)
        part = bisect_right(self._starts, index) - 1
        return self.datasets[part][index - self._starts[part]]

    def __len__(self) -> int:
        return self._starts[-1]


class ImageFolder(Dataset):
    """Pictures in a subfolder of `root` for each class, which are decoded when they are asked for.

    A sample is an upright uint8 image of (height, width, 3), in BGR order as in MegEngine, and the
    class's int32 number in `class_dict`, or its name with `class_name`. `check_valid_func(path)`
    says which files count, in place of their extensions. `samples` lists the paths and labels.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        check_valid_func: Callable[[str], bool] | None = None,
        class_name: bool = False,
    ) -> None:
        self.root, counts = root, check_valid_func or is_picture
        folders = subfolders(Path(root).expanduser())
        self.class_dict = {folder.name: np.int32(i) for i, folder in enumerate(folders)}
        self.samples = [
            (path, folder.name if class_name else self.class_dict[folder.name])
            for folder in folders
            for path in filter(counts, walk(folder))
        ]
        if not self.samples:
            raise ValueError(f"ImageFolder: {root} has no subfolder with pictures")

    def __getitem__(self, index: int) -> tuple[np.ndarray, Any]:
        path, label = self.samples[index]
        return read_picture(path)[..., ::-1].copy(), label

    def __len__(self) -> int:
        return len(self.samples)


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilegrad", "datasets")


def _folder(root: Root, dataset: Dataset) -> Path:
    return (_cache() / type(dataset).__name__ if root is None else Path(root)).expanduser()


def _absent(folder: Path, name: str) -> FileNotFoundError:
    return FileNotFoundError(f"{folder} has no {name}: pass download=True to fetch it")


class Digits(ArrayDataset):
    """The UCI handwritten digits that come with tilegrad: 1,438 to train on and 359 to test on.

    A sample is a uint8 image of (8, 8, 1), with values from 0 to 16, and an int32 label.
    """

    def __init__(self, train: bool = True) -> None:
        images, labels = read_digits()[0 if train else 1]
        super().__init__(images.transpose(0, 2, 3, 1).copy(), labels)


class MNIST(ArrayDataset):
    """Handwritten digits: 60,000 to train on and 10,000 to test on.

    A sample is a uint8 image of (28, 28, 1) and an int32 label. `root` is the folder of the IDX
    files, by default in ~/.cache/tilegrad/datasets. Those that it lacks are downloaded.
    """

    _url = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    _checksums: ClassVar[tuple[str, ...]] = (  # in the order of IDX_NAMES
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    )

    def __init__(self, root: Root = None, train: bool = True, download: bool = True) -> None:
        folder, part = _folder(root, self), slice(0, 2) if train else slice(2, 4)
        for raw in (folder / type(self).__name__ / "raw", folder / "raw"):  # as torchvision has it
            if raw.is_dir() and not find_idx(folder, IDX_NAMES[part][0]):
                folder = raw
        for name, md5 in zip(IDX_NAMES[part], self._checksums[part], strict=True):
            if not (folder.exists() and find_idx(folder, name)):
                if not download:
                    raise _absent(folder, f"{name}.gz")
                downloads.download(f"{self._url}{name}.gz", folder / f"{name}.gz", md5, 60)
        images, labels = read_idx_pair(folder, *IDX_NAMES[part])
        super().__init__(images.transpose(0, 2, 3, 1).copy(), labels.astype(np.int32))


class FashionMNIST(MNIST):
    """Zalando's ten kinds of clothing, in the sizes and the format of `MNIST`."""

    _url = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
    _checksums = (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    )


class CIFAR10(ArrayDataset):
    """Small photographs in ten classes: 50,000 to train on and 10,000 to test on.

    A sample is a uint8 image of (32, 32, 3), in BGR order as in MegEngine, and an int32 label.
    `root` holds the binary version's archive, its folder or its files, and is by default in
    ~/.cache/tilegrad/datasets. A download fails after `timeout` seconds of silence.
    """

    _url = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
    _checksum = "c32a1d4ab5d03f1284b67883e8d87530"
    _unpacked = CIFAR10_FOLDER
    _train: ClassVar[tuple[str, ...]] = CIFAR10_TRAIN
    _test: ClassVar[tuple[str, ...]] = CIFAR10_TEST
    _classes: ClassVar[tuple[int, ...]] = (10,)

    def __init__(
        self, root: Root = None, train: bool = True, download: bool = True, timeout: float = 500
    ) -> None:
        top, names = _folder(root, self), self._train if train else self._test
        folder = top if (top / names[0]).exists() else top / self._unpacked
        missing = [name for name in self._train + self._test if not (folder / name).exists()]
        if folder != top and set(missing) & set(names):
            archive = top / self._url.rpartition("/")[2]
            if download:
                downloads.download(self._url, archive, self._checksum, timeout)
            elif not archive.exists():
                raise _absent(folder, next(name for name in names if name in missing))
            downloads.unpack(archive, missing, folder)
        images, labels = read_cifar(folder, names, self._classes)
        super().__init__(images[:, ::-1].transpose(0, 2, 3, 1).copy(), *labels.T[::-1].copy())


class CIFAR100(CIFAR10):
    """As `CIFAR10`, but a sample is an image, one of 100 fine labels and one of 20 coarse ones."""

    _url = "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz"
    _checksum = "03b5dce01913d631647c71ecec9e9cb8"
    _unpacked = "cifar-100-binary"
    _train, _test = ("train.bin",), ("test.bin",)
    _classes = (20, 100)
