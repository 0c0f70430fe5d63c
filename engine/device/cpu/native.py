"""The native side of the CPU device: its runtime library and its compiled kernels."""

import ctypes
import mmap
import os
import struct
import threading
from collections.abc import Callable
from typing import Any

from ..base import KernelFault
from . import build
from .elementwise import LoweringError
from .faults import program_name, quoted
from .lower import Lowering

_RUNTIME_FILES: tuple[str, ...] = ("stop.c", "pool.c", "turns.c", "ahead.c", "rows.c")
_RUNTIME_FILES += ("dot.c", "exp.c", "loose.c", "races.c", "check.c")

_lock = threading.RLock()
_runtime: ctypes.CDLL | None = None
_kernels: dict[str, int] = {}


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()  # the thread that held it is not in the child


os.register_at_fork(after_in_child=_renew_lock)


def thread_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() and int(asked) else len(os.sched_getaffinity(0))


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    """A tile's rows often lie a page apart. The system is free to refuse."""
    start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(start, ctypes.c_size_t(nbytes), mmap.MADV_HUGEPAGE)


class _Stop(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("stopped", "looping")),
        ("program", ctypes.c_int64),
        ("grid", ctypes.c_int32 * 3),
        *((name, ctypes.c_char_p) for name in ("kernel", "source", "what")),
    )


def _raise_if_stopped(stopped: int, *_: Any) -> None:
    if not stopped:
        return
    stop = _Stop.from_buffer_copy(runtime().tg_stop_state().contents)
    ctypes.PYFUNCTYPE(None)(("tg_resume", runtime()))()  # raises what a signal's handler raised
    if stop.what:
        subject = f"{stop.kernel.decode()}: {program_name(stop.program, stop.grid[:])}"
        raise KernelFault(f"{subject} {stop.what.decode()}{quoted(stop.source)}")


def runtime() -> ctypes.CDLL:
    """The thread pool, the dot and the checks. Kernels find them, and libm, as global symbols."""
    global _runtime
    with _lock:
        if _runtime is None:
            source = "".join(f'#include "{name}"\n' for name in _RUNTIME_FILES)
            flags = ("-O3", "-ffp-contract=fast", "-pthread", "-Wl,--no-as-needed", "-lm")
            library = build.load(build.build("runtime", source, flags), ctypes.RTLD_GLOBAL)
            library.tg_start(thread_count())
            library.tg_stop_state.restype = ctypes.POINTER(_Stop)
            for launcher in (library.tg_run, library.tg_launch, library.tg_check):
                launcher.errcheck = _raise_if_stopped  # type: ignore[assignment]
            _runtime = library
        return _runtime


def kernel_address(
    name: str, key: str, ttir: Callable[[], str], lowering: type[Lowering] = Lowering
) -> int:
    """Where a kernel's C function is, built or loaded if need be."""
    key = f"{lowering.__name__} {key}"
    if key not in _kernels:
        runtime()
        try:
            source = build.kept_source(name, key, lambda: lowering().source(ttir()))
        except LoweringError as error:
            raise LoweringError(f"{name}: {error}") from None
        library = build.load(build.build(name, source, lowering.flags))
        _kernels[key] = ctypes.cast(library.kernel, ctypes.c_void_p).value or 0
    return _kernels[key]


def parameter_bits(value: float) -> int:
    """A number as the eight bytes that a lowered kernel takes."""
    return (
        int(struct.unpack("q", struct.pack("d", value))[0]) if isinstance(value, float) else value
    )
