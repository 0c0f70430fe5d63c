"""Joining a run, with and without `launcher`."""

import copy
import ipaddress
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.devices import ROOT
from tilegrad import Tensor
from tilegrad import distributed as dist
from tilegrad.distributed.functional import all_reduce_sum, remote_recv, remote_send
from tilegrad.engine.distributed.server import connect


def test_outside_a_run():
    assert (dist.get_rank(), dist.get_world_size(), dist.is_distributed()) == (0, 1, False)
    assert dist.group_barrier() is None
    assert dist.synchronized(lambda x: x + 1)(1) == 2
    assert (dist.WORLD.size, dist.WORLD.rank, copy.deepcopy(dist.WORLD)) == (1, 0, dist.WORLD)
    assert len(set(dist.get_free_ports(3))) == 3
    with pytest.raises(RuntimeError, match="get_backend: this process is in no run"):
        dist.get_backend()


def test_inside_a_run(ranks):
    def work():
        with pytest.raises(RuntimeError, match="is already rank"):
            dist.init_process_group()
        for bad, words in [([0, 3], "from 0 to 2, got 3"), ([1, 1], "different"), ([], "one or")]:
            with pytest.raises(ValueError, match=words):
                dist.new_group(bad)
        shared = dist.get_world_size(), dist.get_backend(), dist.get_master_ip()
        return dist.is_distributed(), dist.get_rank(), dist.Group([2, 1, 0]).rank, *shared

    assert ranks(work) == [(True, i, 2 - i, 3, "gloo", "localhost") for i in range(3)]


def test_synchronized_waits_for_the_slowest(ranks, tmp_path):
    @dist.synchronized
    def write():
        time.sleep(0.2 * dist.get_rank())
        (tmp_path / str(dist.get_rank())).touch()

    assert ranks(lambda: write() or len(os.listdir(tmp_path))) == [3, 3, 3]


def listening_addresses():
    """Those of this process's own sockets."""
    found = []
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if "socket" in str(Path("/proc/self/fd", number).readlink()):
                with socket.socket(fileno=os.dup(int(number))) as each:
                    listens = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    if listens and each.family != socket.AF_UNIX:
                        found.append(each.getsockname()[0])
    return found


def test_a_local_run_listens_on_loopback_only(ranks):
    def work():
        remote_send(all_reduce_sum(Tensor(1.0)), (dist.get_rank() + 1) % 3)
        remote_recv((dist.get_rank() - 1) % 3)
        return listening_addresses()

    for addresses in [*ranks(work), listening_addresses()]:  # the launcher is this process
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_a_server_holds_its_port_until_it_is_closed():
    with dist.Server() as server, pytest.raises(OSError, match=f"port {server.port} .* in use"):
        dist.Server(server.port)
    with dist.Server(server.port) as again:
        assert again.port == server.port


def test_joins_that_fail(monkeypatch):
    def join(port, size=2, rank=0, **options):
        dist.init_process_group("localhost", port, size, rank, device_type="cpu", **options)

    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with pytest.raises(ValueError, match="needs world_size, or WORLD_SIZE in the environment"):
        dist.init_process_group()
    with pytest.raises(ValueError, match='"nccl", "gloo" or "auto", not \'mpi\''):
        join(0, backend="mpi")
    with pytest.raises(ValueError, match="rank must be from 0 to 1, got 2"):
        join(0, rank=2)
    with socket.socket() as idle:
        idle.bind(("127.0.0.1", 0))
        port = idle.getsockname()[1]
        with pytest.raises(TimeoutError, match=f"neither rank 0 nor a Server .* port {port}"):
            join(port, rank=1, timeout=0.1)
        idle.listen()
        with pytest.raises(OSError, match=f"port {port} of localhost is in use by something"):
            join(port, timeout=0.5)
    with dist.Server() as server:
        with pytest.raises(RuntimeError, match=r"rank 1, 2 has not come .* timeout of 2 seconds"):
            join(server.port, 3, timeout=2)
        with pytest.raises(OSError, match="in use by a run that has its rank 0"):
            join(server.port, 3)
        with pytest.raises(ValueError, match="world_size is 2 on rank 1, but 3 on"):
            join(server.port, 2, 1)
    assert not dist.is_distributed()


@contextmanager
def started(code, **variables):
    environment = (
        os.environ | {"TILEGRAD_DEVICE": "cpu"} | {k: str(v) for k, v in variables.items()}
    )
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    head = "from tilegrad import Tensor, distributed as dist\n"
    command = [sys.executable, "-uc", head + code]
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_ranks_join_by_torchruns_variables():
    """torchrun's own store listens on every address, so a `Server` stands in for it.

    An earlier start has left its keys there, and the machines disagree on how many there were.
    """
    code = """
dist.init_process_group()
print(dist.get_rank(), dist.functional.all_reduce_sum(Tensor(dist.get_rank() + 1.0)).item())
if dist.get_rank():
    print(dist.functional.remote_recv(0).item())
else:
    dist.functional.remote_send(Tensor(7.0), 1)  # is still delivered when the script ends
"""
    with dist.Server() as server, ExitStack() as stack:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": server.port, "WORLD_SIZE": 2}
        store = connect("127.0.0.1", server.port, 60)
        store.multi_set(["tilegrad/rank 0", "tilegrad/rank 1 asks"], ["1", "a stale token"])
        own = [{"RANK": i, "LOCAL_RANK": i, "TORCHELASTIC_RESTART_COUNT": i} for i in (0, 1)]
        both = [stack.enter_context(started(code, **shared, **x)) for x in own]
        for process, expected in zip(both, ["0 3.0\n", "1 3.0\n7.0\n"], strict=True):
            output, errors = process.communicate(timeout=120)
            assert (process.returncode, output[-len(expected) :]) == (0, expected), errors


@pytest.mark.full
def test_rank_0_picks_a_port_and_hears_of_a_failure_with_no_launcher():
    first = "dist.init_process_group('localhost', 0, 2, 0); print(dist.get_master_port())\n"
    with started(first + "dist.group_barrier()") as host:
        port = int(host.stdout.readline())
        with started(f"dist.init_process_group('localhost', {port}, 2, 1); 1 / 0") as guest:
            errors = host.communicate(timeout=120)[1]
            assert (host.returncode, guest.wait(30)) == (1, 1)
    assert "group_barrier: rank 1 has failed" in errors
    assert "ZeroDivisionError" in errors
