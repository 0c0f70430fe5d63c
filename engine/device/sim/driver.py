"""The stand-in driver. A launch is queued, and later runs the CPU build of the same TTIR."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ....kernels.target import Target
from .. import compiler
from ..cpu import build, native, ttir
from .memory import host_address
from .streams import Queue

_NAME = "libcuda.so.1"
_CELLS: dict[str, Any] = {"f32": ctypes.c_float, "f64": ctypes.c_double, "i1": ctypes.c_int8}
_CELLS |= {f"i{bits}": getattr(ctypes, f"c_int{bits}") for bits in (8, 16, 32, 64)}

chips: list[Target] = []  # by the device's number
default_queues: list[Queue] = []
functions: dict[int, Function] = {}

# Turns a launch that has arrived into the work that runs it.
Executor = Callable[["Function", Sequence[int], list[int]], Callable[[], None]]


class Function:
    """A kernel that Triton has loaded."""

    def __init__(self, binary: compiler.Binary) -> None:
        self.binary = binary

    @cached_property
    def ttir(self) -> str:
        return self.binary.ttir()

    @cached_property
    def types(self) -> list[str]:
        return [x.element for x in ttir.parse(self.ttir).regions[0][0].arguments]

    @cached_property
    def code(self) -> int:
        return native.kernel_address(self.binary.name, self.binary.key, lambda: self.ttir)

    def read_parameters(self, parameters: Any, device: int) -> list[int]:
        """What the launcher passed, as the CPU build takes it."""
        return [
            host_address(ctypes.c_uint64.from_address(parameters[i]).value, device)
            if kind.startswith("*")
            else native.parameter_bits(_CELLS[kind].from_address(parameters[i]).value)
            for i, kind in enumerate(self.types)
        ]


def _unchecked(function: Function, grid: Sequence[int], cells: list[int]) -> Callable[[], None]:
    code, launch = ctypes.c_void_p(function.code), native.runtime().tg_launch
    arrays = (ctypes.c_int64 * len(cells))(*cells), (ctypes.c_int32 * 3)(*grid)
    return lambda: launch(code, *arrays)


class _Thread(threading.local):
    executor: Executor | None = None  # checked mode puts its own here
    error: BaseException | None = None  # why the last launch failed


thread = _Thread()


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_size_t),
    )


def _enqueue(launch: _Launch, handle: int, parameters: Any, device: int) -> None:
    function = functions[handle]
    queue = Queue.by_handle[launch.stream] if launch.stream else default_queues[device]
    if handle & 0xFF != device or queue.device != device:
        raise RuntimeError("the kernel or the stream is not of the current GPU")
    x, y, z = launch.grid
    if x >= 2**31 or max(y, z) > 65_535 or launch.shared_bytes > chips[device].shared_bytes:
        raise RuntimeError("the grid or the shared memory is too large")
    grid = x // function.binary.metadata.get("num_ctas", 1), y, z
    cells = function.read_parameters(parameters, device)
    queue.add((thread.executor or _unchecked)(function, grid, cells))


_LAUNCH, _PARAMETERS = ctypes.POINTER(_Launch), ctypes.POINTER(ctypes.c_void_p)


@ctypes.CFUNCTYPE(ctypes.c_int, _LAUNCH, ctypes.c_ssize_t, _PARAMETERS, ctypes.c_int)
def _on_launch(launch: Any, handle: int, parameters: Any, device: int) -> int:
    try:
        _enqueue(launch.contents, handle, parameters, device)
    except BaseException as error:  # nothing can be raised through C
        thread.error = error
        message = (ctypes.c_char * 1024).in_dll(stand_in(), "sim_error")
        message.value = f"simulated GPU: {error}".encode()[:1000]
        return 1
    return 0


def _folder_with_library() -> Path:
    source = Path(__file__).with_name("libcuda.c").read_text()
    built = build.build("libcuda", source, (f"-Wl,-soname,{_NAME}",))
    folder = built.with_suffix("")
    folder.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / _NAME).symlink_to(Path("..", built.name))
    return folder


@cache
def stand_in() -> ctypes.CDLL:
    """Loads the stand-in under the real driver's name, and points Triton at it."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(_NAME, os.RTLD_NOLOAD)
        raise ValueError(
            "a GPU cannot be simulated in a process that has loaded NVIDIA's driver: set "
            "TILEGRAD_DEVICE, and call tilegrad.get_default_device() before importing torch"
        )
    folder = _folder_with_library()
    loaded = build.load(folder / _NAME, ctypes.RTLD_GLOBAL)
    callback = ctypes.cast(_on_launch, ctypes.c_void_p)
    ctypes.c_void_p.in_dll(loaded, "sim_launch").value = callback.value
    compiler.use_driver(
        folder,
        build.cache_folder() / "simulated",
        lambda handle, binary: functions.__setitem__(handle, Function(binary)),
    )
    return loaded


def is_executing() -> bool:
    return bool(ctypes.c_void_p.in_dll(stand_in(), "sim_launch"))


def stop_executing() -> None:
    """From now on a launch does nothing, which leaves the host's cost to be measured."""
    ctypes.c_void_p.in_dll(stand_in(), "sim_launch").value = None


def add_device(chip: Target) -> int:
    """Plugs in one more GPU, and returns its number."""
    attributes = (ctypes.c_int * 256 * 64).in_dll(stand_in(), "sim_attributes")[len(chips)]
    # By CUDA's numbers: warp size, multiprocessors, capability, and shared memory.
    known = {10: 32, 16: chip.multiprocessors, 75: chip.arch // 10, 76: chip.arch % 10}
    for number, value in (known | dict.fromkeys((81, 97), chip.shared_bytes)).items():
        attributes[number] = value
    default_queues.append(Queue(len(chips), default=True))
    chips.append(chip)
    return len(chips) - 1
