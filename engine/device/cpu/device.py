"""The CPU device."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import struct
import time
from collections.abc import Callable
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ....kernels.plan import Buffer, Launch, Plan
from ....kernels.target import Target
from ..base import Device, Run, Storage, open_scopes
from ..compiler import Specialization, in_parallel
from . import native
from .checks import Watch, checked_code

_LEAST_IN_HUGE_PAGES = 4 << 20  # as in NumPy


class CpuDevice(Device):
    """Runs each launch at once, on all cores."""

    def __init__(self, target: Target | None = None) -> None:
        # Plans follow the machine's cores, not the threads in use, which then cannot change a sum.
        super().__init__(("cpu0", "cpu"), target or Target(0, os.cpu_count() or 1, 0))

    def describe(self) -> str:
        return f"{self.name} (the CPU, {native.thread_count()} threads)"

    @cached_property
    def card(self) -> str:  # type: ignore[override]
        found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return f"{found[1] if found else platform.machine()}, {native.thread_count()} threads"

    def _obtain(self, nbytes: int) -> Any:
        try:
            memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        except RuntimeError:
            raise MemoryError(f"{self.name} cannot allocate {nbytes:,} bytes") from None
        if nbytes >= _LEAST_IN_HUGE_PAGES:
            native.ask_for_huge_pages(memory.data_ptr(), nbytes)
        return memory

    def write(self, storage: Storage, data: np.ndarray) -> None:
        ctypes.memmove(storage.address, data.ctypes.data, data.nbytes)

    def read(self, storage: Storage, offset: int, out: np.ndarray) -> None:
        ctypes.memmove(out.ctypes.data, storage.address + offset, out.nbytes)

    def copy(self, source: Storage, start: int, target: Storage, place: int, nbytes: int) -> None:
        ctypes.memmove(target.address + place, source.address + start, nbytes)

    def synchronize(self) -> None:
        """Every launch has ended by the time it returns."""

    def mark_time(self) -> Any:
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        return float(end - start)

    def compile(self, launch: Launch) -> None:
        _address(Specialization(launch))

    def load(self, plan: Plan, part: range) -> Run:
        """Compiles for the present mode now, and for the other if it is ever needed."""
        launches = [(x, Specialization(x)) for x in plan.launches[part.start : part.stop]]
        watched = cache(lambda: _load_checked(plan, part, launches))
        if not open_scopes:
            return _load_plain(plan, launches, watched)
        watched()
        plain = cache(lambda: _load_plain(plan, launches, watched))
        return lambda values: (watched() if open_scopes else plain())(values)


_built: set[str] = set()


def _address(kernel: Specialization) -> int:
    address = native.kernel_address(kernel.name, kernel.key, kernel.ttir)
    _built.add(kernel.key)
    return address


def _operands(kernel: Specialization) -> list[tuple[int, int]]:
    """For each parameter a slot, or -1 for none, and a number to add to what the slot holds."""
    values = [parameter.value for parameter in kernel.parameters]
    return [
        (x.slot, x.offset) if isinstance(x, Buffer) else (-1, native.parameter_bits(x))
        for x in values
    ]


def _slot_format(plan: Plan) -> struct.Struct:
    floats = [x is not None and x.by_value and x.dtype.kind == "f" for x in plan.slots]
    return struct.Struct("".join("d" if is_float else "q" for is_float in floats))


def _load_plain(
    plan: Plan, launches: list[tuple[Launch, Specialization]], watched: Callable[[], Run]
) -> Run:
    """Encodes the launches for `tg_run`, so that all of them take one native call."""
    in_parallel(_address, [*{x.key: x for _, x in launches if x.key not in _built}.values()])
    code: list[int] = []
    for launch, kernel in launches:
        code += [_address(kernel), *launch.grid]
        code += [0, len(kernel.parameters), *chain.from_iterable(_operands(kernel))]
    program, pack = (ctypes.c_int64 * (len(code) + 1))(*code), _slot_format(plan).pack
    run: Callable[[Any, bytes], None] = native.runtime().tg_run
    return lambda values: watched()(values) if open_scopes else run(program, pack(*values))


def _load_checked(plan: Plan, part: range, launches: list[tuple[Launch, Specialization]]) -> Run:
    codes = [checked_code(kernel, kernel.key, kernel.ttir) for _, kernel in launches]
    pack = _slot_format(plan).pack

    def run(values: list[Any]) -> None:
        watch, slots = Watch.of(plan, part), [*memoryview(pack(*values)).cast("q"), 0]
        for (launch, kernel), code in zip(launches, codes, strict=True):
            watch.run(launch, kernel, code, [slots[i] + extra for i, extra in _operands(kernel)])
        if part.stop == len(plan.launches):
            watch.finish()

    return run
