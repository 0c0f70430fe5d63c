"""The CPU device."""

from __future__ import annotations

import ctypes
import os
import struct
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ....kernels.plan import Buffer, Plan
from ....kernels.target import Target
from ..base import Device, Run, Storage
from ..compiler import Specialization
from . import native

# Freed blocks are kept for reuse up to this many bytes: fresh pages cost a fault each.
_SPARE_BYTES = 1 << 30


class CpuDevice(Device):
    """Runs each launch at once, on all cores."""

    def __init__(self, target: Target | None = None) -> None:
        # Plans follow the machine's cores, not the threads in use, which then cannot change a sum.
        super().__init__(("cpu0", "cpu"), target or Target(0, os.cpu_count() or 1, 0))
        self._spare: dict[int, list[Any]] = {}
        self._spare_bytes = 0

    def describe(self) -> str:
        return f"{self.name} (the CPU, {native.thread_count()} threads)"

    def _obtain(self, nbytes: int) -> Any:
        try:
            memory = self._spare[nbytes].pop()
        except (KeyError, IndexError):
            try:
                return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            except RuntimeError:
                raise MemoryError(f"{self.name} cannot allocate {nbytes:,} bytes") from None
        self._spare_bytes -= nbytes
        return memory

    def release(self, memory: Any, nbytes: int) -> None:
        self.allocated -= nbytes
        if self._spare_bytes + nbytes > _SPARE_BYTES or len(self._spare) > 1024:
            self._spare, self._spare_bytes = {}, 0
        if nbytes <= _SPARE_BYTES:
            self._spare.setdefault(nbytes, []).append(memory)
            self._spare_bytes += nbytes

    def write(self, storage: Storage, data: np.ndarray) -> None:
        ctypes.memmove(storage.address, data.ctypes.data, data.nbytes)

    def read(self, storage: Storage, offset: int, out: np.ndarray) -> None:
        ctypes.memmove(out.ctypes.data, storage.address + offset, out.nbytes)

    def copy(self, source: Storage, target: Storage) -> None:
        ctypes.memmove(target.address, source.address, source.nbytes)

    def synchronize(self) -> None:
        """Every launch has ended by the time it returns."""

    def mark_time(self) -> Any:
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        return float(end - start)

    def load(self, plan: Plan, part: range) -> Run:
        """Encodes the launches for `tg_run`, so that all of them take one native call."""
        code: list[int] = []
        for launch in plan.launches[part.start : part.stop]:
            kernel = Specialization(launch)
            code += [native.kernel_address(kernel.name, kernel.key, kernel.ttir), *launch.grid]
            code.append(len(kernel.parameters))
            for parameter in kernel.parameters:
                value = parameter.value
                if isinstance(value, Buffer):
                    code += [value.slot, value.offset]
                else:
                    code += [-1, native.parameter_bits(value)]
        program = struct.pack(f"{len(code) + 1}q", *code, 0)
        is_float = [
            slot is not None and slot.by_value and slot.dtype.kind == "f" for slot in plan.slots
        ]
        pack = struct.Struct("".join("d" if flag else "q" for flag in is_float)).pack
        run: Callable[[bytes, bytes], None] = native.runtime().tg_run
        return lambda values: run(program, pack(*values))
