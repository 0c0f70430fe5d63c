"""What `torch.cuda` and `torch.accelerator` answer while the CPU stands in for a GPU."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import torch

from ..engine.device.cpu.elementwise import LoweringError
from ..kernels.target import Target

GPU = torch.device("cuda", 0)


def is_insider(frame: FrameType) -> bool:
    """Whether this code is told the truth. Were it not, it would go on to call CUDA itself."""
    module = f"{frame.f_globals.get('__name__')}."
    return module.startswith(("torch.", "tilegrad.", "triton.backends."))


def _nothing(*args: Any, **kwargs: Any) -> None:
    """Every launch has ended by the time it returns, so there is nothing to wait for."""


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


class Event:
    __init__ = synchronize = wait = _nothing
    query = _always(True)

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return (end.time - self.time) * 1e3


class Stream(nullcontext[None]):
    cuda_stream, device, enter_result = 0, GPU, None
    __init__ = synchronize = wait_stream = wait_event = _nothing
    query = _always(True)

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record()
        return event


def _no_graphs(*args: Any, **kwargs: Any) -> None:
    raise LoweringError("the CPU cannot capture torch's ops in a CUDA graph")


def answers(chip: Target) -> dict[str, Any]:
    """By name, for one GPU of this chip."""
    major, minor = divmod(chip.arch, 10)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    properties = SimpleNamespace(
        name=f"NVIDIA sm_{chip.arch} stand-in (the CPU, by tilegrad)",
        major=major,
        minor=minor,
        total_memory=memory,
        multi_processor_count=chip.multiprocessors,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=chip.shared_bytes,
        shared_memory_per_multiprocessor=chip.shared_bytes + 1024,
        regs_per_multiprocessor=65_536,
        max_threads_per_multi_processor=1536 if chip.arch in (86, 89, 120) else 2048,
        warp_size=32,
    )
    idle = ("init", "synchronize", "set_device", "set_device_index", "set_stream", "empty_cache")
    counters = "memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"
    return {
        **dict.fromkeys((*idle, "reset_peak_memory_stats"), _nothing),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), _always(True)),
        **dict.fromkeys(("current_device", "current_device_index", *counters), _always(0)),
        **dict.fromkeys(("current_stream", "default_stream"), _always(Stream())),
        **dict.fromkeys(("device", "device_of", "device_index", "stream"), _always(nullcontext())),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), torch.manual_seed),
        **dict.fromkeys(("CUDAGraph", "graph"), _no_graphs),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "device_count": _always(1),
        "current_accelerator": _always(torch.device("cuda")),
        "is_current_stream_capturing": _always(False),
        "get_device_name": _always(properties.name),
        "get_device_capability": _always((major, minor)),
        "get_device_properties": _always(properties),
        "mem_get_info": _always((memory, memory)),
        "Event": Event,
        "Stream": Stream,
    }


@contextmanager
def answering(module: ModuleType, stand_ins: dict[str, Any]) -> Iterator[None]:
    """Shows a module with these attributes to all but insiders. A test may still patch them."""
    real = {name: value for name, value in vars(module).items() if name in stand_ins}

    class Answering(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            hidden = name in real and value is real[name] and not is_insider(sys._getframe(1))
            return stand_ins[name] if hidden else value

        def __setattr__(self, name: str, value: Any) -> None:
            restores = name in real and value is stand_ins[name]
            super().__setattr__(name, real[name] if restores else value)

    before, module.__class__ = type(module), Answering
    try:
        yield
    finally:
        module.__class__ = before
