"""The stand-ins keep CUDA's rules, and the CUDA device keeps to them."""

import ast
import gc
import inspect
import threading
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

import tilegrad
from tilegrad import Out, Tensor, launch
from tilegrad.engine.device import cuda, get_device
from tilegrad.engine.device.sim import api, streams

from ...devices import default_device, run_python, simulated
from . import tutorials


@pytest.fixture(autouse=True)
def device():
    with default_device(simulated("sim:sm_90")) as device, api.cuda.device(device.index):
        yield device
        device.synchronize()


def test_it_always_says_that_it_is_simulated(device):
    with tilegrad.profile() as profile:
        x = Tensor([1.0]) + 1
    assert "simulated" in device.describe()
    assert "simulated" in str(profile)
    assert "sim:sm_90" in repr(x)


def test_work_runs_only_when_it_is_waited_for():
    x = Tensor([1.0, 2.0]) * 3
    behind_the_scenes = x._storage.memory._data
    behind_the_scenes[:] = 0
    assert not behind_the_scenes.any()
    assert x.tolist() == [3, 6]


def test_the_host_cannot_read_device_memory():
    storage = Tensor([1.0])._storage
    assert storage.address >= 2**48  # beyond any address of the host's
    with pytest.raises(TypeError, match="the host cannot read"):
        storage.memory.numpy()


@pytest.mark.parametrize("waits", [False, True])
def test_streams_run_in_any_order_that_events_allow(waits):
    results, side = set(), api.cuda.Stream()
    for value in range(20):
        x = Tensor([float(value)])
        tilegrad.synchronize()
        y = x * 2
        if waits:
            side.wait_stream(api.cuda.current_stream())
        with api.cuda.stream(side):
            results.add((y + 1).item() == 2 * value + 1)
        tilegrad.synchronize()
    assert results == ({True} if waits else {True, False})


def test_an_event_orders_only_what_came_before_it():
    done, event, side = [], api.cuda.Event(), api.cuda.Stream()
    side._queue.add(lambda: done.append("before"))
    event.record(side)
    side._queue.add(lambda: done.append("after"))
    event.synchronize()
    assert done == ["before"]


def test_a_pinned_buffer_is_read_late(device):
    host = api.empty(4, dtype=torch.uint8, device="cpu", pin_memory=True)
    storage, out = device.allocate(4), np.zeros(4, np.uint8)
    host.numpy()[:] = 1
    storage.memory.copy_(host, non_blocking=True)
    host.numpy()[:] = 2
    device.read(storage, 0, out)
    assert out.tolist() == [2] * 4


def test_each_upload_keeps_its_own_values_with_no_waiting():
    data, results = np.zeros(2, np.float32), []
    for value in range(2 * streams._DEEPEST_QUEUE):
        data[:] = value
        results.append(Tensor(data) * 3)
    assert [y.numpy()[0] for y in results] == [3 * value for value in range(len(results))]


def test_a_launch_goes_to_its_tensors_gpu(device):
    other = get_device("sim:sm_90:1")
    y = Tensor([1.0, 2.0], device=other) * 3
    assert (y.device, y.tolist(), api.cuda.current_device()) == (other, [3, 6], device.index)
    assert y.to(device).tolist() == [3, 6]
    with pytest.raises(ValueError, match="different devices, sim:sm_90:1 and sim:sm_90"):
        y + Tensor([1.0, 2.0])


def test_the_driver_refuses_another_gpus_memory():
    x = Tensor([1.0, 2.0])
    x._storage.address = Tensor([1.0, 2.0], device="sim:sm_90:1")._storage.address
    with pytest.raises(RuntimeError, match="illegal address"):
        x * 3


def test_a_new_thread_can_launch():
    x, results = Tensor([1.0, 2.0], device="sim:sm_90:1"), []
    thread = threading.Thread(target=lambda: results.append((x * 3).tolist()))
    thread.start()
    thread.join()
    assert results == [[3, 6]]


@triton.jit
def wide_product(a, b, out):
    i, k = tl.arange(0, 32), tl.arange(0, 1024)
    left, right = tl.load(a + i[:, None] * 1024 + k), tl.load(b + k[:, None] * 32 + i)
    tl.store(out + i[:, None] * 32 + i, tl.dot(left, right))


