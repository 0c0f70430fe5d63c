"""Runs that start, and above all runs that end."""

import linecache
import os
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest

import tilegrad
from tests.devices import ROOT
from tilegrad import Tensor
from tilegrad import distributed as dist
from tilegrad.distributed.functional import all_reduce_sum, remote_recv
from tilegrad.engine.distributed.groups import the_world
from tilegrad.engine.distributed.server import in_background

on_two = dist.launcher(n_gpus=2, device_type="cpu")


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def sign_in(folder):
    """Leaves the numbers of this rank's process and of a child of it."""
    child = subprocess.Popen(["sleep", "600"])
    for pid in (os.getpid(), child.pid):
        (folder / str(pid)).touch()
    dist.group_barrier()


def check_all_gone(folder):
    pids = [path.name for path in folder.iterdir()]
    assert len(pids) == 4
    assert eventually(lambda: not any(map(is_alive, pids)), 10)


def test_a_closure_runs_after_the_parent_has_used_a_gpu(gpu, tmp_path):
    class Scale:
        factor = 10

    offset = Tensor([1.0]) + 1

    @on_two
    def main(x, *, power):
        sign_in(tmp_path)
        assert offset.device == tilegrad.get_default_device() == "cpu"
        return Scale(), all_reduce_sum(offset * Scale.factor) + x**power * dist.get_rank()

    (scale, first), (_, second) = main(3, power=2)
    assert (type(scale), first.item(), second.item(), first.device) == (Scale, 40, 49, gpu)
    assert not dist.is_distributed()
    check_all_gone(tmp_path)


# A notebook keeps the source of a cell in `linecache`, under a name that is no file's.
CELL = """
import triton, triton.language as tl
from tilegrad import Out, Tensor, launch, jit

@triton.jit
def doubled(x):
    return x + x

@triton.jit
def double(x, y):
    tl.store(y, doubled(tl.load(x)))

@jit.trace(static=True)
def step(x):
    return launch(double, (1,), x, Out((1,), "float32"))[0]

def main(number):
    return step(Tensor([1 / number])).item()
"""


def test_a_cells_kernels_traces_and_source_go_along(ranks, monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, CELL.splitlines(True), "<cell>"))
    exec(compile(CELL, "<cell>", "exec"), scope := {"__name__": "__main__"})
    main = scope["main"]

    def work():
        with pytest.raises(ZeroDivisionError) as caught:
            main(0)
        assert "[1 / number]" in traceback.format_tb(caught.tb)[-1]
        return main(4)

    assert [main(4), *ranks(work)] == [0.5] * 4


def raises():
    raise KeyError("no such batch")


def hangs():
    time.sleep(600)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (raises, r"^rank 1 raised:\nTraceback.* in raises\n.*KeyError: 'no such batch'$"),
        (lambda: os.kill(os.getpid(), 9), r"^rank 1 was killed by signal 9 \(SIGKILL\)$"),
        (lambda: None, r"^rank 1 had returned.*all_reduce_sum: rank 1 has finished without"),
        (hangs, r"^rank 1 was still running.* in hangs\n.*rank 1 has not .* timeout of 1 sec"),
    ],
    ids=["raises", "is killed", "returns", "hangs"],
)
def test_one_rank_fails_and_all_end(tmp_path, fault, words):
    @on_two
    def main():
        sign_in(tmp_path)
        if dist.get_rank() == 1:
            return fault()
        if fault is hangs:  # set this late, since a loaded machine is slow to start a rank
            the_world("test").p2p._timeout = 1
        all_reduce_sum(Tensor(1.0))

    with pytest.raises(RuntimeError, match=re.compile(words, re.DOTALL)) as caught:
        main()
    assert time.time() - max(path.stat().st_mtime for path in tmp_path.iterdir()) < 30
    assert isinstance(caught.value.__cause__, KeyError) == (fault is raises)
    check_all_gone(tmp_path)


# As in a notebook, the function has no file, and nothing guards the call.
STUCK = """
import os, signal, subprocess, sys
from tilegrad import distributed as dist

@dist.launcher(n_gpus=2, device_type="cpu")
def main():
    for pid in (os.getpid(), subprocess.Popen(["sleep", "600"]).pid):
        open(f"{sys.argv[1]}/{pid}", "w").close()
    dist.functional.remote_recv(1 - dist.get_rank())

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
main()
"""


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.full)],
    ids=lambda x: x.name,
)
def test_no_rank_outlives_its_launcher(tmp_path, number):
    command = [sys.executable, "-c", STUCK, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as parent:
        eventually(lambda: len(os.listdir(tmp_path)) == 4 or parent.poll() is not None, 120)
        parent.send_signal(number)
        errors = parent.communicate(timeout=30)[1]
    assert parent.returncode == -number, errors
    check_all_gone(tmp_path)


def on_two_machines(function):
    """Two launchers with a rank each. Returns their futures."""
    (port,) = dist.get_free_ports(1)
    launches = [dist.launcher(function, 1, 2, i, "127.0.0.1", port, "cpu") for i in (0, 1)]
    return [in_background(launch) for launch in launches]


def test_two_launchers_make_one_run():
    def main():
        return dist.get_rank(), all_reduce_sum(Tensor(dist.get_rank() + 1.0)).item()

    assert [run.result(120) for run in on_two_machines(main)] == [[(0, 3)], [(1, 3)]]


@pytest.mark.full
def test_a_failure_reaches_the_other_launcher():
    for run in on_two_machines(lambda: remote_recv(0) if dist.get_rank() else raises()):
        with pytest.raises(RuntimeError, match=r"(?s)rank 0 raised.*no such batch"):
            run.result(120)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "ucx"}, 'must be "nccl", "gloo" or "auto", not \'ucx\''),
        ({"backend": "nccl"}, '"nccl" needs real GPUs'),
        ({"n_gpus": 0}, "n_gpus must be 1 or more, got 0"),
        ({"n_gpus": 2, "world_size": 1}, "world_size must be 2 or more, got 1"),
        ({"world_size": 2}, "several machines needs a port"),
        ({"master_ip": "0.0.0.0"}, "the address at which ranks reach rank 0"),
        ({"timeout": 0}, "timeout must be a positive number"),
        ({"device_type": "tpu"}, "device_type must be"),
    ],
)
def test_bad_settings(options, words):
    with pytest.raises(ValueError, match=words):
        dist.launcher(print, **{"device_type": "cpu"} | options)()


def test_what_cannot_be_launched():
    with pytest.raises(TypeError, match=r"write launcher\(n_gpus=2\)"):
        dist.launcher(2)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(TypeError, match=r"socket.*make that object inside the function"):
            on_two(lambda: taken)()
        port = taken.getsockname()[1]
        with pytest.raises(OSError, match=f"port {port} of localhost: Address already in use"):
            dist.launcher(print, port=port, device_type="cpu")()
