"""Runs other people's Triton kernels, on their torch tensors, with no GPU."""

import ctypes
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from ..engine.device.compiler import Binary
from ..engine.device.cpu import native
from ..engine.device.cpu.watch import Argument, run_watched
from ..engine.device.dropin import Code, Driver, Passed, redirected
from ..kernels.layout import Layout
from ..kernels.target import CHIPS
from .cuda_queries import answering, answers
from .cuda_tensors import cuda_tensors, exposed, written_flags

_open: list[Driver] = []


def _tensor_in(x: Passed) -> Any:
    """The tensor behind a pointer, if there is one. `triton.reinterpret` keeps it as `base`."""
    found = getattr(x.value, "base", x.value) if x.type.startswith("*") else None
    return found if isinstance(found, torch.Tensor) else None


def _cell(kernel: str, x: Passed) -> int:
    if x.type.startswith(("fp", "bf")):
        return native.parameter_bits(float(x.value))
    if (tensor := _tensor_in(x)) is not None and not tensor.is_cpu:
        raise ValueError(f"{kernel}: {x.name} is on {tensor.device}, which the CPU cannot reach")
    if x.type.startswith("*") and hasattr(x.value, "data_ptr"):
        return int(x.value.data_ptr())
    return operator.index(x.value)


def _run_checked(code: Code, grid: tuple[int, ...], passed: list[Passed], cells: list[int]) -> None:
    arguments: list[Argument | None] = [None] * len(passed)
    flags: list[Any] = []  # they must outlive the launch
    for i, x in enumerate(passed):
        if (tensor := _tensor_in(x)) is not None:
            dtype = np.dtype(f"V{tensor.element_size()}")
            layout = Layout(tuple(tensor.shape), tensor.stride(), dtype)
            flags.append(written_flags(tensor, layout.reach[1]))
            written = 0 if flags[-1] is None else flags[-1].ctypes.data
            arguments[i] = Argument(x.name, cells[i], layout, True, written)
    bare = any(x.type.startswith("*") and not y for x, y in zip(passed, arguments, strict=True))
    for storage in list(exposed.values()) if code.makes_pointers or bare else ():
        layout = Layout.dense((storage.nbytes(),), np.dtype(np.uint8))
        arguments.append(
            Argument("the bytes behind a data_ptr()", storage.data_ptr(), layout, True)
        )
    run_watched(code.name, code.address, grid, cells, arguments)


def _launch(code: Code, grid: tuple[int, int, int], passed: list[Passed]) -> None:
    with torch._C.DisableTorchFunction():
        cells = [_cell(code.name, x) for x in passed]
        if code.is_checked:
            return _run_checked(code, grid, passed, cells)
    arrays = (ctypes.c_int64 * len(cells))(*cells), (ctypes.c_int32 * 3)(*grid)
    native.runtime().tg_launch(ctypes.c_void_p(code.address), *arrays)


def have_a_device() -> bool:
    """Whether "cuda" means something: a GPU, or the CPU in its place."""
    return bool(_open) or torch.cuda.device_count() > 0


@contextmanager
def standing_in(arch: str, binaries: list[Binary] | None = None) -> Iterator[None]:
    """`testing.triton_cpu`. Given `binaries`, it also compiles each kernel for the chip."""
    if arch not in CHIPS:
        raise ValueError(
            f"triton_cpu: cannot stand in for {arch}: the chips are {', '.join(CHIPS)}"
        )
    with ExitStack() as stack:
        # A script that opens a scope of its own is still in the report of `tilegrad check`.
        driver = Driver(CHIPS[arch], _launch, _open[-1].binaries if _open else binaries)
        stack.enter_context(redirected(driver))
        for module in (torch.cuda, torch.accelerator):
            stack.enter_context(answering(module, answers(driver.chip)))
        if not _open:
            stack.enter_context(cuda_tensors())
        _open.append(driver)
        stack.callback(_open.pop)
        yield
