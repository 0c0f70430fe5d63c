"""torchrun itself, and runs on two hosts.

A host is a network namespace that reaches nothing but the other, so torchrun's store, which listens
on every address, is seen by nothing else. Making one needs root.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import pytest

from tests.devices import ROOT

pytestmark = pytest.mark.full

FIRST, SECOND = "10.77.0.1", "10.77.0.2"

SCRIPT = """
import os, sys
import numpy as np
import tilegrad.functional as F
from tilegrad import Tensor, nn, optim, random
from tilegrad import distributed as dist
from tilegrad.autodiff import GradManager

def train(fault):
    random.seed(rank := dist.get_rank())
    model = nn.Sequential(nn.Linear(4, 4), nn.SyncBatchNorm(4))
    dist.bcast_list_(model.parameters())
    gm = GradManager().attach(model.parameters(), dist.make_allreduce_cb("mean"))
    optimizer = optim.SGD(model.parameters(), 0.1)
    for step in range(6):
        with gm:
            gm.backward(F.square(model(random.normal(size=(6, 4))) - 1.0).mean())
        optimizer.step().clear_grad()
        if step == 4 and not os.path.exists("faulted"):
            dist.group_barrier()
            if rank == 1:
                open("faulted", "w").close()
            exec(fault if rank == 1 else os.environ.get("MEANWHILE", ""))
    if rank == 1:
        F.distributed.remote_send(Tensor(7.0), 0)
    assert rank or F.distributed.remote_recv(1).item() == 7
    sys.stdout.write(f"weights {dist.get_world_size()} {model[0].weight.sum().item()}\\n")

fault, *place = sys.argv[1:]
if place:
    dist.launcher(train, 1, 2, int(place[1]), place[0], 29500, "cpu", timeout=30)(fault)
else:
    dist.init_process_group(device_type="cpu", timeout=40)
    train(fault)
"""


@pytest.fixture
def start(tmp_path):
    """`start(host, *arguments)` runs Python on host 0 or 1, with the script as "train.py"."""
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace")
    (tmp_path / "train.py").write_text(SCRIPT)

    def end(process):
        with suppress(ProcessLookupError):
            process.terminate()  # torchrun passes this on to its ranks
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()

    def spawn(*command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(
            command, cwd=tmp_path, env=environment, start_new_session=True, **pipes
        )
        stack.callback(end, process)
        return process

    def on(host, *command):
        return "nsenter", f"--net=/proc/{hosts[host].pid}/ns/net", *command

    with ExitStack() as stack:
        hosts = [spawn("unshare", "--net", "sh", "-c", "echo; exec sleep 600") for _ in range(2)]
        assert [host.stdout.readline() for host in hosts] == ["\n", "\n"]
        cable = f"ip link add name eth0 type veth peer name eth0 netns {hosts[1].pid}"
        subprocess.run(on(0, *cable.split()), check=True)
        for host, address in enumerate((FIRST, SECOND)):
            setup = f"ip addr add {address}/24 dev eth0; ip link set eth0 up; ip link set lo up"
            subprocess.run(on(host, "sh", "-ec", setup), check=True)
        yield lambda host, *arguments: spawn(*on(host, sys.executable, *arguments))


def torchrun(options, fault="pass"):
    return "-m", "torch.distributed.run", *options.split(), "train.py", fault


def check_trained(size, *processes):
    output = "".join(process.communicate(timeout=200)[0] for process in processes)
    lines = [line for line in output.splitlines() if line.startswith(f"weights {size} ")]
    assert [process.returncode for process in processes] == [0] * len(processes), output
    assert (len(lines), len(set(lines))) == (size, 1), output


def test_torchrun_on_one_host(start):
    check_trained(2, start(0, *torchrun("--standalone --local-addr 127.0.0.1 --nproc-per-node 2")))


def test_torchrun_starts_the_ranks_again(start):
    check_trained(2, start(0, *torchrun("--nproc-per-node 2 --max-restarts 1", "1 / 0")))


def test_torchrun_on_two_hosts(start):
    options = f"--nnodes 2 --master-addr {FIRST} --node-rank"
    check_trained(2, *(start(host, *torchrun(f"{options} {host}")) for host in (1, 0)))


def test_torchrun_on_two_hosts_starts_again_though_only_one_has_failed(start, monkeypatch):
    """The other's rank is busy, and is started again with no failure counted."""
    monkeypatch.setenv("MEANWHILE", "import time; time.sleep(600)")
    options = f"--nnodes 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint {FIRST}:29400"
    hosts = [
        f"{options} --local-addr {x} --rdzv-conf is_host={int(x == FIRST)}" for x in (FIRST, SECOND)
    ]
    check_trained(2, *(start(host, *torchrun(hosts[host], "1 / 0")) for host in (0, 1)))


def test_launchers_on_two_hosts(start):
    check_trained(2, *(start(host, "train.py", "pass", FIRST, str(host)) for host in (1, 0)))


@pytest.mark.parametrize(
    ("fault", "words", "seconds"),
    [
        ("1 / 0", "ZeroDivisionError", 30),
        ("os.system('ip link set eth0 down')", "rank 1 has not taken part", 70),
    ],
    ids=["raises", "is unplugged"],
)
def test_a_fault_on_one_host_ends_both(start, fault, words, seconds):
    fault = f"print('fault', flush=True); {fault}"
    first, second = (start(host, "train.py", fault, FIRST, str(host)) for host in (0, 1))
    assert "fault\n" in second.stdout
    deadline = time.monotonic() + seconds
    output = [x.communicate(timeout=deadline - time.monotonic())[0] for x in (first, second)]
    assert (first.returncode, second.returncode) == (1, 1)
    assert words in output[0]
