"""Input past a limit is refused soon and by name, and large files take one more copy at most."""

import gc
import gzip
import hashlib
import json
import multiprocessing
import os
import pickle
import re
import resource
import signal
import struct
import time
import tracemalloc
import zipfile
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import tilegrad
from tilegrad import Tensor
from tilegrad.cli import main
from tilegrad.data import DataLoader
from tilegrad.data.files import IDX_NAMES

MB = 1 << 20
HUGE = 1 << 40


def capped(work, spare=300 * MB):
    """What `work` returns or raises, in a child with little further memory and 20 seconds."""

    def used():
        return 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def child():
        # What earlier tests have freed, or left to the collector, would come on top of `spare`.
        gc.freeze()
        before, ballast = used(), []
        while used() <= before:
            ballast.append(np.empty(8 * MB, np.uint8))
        resource.setrlimit(resource.RLIMIT_DATA, (used() + spare,) * 2)
        try:
            outcome = work()
        except Exception as error:
            outcome = error
        theirs.send(outcome)

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    theirs.close()
    try:
        assert ours.poll(20)
        return ours.recv()
    finally:
        process.kill()
        process.join()


def sparse(path, start=b"", size=HUGE):
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def idx_folder(folder, content):
    for name in IDX_NAMES:
        (folder / name).write_bytes(content)
    return folder


def npz_claiming_too_much(folder):
    with zipfile.ZipFile(folder / "data.npz", "w") as archive:
        archive.writestr("x_train.npy", b"")
        archive.filelist[0].file_size = HUGE
    return folder / "data.npz"


def table(folder, rows):
    (folder / "table.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    return folder / "table.csv", "--target", "0"


IDX_START = struct.pack(">IIII", 0x803, 2**20, 2**10, 2**10)
DATA = {
    "text": (lambda f: (sparse(f / "a.txt"), "--model", "gpt"), "1/8 of the memory"),
    "endless text": (lambda f: ("/dev/zero", "--model", "gpt"), "1/8 of the memory"),
    "csv": (lambda f: (sparse(f / "a.csv", b"0,1\n"), "--target", "0"), "1/8 of the memory"),
    "cifar": (lambda f: [sparse(f / "data_batch_1.bin").parent], "1/8 of the memory"),
    "npz": (lambda f: [npz_claiming_too_much(f)], "1/4 of the memory"),
    "idx": (
        lambda f: [idx_folder(f, gzip.compress(IDX_START + bytes(17 * MB), 1))],
        "1/4 of the memory",
    ),
    "gzip in gzip": (
        lambda f: [idx_folder(f, reduce(lambda x, _: gzip.compress(x), range(600), IDX_START))],
        "the limit is 4 times",
    ),
    "columns": (lambda f: table(f, [range(20_002)] * 2), "the limit is 20,000"),
    "classes": (
        lambda f: (*table(f, ((i, 1) for i in range(50_002))), "--task", "classification"),
        "the limit is 50,000",
    ),
}


@pytest.mark.parametrize("kind", DATA)
def test_data_past_a_limit_is_refused(kind, tmp_path, capsys):
    make, message = DATA[kind]
    words = ["train", "--device", "cpu", "--data", *map(str, make(tmp_path))]
    status, errors = capped(lambda: (main(words), capsys.readouterr().err), 1000 * MB)
    assert status == 1
    assert re.fullmatch(f"tilegrad: error: .*{message}.*\n", errors)


def checkpoint_with(tree):
    checksum = hashlib.sha256(tree.encode()).hexdigest()
    metadata = {"tilegrad.version": "1", "tilegrad.tree": tree, "tilegrad.sha256": checksum}
    return with_length(json.dumps({"__metadata__": metadata}).encode())


def with_length(header):
    return struct.pack("<Q", len(header)) + header


@pytest.mark.parametrize(
    "content",
    [
        checkpoint_with('["list",[' * 5000 + "]]" * 5000),
        with_length(b'{"a":' * 5000 + b"1" + b"}" * 5000),
        b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".",
    ],
    ids=["tree", "header", "pickle"],
)
def test_a_file_that_is_nested_too_deeply_is_refused(content, tmp_path):
    (tmp_path / "deep").write_bytes(content)
    with pytest.raises(ValueError, match=r"deep: it is nested too deeply: the limit is 200"):
        raise capped(lambda: tilegrad.load(tmp_path / "deep"))


@pytest.mark.parametrize("wrap", [tilegrad.nn.Sequential, lambda x: [x]], ids=["modules", "lists"])
def test_a_model_that_is_nested_too_deeply_is_refused(wrap):
    def keys(depth):
        model = tilegrad.nn.Module()
        model.inner = reduce(lambda x, _: wrap(x), range(depth), tilegrad.nn.Identity())
        return len(model.modules()), model.state_dict()

    assert capped(lambda: keys(299))[0] >= 2
    with pytest.raises(ValueError, match=r"inner\.0.* nested too deeply: the limit is 300"):
        raise capped(lambda: keys(3000))


def test_a_file_or_a_header_that_is_too_large_is_refused(tmp_path):
    with pytest.raises(MemoryError, match=r"cannot load .*big: .* half the memory"):
        raise capped(lambda: tilegrad.load(sparse(tmp_path / "big")))
    sparse(tmp_path / "big", struct.pack("<Q", 100 * MB) + b"{", 101 * MB)
    with pytest.raises(ValueError, match="the limit is 100,000,000"):
        raise capped(lambda: tilegrad.load(tmp_path / "big"))


def test_a_list_that_is_too_long_to_save_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"with losses, .* the limit of 100,000,000 bytes"):
        raise capped(lambda: tilegrad.save({"losses": [0.5] * 10**7}, tmp_path / "big"))


def test_too_little_memory_to_load_raises(tmp_path):
    tilegrad.save(np.zeros(100 * MB, np.uint8), tmp_path / "big")
    with pytest.raises(MemoryError, match=r"cannot load .*big: \w"):
        raise capped(lambda: tilegrad.load(tmp_path / "big").size, 150 * MB)


def peak_of(work):
    """Of NumPy's and Python's memory, in which tensors are not."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_saving_and_loading_take_one_more_copy(tmp_path):
    arrays = [np.ones((4, 256, 256), np.float32) for _ in range(20)]
    tensors = [Tensor(x).transpose(2, 0, 1) for x in arrays]
    assert peak_of(lambda: tilegrad.save(tensors, tmp_path / "tensors")) < 24 * MB
    assert peak_of(lambda: tilegrad.load(tmp_path / "tensors")) < 24 * MB
    tilegrad.save(arrays, tmp_path / "arrays")
    (tmp_path / "pickle").write_bytes(pickle.dumps(arrays, 4))
    for name in ("arrays", "pickle"):
        assert peak_of(lambda: tilegrad.load(tmp_path / name)) < 44 * MB  # noqa: B023


def test_a_worker_that_dies_within_a_batch_is_noticed_while_its_child_lives(tmp_path):
    class Clips:
        def __len__(self):
            return 2

        def __getitem__(self, i):
            if i:
                if not (decoder := os.fork()):
                    time.sleep(30)
                    os._exit(0)
                (tmp_path / "decoder").write_text(str(decoder))
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, 0.5)  # by when the pipe is full
            return np.zeros(4 * MB, np.uint8)

    def read_slowly():
        for _ in DataLoader(Clips(), num_workers=1):
            time.sleep(1)

    try:
        with pytest.raises(RuntimeError, match="a worker ended by signal"):
            raise capped(read_slowly)
    finally:
        os.kill(int((tmp_path / "decoder").read_text()), signal.SIGKILL)
