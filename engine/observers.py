"""The slots in which tapes, profilers, autocast and the tracer install themselves.

The core knows them by these protocols alone, and so imports none of them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ..kernels.dtypes import DType
    from .autodiff.tape import Tape
    from .device.base import Device, Storage
    from .dispatch import LoadedPlan, Op, Operand
    from .mutation import Journal
    from .tensor import Tensor


class Profiler(Protocol):
    def note(self, kernel: str, op: str, device: Device, start: Any, end: Any) -> None: ...


class Autocast(Protocol):
    @property
    def low(self) -> DType: ...
    def cast(self, op: Op, inputs: tuple[Operand, ...]) -> tuple[Op, tuple[Operand, ...]]: ...


class Tracer(Protocol):
    """Takes each op in place of the device. See jit/tracer.py."""

    journal: Journal

    def defer(self, loaded: LoadedPlan, inputs: Sequence[Operand]) -> Sequence[Storage]: ...
    def defer_copy(self, x: Tensor) -> Storage: ...
    def state_in_use(self) -> Container[Storage]: ...
    def note_swap(self, old: Storage, new: Storage) -> None: ...
    def note_upload(self, storage: Storage, is_current: bool = True) -> None: ...
    def will_meet_again(self, x: Tensor) -> bool: ...
    def before_read(self, x: Tensor, is_size: bool) -> None: ...
    def before_action(self, action: Callable[..., None], tensors: Sequence[Tensor]) -> None: ...
    def flush(self) -> None: ...
    def aside(self, why: str) -> AbstractContextManager[None]: ...


class Recorder(Protocol):
    """A tracer that must also hear of what is not an op. See jit/static/recorder.py."""

    def note_use(self, x: Tensor) -> None: ...
    def note_write(self, x: Tensor) -> None: ...
    def note_move(self, x: Tensor, value: Tensor) -> None: ...
    def note_attribute(self, x: Tensor, field: str, written: bool) -> None: ...
    def watch(self, thing: Any) -> None: ...
    def forbid(self, what: str) -> None: ...


class _Observers(threading.local):
    """Each thread has its own."""

    tapes: tuple[Tape, ...] = ()
    profilers: tuple[Profiler, ...] = ()
    autocast: Autocast | None = None
    tracer: Tracer | None = None
    recorder: Recorder | None = None  # the tracer again, if it is one


observers: _Observers = _Observers()
