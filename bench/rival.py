"""PyTorch, on the same device and at the same precision as tilegrad."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import tilegrad
from tilegrad.engine.device.cpu.native import thread_count
from tilegrad.engine.device.cuda import collector_paused

_OURS = tilegrad.get_default_device()
ON_GPU = _OURS.is_real_gpu
DEVICE = torch.device(_OURS.name.replace("gpu", "cuda:") if ON_GPU else "cpu")
PRECISIONS = ("float32", *["tf32"] * _OURS.target.is_gpu, "bfloat16")  # a CPU has no TF32

torch.set_num_threads(thread_count())
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False  # it is on by default, and float32 is what we compute


def tensor(array: np.ndarray, dtype: str | None = None) -> Any:
    x = torch.from_numpy(array).to(DEVICE, getattr(torch, dtype) if dtype else None)
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def captured(f: Callable[[], Any]) -> Callable[[], None]:
    """A replay of `f` as a CUDA graph, after the warm-up on a side stream that PyTorch asks for."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            f()
    torch.cuda.current_stream().wait_stream(side)
    with collector_paused(), torch.cuda.graph(graph, stream=side):
        f()
    return lambda: (f, graph.replay())[1]  # `f` holds the tensors that the graph reads


def peak_bytes(f: Callable[[], Any]) -> int:
    """The most that `f` holds at once, beyond what is held before it."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        f()
        return int(torch.cuda.max_memory_allocated() - before)
    with torch.profiler.profile(profile_memory=True) as profile:
        f()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda x: x.start_ns())
    return int(np.cumsum([0, *(x.nbytes() for x in events)]).max())
