"""Checked mode: runs a plan's launches under watch, and says what went wrong in them."""

from __future__ import annotations

import ctypes
import linecache
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ....kernels.layout import VECTOR_BYTES, Layout
from ....kernels.plan import Buffer, Launch, Plan
from ..base import KernelFault, open_scopes
from ..compiler import Parameter, Specialization
from . import native
from .lower_checked import CheckedLowering

_CELL = np.dtype((np.uint32, 4))
_VERBS = ("reads", "writes", "atomically updates")
_FAULTS = (
    None,
    "which is outside that argument",
    "at an address that is not a multiple of the access's size",
    "which is an input: tensors are values, so a kernel may write only to its outputs",
    "which nothing has written",
    "which {other} also {other_verb}: a race",
    "which it has stored itself, with no tl.debug_barrier() in between",
)


class _Fault(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("kind", "access", "parameter", "element")),
        *((name, ctypes.c_int64) for name in ("program", "other", "other_access")),
        ("source", ctypes.c_char_p),
    )


@contextmanager
def checked() -> Iterator[None]:
    """Checks every launch on the CPU and on a simulated GPU, and raises `KernelFault` on a fault.

    It holds for all threads. Launches on a real GPU run as they always do.
    """
    open_scopes.append(None)
    try:
        yield
    finally:
        open_scopes.pop()


class _Shadow:
    """A zeroed array with an item for each element in the reach of a buffer."""

    def __init__(self, buffer: Buffer, dtype: Any) -> None:
        self.low, high = buffer.layout.reach
        self.items = np.zeros(high - self.low, dtype)  # pages that are never touched cost nothing

    def address(self, skip: int = 0) -> int:
        """That of the item for the element at this distance from the buffer's first."""
        return int(self.items.ctypes.data + (skip - self.low) * self.items.strides[0])

    def seen_as(self, layout: Layout, skip: int = 0) -> np.ndarray:
        """The items of a view, for a shadow of single bytes."""
        return as_strided(self.items[skip - self.low :], layout.shape, layout.strides)


def _skip(buffer: Buffer) -> int:
    return buffer.offset // buffer.dtype.itemsize


class Watch:
    """One run of a plan. Its inputs are whole, and its other buffers start unwritten."""

    _latest = threading.local()

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        made = [x for x in plan.allocations if x.slot != plan.fault_slot]
        self.written = {x.slot: _Shadow(x, np.uint8) for x in made}

    @classmethod
    def of(cls, plan: Plan, part: range) -> Watch:
        """A new watch, or the one that this thread began for the plan's earlier launches."""
        if part.start == 0:
            cls._latest.watch = cls(plan)
        watch: Watch = cls._latest.watch
        return watch

    def run(self, launch: Launch, kernel: Specialization, code: int, cells: Sequence[int]) -> None:
        """Runs checked code, with `cells` as its parameters."""
        plan, shadows, members = self.plan, {}, []
        arguments = np.zeros((len(cells), 7), np.int64)  # a `struct argument` for each
        for row, parameter, cell in zip(arguments, kernel.parameters, cells, strict=True):
            x = parameter.value
            if not isinstance(x, Buffer) or x.by_value:
                continue
            assert not (x.layout.aligned and cell % VECTOR_BYTES), f"{parameter.name} is misaligned"
            row[:4] = cell, *x.layout.reach, x.dtype.itemsize
            if x.size and not x.layout.is_dense:
                members.append(_members(x))
                row[4] = members[-1].address()
            if x.slot in self.written:
                row[5] = self.written[x.slot].address(_skip(x))
            if x.slot >= len(plan.inputs) or x.slot in plan.overwritten:
                if x.slot not in shadows:
                    shadows[x.slot] = _Shadow(plan.slots[x.slot] or x, _CELL)
                row[6] = shadows[x.slot].address(_skip(x))
        fault = _Fault()
        native.runtime().tg_check(
            ctypes.c_void_p(code),
            (ctypes.c_int64 * len(cells))(*cells),
            (ctypes.c_int32 * 3)(*launch.grid),
            arguments.ctypes,
            ctypes.c_int64(len(cells)),
            ctypes.byref(fault),
        )
        if fault.kind:
            raise KernelFault(_describe(fault, launch, kernel))

    def finish(self) -> None:
        """Raises unless every element of every output has been written."""
        for y in self.plan.outputs:
            if y.slot in self.written and y.size:
                written = self.written[y.slot].seen_as(y.layout, _skip(y))
                if not written.all():
                    first = tuple(map(int, np.argwhere(written == 0)[0]))
                    raise KernelFault(
                        f"{self._last_to_see(y)} of shape {y.shape} has {y.size - written.sum()} "
                        f"elements left unwritten by every program, the first at {first}"
                    )

    def _last_to_see(self, output: Buffer) -> str:
        for launch in reversed(self.plan.launches):
            for x in Specialization(launch).parameters:
                if isinstance(x.value, Buffer) and x.value.slot == output.slot:
                    code = launch.kernel.fn.__code__
                    where = f"{code.co_filename}:{code.co_firstlineno}"
                    return f"{launch.kernel.__name__} (at {where}): the output {x.name}"
        return "no program ran, and an output"


def _members(x: Buffer) -> _Shadow:
    """Marks a view's elements, and leaves out the gaps between them."""
    shadow = _Shadow(x, np.uint8)
    shape = tuple(n if stride else 1 for n, stride in zip(x.shape, x.strides, strict=True))
    shadow.seen_as(Layout(shape, x.strides, x.dtype))[...] = 1
    return shadow


def _describe(fault: _Fault, launch: Launch, kernel: Specialization) -> str:
    def program(number: int) -> str:
        if number < 0:
            return "another program"
        ids = np.unravel_index(number, launch.grid, order="F")
        return f"program {tuple(map(int, ids)) if launch.grid[1:] != (1, 1) else number}"

    if fault.parameter < 0:
        what = "memory that is outside every argument"
    else:
        why = str(_FAULTS[fault.kind])
        why = why.format(other=program(fault.other), other_verb=_VERBS[fault.other_access])
        what = f"element {fault.element} of {_named(kernel.parameters[fault.parameter])}, {why}"
    source = fault.source.decode()
    file, _, line = source.rpartition(":")
    text = linecache.getline(file, int(line or 0)).strip()
    message = f"{kernel.name}: {program(fault.program)} {_VERBS[fault.access]} {what}"
    return f"{message}\n  at {source}\n    {text}".rstrip()


def _named(parameter: Parameter) -> str:
    assert isinstance(parameter.value, Buffer)
    return f"{parameter.name} (shape {parameter.value.shape}, strides {parameter.value.strides})"


def checked_code(kernel: Specialization, key: str, ttir: Callable[[], str]) -> int:
    """The address of a kernel's checked code."""
    return native.kernel_address(kernel.name, key, ttir, CheckedLowering)
