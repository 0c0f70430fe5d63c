"""Capture and replay keep CUDA's rules on the simulated GPU, and a trace keeps to them."""

import numpy as np
import pytest

import tilegrad
import tilegrad.functional as F
from tilegrad import Parameter, Tensor, optim
from tilegrad.engine.device.sim import api
from tilegrad.engine.device.sim.streams import Queue
from tilegrad.jit import trace

from ...devices import default_device, simulated
from ..jit.modes import compare
from ..jit.test_static import Rig, batch


@pytest.fixture(autouse=True)
def device():
    with default_device(simulated("sim:sm_90")) as device, api.cuda.device(device.index):
        yield device


def test_a_capture_runs_nothing_and_freezes_its_numbers(device):
    p, factor = Parameter([1.0, 2.0]), 3.0
    p *= 1.0
    replay = device.capture(lambda: p.__imul__(factor))
    assert p.tolist() == [1, 2]
    factor = 5.0
    replay()
    replay()
    assert p.tolist() == [9, 18]


@pytest.mark.parametrize(
    "forbidden",
    [tilegrad.synchronize, lambda: Tensor([1.0]), lambda: api.cuda.current_stream().synchronize()],
)
def test_a_capture_cannot_wait_or_pin_memory(device, forbidden):
    with pytest.raises(RuntimeError, match="capture was invalidated"):
        device.capture(forbidden)


def test_a_forked_stream_must_be_joined(device):
    p, side = Parameter([1.0, 2.0]), api.cuda.Stream()

    def fork(join):
        side.wait_stream(api.cuda.current_stream())
        with api.cuda.stream(side):
            p.__imul__(3.0)
        if join:
            api.cuda.current_stream().wait_stream(side)

    with pytest.raises(RuntimeError, match="unjoined"):
        device.capture(lambda: fork(False))
    device.capture(lambda: fork(True))()
    assert p.tolist() == [3, 6]


def test_the_default_stream_cannot_be_captured():
    with pytest.raises(RuntimeError, match="non-default stream"):
        api.cuda.CUDAGraph().capture_begin()


@pytest.fixture
def calls(monkeypatch):
    names = []
    for name in ("capture_end", "replay"):
        real = getattr(api.cuda.CUDAGraph, name)
        spy = lambda graph, name=name, real=real: (names.append(name), real(graph))  # noqa: E731
        monkeypatch.setattr(api.cuda.CUDAGraph, name, spy)
    return names


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("place", ["sim:sm_90", "sim:sm_90:1"])
def test_a_step_is_one_graph_and_each_replay_sees_its_own_inputs(static, place, calls):
    f = trace(lambda x: (x * x).sum() - x, static=static)
    data = np.arange(150.0, dtype=np.float32).reshape(50, 3)
    results = [f(Tensor(row, device=place)) for row in data]
    assert calls == ["capture_end", *["replay"] * 49]
    assert [y.tolist() for y in results] == ((data * data).sum(1, keepdims=True) - data).tolist()


def test_a_large_input_is_copied_only_once_it_moves(calls, device, monkeypatch):
    f, copied, copy = trace(lambda x: x.sum(), static=True), [], device.copy
    monkeypatch.setattr(device, "copy", lambda *args: (copied.append(args[-1]), copy(*args)))
    ones, twos = (Tensor(np.full(2**18, value)) for value in (1.0, 2.0))
    assert [f(ones).item() for _ in range(3)] == [2**18] * 3
    assert set(copied) == {4}
    assert [f(x).item() / 2**18 for x in (twos, ones, twos, ones)] == [2, 1, 2, 1]
    assert (calls.count("capture_end"), copied.count(2**20)) == (2, 3)


@pytest.fixture
def driver_calls(monkeypatch):
    """Lists what a function puts on a stream: each graph, and any copy, launch or event."""
    calls, add, replay = [], Queue.add, api.cuda.CUDAGraph.replay

    def as_one(graph):
        count = len(calls)
        replay(graph)
        calls[count:] = ["graph"]

    def calls_of(f):
        calls.clear()
        f()
        return calls[:]

    monkeypatch.setattr(Queue, "add", lambda *a, **k: (calls.append("other"), add(*a, **k))[1])
    monkeypatch.setattr(api.cuda.CUDAGraph, "replay", as_one)
    return calls_of


def test_a_steady_loop_is_one_driver_call_a_step_and_one_more_for_a_new_rate(driver_calls):
    def scenario(traced):
        rig, data = Rig(), [batch(i) for i in range(3)]
        step, schedule = traced(rig.step), optim.ExponentialLR(rig.optimizer, 0.9)
        kept = [step(data[0])]  # a result that no later replay may overwrite
        for i in range(60):
            kept[1:] = [step(data[i % 3]).item()]
        counted[:] = [driver_calls(lambda: step(data[0]))]
        schedule.step()
        counted.append(driver_calls(lambda: kept.append(step(data[1]))))
        return kept, step(data[1]), step(batch(4)), rig.state()

    counted = []
    compare(scenario, "static")
    assert counted == [["graph"], ["other", "graph"]]


def test_the_batch_the_schedule_and_the_metrics_may_be_inside_the_graph(driver_calls):
    def scenario(traced):
        data = F.stack([batch(i) for i in range(4)])
        count, total, lr = Tensor(0), Tensor(0.0), Tensor(0.0)
        rig = Rig(lambda params: optim.SGD(params, lr, momentum=0.9))

        @traced
        def step():
            lr[...] = 0.1 / (count + 1)
            total[...] += rig.step(data[count % 4])
            count[...] += 1

        counted[:] = [driver_calls(step) for _ in range(22)]
        assert (count.item(), lr.item()) == (22, pytest.approx(0.1 / 22))
        return total, rig.state()

    counted = []
    compare(scenario, "static")
    assert counted[-3:] == [["graph"]] * 3
