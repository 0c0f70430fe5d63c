"""What `tilegrad train --data` reads, and what it says of files that it cannot use."""

import gzip
import re
import tracemalloc

import numpy as np
import pytest

from tilegrad.cli import main
from tilegrad.cli.train.settings import Settings
from tilegrad.cli.train.sources import read_data
from tilegrad.data.files import read_digits, read_splits
from tilegrad.data.idx import read_idx

from .samples import IDX_NAMES, idx_bytes, images, write_cifar10, write_idx


@pytest.fixture
def refused(capsys):
    def check(path, message):
        assert main(["train", "--data", str(path)]) == 1
        error = capsys.readouterr().err
        assert re.fullmatch(f"tilegrad: error: .*{message}.*\n", error), error
        assert str(path) in error

    return check


def read(path, **options):
    return read_data(Settings("mlp", str(path), 1, 8, 0.1, 0, None, **options))


def assert_holds(path, arrays):
    data = read(path)
    for part, split in {"train": data.train, "test": data.test}.items():
        np.testing.assert_array_equal(split.x, arrays[f"x_{part}"][:, None])
        np.testing.assert_array_equal(split.y, arrays[f"y_{part}"].astype(np.int32), strict=True)


def test_the_digits():
    train, test = read_digits()
    assert (train.x.shape, test.x.shape) == ((1438, 1, 8, 8), (359, 1, 8, 8))
    assert set(train.y) == set(test.y) == set(range(10))


@pytest.mark.parametrize("zipped", [False, True])
def test_idx_files(tmp_path, zipped):
    assert_holds(write_idx(tmp_path, images(), zipped), images())


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("-idx", ".idx"),
        lambda name: "emnist-digits-" + name.replace("t10k", "test"),
        lambda name: name + ".gz",  # as a browser leaves it, unpacked
        lambda name: f"{name}/{name}",
    ],
)
def test_idx_files_as_mirrors_name_them(tmp_path, rename):
    for key, array in images().items():
        path = tmp_path / rename(IDX_NAMES[key])
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(idx_bytes(array))
    assert_holds(tmp_path, images())


@pytest.mark.parametrize(
    "spell",
    [
        lambda y: y + 1,
        lambda y: y[:, None] * 2.0 - 1,
        lambda y: np.eye(3)[y],
        lambda y: y.astype(str),
        lambda y: y.astype(bytes if len(y) == 20 else str),
        lambda y: y.astype(float if len(y) == 20 else str),
        lambda y: np.array(["ant", "bee", "cat", " ant", "BEE", "Cat "])[
            y + 3 * (np.arange(len(y)) > 50)
        ],
    ],
)
def test_labels_are_names(tmp_path, spell):
    arrays = {key: spell(x) if key[0] == "y" else x for key, x in images().items()}
    np.savez(tmp_path / "data.npz", **arrays)
    assert_holds(tmp_path / "data.npz", images())


def test_samples_with_no_label_are_left_out_and_counted(tmp_path):
    y = np.array(["cat", "dog", "", "nan"] * 15)
    np.savez(tmp_path / "data.npz", **images() | {"y_train": y, "y_test": y[:20]})
    data = read(tmp_path / "data.npz")
    assert (data.preparation.classes, data.train.y.tolist()) == (["cat", "dog"], [0, 1] * 15)
    assert "30 samples for which y_train" in data.notes[0]


def test_scaling_sees_every_row_at_the_files_precision(tmp_path):
    x = np.arange(40_000)[:, None] % 4 * [1000, 1] + [0, 10**12]
    np.savez(tmp_path / "data.npz", x_train=x, y_train=x[:, 0] / 7, x_test=x, y_test=x[:, 0])
    data = read(tmp_path / "data.npz", task="regression")
    expected = (np.arange(4) - 1.5) / np.sqrt(1.25)
    np.testing.assert_allclose(data.preparation.for_device(x[:4]).T, [expected] * 2, 1e-6)


def test_data_further_down_is_found_or_named(tmp_path, refused):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    write_idx(raw, images())
    assert_holds(tmp_path, images())
    (tmp_path / "MNIST" / "processed").mkdir()
    refused(tmp_path, f"name one of {raw}")


def test_an_archive_is_read_no_further_than_its_header_says(tmp_path):
    (path := tmp_path / "x.gz").write_bytes(
        gzip.compress(idx_bytes(np.uint8([1])) + bytes(10**7), 1)
    )
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="longer than its header says"):
            read_idx(path)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_channels_move_to_the_front(tmp_path):
    arrays = images((6, 5, 3))
    np.savez(tmp_path / "data.npz", **arrays)
    train, _ = read_splits(tmp_path / "data.npz")
    np.testing.assert_array_equal(train.x, arrays["x_train"].transpose(0, 3, 1, 2))


