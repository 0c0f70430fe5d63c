"""The tracer, which stands in `observers` during one call of a traced function."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..device.base import Device, Storage, open_scopes
from ..dispatch import LoadedPlan, Operand, planned
from ..mutation import Journal, new_key
from ..observers import observers
from ..ops.copies import Cast
from ..ops.launch import UserKernel
from ..tensor import Tensor
from .arena import Arena
from .interrupts import held, uninterrupted
from .passes import optimized
from .program import Program, Window, lowered
from .segment import Segment, Structure, graph_of
from .tuning.tuner import Tuner

_MOST_PROGRAMS = 32
_SHARE_OF_TILES = 2 / 3  # of the time for tuning, where there are joins to time as well


class TraceError(RuntimeError):
    """A traced function did something that its mode does not allow."""


def install(tracer: Any) -> None:
    """Puts a tracer, or None, in this thread's slots."""
    observers.tracer, observers.recorder = tracer, tracer if tracer and tracer.records else None


@contextmanager
def untraced() -> Iterator[None]:
    outer = observers.tracer
    try:
        install(None)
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

    def get(self, structure: Structure, device: Device, tuner: Tuner | None = None) -> Program:
        if self._latest and self._latest[0] == structure:  # which costs less than hashing it
            return self._latest[1]
        key = tuple(map(tuple, structure))
        program = self._known.pop(key, None) or self._build(structure, device, tuner)
        self._known[key], self._latest = program, (structure, program)
        return program

    def _build(self, structure: Structure, device: Device, tuner: Tuner | None) -> Program:
        """A tuner picks the tiles first, and then among the joins that those allow."""
        if device not in self.arenas:
            self.arenas[device] = Arena(device)
        # The CPU's build would be the same, so it would pay for more compiles with no gain.
        frozen = self.freezes and device.target.is_gpu
        graph, interface = graph_of(structure, device)
        graph = replace(optimized(graph, self.opt_level), frozen=frozen)

        def built() -> Program:
            return Program(replace(graph, target=device.target), interface, self.arenas[device])

        if not tuner:
            return built()
        tiles = [choice for x in lowered(graph, interface)[0] for choice in x.choices]
        tuner.tune(device, tiles, frozen, _SHARE_OF_TILES if graph.joins else 1)
        tuner.tune(device, (program := built()).plan.choices, frozen)
        return built() if program.is_outdated() else program

    def trim(self, just_used: int) -> None:
        """A call that is cut into many segments keeps them all, or it would compile every time."""
        while len(self._known) > _MOST_PROGRAMS and len(self._known) > just_used:
            del self._known[next(iter(self._known))]


class Tracer:
    """Defers ops, and runs them together at a graph break or at the end of the call.

    `mode` is the argument of `trace` that forbids graph breaks, if one does.
    """

    records = False

    def __init__(self, programs: Programs, mode: str | None, arguments: Sequence[Tensor]) -> None:
        self.programs, self.mode, self.arguments = programs, mode, arguments
        self.segment: Segment | None = None
        self.journal = Journal()
        self.ran: list[Program] = []
        self.compiled = False
        self._first_key = new_key()
        self._uploads: set[weakref.ref[Storage]] = set()

    def defer(self, loaded: LoadedPlan, inputs: Sequence[Operand]) -> Sequence[Storage]:
        """Returns a storage, with no memory yet, for each block that the plan asks for."""
        if loaded.is_view:
            return ()
        # In a program of its own, a user's kernel is checked just as it is in eager code.
        segment, alone = self.segment, open_scopes and isinstance(loaded.op, UserKernel)
        if alone or not segment or segment.device is not loaded.device or not segment.room:
            self.flush()
            # A recorder knows storages by their identity, so they must be new.
            spare = [] if self.records else self.programs.spare
            segment = self.segment = Segment(loaded.device, spare)
        made = segment.add(loaded, inputs)
        if loaded.op.writes:
            self.journal.overwrites = True
        if alone:
            self.flush()
        return made

    def flush(self, is_last: bool = False) -> None:
        """Runs what has been deferred, and gives memory to what is still referenced."""
        segment, self.segment = self.segment, None
        try:
            if segment:
                closed = segment.close()
                try:
                    if self.programs.tuner:
                        self.programs.get(closed[0], segment.device, self.programs.tuner)
                finally:  # Ctrl-C ends the search, and not the step
                    uninterrupted(self._run, segment.device, is_last, *closed)
            elif is_last:
                self.journal.commit()
        except BaseException:
            self.roll_back()
            raise

    def _run(
        self,
        device: Device,
        is_last: bool,
        structure: Structure,
        windows: list[Window],
        fixed: list[Any],
        results: list[Storage],
    ) -> None:
        program = self.programs.get(structure, device)
        is_new = not program.has_run
        try:
            filled = program.run(windows, fixed)
        except Exception:
            if not (is_new and held):
                raise
            filled = program.run(windows, fixed)  # a terminal's Ctrl-C also ends the compiler
        for result, storage in zip(results, filled, strict=True):
            result.swap(storage)
        if is_last or self.journal.overwrites:  # which cannot be undone
            self.journal.commit()
        self.ran.append(program)
        self.compiled |= is_new
        self.note_run(program, structure, windows, fixed, results)

    def note_run(self, program: Program, *values: Any) -> None: ...

    def roll_back(self) -> None:
        """Drops what has been deferred, and gives older tensors the values that they had."""
        self.programs.spare.clear()
        self.journal.roll_back()
        self.segment = None

    # For mutation.py

    def state_in_use(self) -> Container[Storage]:
        return self.segment.state if self.segment else ()

    def defer_copy(self, x: Tensor) -> Storage:
        return Tracer.defer(self, planned((Cast(x.dtype), x._layout), x.device), [x])[0]

    def note_swap(self, old: Storage, new: Storage) -> None:
        assert self.segment
        self.segment.note_swap(old, new)

    def will_meet_again(self, x: Tensor) -> bool:
        return x._born < self._first_key and all(x is not y for y in self.arguments)

    def note_upload(self, storage: Storage, is_current: bool = True) -> None:
        """What the call itself made from data on the host may be read in any mode."""
        (self._uploads.add if is_current else self._uploads.discard)(weakref.ref(storage))

    # Graph breaks

    def before_read(self, x: Tensor, is_size: bool) -> None:
        if weakref.ref(x._storage) in self._uploads:
            return
        if self.mode == "static" or (self.mode and not is_size):
            sizes = ". nms, cond_take and indexing by a mask read the size of their result"
            raise TraceError(
                f"a value cannot be read in a trace with {self.mode}=True: return it, and read it "
                f"outside{sizes * is_size}"
            )
        self.graph_break("it reads a value")

    def before_action(self, action: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        self.graph_break("it communicates")

    def graph_break(self, why: str) -> None:
        """Makes way for something that is not an op."""
        self.flush()

    @contextmanager
    def aside(self, why: str) -> Iterator[None]:
        """Ops run at once in here."""
        self.graph_break(why)
        self.journal.commit()
        with untraced():
            yield
