"""A program: the launches of an optimized graph, ready to run with one call."""

from __future__ import annotations

import marshal
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ...kernels.bodies import TICKETS
from ...kernels.layout import VECTOR_BYTES
from ...kernels.plan import Buffer, Choice, Launch, Plan
from ...kernels.pointwise import Chain, Product, Reader, plan_chain
from ..device.base import KernelFault, Run, Storage, open_scopes
from ..dispatch import load_each, run_timed
from ..observers import observers
from .arena import Arena, Lifetimes, packed
from .graph import Graph, bytes_of, renamed
from .joining import joined
from .passes.expand import plan_from

# An input this large is read where it is for as long as it stays there, and not copied each time.
_LARGE_BYTES = 1 << 20
_MOST_GRAPHS = 8  # of each kind
_MEETINGS_BEFORE_CAPTURE = 16  # of a graph that only saves copies, since a capture costs many

Window = tuple[Storage, int]  # a storage, and where in it an input starts
Graphs = dict[Any, Any]  # by what they freeze: a replay, or how often that has been met


class Interface(NamedTuple):
    """The slots through which a program meets the world, each as a whole."""

    windows: list[Buffer]  # stretches of memory that it only reads
    fixed: list[Buffer]  # state, which keeps its address, and numbers
    results: list[Buffer]
    faults: list[int]


def lowered(graph: Graph, interface: Interface) -> tuple[list[Launch], Graph]:
    """Plans what fusion or tuning has changed. The graph gains what the launches allocate."""
    launches, made = [], dict(graph.made)
    free = 1 + max((*made, *(x.slot for x in (*interface.windows, *interface.fixed))), default=0)
    for node in graph.nodes:
        plan, work, slots = plan_from(graph.target, free), node.work, {}
        if isinstance(work, Chain):
            plan_chain(plan, work.steps, work.operands, work.out)
        elif isinstance(work, Product):
            slots[work.plan(plan, work.epilogue).slot] = work.out.slot
        elif isinstance(work, Reader):
            work.plan(plan, Chain((), (work.source,), work.source))
        elif isinstance(work, Choice):
            plan.choose(work)
        else:
            plan.launches.append(work)
        made.update((x.slot, x) for x in plan.allocations)
        free += len(plan.allocations)
        launches += [
            replace(x, op=node.name, frozen=graph.frozen)
            for x in renamed(tuple(plan.launches), slots)
        ]
    return launches, replace(graph, made=made)


class Program:
    """Its plan's slots are the windows, the fixed ones, any tickets, the results and the rest."""

    def __init__(self, graph: Graph, interface: Interface, arena: Arena) -> None:
        self.device = device = arena.storage.device
        self.interface, self._arena = interface, arena
        inputs = [*interface.windows, *interface.fixed]
        launches, graph = lowered(graph, interface)
        if graph.joins:
            launches = joined(launches, graph, device)
        self._tickets: Storage | None = None
        if tickets := [x for launch in launches for x in launch.buffers if x.slot == TICKETS.slot]:
            inputs.append(max(tickets, key=bytes_of))
            self._tickets = device.upload(np.zeros(inputs[-1].shape, TICKETS.dtype))
        # A lone program has barriers between its bodies, so each may reuse what the last has freed.
        steps = [x.slots for y in launches for x in (y.grid[0] == 1 and y.members) or [y]]
        self._offsets, self.arena_bytes = packed(Lifetimes(steps, graph.temporaries()))

        own = interface.results + [graph.made[x] for x in (*self._offsets, *interface.faults[:1])]
        slots = {x.slot: i for i, x in enumerate([*inputs, *own])}
        assert len(slots) == len(inputs) + len(own), "two buffers have one slot"
        slots |= dict.fromkeys(interface.faults, len(slots) - 1)
        self.plan = plan = Plan(graph.target, renamed(tuple(inputs), slots))
        plan.overwritten = [slots[x.slot] for x in interface.fixed if x.slot in graph.kept]
        plan.overwritten += [len(inputs) - 1] if self._tickets else []
        plan.allocations = [*renamed(tuple(own), slots)]
        plan.launches = [*renamed(tuple(launches), slots)]
        plan.outputs = renamed(tuple(interface.results), slots)
        plan.fault_slot = slots[interface.faults[0]] if interface.faults else None
        self.launches = launches  # with the graph's slots, in which each op has its own fault flag

        self.has_run, self._suits = False, graph.target
        self._result_sizes = [x.layout.nbytes for x in interface.results]
        self._base: int | None = None
        self._temporaries: list[int] = []
        self._replayer = _Replayer(self) if device.capture and plan.launches else None

    def is_outdated(self) -> bool:
        """Whether tuning has since picked other candidates, whose bits eager ops now give."""
        target = self.device.target
        if target is not self._suits and self.plan.suits(target):
            self._suits = target
        return target is not self._suits

    @cached_property
    def _run(self) -> Run:
        return self.device.load(self.plan, range(len(self.plan.launches)))

    @cached_property
    def _each_launch(self) -> list[tuple[str, str, Run]]:
        return load_each(self.device, self.plan, [x.op for x in self.launches])

    def _move_to_arena(self) -> None:
        self._arena.reserve(self.arena_bytes)
        self._base = base = self._arena.storage.address
        self._temporaries = [base + offset for offset in self._offsets.values()]
        if self.interface.faults:
            self._temporaries.append(self.device.fault_flag.address)

    def run(self, windows: Sequence[Window], fixed: list[Any]) -> list[Storage]:
        """`fixed` has the addresses of the state, and the numbers. Returns the results."""
        device, arena = self.device, self._arena.storage
        if arena.address != self._base or arena.nbytes < self.arena_bytes:
            self._move_to_arena()
        results = [*map(device.allocate, self._result_sizes)]
        if self._tickets:
            fixed = [*fixed, self._tickets.address]
        watched = observers.profilers or open_scopes
        if watched or not (self._replayer and self._replayer.replay(windows, fixed, results)):
            values = [storage.address + start for storage, start in windows]
            values += fixed
            values += [storage.address for storage in results]
            values += self._temporaries
            try:
                if observers.profilers:
                    run_timed(device, self._each_launch, values)
                else:
                    self._run(values)
            except KernelFault:  # which ends a launch with some of its tickets taken
                if self._tickets:
                    device.write(self._tickets, np.zeros(self._tickets.nbytes, np.uint8))
                raise
        if self.interface.faults:
            device.may_have_faulted = True
        self.has_run = True
        return results


