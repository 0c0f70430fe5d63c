"""Runs one launch of checked code, and says what went wrong in it."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ....kernels.layout import Layout
from ..base import KernelFault
from . import native
from .faults import program_name, quoted

# In the order of `enum check` in check.h.
CHECKS = (
    *("bounds", "alignment", "input", "unwritten", "race", "lane_race", "read_back"),
    *("assume", "hint", "assert", "gather", "division"),
)

_VERBS = ("reads", "writes", "atomically updates", "reads")
_REASONS = {
    "bounds": "which is outside that argument",
    "alignment": "at an address that is not a multiple of the access's size",
    "input": "which is an input: tensors are values, so a kernel may write only to its outputs",
    "unwritten": "which nothing has written",
    "race": "which {other} also {other_verb}: a race",
    "lane_race": "which another of its lanes also {other_verb}: a race within the program",
    "read_back": "which it has stored itself, with no tl.debug_barrier() in between",
}
_LACKS_BARRIER = ", since no tl.debug_barrier() lies between that and the atomic that releases it"

_waivers: list[tuple[str, str]] = []


@contextmanager
def waived(kernel: Any, check: str) -> Iterator[None]:
    """Turns one kind of check off for one kernel, or for the kernels of that name.

        with checked(), waived(scatter_kernel, "race"):
            ...

    A report ends its first line with the name of its check. The waiver holds for all threads.
    """
    if check not in CHECKS:
        raise ValueError(f"there is no check {check!r} to waive: they are {', '.join(CHECKS)}")
    while hasattr(kernel, "fn"):  # under triton.autotune, triton.heuristics and triton.jit
        kernel = kernel.fn
    name = getattr(kernel, "__name__", kernel)
    if not isinstance(name, str):
        raise TypeError(f"waived: needs a kernel or its name, got {type(kernel).__name__}")
    _waivers.append((name, check))
    try:
        yield
    finally:
        _waivers.remove((name, check))


def parse_waiver(text: str) -> tuple[str, str]:
    """The arguments of `waived`, from a command line's KERNEL:CHECK."""
    kernel, _, check = text.partition(":")
    if not kernel or check not in CHECKS:
        raise ValueError(f"{text!r} is not KERNEL:CHECK, with a check among {', '.join(CHECKS)}")
    return kernel, check


def is_waived(kernel: str, check: str) -> bool:
    return (kernel, check) in _waivers


class Flags:
    """A byte, at first zero, for each element in the reach of a layout."""

    def __init__(self, layout: Layout) -> None:
        self.low, high = layout.reach
        self.items = np.zeros(high - self.low, np.uint8)  # untouched pages cost nothing

    def address(self, skip: int = 0) -> int:
        """That of the flag for the element at this distance from the first."""
        return int(self.items.ctypes.data + skip - self.low)

    def seen_as(self, layout: Layout, skip: int = 0) -> np.ndarray:
        return as_strided(self.items[skip - self.low :], layout.shape, layout.strides)


class Argument(NamedTuple):
    """Memory that a launch may touch."""

    name: str
    address: int
    layout: Layout
    writable: bool
    written: int = 0  # the address of flags for the elements that have a value, if some have none

    @property
    def span(self) -> tuple[int, int]:
        low, high = (self.address + n * self.layout.dtype.itemsize for n in self.layout.reach)
        return low, high


class _Fault(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("check", "access", "argument", "element")),
        *((name, ctypes.c_int64) for name in ("program", "other", "other_access", "lacks_barrier")),
        *((name, ctypes.c_char_p) for name in ("source", "other_source")),
    )


def _members(layout: Layout) -> Flags:
    """Marks a view's elements, and leaves out the gaps between them."""
    flags = Flags(layout)
    shape = tuple(n if step else 1 for n, step in zip(layout.shape, layout.strides, strict=True))
    flags.seen_as(Layout(shape, layout.strides, layout.dtype))[...] = 1
    return flags


def _shadows(arguments: Sequence[Argument | None]) -> dict[int, np.ndarray]:
    """A `struct shadow` for each argument. Those that overlap share one."""
    shadows, shadow = {}, np.zeros(8, np.int64)
    for (start, end), i in sorted((x.span, i) for i, x in enumerate(arguments) if x):
        if start >= shadow[1]:
            shadow = np.array([start & -8, end, 0, 3, 0, 0, 0, 0], np.int64)
        shadow[1], shadows[i] = max(shadow[1], end), shadow
    return shadows


def run_watched(
    name: str,
    code: int,
    grid: Sequence[int],
    cells: Sequence[int],
    arguments: Sequence[Argument | None],
) -> None:
    """Runs checked code with `cells` as its parameters, and raises `KernelFault` on a fault.

    `arguments` has an item for each cell, and then any memory that a table of pointers may name.
    """
    shadows, members = _shadows(arguments), []
    rows = np.zeros((len(arguments), 8), np.int64)  # a `struct argument` for each
    for i, x in enumerate(arguments):
        if x is None:
            continue
        rows[i, :6] = x.address, *x.layout.reach, x.layout.dtype.itemsize, 0, x.written
        if x.layout.size and not x.layout.is_dense:
            members.append(_members(x.layout))
            rows[i, 4] = members[-1].address()
        rows[i, 6:] = shadows[i].ctypes.data, x.writable
    fault = _Fault(check=-1)
    native.runtime().tg_check(
        ctypes.c_void_p(code),
        (ctypes.c_int64 * len(cells))(*cells),
        ctypes.c_int64(len(cells)),
        (ctypes.c_int32 * 3)(*grid),
        rows.ctypes,
        ctypes.c_int64(len(rows)),
        ctypes.c_int64(sum({1 << CHECKS.index(x) for kernel, x in _waivers if kernel == name})),
        ctypes.byref(fault),
    )
    if fault.check >= 0:
        raise KernelFault(f"{name}: {_described(fault, grid, arguments)}")


def _described(fault: _Fault, grid: Sequence[int], arguments: Sequence[Argument | None]) -> str:
    check, x = CHECKS[fault.check], arguments[fault.argument] if fault.argument >= 0 else None
    other = {"other": program_name(fault.other, grid), "other_verb": _VERBS[fault.other_access]}
    why = _REASONS[check].format(**other) + _LACKS_BARRIER * fault.lacks_barrier
    if x:
        layout = f"shape {x.layout.shape}, strides {x.layout.strides}"
        what = f"element {fault.element} of {x.name} ({layout}), {why}"
    else:
        what = "memory that is outside every argument"
    places = quoted(fault.source)
    if fault.other_source and fault.other_source != fault.source:
        places += quoted(fault.other_source, "and before that at")
    return f"{program_name(fault.program, grid)} {_VERBS[fault.access]} {what} [{check}]{places}"
