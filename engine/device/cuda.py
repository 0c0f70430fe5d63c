"""The CUDA device: torch's memory and streams, and direct launches of compiled kernels."""

from __future__ import annotations

import gc
import subprocess
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...kernels.plan import Buffer, Launch, Plan
from ...kernels.target import Target
from .base import Device, Run, Storage
from .compiler import Launcher, Specialization, in_parallel
from .cpu.build import BuildError
from .report import KernelReport, report

# An upload up to this size goes through pinned memory, and so does not wait for the GPU.
_PINNED_BYTES = 64 << 20

_capturing = threading.RLock()


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a capture, which fails if the garbage collector frees another graph meanwhile."""
    with _capturing:
        was_on = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_on:
                gc.enable()


@contextmanager
def building_the_launcher() -> Iterator[None]:
    """Triton's launcher is a C extension, which it builds on first use."""
    try:
        yield
    except subprocess.CalledProcessError as error:
        if Path(sysconfig.get_path("include"), "Python.h").exists():
            raise
        raise BuildError(
            "Triton needs Python's headers to build its launcher, and Python.h was not found. "
            "Install them: on Debian and Ubuntu the package is python3-dev"
        ) from error


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


class NoGpuError(RuntimeError, ValueError):
    """A GPU cannot be used. Like any wrong device, that is one line on the command line."""

    def __init__(self, why: str) -> None:
        super().__init__(f"{why.rstrip('.')}. Set TILEGRAD_DEVICE=cpu to use the CPU")


class CudaDevice(Device):
    """One GPU. All work goes to the stream that is torch's current one for it.

    `api` is torch, or a stand-in for the few calls that are made of it here.
    """

    is_real_gpu = True
    _largest_spare = 1 << 22  # torch's own cache is quick enough for what is larger

    def __init__(self, index: int, api: Any = torch) -> None:
        try:
            chip = api.cuda.get_device_properties(index)
        except RuntimeError as error:  # torch also counts the GPUs whose driver is too old for it
            raise NoGpuError(f"gpu{index} is there, but torch cannot start it: {error}") from error
        arch = 10 * chip.major + chip.minor
        if arch < 80:
            raise NoGpuError(
                f"gpu{index} ({chip.name}) is sm_{arch}, and Triton needs sm_80 or later"
            )
        target = Target(arch, chip.multi_processor_count, chip.shared_memory_per_block_optin)
        super().__init__((f"gpu{index}", f"cuda:{index}"), target)
        self.index, self.api, self._chip_name = index, api, chip.name
        self._current_stream = api._C._cuda_getCurrentRawStream
        self._side_stream = partial(self._current_stream, index)
        self.capture = self._capture
        self._place = torch.device("cuda", index)
        self._kernels: dict[str, Launcher] = {}
        self._capture_stream: Any = None
        self._held: deque[tuple[Any, Any]] = deque()
        self.card = f"{chip.name}, sm_{arch}, {target.multiprocessors} SMs"

    def describe(self) -> str:
        return f"{self.name} ({self._chip_name}, sm_{self.target.arch})"

    def _obtain(self, nbytes: int) -> Any:
        with torch.inference_mode(False):  # or the block would refuse a write outside that mode
            return self.api.empty(nbytes, dtype=torch.uint8, device=self._place)

    def hold(self, thing: Any) -> None:
        self._release()
        event = self.api.cuda.Event()
        event.record(self.api.cuda.current_stream(self.index))
        self._held.append((event, thing))

    def _release(self) -> None:
        for _ in range(len(self._held)):
            with suppress(IndexError):  # another thread has taken it
                if not (item := self._held.popleft())[0].query():
                    self._held.append(item)

    def write(self, storage: Storage, data: np.ndarray) -> None:
        # torch reuses a pinned block only once the copies that read it have ended.
        pinned = data.nbytes <= _PINNED_BYTES
        staging = self.api.empty(data.nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        staging.numpy()[:] = _as_bytes(data)
        storage.memory.copy_(staging, non_blocking=pinned)

    def read(self, storage: Storage, offset: int, out: np.ndarray) -> None:
        self.api.from_numpy(_as_bytes(out)).copy_(storage.memory[offset : offset + out.nbytes])
        self._release()

    def copy(self, source: Storage, start: int, target: Storage, place: int, nbytes: int) -> None:
        # A slice costs as much of the host's time as a launch.
        into = target.memory if nbytes == target.nbytes else target.memory[place : place + nbytes]
        part = source.memory if nbytes == source.nbytes else source.memory[start : start + nbytes]
        into.copy_(part)

    def _capture(self, launch_all: Callable[[], None]) -> Callable[[], None]:
        """`torch.cuda.graph` would also synchronise, and empty the allocator's cache."""
        graph = self.api.cuda.CUDAGraph()
        # torch hands out the streams of a pool in turn, and NCCL takes those of usual priority.
        self._capture_stream = self._capture_stream or self.api.cuda.Stream(self.index, -1)
        with collector_paused(), self.current(), self.api.cuda.stream(self._capture_stream):
            # Other threads, such as a loader's, may go on allocating and copying meanwhile.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch_all()
            finally:
                graph.capture_end()
        replay: Callable[[], None] = graph.replay
        return replay

    def synchronize(self) -> None:
        self.api.cuda.synchronize(self.index)
        self._release()

    def current(self) -> Any:
        return self.api.cuda.device(self.index)

    def mark_time(self) -> Any:
        event = self.api.cuda.Event(enable_timing=True)
        event.record(self.api.cuda.current_stream(self.index))
        return event

    def seconds_between(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def _kernel(self, kernel: Specialization) -> Launcher:
        if kernel.key not in self._kernels:
            with self.current(), building_the_launcher():
                self._kernels[kernel.key] = kernel.load(self.target.arch)
        return self._kernels[kernel.key]

    def compile(self, launch: Launch) -> KernelReport:
        return report(Specialization(launch).binary(self.target.arch))

    def load(self, plan: Plan, part: range) -> Run:
        """Prepares each launch so that its arguments are picked from one list in one call.

        The list holds the slots, the constants, and then addresses within slots.
        """
        slots = plan.slots
        constants: list[Any] = []
        inner: list[tuple[int, int]] = []

        def position(value: Any) -> int:
            if not isinstance(value, Buffer):
                constants.append(value)
                return len(slots) + len(constants) - 1
            if not value.offset:
                return value.slot
            inner.insert(0, (value.slot, value.offset))
            return -len(inner)

        launches = [(x, Specialization(x)) for x in plan.launches[part.start : part.stop]]
        new = {x.key: x for _, x in reversed(launches) if x.key not in self._kernels}
        in_parallel(lambda kernel: kernel.binary(self.target.arch), [*new.values()])
        steps = []
        for launch, kernel in launches:
            launcher = self._kernel(kernel)
            positions = [position(parameter.value) for parameter in kernel.parameters]
            steps.append((launcher, *launch.grid, _picker(positions)))

        index, cuda = self.index, self.api.cuda
        current_device, current_stream = self.api._C._cuda_getDevice, self._current_stream

        def run(values: list[Any]) -> None:
            if current_device() != index:  # Triton's launcher does not switch devices
                with cuda.device(index):
                    return run(values)
            stream, arguments = current_stream(index), values + constants
            for slot, offset in inner:
                arguments.append(values[slot] + offset)
            for (call, handles, packed), x, y, z, pick in steps:
                if packed:
                    call(x, y, z, stream, *handles, pick(arguments))
                else:
                    call(x, y, z, stream, *handles, *pick(arguments))

        return run


def _picker(positions: list[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda items: tuple(items[i] for i in positions)
