"""What every device offers: memory, plain copies, and a way to run a plan's launches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from ...kernels.plan import INDEXING_OPS, Launch, Plan
from ...kernels.target import Target

if TYPE_CHECKING:
    from .report import KernelReport

# Runs launches, given an address or a number for each slot of their plan.
Run = Callable[[list[Any]], None]


# Scopes of `checked()` that are open, in any thread.
open_scopes: list[object] = []


class KernelFault(RuntimeError):
    """A kernel or its launch did something that would fail, or give wrong results, on a GPU."""

    raised = 0  # in this process, so that `tilegrad check` also knows of those that were caught

    def __init__(self, message: str) -> None:
        super().__init__(message)
        KernelFault.raised += 1


@dataclass(slots=True)
class Block:
    memory: Any
    address: int
    nbytes: int
    release: Callable[[], Any] = int  # is called once its storage has gone


NO_BLOCK = Block(None, 0, 0)
NOT_RUN = "this tensor has no value yet: it is of a trace that failed, or runs in another thread"


class Storage:
    """A block of device memory, shared by a tensor and its views.

    Until a trace runs the op that makes it, it has a `slot` there, no memory and no address.
    """

    __slots__ = ("__weakref__", "address", "block", "device", "is_state", "nbytes", "slot")

    def __init__(self, device: Device, block: Block, nbytes: int) -> None:
        self.device = device
        self.block = block
        self.nbytes = nbytes
        self.slot: int | None = None
        self.address = block.address
        self.is_state = False  # whether one tensor owns it and may overwrite it

    @property
    def memory(self) -> Any:
        """A torch tensor of bytes. It may be handed out again as soon as this storage has gone."""
        return self.block.memory

    # A finalizer swallows any exception, Ctrl-C too. This one runs no Python, so none lands in it.
    __del__ = property(attrgetter("block.release"))

    def swap(self, other: Storage) -> None:
        """Exchanges the memory of two storages of one size, behind the backs of their holders."""
        a, b = self, other
        a.block, a.slot, b.block, b.slot = b.block, b.slot, a.block, a.slot
        a.address, b.address = b.address, a.address

    def copied(self, start: int = 0, nbytes: int | None = None, place: int = 0) -> Storage:
        """A new storage with some or all of these bytes, from `place` on."""
        nbytes = self.nbytes if nbytes is None else nbytes
        copy = self.device.allocate(place + nbytes)
        if nbytes:
            self.device.copy(self, start, copy, place, nbytes)
        return copy


class Device(ABC):
    """A place where tensors live. It prints as its name, and equals any of its names."""

    is_real_gpu = False
    card: str  # the hardware, as far as it decides which kernel is fastest
    # Freed blocks up to this size are kept for reuse, and all are let go when four times as many
    # bytes lie idle. Asking torch costs as much as a launch, and fresh pages cost a fault each.
    _largest_spare = 1 << 28
    # If the device has graphs: takes a function that launches, and returns its replay.
    capture: Callable[[Callable[[], None]], Callable[[], None]] | None = None

    def __init__(self, names: tuple[str, ...], target: Target) -> None:
        self.name, self._names, self.target = names[0], names, target
        self.plans: dict[Any, Any] = {}  # the dispatcher's cache
        self._allocated = self.peak_allocated = 0
        self._freed: list[Block] = []  # which still count as allocated
        self.may_have_faulted = False
        self._side_stream: Callable[[], int] | None = None  # gives 0 for the default one
        self._spare: defaultdict[int, list[Block]] = defaultdict(list)
        self._obtained = 0  # the bytes of blocks that may be kept, since the idle ones were counted

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and other in self._names)

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        from . import get_device

        return get_device, (self.name,)

    def retarget(self, tuned: Mapping[str, Mapping[str, int]]) -> None:
        """Plans with this table of measured choices from now on."""
        self.target = replace(self.target, tuned=tuned)
        for key, loaded in list(self.plans.items()):
            if not loaded.plan.suits(self.target):
                self.plans.pop(key, None)

    def current(self) -> AbstractContextManager[Any]:
        """Makes it torch's current device."""
        return nullcontext()

    def hold(self, thing: Any) -> None:  # noqa: B027
        """Keeps another library's array, which it could reuse, until the work so far has ended."""

    @property
    def allocated(self) -> int:
        self._collect()
        return self._allocated

    def _collect(self, wanted: int = -1) -> Block | None:
        """Makes the freed blocks spare, up to one of the size `wanted`, which goes on counting."""
        freed = self._freed
        try:
            while freed:
                block = freed.pop()
                if block.memory is not None:
                    if block.nbytes == wanted:
                        return block
                    self._spare[block.nbytes].append(block)
                self._allocated -= block.nbytes
        except IndexError:  # another thread has taken the last
            pass
        return None

    def allocate(self, nbytes: int) -> Storage:
        if self._side_stream and self._side_stream():  # reuse is safe only on the same stream
            self._collect()
            block = self._new_block(nbytes, kept=False)
        elif self._freed and (freed := self._collect(nbytes)):
            return Storage(self, freed, nbytes)
        else:
            try:
                block = self._spare[nbytes].pop()
            except IndexError:
                block = self._new_block(nbytes, nbytes <= self._largest_spare)
        self._allocated = allocated = self._allocated + nbytes
        if allocated > self.peak_allocated:
            self.peak_allocated = allocated
        return Storage(self, block, nbytes)

    def _new_block(self, nbytes: int, kept: bool) -> Block:
        self._obtained += nbytes
        if self._obtained > self._largest_spare or len(self._spare) > 4096:
            self._obtained, lists = 0, list(self._spare.items())
            if len(lists) > 4096 or sum(n * len(x) for n, x in lists) > 4 * self._largest_spare:
                for _, blocks in lists:
                    while blocks:
                        blocks.pop().release = int  # which had referred to the block
                self._spare.clear()
        memory = self._obtain(nbytes)
        block = Block(memory, memory.data_ptr(), nbytes)
        block.release = partial(self._freed.append, block if kept else Block(None, 0, nbytes))
        return block

    def upload(self, data: np.ndarray) -> Storage:
        """New memory with the bytes of a row-major array."""
        storage = self.allocate(data.nbytes)
        if data.size:
            self.write(storage, data)
        return storage

    def download(self, storage: Storage, offset: int, out: np.ndarray) -> None:
        """Fills a row-major array, and reports a bad index that an earlier kernel met."""
        if out.size:
            self.read(storage, offset, out)
        if self.may_have_faulted:
            self.may_have_faulted = False
            code = np.zeros((), np.int32)
            self.read(self.fault_flag, 0, code)
            if code:
                self.write(self.fault_flag, np.zeros((), np.int32))
                op = INDEXING_OPS[int(code) - 1]
                what = {"cross_entropy": "a label", "multinomial": "a weight"}.get(op, "an index")
                raise IndexError(f"{op}: {what} was out of range, in a call since the last read")

    @cached_property
    def fault_flag(self) -> Storage:
        return self.upload(np.zeros((), np.int32))

    @abstractmethod
    def describe(self) -> str:
        """The name and the hardware, for people."""

    @abstractmethod
    def _obtain(self, nbytes: int) -> Any:
        """A torch tensor of bytes, aligned to 16 or more."""

    @abstractmethod
    def write(self, storage: Storage, data: np.ndarray) -> None:
        """Copies a row-major array in. The caller may change the array as soon as this returns."""

    @abstractmethod
    def read(self, storage: Storage, offset: int, out: np.ndarray) -> None:
        """Copies bytes out, once earlier launches have ended."""

    @abstractmethod
    def copy(self, source: Storage, start: int, target: Storage, place: int, nbytes: int) -> None:
        """Copies bytes from `start` in the source to `place` in the target."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def mark_time(self) -> Any:
        """Marks the moment at which the launches made so far end."""

    @abstractmethod
    def seconds_between(self, start: Any, end: Any) -> float: ...

    @abstractmethod
    def compile(self, launch: Launch) -> KernelReport | None:
        """Fills the cache for `load`, in any thread. A GPU also says what the kernel takes."""

    @abstractmethod
    def load(self, plan: Plan, part: range) -> Run:
        """Compiles the launches with these numbers. The parts of a plan must run in order."""
