"""The tracer, which stands in `observers` during one call of a traced function."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakSet

from ..device.base import Device, Storage, open_scopes
from ..dispatch import LoadedPlan, Operand, planned
from ..observers import observers
from ..ops.copies import Cast
from ..ops.launch import UserKernel
from ..tensor import Tensor, wrap
from .arena import Arena
from .passes import optimized
from .program import Program, Window
from .segment import Segment, Structure, graph_of
from .tuning.tuner import Tuner

_MOST_PROGRAMS = 32


class TraceError(RuntimeError):
    """A traced function did something that its mode does not allow."""


def install(tracer: Tracer | None) -> Tracer | None:
    """Puts a tracer, or none, in this thread's slots. Returns the one that was there."""
    outer, observers.tracer = observers.tracer, tracer
    observers.recorder = tracer if tracer and tracer.listens else None
    return outer


@contextmanager
def untraced() -> Iterator[None]:
    outer = install(None)
    try:
        yield
    finally:
        install(outer)


class Programs:
    """One traced function's compiled segments. Those used longest ago make room for new ones."""

    def __init__(self, opt_level: int, tuner: Tuner | None = None) -> None:
        self.opt_level, self.tuner = opt_level, tuner
        self.freezes = False  # whether new programs compile their sizes in
        self.arenas: dict[Device, Arena] = {}
        self.spare: list[Storage] = []  # see `Segment`
        self._known: dict[Any, Program] = {}  # by structure, with the latest used last
        self._latest: tuple[Structure, Program] | None = None

    def get(self, structure: Structure, device: Device) -> Program:
        if self._latest and self._latest[0] == structure:  # which costs less than hashing it
            return self._latest[1]
        key = tuple(map(tuple, structure))
        program = self._known.pop(key, None) or self._build(structure, device)
        self._known[key], self._latest = program, (structure, program)
        return program

    def _build(self, structure: Structure, device: Device) -> Program:
        if device not in self.arenas:
            self.arenas[device] = Arena(device)
        graph, interface = graph_of(structure, device)
        graph = optimized(graph, self.opt_level)
        # The CPU's build would be the same, so it would pay for more compiles with no gain.
        frozen = self.freezes and device.target.is_gpu
        return Program(graph, interface, device, self.arenas[device], frozen)

    def tuned(self, structure: Structure, program: Program) -> Program:
        """A new program, or its like with the candidates that have beaten its own."""
        assert self.tuner
        self.tuner.tune(program.device, program.plan.choices, program.plan.launches[0].frozen)
        if program.is_outdated():
            del self._known[tuple(map(tuple, structure))]
            self._latest = None
        return self.get(structure, program.device)

    def trim(self, just_used: int) -> None:
        """A call that is cut into many segments keeps them all, or it would compile every time."""
        while len(self._known) > _MOST_PROGRAMS and len(self._known) > just_used:
            del self._known[next(iter(self._known))]


class Tracer:
    """Defers ops, and runs them together when it must. `log` is told of every op, for `dump`."""

    mode = "symbolic"  # the argument to blame for a value that cannot be read

    def __init__(self, programs: Programs, symbolic: bool, log: Any = None) -> None:
        self.programs, self.symbolic, self.log = programs, symbolic, log
        self.listens = log is not None or self.mode == "static"  # to more than ops
        self.segment: Segment | None = None
        self.ran: list[Program] = []
        self.compiled = False

    def defer(self, loaded: LoadedPlan, inputs: Sequence[Operand]) -> Sequence[Storage]:
        """Returns a storage, with no memory yet, for each block that the plan asks for."""
        made: Sequence[Storage] = ()
        if not loaded.is_view:
            # In a program of its own, a user's kernel is checked just as it is in eager code.
            segment, alone = self.segment, open_scopes and isinstance(loaded.op, UserKernel)
            if alone or not segment or segment.device is not loaded.device or not segment.room:
                self.flush()
                # A log or a recorder knows storages by their identity, so they must be new.
                spare = [] if self.listens else self.programs.spare
                segment = self.segment = Segment(loaded.device, spare)
            made = segment.add(loaded, inputs)
            if alone:
                self.flush()
        if self.log:
            self.log.add(loaded, inputs, made)
        return made

    def flush(self) -> None:
        """Runs what has been deferred, and gives memory to what is still referenced."""
        segment, self.segment = self.segment, None
        if segment is None:
            return
        structure, windows, fixed, results = segment.close()
        program = self.programs.get(structure, segment.device)
        is_new = not program.has_run
        try:
            if is_new and self.programs.tuner and program.plan.choices:
                program = self.programs.tuned(structure, program)
        finally:  # a Ctrl-C during the search must not leave the step's tensors without values
            self.ran.append(program)
            self.compiled |= is_new
            for i, filled in enumerate(program.run(windows, fixed)):
                filled.is_state = results[i].is_state
                results[i].swap(filled)
            if self.listens:
                self.note_run(program, windows, fixed, results)

    def claim(self, x: Tensor) -> None:
        """`Tensor._claim`, with its copy deferred like any other op."""
        segment, holders = self.segment, sys.getrefcount(x._storage) - 1  # less the argument
        if segment and (x._storage in segment.state or x._storage.slot is not None):
            holders -= 1
        if x._pinned and holders == 1:
            return
        loaded = planned((Cast(x.dtype), x._layout), x.device)
        copy = wrap(self.defer(loaded, [x])[0], 0, loaded.outputs[0][2])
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
        with untraced():
            yield

    def note_use(self, x: Tensor) -> None:
        if self.log:
            self.log.note_use(x)

    def note_move(self, x: Tensor, value: Tensor) -> None:
        if self.log:
            self.log.note_move(x, value)

    # Only a static trace needs to know of these. See recorder.py.

    def note_attribute(self, x: Tensor, field: str, written: bool) -> None: ...

    def note_run(
        self, program: Program, windows: list[Window], fixed: list[Any], results: list[Storage]
    ) -> None: ...

    def watch(self, thing: Any) -> None:
        """Is given each module, optimizer and manager that takes part."""

    def forbid(self, what: str) -> None:
        """Is told of something that a replay could not repeat."""