def test_a_tile_that_fits_one_chip_is_too_large_for_another():
    a = Tensor(np.ones((32, 1024)), "float16")
    assert (launch(wide_product, 1, a, a, Out((32, 32)), num_warps=8)[0].numpy() == 1024).all()
    a = a.to("sim:sm_89")
    with pytest.raises(OutOfResources, match=r"shared memory.*101376"):
        launch(wide_product, 1, a, a, Out((32, 32)), num_warps=8)


def test_on_a_real_gpu_autotune_times_the_configs(device, monkeypatch):
    tuned = triton.autotune([triton.Config({"BLOCK": n}) for n in (16, 64)], key=["n"])(
        tutorials.add
    )
    times = iter([2.0] * 9 + [1.0] * 9)
    monkeypatch.setattr(device, "is_real_gpu", True)
    monkeypatch.setattr(device, "seconds_between", lambda start, end: next(times))
    x = Tensor(np.arange(210.0))
    for _ in range(2):
        (y,) = launch(tuned, lambda meta: triton.cdiv(210, meta["BLOCK"]), x, x, Out(210), 210)
        assert (tuned.best_config.kwargs, y.numpy()[-1]) == ({"BLOCK": 64}, 418)


def stand_ins():
    for name, stand_in in vars(api.cuda).items():
        real = getattr(torch.cuda, name)
        yield name, stand_in, real.__new__ if inspect.isclass(stand_in) else real
        if inspect.isclass(stand_in):
            for method in (x for x in vars(stand_in) if not x.startswith("_")):
                yield f"{name}.{method}", getattr(stand_in, method), getattr(real, method)


def test_every_call_that_a_stand_in_takes_binds_to_torchs():
    for name, stand_in, real in stand_ins():
        if isinstance(stand_in, property):
            continue
        ours, theirs = inspect.signature(stand_in), inspect.signature(real)
        first = [None] * inspect.isclass(stand_in)
        needed = [x for x, p in ours.parameters.items() if p.default is p.empty]
        theirs.bind(*first, *needed)
        bound = theirs.bind(*first, *ours.parameters)
        assert list(bound.arguments)[len(first) :] == list(ours.parameters), name


def test_all_that_the_cuda_device_asks_of_torch_is_there():
    tree = ast.parse(inspect.getsource(cuda))
    paths = {ast.unparse(x) for x in ast.walk(tree) if isinstance(x, ast.Attribute)}
    used = [path.split(".")[2:] for path in paths if path.startswith("self.api.")]
    folder = Path(torch.__file__).parent
    stubs = (folder / "_C" / "__init__.pyi").read_text()
    assert len(used) > 8
    for path in used:
        if path[0] == "_C" and len(path) == 2:  # a build with no CUDA has only their stubs
            assert f"def {path[1]}(" in stubs
        elif "(" not in "".join(path):
            assert callable(found := reduce(getattr, path, torch)) or inspect.ismodule(found)
    for field in vars(api.cuda.get_device_properties()):
        assert f"    {field}: " in stubs or field in (folder / "cuda" / "_utils.py").read_text()


def test_the_environment_selects_it():
    code = (
        "import tilegrad as t; x = t.Tensor([2.0]); y = t.Tensor([2.0], device='gpu1');"
        "print(t.get_device_count('gpu'), x.device, x.device == 'cuda:0', y.device, (y * y).item())"
    )
    done = run_python("-c", code, TILEGRAD_DEVICE="sim:sm_120")
    assert done.stdout.split() == ["2", "sim:sm_120", "True", "sim:sm_120:1", "4.0"], done.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [("sim:sm_70", "the chips are sm_80"), ("sim:sm_90:2", "2 are simulated"), ("tpu", "unknown")],
)
def test_an_absent_device_is_named(name, message, monkeypatch):
    monkeypatch.setenv("TILEGRAD_DEVICE", name)
    with pytest.raises(ValueError, match=f"TILEGRAD_DEVICE: .*{message}"):
        get_device("xpux")


def test_memory_that_a_cycle_held_has_one_owner_afterwards():
    cycle = [Tensor(np.zeros(77))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    tensors = [Tensor(np.zeros(77)) for _ in range(50)]
    assert len({x._storage.address for x in tensors}) == 50