@pytest.mark.parametrize("name", IDX_NAMES.values())
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (None, "has no"),
        (lambda data: b"", "is truncated: it has 0 bytes"),
        (lambda data: data[:6], "ends within its header"),
        (lambda data: data[:-1], "is truncated: the shape"),
        (lambda data: data + b"\0", "is longer than its header says"),
        (lambda data: data[:4] + b"\xff" * 4 + data[8:], "is truncated: the shape"),
        (lambda data: b"<html>Not found</html>", "is not an IDX file"),
        (lambda data: gzip.compress(data)[:-9], "is truncated or damaged"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), "is truncated or damaged"),
    ],
)
def test_a_bad_idx_file_is_named(tmp_path, refused, name, spoil, message):
    path = write_idx(tmp_path, images()) / name
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    refused(tmp_path, f"{name}.*{message}" if spoil else f"{message} {name}")


@pytest.mark.parametrize(
    ("key", "source", "message"),
    [
        ("x_train", "y_train", "mislabelled: it holds labels"),
        ("y_test", "x_test", "mislabelled: it holds images"),
        ("y_train", "y_test", "has 60 samples, but .* has 20 labels"),
    ],
)
def test_a_mislabelled_idx_file_is_named(tmp_path, refused, key, source, message):
    refused(write_idx(tmp_path, images() | {key: images()[source]}), message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"x_test": np.zeros((20, 7, 8))}, r"have the shape \(8, 8\), but .* \(7, 8\)"),
        ({"x_test": np.zeros((0, 8, 8))}, "must hold rows of features or images"),
        ({"x_train": np.full((60, 8, 8), np.nan)}, "holds nan in sample 0"),
        ({"x_train": np.full((60, 8, 8), np.inf, np.float16)}, "holds inf in sample 0"),
        ({"x_train": np.full((60, 8, 8), "a")}, "must hold numbers"),
        ({"x_train": np.full(60, None)}, "does not hold plain arrays"),
        ({"y_train": np.zeros(60)}, "only the label 0"),
        ({"y_train": np.linspace(0, 1, 60)}, "must hold class labels"),
        ({"y_train": np.zeros((60, 2))}, "one label a sample"),
        ({"y_test": np.full(20, 9)}, "has the label 9, which .* never has"),
        ({"y_test": np.full(20, "cat")}, "has the label cat, which .* never has"),
        ({"y_test": np.full(20, "cat", object)}, r"y_test holds Python objects.*astype\(str\)"),
    ],
)
def test_a_bad_array_is_named(tmp_path, refused, change, message):
    arrays = {key: x for key, x in (images() | change).items() if x is not None}
    np.savez(tmp_path / "data.npz", **arrays)
    refused(tmp_path / "data.npz", message)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_refused_or_read_whole(tmp_path, save):
    path, arrays = tmp_path / "data.npz", images((2, 2), 6, 3)
    save(path, **arrays)
    data = path.read_bytes()
    for i in range(0, len(data), 3):
        for damaged in (data[:i], data[:i] + bytes([data[i] ^ 0x11]) + data[i + 1 :]):
            path.write_bytes(damaged)
            try:
                assert_holds(path, arrays)
            except ValueError as error:
                assert str(path) in str(error)


def test_a_path_that_holds_no_data_set(tmp_path, refused):
    refused(tmp_path / "nowhere", "does not exist")
    refused(tmp_path, "has no train-images-idx3-ubyte")
    refused(write_idx(tmp_path, images()) / IDX_NAMES["x_train"], "name their folder")
    (tmp_path / ("other-" + IDX_NAMES["x_train"])).touch()
    refused(tmp_path, "holds several data sets")


def test_cifar10s_folder_or_the_one_above(tmp_path):
    arrays = images((3, 32, 32))
    for path in (write_cifar10(tmp_path, arrays), tmp_path):
        for part, split in zip(("train", "test"), read_splits(path), strict=True):
            np.testing.assert_equal(tuple(split), (arrays[f"x_{part}"], arrays[f"y_{part}"]))


@pytest.mark.parametrize("name", ["data_batch_1.bin", "data_batch_4.bin", "test_batch.bin"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (None, "has no"),
        (lambda data: b"", "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: b"\x0a" + data[1:], "is mislabelled: record 0 has the label 10"),
    ],
)
def test_a_bad_cifar10_file_is_named(tmp_path, refused, name, spoil, message):
    path = write_cifar10(tmp_path, images((3, 32, 32))) / name
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    refused(tmp_path, f"{name}.*{message}" if spoil else f"{message} {name}")


def test_cifar10s_other_version_is_named(tmp_path, refused):
    (tmp_path / "cifar-10-batches-py").mkdir()
    refused(tmp_path, "use its binary version")
