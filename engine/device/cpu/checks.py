"""Checked mode for a plan: its inputs are read-only, and its outputs must be written whole."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ....kernels.layout import VECTOR_BYTES
from ....kernels.plan import Buffer, Launch, Plan
from .. import hints
from ..base import KernelFault, open_scopes
from ..compiler import Parameter, Specialization
from . import native
from .lower_checked import CheckedLowering
from .watch import Argument, Flags, is_waived, run_watched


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


def _skip(buffer: Buffer) -> int:
    return buffer.offset // buffer.dtype.itemsize


class Watch:
    """One run of a plan. Its inputs are whole, and its other buffers start unwritten."""

    _latest = threading.local()

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        made = [x for x in plan.allocations if x.slot != plan.fault_slot]
        self.written = {x.slot: Flags(x.layout) for x in made}

    @classmethod
    def of(cls, plan: Plan, part: range) -> Watch:
        """A new watch, or the one that this thread began for the plan's earlier launches."""
        if part.start == 0:
            cls._latest.watch = cls(plan)
        watch: Watch = cls._latest.watch
        return watch

    def run(self, launch: Launch, kernel: Specialization, code: int, cells: Sequence[int]) -> None:
        """Runs checked code, with `cells` as its parameters."""
        arguments = [self._argument(*pair) for pair in zip(kernel.parameters, cells, strict=True)]
        run_watched(kernel.name, code, launch.grid, cells, arguments)

    def _argument(self, parameter: Parameter, cell: int) -> Argument | None:
        x = parameter.value
        if not isinstance(x, Buffer) or x.by_value:
            return None
        assert not (x.layout.aligned and cell % VECTOR_BYTES), f"{parameter.name} is misaligned"
        is_input = x.slot < len(self.plan.inputs) and x.slot not in self.plan.overwritten
        writable = parameter.written and not is_input
        written = self.written[x.slot].address(_skip(x)) if x.slot in self.written else 0
        return Argument(parameter.name, cell, x.layout, writable, written)

    def finish(self) -> None:
        """Raises unless every element of every output has been written."""
        for y in self.plan.outputs:
            if y.slot in self.written and y.size:
                written = self.written[y.slot].seen_as(y.layout, _skip(y))
                if not written.all():
                    self._report_unwritten(y, np.argwhere(written == 0))

    def _report_unwritten(self, output: Buffer, places: np.ndarray) -> None:
        what = (
            f"of shape {output.shape} has {len(places)} elements left unwritten by every program, "
            f"the first at {tuple(map(int, places[0]))} [unwritten]"
        )
        for launch in reversed(self.plan.launches):
            for x in Specialization(launch).parameters:
                if isinstance(x.value, Buffer) and x.value.slot == output.slot:
                    name, code = launch.name, launch.kernel.fn.__code__
                    if is_waived(name, "unwritten"):
                        return
                    where = f"{code.co_filename}:{code.co_firstlineno}"
                    raise KernelFault(f"{name} (at {where}): the output {x.name} {what}")
        raise KernelFault(f"no program ran, and an output {what}")


def checked_code(kernel: Specialization, key: str, ttir: Callable[[], str]) -> int:
    """The address of a kernel's checked code."""

    def source() -> str:
        if not hints.are_made_by(kernel.kernel):
            return ttir()
        with hints.kept():
            return kernel.ttir()

    return native.kernel_address(kernel.name, key, source, CheckedLowering)
