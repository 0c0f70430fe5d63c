"""Data sets, and their downloads from a server on loopback."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tilegrad import Tensor
from tilegrad.data.dataset import (
    CIFAR10,
    CIFAR100,
    MNIST,
    ArrayDataset,
    ConcatDataset,
    Digits,
    FashionMNIST,
)
from tilegrad.data.download import download

from .samples import IDX_NAMES, cifar_bytes, images, write_cifar10, write_idx


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path = self.server.folder / self.path[1:]
        if not path.exists():
            return self.send_error(404)
        data, fault = path.read_bytes(), self.server.fault
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write({None: data, "altered": data[::-1]}.get(fault, data[:5]))
        if fault == "stalled":
            self.rfile.read(1)  # until the client gives up

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Stands in for every data set's host, in every test here."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests, server.fault = tmp_path / "served", [], None
        server.url = f"http://127.0.0.1:{server.server_port}/"
        server.folder.mkdir()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr("tilegrad.data.dataset._cache", lambda: tmp_path / "cache")
        for dataset in (MNIST, FashionMNIST, CIFAR10, CIFAR100):
            monkeypatch.setattr(dataset, "_url", server.url + dataset._url.rpartition("/")[2])
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def test_arrays_give_rows():
    dataset = ArrayDataset(np.eye(2), Tensor([5, 6]), ["a", "b"])
    np.testing.assert_equal(list(dataset), [([1, 0], 5, "a"), ([0, 1], 6, "b")])
    assert isinstance(dataset[0][1], np.int32)
    with pytest.raises(ValueError, match=r"one length, got lengths \[2, 1\]"):
        ArrayDataset([1, 2], [1])


def test_data_sets_join():
    dataset = ConcatDataset([[], "ab", [], "c"])
    assert (len(dataset), list(dataset), dataset[-3]) == (3, ["a", "b", "c"], "a")
    with pytest.raises(IndexError, match="no sample -4 among 3"):
        dataset[-4]


@pytest.mark.parametrize("kind", [MNIST, FashionMNIST])
def test_idx_files_are_downloaded_once(server, monkeypatch, tmp_path, kind):
    write_idx(server.folder, arrays := images(), zipped=True)
    sums = [md5(server.folder / f"{name}.gz") for name in IDX_NAMES.values()]
    monkeypatch.setattr(kind, "_checksums", sums)
    for part in ("train", "test", "train"):
        x, y = kind(train=part == "train").arrays
        np.testing.assert_array_equal(x, arrays[f"x_{part}"][..., None], strict=True)
        np.testing.assert_array_equal(y, arrays[f"y_{part}"].astype(np.int32), strict=True)
    assert len(server.requests) == 4
    assert len(list((tmp_path / "cache" / kind.__name__).iterdir())) == 4


def test_files_that_are_there_are_used(server, tmp_path):
    write_idx(tmp_path, images())
    folder = write_cifar10(tmp_path, images((3, 32, 32)))
    assert len(MNIST(str(tmp_path))) == len(CIFAR10(tmp_path)) == len(CIFAR10(folder)) == 60
    assert not server.requests


def serve_archive(server, monkeypatch, kind, folder):
    name = kind._url.rpartition("/")[2].removesuffix(".tar.gz")
    shutil.make_archive(server.folder / name, "gztar", folder.parent, folder.name)
    monkeypatch.setattr(kind, "_checksum", md5(archive := server.folder / f"{name}.tar.gz"))
    return archive


def test_cifar10_is_downloaded_and_unpacked(server, monkeypatch, tmp_path):
    folder = write_cifar10(tmp_path / "source", arrays := images((3, 32, 32)))
    archive = serve_archive(server, monkeypatch, CIFAR10, folder)
    for part in ("train", "test"):
        image, label = CIFAR10(tmp_path / "root", part == "train")[13]
        np.testing.assert_array_equal(image, np.dstack(arrays[f"x_{part}"][13][::-1]))
        assert label == arrays[f"y_{part}"][13]
    (tmp_path / "root" / folder.name / "data_batch_2.bin").unlink()
    assert len(CIFAR10(tmp_path / "root")) == 60
    assert len(server.requests) == 1
    archive.write_bytes(archive.read_bytes()[:-2000])
    with pytest.raises(ValueError, match=r"tar\.gz is truncated or damaged"):
        CIFAR10(server.folder, download=False)


def test_cifar100_has_fine_and_coarse_labels(server, monkeypatch, tmp_path):
    (folder := tmp_path / "cifar-100-binary").mkdir()
    record = cifar_bytes(np.zeros((1, 3072), np.uint8), np.uint8([19]), np.uint8([99]))
    (folder / "train.bin").write_bytes(record)
    serve_archive(server, monkeypatch, CIFAR100, folder)
    image, *labels = CIFAR100()[0]
    assert (image.shape, labels) == ((32, 32, 3), [99, 19])


@pytest.mark.parametrize("kind", [MNIST, CIFAR10])
def test_nothing_is_fetched_unless_allowed(server, tmp_path, kind):
    with pytest.raises(FileNotFoundError, match=r"has no .*: pass download=True"):
        kind(tmp_path / "root", download=False)
    assert not server.requests


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("absent", "HTTP Error 404"),
        ("altered", "its MD5 checksum is"),
        ("cut", "ended after 5 of 10 bytes"),
        ("stalled", "timed out"),
    ],
)
def test_a_failed_download_leaves_nothing(server, tmp_path, fault, message):
    (source := server.folder / "file").write_bytes(b"0123456789")
    server.fault, path = fault, tmp_path / "root" / "file"
    url = server.url + ("absent" if fault == "absent" else "file")
    with pytest.raises(OSError, match=f"cannot download {url}: .*{message}.*put it at {path}"):
        download(url, path, md5(source), 0.1 if fault == "stalled" else 60)
    assert not list(path.parent.iterdir())
    server.fault = None
    download(server.url + "file", path, md5(source), 60)
    assert path.read_bytes() == b"0123456789"


def test_digits_come_with_the_package():
    assert (len(Digits()), len(Digits(train=False))) == (1438, 359)
    image, label = Digits()[0]
    assert (image.shape, image.dtype, label.dtype, label) == ((8, 8, 1), "uint8", "int32", 0)
    assert image[0, :, 0].tolist() == [0, 0, 5, 13, 9, 1, 0, 0]
