"""The order of NCCL's work against our kernels, on the simulated GPU.

That GPU runs work as late as it may, so a missing wait gives wrong numbers. NCCL's place is taken
by a backend that keeps its rules for streams, and moves the bytes through gloo.
"""

import numpy as np
import pytest
import torch

import tilegrad
from tests.devices import simulated
from tilegrad import Parameter, Tensor
from tilegrad import distributed as dist
from tilegrad.autodiff import GradManager
from tilegrad.distributed import functional as D
from tilegrad.engine.device.sim import api
from tilegrad.engine.distributed import transport
from tilegrad.engine.distributed.groups import the_world
from tilegrad.jit import trace


def on_host(x):
    """Simulated memory as torch sees it, also in lists. This does not keep it from being reused."""
    if isinstance(x, list):
        return [on_host(item) for item in x]
    return torch.from_numpy(x._data).view(getattr(x, "_dtype", torch.uint8))


def view(x, dtype):
    typed = x[:]
    typed._dtype = dtype
    return typed


class StandIn:
    """Its stream waits for the current one at a call, and `wait` makes the current one wait."""

    waits = True  # turned off to show that the tests would notice

    def __init__(self, *args):
        self._gloo, self._stream = transport._gloo(*args), api.Stream()
        self.size, self.rank, self.shutdown = self._gloo.size, self._gloo.rank, self._gloo.shutdown

    def _enqueue(self, work):
        self._stream.wait_stream(api.current_stream())
        self._stream._queue.add(work)
        return Work(self._stream)

    def __getattr__(self, collective):
        def call(*args):
            args = on_host(list(args))
            return self._enqueue(lambda: getattr(self._gloo, collective)(*args).wait())

        return call

    def send(self, tensors, peer, tag):
        data = on_host(tensors)
        return self._enqueue(lambda: self._gloo.send(data, peer, tag).wait())

    def recv(self, tensors, peer, tag):
        # The simulator runs one task at a time, so no task may wait for this rank's next send.
        (target,) = on_host(tensors)
        self._gloo.recv([arrived := torch.empty_like(target)], peer, tag).wait()
        return self._enqueue(lambda: target.copy_(arrived))


class Work:
    def __init__(self, stream):
        self._done = api.Event()
        self._done.record(stream)

    def wait(self):
        if StandIn.waits:
            api.current_stream().wait_event(self._done)


def collectives(rank, wrap):
    """Each input is computed just before its collective, and each result is used just after."""
    names = "all_reduce_sum reduce_sum broadcast all_gather gather scatter reduce_scatter_sum"

    @wrap
    def step(x):
        ys = [getattr(D, name)(x + 1.0) for name in [*names.split(), "all_to_all"]]
        return [None if y is None else y + 1.0 for y in ys]

    for shift in (2, 1, 0):
        ys = step(Tensor(np.arange(4, dtype=np.float32) + 10 * rank + shift))
    tilegrad.synchronize()
    return [None if y is None else y.tolist() for y in ys]


def buckets(rank, wrap):
    weights = [Parameter(np.ones(size)) for size in (4, 200_000, 200_000)]
    gm = GradManager().attach(weights, dist.make_allreduce_cb("sum"))

    @wrap
    def step(x):
        with gm:
            gm.backward([w * x for w in weights])

    for i in range(5):  # the host runs ahead, and the allocator reuses each step's memory
        step(Tensor(rank + i + 1.0))
    tilegrad.synchronize()
    return [sorted(set(w.grad.tolist())) for w in weights]


def there_and_back(rank, wrap):
    x = Parameter(np.arange(4, dtype=np.float32))
    gm = GradManager().attach(x)

    @wrap
    def step():
        with gm:
            if rank == 0:
                D.remote_send(x + 1.0, 1)
                y = D.remote_recv(1)
                gm.backward(y * y)
            else:
                D.remote_send(D.remote_recv(0) * 3.0, 0)
                gm.backward()

    for _ in range(5):
        step()
    tilegrad.synchronize()
    return None if rank else x.grad.tolist()


def run_all():
    rank, found = dist.get_rank(), {}
    gpu = tilegrad.get_default_device()
    assert gpu == f"gpu{rank}"

    def run(name, wrap=lambda step: step):
        found[name] = [collectives(rank, wrap), buckets(rank, wrap), there_and_back(rank, wrap)]

    run("gloo")
    transport._nccl, the_world("test").transport.gpu = StandIn, gpu
    api.Tensor.view, api.Tensor.__len__ = view, lambda x: len(x._data)
    run(dist.get_backend())
    with api.stream(api.Stream()):
        run("on another stream")
    run("between graphs", trace(static=True))
    dist.group_barrier()  # by now the last sends have ended
    StandIn.waits = False
    found["broken"] = collectives(rank, lambda step: step)
    return found


@pytest.fixture(scope="module")
def found():
    with pytest.MonkeyPatch.context() as patch:
        tilegrad.get_default_device()
        patch.setenv("TILEGRAD_DEVICE", simulated("sim:sm_90"))
        return dist.launcher(run_all, device_type="gpu", timeout=90)()


@pytest.mark.parametrize("route", ["gloo", "nccl", "on another stream", "between graphs"])
def test_kernels_and_transfers_run_in_order(found, route):
    total, both = [13, 15, 17, 19], [2, 3, 4, 5, 12, 13, 14, 15]
    first = [total, total, [2, 3, 4, 5], both, both, [2, 3], [13, 15], [2, 3, 12, 13]]
    second = [total, None, [2, 3, 4, 5], both, None, [4, 5], [17, 19], [4, 5, 14, 15]]
    assert found[0][route] == [first, [[35]] * 3, [90, 180, 270, 360]]
    assert found[1][route] == [second, [[35]] * 3, None]


def test_a_missing_wait_would_show(found):
    assert any(rank["broken"] != rank["nccl"][0] for rank in found)
