"""Stand-ins for the few names of torch that the CUDA device uses, laid out as torch has them."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from . import driver, streams
from .memory import ADDRESS_BITS, Block
from .streams import Capture, Queue, Task, drain_device, forbid_in_capture, run_until


class _Current(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, Stream] = {}
        self.handles = [0] * 64  # of the current stream, by device


_current = _Current()

contexts: set[int] = set()  # the devices on which one has been opened, at some 500 MB each

# torch has this many streams for each device and priority, and hands them out in turn.
_POOL = 32
_pools: dict[tuple[int, int], Iterator[Queue]] = {}


def _number(device: Any) -> int:
    number = getattr(device, "index", device)
    return _current.device if number is None else int(number)


def current_device() -> int:
    return _current.device


def set_device(device: Any) -> None:
    contexts.add(_number(device))
    _select(device)


def _select(device: Any) -> None:
    _current.device = _number(device)
    driver.stand_in().cuCtxSetCurrent(ctypes.c_ssize_t(_current.device + 1))


@contextmanager
def device(device: Any) -> Iterator[None]:
    before = _current.device
    set_device(device)
    try:
        yield
    finally:
        _select(before)


def get_device_properties(device: Any = None) -> Any:
    chip = driver.chips[_number(device)]
    return SimpleNamespace(
        name="simulated GPU",
        major=chip.arch // 10,
        minor=chip.arch % 10,
        multi_processor_count=chip.multiprocessors,
        shared_memory_per_block_optin=chip.shared_bytes,
    )


def get_device_capability(device: Any = None) -> tuple[int, int]:
    return divmod(driver.chips[_number(device)].arch, 10)


def synchronize(device: Any = None) -> None:
    drain_device(_number(device))


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        if (key := (_number(device), priority)) not in _pools:
            _pools[key] = itertools.cycle([Queue(key[0]) for _ in range(_POOL)])
        self._queue = next(_pools[key])

    @property
    def cuda_stream(self) -> int:
        return self._queue.handle

    def wait_event(self, event: Event) -> None:
        self._queue.add(after=event._task)

    def wait_stream(self, stream: Stream) -> None:
        self._queue.add(after=stream._queue.add())

    def synchronize(self) -> None:
        self._queue.drain()


def current_stream(device: Any = None) -> Stream:
    number = _number(device)
    if number not in _current.streams:
        _current.streams[number] = default = object.__new__(Stream)
        default._queue = driver.default_queues[number]
    return _current.streams[number]


def _raw_stream(device: int) -> int:
    return _current.handles[device]


@contextmanager
def stream(stream: Stream) -> Iterator[None]:
    number = stream._queue.device
    before, _current.streams[number] = current_stream(number), stream
    _current.handles[number] = stream._queue.handle
    try:
        with device(number):
            yield
    finally:
        _current.streams[number], _current.handles[number] = before, before._queue.handle
        set_device(None)  # torch goes back to a stream of the device that was current


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self._timed = enable_timing
        self._task: Task | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._task = (stream or current_stream())._queue.add()

    def query(self) -> bool:
        return self._task is None or self._task.ended is not None

    def synchronize(self) -> None:
        if self._task:
            run_until(self._task)

    def elapsed_time(self, end_event: Event) -> float:
        """The host's milliseconds, which say nothing of a GPU's."""
        start, end = (x._timed and x._task and x._task.ended for x in (self, end_event))
        if not start or not end:
            raise RuntimeError("both events must have timing enabled, and must have completed")
        return (end - start) * 1000


class CUDAGraph:
    """What it captures has its addresses and numbers already, and so keeps them."""

    def __init__(self) -> None:
        self._work: list[Any] | None = None

    def __del__(self) -> None:
        if self._work is not None and streams.thread.capture:
            streams.thread.capture.error = "a graph was destroyed"

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        self._queue = queue = current_stream()._queue
        if not queue.handle or queue.capture:
            raise RuntimeError(
                "CUDA graphs must be captured on a non-default stream, one at a time"
            )
        streams.thread.capture = Capture()
        streams.thread.capture.add(queue, Task())

    def capture_end(self) -> None:
        capture, streams.thread.capture = streams.thread.capture, None
        assert capture
        for queue in capture.streams:
            queue.capture = None
        if capture.error:
            raise RuntimeError(f"the capture was invalidated: {capture.error}")
        if capture.streams[self._queue] != set(capture.work):
            raise RuntimeError("capturing stream has unjoined work")
        self._work = [task.work for task in capture.work]

    def replay(self) -> None:
        if self._work is None:
            raise RuntimeError("called CUDAGraph::replay without a preceding successful capture")
        for work in self._work:
            current_stream(self._queue.device)._queue.add(work)


class Tensor:
    """Bytes on the host, or in a block of a device."""

    def __init__(self, data: np.ndarray, block: Block | None = None, pinned: bool = False) -> None:
        self._data, self._block, self._pinned = data, block, pinned
        self._is_inference = torch.is_inference_mode_enabled()

    def data_ptr(self) -> int:
        tag = self._block.queue.device + 1 if self._block else 0
        return int(self._data.ctypes.data | tag << ADDRESS_BITS) if self._data.size else 0

    def numpy(self) -> np.ndarray:
        if self._block:
            raise TypeError("can't convert a cuda tensor to numpy: the host cannot read it")
        return self._data

    def __getitem__(self, indices: slice) -> Tensor:
        view = Tensor(self._data[indices], self._block, self._pinned)
        view._is_inference = self._is_inference
        return view

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """Goes on the current stream. Pinned memory is read or written only when its turn comes."""
        if self._is_inference and not torch.is_inference_mode_enabled():
            raise RuntimeError("inplace update to inference tensor outside InferenceMode")
        target, source = self._data, other._data
        blocks = [x._block for x in (self, other) if x._block]
        if target.shape != source.shape or len({x.queue.device for x in blocks}) != 1:
            raise RuntimeError("the simulated copy needs equal sizes, and one GPU")
        queue = current_stream(blocks[0].queue.device)._queue
        queue.add(lambda: np.copyto(target, source))
        if len(blocks) == 1 and not (non_blocking and (self._pinned or other._pinned)):
            queue.drain()
        return self


def empty(size: int, *, dtype: Any, device: Any, pin_memory: bool = False) -> Tensor:
    if str(device) == "cpu":
        if pin_memory:
            forbid_in_capture("pinned memory was allocated")
        return Tensor(np.empty(size, np.uint8), pinned=pin_memory)
    block = Block(current_stream(device)._queue, size)
    return Tensor(block.bytes[:size], block)


def from_numpy(ndarray: np.ndarray) -> Tensor:
    return Tensor(ndarray)


_OF_DEVICES = current_device, set_device, device, get_device_properties, get_device_capability
_OF_STREAMS = synchronize, Stream, current_stream, stream, Event, CUDAGraph
cuda = SimpleNamespace(**{x.__name__: x for x in (*_OF_DEVICES, *_OF_STREAMS)})
_C = SimpleNamespace(_cuda_getDevice=current_device, _cuda_getCurrentRawStream=_raw_stream)
