"""Small data sets in the formats that users have."""

import gzip
import struct

import numpy as np

IDX_NAMES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


def images(shape=(8, 8), train=60, test=20):
    """Noise, whose brightness gives away its label."""
    rng, arrays = np.random.default_rng(0), {}
    for part, count in (("train", train), ("test", test)):
        labels = (np.arange(count) % 3).astype(np.uint8)
        noise = rng.integers(0, 50, (count, *shape), np.uint8)
        arrays[f"x_{part}"], arrays[f"y_{part}"] = (noise.T + 100 * labels).T, labels
    return arrays


def idx_bytes(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, arrays, zipped=False):
    for key, array in arrays.items():
        data = gzip.compress(idx_bytes(array)) if zipped else idx_bytes(array)
        (folder / (IDX_NAMES[key] + ".gz" * zipped)).write_bytes(data)
    return folder


def cifar_bytes(x, *labels):
    return np.column_stack([*labels, x.reshape(len(x), -1)]).tobytes()


def write_cifar10(root, arrays):
    (folder := root / "cifar-10-batches-bin").mkdir(parents=True)
    parts = zip(np.split(arrays["x_train"], 5), np.split(arrays["y_train"], 5), strict=True)
    for number, part in enumerate(parts, 1):
        (folder / f"data_batch_{number}.bin").write_bytes(cifar_bytes(*part))
    (folder / "test_batch.bin").write_bytes(cifar_bytes(arrays["x_test"], arrays["y_test"]))
    return folder
