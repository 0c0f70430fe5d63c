"""The tracer, which stands in `observers` during one call of a traced function."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakSet

from ..device import get_device
from ..device.base import Device, Storage, open_scopes
from ..dispatch import LoadedPlan, Op, Operand, Places, mixed_devices, planned
from ..observers import observers
from ..ops.copies import Cast
from ..ops.launch import UserKernel
from ..tensor import Tensor, new_key, wrap
from .arena import Arena
from .passes import optimized
from .program import Program
from .segment import Segment, graph_of

_MOST_PROGRAMS = 32
_MOST_SLOTS = 8192  # in one segment, since compiling it takes more than linear time


class TraceError(RuntimeError):
    """A traced function did something that its mode does not allow."""


class installed:
    """Puts a tracer, or none, in this thread's slots for a while."""

    def __init__(self, tracer: Tracer | None) -> None:
        self._slots = tracer, tracer if tracer and (tracer.log or tracer.mode == "static") else None

    def __enter__(self) -> None:
        self._outer = observers.tracer, observers.recorder
        observers.tracer, observers.recorder = self._slots

    def __exit__(self, *exception: object) -> None:
        observers.tracer, observers.recorder = self._outer


class Programs:
    """One traced function's compiled segments. Those used longest ago make room for new ones."""

    def __init__(self, opt_level: int) -> None:
        self.opt_level = opt_level
        self.arenas: dict[Device, Arena] = {}
        self.spare: dict[int, Storage] = {}  # see `Segment`
        self._known: dict[Any, Any] = {}  # by structure: when it was last used, and the program

    def get(self, structure: tuple[Any, ...], device: Device) -> tuple[Program, bool]:
        """The program, and whether it is new."""
        entry = self._known.get(structure)
        if is_new := entry is None:
            if device not in self.arenas:
                self.arenas[device] = Arena(device)
            graph, interface = graph_of(structure, device)
            program = Program(
                optimized(graph, self.opt_level), interface, device, self.arenas[device]
            )
            entry = self._known[structure] = [0, program]
        entry[0] = new_key()
        return entry[1], is_new

    def take_spare(self) -> dict[int, Storage]:
        spare, self.spare = self.spare, {}
        return spare

    def trim(self, just_used: int) -> None:
        """A call that is cut into many segments keeps them all, or it would compile every time."""
        while len(self._known) > max(_MOST_PROGRAMS, just_used):
            del self._known[min(self._known.items(), key=lambda item: item[1][0])[0]]


class Tracer:
    """Defers ops, and runs them together when it must. `log` is told of every op, for `dump`."""

    mode = "symbolic"  # the argument to blame for a value that cannot be read

    def __init__(self, programs: Programs, symbolic: bool, log: Any = None) -> None:
        self.programs, self.symbolic, self.log = programs, symbolic, log
        self.segment: Segment | None = None
        self.ran: list[Program] = []
        self.compiled = False

    def defer(
        self, op: Op, inputs: Sequence[Operand], device: Device | None
    ) -> tuple[LoadedPlan, Places]:
        key: list[Any] = [op]
        places: Places = []
        for x in inputs:
            if isinstance(x, Tensor):
                storage = x._storage
                if storage.device is not device:
                    if device is not None:
                        raise mixed_devices(op, device, storage.device)
                    device = storage.device
                key.append(x._layout)
                places.append((storage, x._offset))
            else:
                key.append(type(x))
                places.append(None)
        device = device or get_device()
        loaded = device.plans.get(signature := tuple(key)) or planned(signature, device)
        if not loaded.is_view:
            # In a program of its own, a user's kernel is checked just as it is in eager code.
            segment, alone = self.segment, open_scopes and isinstance(op, UserKernel)
            if alone or not segment or segment.device is not device or segment.slots >= _MOST_SLOTS:
                self.flush()
                segment = self.segment = Segment(device, self.programs.take_spare())
            segment.add(loaded, inputs, places)
            if alone:
                self.flush()
        if self.log:
            self.log.add(loaded, inputs, places)
        return loaded, places

    def flush(self) -> None:
        """Runs what has been deferred, and gives memory to what is still referenced."""
        segment, self.segment = self.segment, None
        if segment is None:
            return
        results = segment.take_results()
        program, is_new = self.programs.get(segment.structure(results), segment.device)
        self.ran.append(program)
        self.compiled |= is_new
        for result, filled in zip(
            results, program.run(segment.windows, segment.fixed), strict=True
        ):
            filled.is_state = result.is_state
            result.swap(filled)
        self.note_run(program, segment, results)
        if self.mode != "static" and not self.log:  # those know storages by their identity
            self.programs.spare = segment.made

    def claim(self, x: Tensor) -> None:
        """`Tensor._claim`, with its copy deferred like any other op."""
        segment = self.segment
        alone = 3 if segment and segment.holds(x._storage) else 2  # with the argument below
        if x._pinned and sys.getrefcount(x._storage) == alone:
            return
        loaded, places = self.defer(Cast(x.dtype), [x], None)
        copy = wrap(places[-1][0], 0, loaded.outputs[0][2])
        if x._pinned:  # the others keep the storage that they have, and it becomes the copy
            assert self.segment
            self.segment.swap(x._storage, copy._storage)
            x._storage = copy._storage
        else:
            x._hold(copy)
            x._pinned = x._storage.is_state = True

    @cached_property
    def uploads(self) -> WeakSet[Storage]:
        return WeakSet()

    def note_upload(self, x: Tensor) -> None:
        """What the call itself made from data on the host may be read in any mode."""
        self.uploads.add(x._storage)

    def before_read(self, x: Tensor) -> None:
        if x._storage in self.uploads:
            return
        if self.symbolic:
            raise TraceError(
                f"a value cannot be read in a trace with {self.mode}=True: return it, and read it "
                "outside. nms, cond_take and indexing by a mask also read one"
            )
        self.interrupt("it reads a value")

    def before_action(self, action: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        self.interrupt("it communicates")

    def interrupt(self, why: str) -> None:
        """Makes way for something that is not an op."""
        self.flush()
        if self.log:
            self.log.refuse(why)

    @contextmanager
    def aside(self, why: str) -> Iterator[None]:
        """Ops run at once in here."""
        self.interrupt(why)
        with installed(None):
            yield

    def note_use(self, x: Tensor) -> None:
        if self.log:
            self.log.note_use(x)

    def note_move(self, x: Tensor, value: Tensor) -> None:
        if self.log:
            self.log.note_move(x, value)

    # Only a static trace needs to know of these. See recorder.py.

    def note_attribute(self, x: Tensor, field: str, written: bool) -> None: ...

    def note_run(self, program: Program, segment: Segment, results: list[Storage]) -> None: ...

    def watch(self, thing: Any) -> None:
        """Is given each module, optimizer and manager that takes part."""

    def forbid(self, what: str) -> None:
        """Is told of something that a replay could not repeat."""
