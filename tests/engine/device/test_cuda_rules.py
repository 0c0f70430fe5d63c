"""What torch and CUDA demand beyond the order of streams. The simulated GPU demands it too."""

import gc
import os
import subprocess
import sysconfig
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tilegrad import Tensor
from tilegrad.engine.device import foreign, get_device
from tilegrad.engine.device.cpu.build import BuildError
from tilegrad.engine.device.cuda import CudaDevice
from tilegrad.engine.device.sim import api
from tilegrad.engine.distributed.transport import Transport

from ...devices import ROOT, default_device, run_python, simulated


@pytest.fixture(autouse=True)
def device():
    with default_device(simulated("sim:sm_90")) as device, api.cuda.device(device.index):
        yield device
        device.synchronize()


class Foreign:
    """Another library's array on the GPU. That library reuses its memory as soon as it is gone."""

    dtype, shape = torch.float32, (4,)

    def __init__(self, device):
        self._storage = device.upload(np.arange(4, dtype=np.float32))
        device.synchronize()
        weakref.finalize(self, self._storage.memory._data.fill, 0)

    def stride(self):
        return (1,)

    def as_strided(self, *layout):
        return SimpleNamespace(view=lambda dtype: self._storage.memory)


def test_a_foreign_array_is_held_until_it_has_been_copied(device):
    source = weakref.ref(array := Foreign(device))
    storage, _ = foreign.copy_in(array, device)
    del array
    device.read(storage, 0, copy := np.empty(4, np.float32))
    assert copy.tolist() == [0, 1, 2, 3]
    assert source() is None


def test_a_tensor_is_exported_with_its_own_gpu_current(monkeypatch):
    x, current = Tensor([1.0], device="sim:sm_90:1"), []
    capsule = SimpleNamespace(__dlpack__=lambda: current.append(api.cuda.current_device()))
    monkeypatch.setattr(foreign, "copy_out", lambda *args: capsule)
    x.__dlpack__()
    assert current == [x.device.index] != [api.cuda.current_device()]


def test_a_block_from_inference_mode_takes_uploads_later():
    with torch.inference_mode():
        address = Tensor(np.zeros(4321, np.float32))._storage.address
        block = api.empty(4, dtype=torch.uint8, device=api.cuda.current_device())
    x = Tensor(np.ones(4321, np.float32))
    assert (x._storage.address, x.numpy().sum()) == (address, 4321)
    with pytest.raises(RuntimeError, match="inference tensor"):
        block.copy_(api.from_numpy(np.zeros(4, np.uint8)))


def test_the_collector_frees_no_graph_during_a_capture(device):
    def make_garbage():
        cycle = [graphs.pop()]
        cycle.append(cycle)
        del cycle
        return [[] for _ in range(100_000)]

    graphs = [device.capture(lambda: None) for _ in range(2)]
    device.capture(make_garbage)()
    assert gc.isenabled()
    gc.collect()
    with pytest.raises(RuntimeError, match="a graph was destroyed"):
        device.capture(graphs.clear)


def test_no_capture_is_on_a_stream_that_another_may_get(device):
    pool, captured = {api.cuda.Stream().cuda_stream for _ in range(100)}, set()
    for _ in range(40):
        device.capture(lambda: captured.add(api.cuda.current_stream().cuda_stream))
    assert (len(pool), len(captured), pool & captured) == (32, 1, set())


def test_work_for_one_gpu_opens_no_context_on_another(monkeypatch):
    gpu, ended = get_device("sim:sm_90:1"), SimpleNamespace(wait=lambda: None)
    transport = Transport(None, 0, "127.0.0.1", 10, gpu)
    transport.backend = lambda *args: SimpleNamespace(send=lambda *args: ended)
    send = transport.prepare_send(1, gpu.upload(np.ones(4, np.float32)))
    monkeypatch.setattr(api, "contexts", set())
    for work in (send, lambda: gpu.capture(lambda: None)):
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert api.contexts == {gpu.index}


def test_a_driver_too_old_for_torch_names_the_way_out():
    def refuse(index):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    with pytest.raises(RuntimeError, match=r"too old.*Set TILEGRAD_DEVICE=cpu"):
        CudaDevice(0, SimpleNamespace(cuda=SimpleNamespace(get_device_properties=refuse)))


def test_missing_python_headers_are_named(device, monkeypatch, tmp_path):
    def fail(*args):
        raise subprocess.CalledProcessError(1, ["gcc"])

    with pytest.raises(subprocess.CalledProcessError):
        device._kernel(SimpleNamespace(key="new", load=fail))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path)
    with pytest.raises(BuildError, match="python3-dev"):
        device._kernel(SimpleNamespace(key="new", load=fail))


@pytest.mark.parametrize("asked", ["", "sim:sm_90"])
def test_the_tests_run_where_nvidias_driver_is_installed(asked, tmp_path):
    command = "cc", "-shared", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"
    subprocess.run(command, input=b"int cuInit() { return 100; }", cwd=tmp_path, check=True)
    # A build of torch with no CUDA would not load it.
    (tmp_path / "like_torch.py").write_text(
        "import ctypes, sys\n"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'torch._C'"
        " and ctypes.CDLL('libcuda.so.1'))"
    )
    test = ROOT / "tests/engine/device/test_simulated.py::test_work_runs_only_when_it_is_waited_for"
    done = run_python(
        *("-m", "pytest", "-q", "-p", "like_torch", "-p", "no:cacheprovider", test),
        *("-o", f"pythonpath={tmp_path} {ROOT}"),
        LD_LIBRARY_PATH=os.pathsep.join([str(tmp_path), os.environ.get("LD_LIBRARY_PATH", "")]),
        TILEGRAD_DEVICE=asked,
    )
    assert "1 passed" in done.stdout, done.stdout + done.stderr