class _Replayer:
    """Runs a program as a CUDA graph, which freezes addresses and numbers.

    A steady loop gets the same few blocks from the allocator again and again, and then a graph for
    each set of them makes a run one driver call. Until then, and for blocks that never come again,
    small windows and the results are copied through buffers of the program's own.
    """

    def __init__(self, program: Program) -> None:
        self._program = weakref.proxy(program)
        self._direct: Graphs = {}
        self._staged: Graphs = {}
        self._sizes = [x.layout.nbytes for x in program.interface.windows]
        self._stages: dict[int, Window] = {}  # by the window's number
        self._addresses: dict[int, int] = {}  # of the large windows that have not moved yet
        self._results: list[Storage] = []

    def _place(self, i: int, address: int) -> int:
        """Where a staged graph reads window `i`."""
        if i not in self._stages:
            size = self._sizes[i]
            if size >= _LARGE_BYTES and self._addresses.setdefault(i, address) == address:
                return address
            # The same alignment keeps the same loads, and with them the order of a sum.
            phase = address % VECTOR_BYTES
            self._stages[i] = self._program.device.allocate(phase + size), phase
        stage, phase = self._stages[i]
        return stage.address + phase

    def _capture(self, places: list[int], fixed: list[Any], results: list[Storage]) -> Any:
        program = self._program
        values = [*places, *fixed, *(y.address for y in results), *program._temporaries]
        return program.device.capture(partial(program._run, values))

    def replay(self, windows: Sequence[Window], fixed: list[Any], results: list[Storage]) -> bool:
        """Returns False, having done nothing, if there is no graph for these values yet."""
        program = self._program
        places = [x.address + start for x, start in windows]
        rest = marshal.dumps((fixed, program._base), 2)  # it tells 0.0 from -0.0
        if windows or results:
            key = rest, *places, *[y.address for y in results]
            graph = _met(self._direct, key)
            if not callable(graph) and graph >= _MEETINGS_BEFORE_CAPTURE:
                graph = self._direct[key] = self._capture(places, fixed, results)
            if callable(graph):
                graph()
                return True

        device, places = program.device, [self._place(i, x) for i, x in enumerate(places)]
        if not (graph := _met(self._staged, key := (rest, *places))):
            return False
        if not callable(graph):
            self._results = self._results or [device.allocate(y.nbytes) for y in results]
            graph = self._staged[key] = self._capture(places, fixed, self._results)
        for i, stage in self._stages.items():
            if self._sizes[i]:
                device.copy(*windows[i], *stage, self._sizes[i])
        graph()
        for own, result in zip(self._results, results, strict=True):
            if own.nbytes:
                device.copy(own, 0, result, 0, own.nbytes)
        return True


def _met(graphs: Graphs, key: Any) -> Any:
    """The key's graph, or else how often it has come before. Those met longest ago are dropped."""
    known = graphs.pop(key, 0)
    if len(graphs) >= _MOST_GRAPHS:
        del graphs[next(iter(graphs))]
    graphs[key] = known if callable(known) else known + 1
    return known
