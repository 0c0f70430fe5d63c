"""A segment: the ops that a trace has deferred, and not yet run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ...kernels.dtypes import uint8
from ...kernels.layout import Layout
from ...kernels.plan import Buffer
from ..device.base import NO_BLOCK, NOT_RUN, Device, Storage
from ..dispatch import LoadedPlan
from ..mutation import still_held
from ..tensor import Tensor
from .graph import Graph, Node
from .program import Interface, Window

_MOST_OPS = 4096  # since compiling a segment takes more than linear time

# The calls, the bytes of each window and of each piece of state, and the slots of the results.
Structure = tuple[list[Any], list[int], list[int], list[int]]


class Segment:
    """Memory from outside is either state, or a window onto the part of a storage that is read.

    So a structure holds no address, no number and no offset of a batch within its data set, and
    segments with equal structures can share a program.
    """

    def __init__(self, device: Device, spare: list[Storage]) -> None:
        """`spare` has unused storages, which cost less to use again than to make."""
        self.device, self._spare = device, spare
        self.room = _MOST_OPS
        self._made: list[Storage] = []  # by slot
        self.state: dict[Storage, int] = {}  # these two give numbers in the order of first use
        self._windows: dict[tuple[Storage, int, int], int] = {}
        self._numbers: list[Any] = []
        # For each op: its plan, then a kind, a number and an offset for each tensor that it takes.
        self._calls: list[Any] = []

    def add(self, loaded: LoadedPlan, inputs: Sequence[Any]) -> list[Storage]:
        """Defers an op, and returns a storage for each block that it asks for."""
        # This runs for every op of every step, so it leaves all that it can to `graph_of`.
        calls, state, spare, known, made = self._calls, self.state, self._spare, self._made, []
        count, before = len(known), (len(calls), len(self._numbers), len(state), len(self._windows))
        calls.append(loaded)
        for x in inputs:
            if isinstance(x, Tensor):
                storage = x._storage
                if (slot := storage.slot) is not None:
                    if slot >= count or known[slot] is not storage:
                        self._cut_back(*before)
                        raise RuntimeError(NOT_RUN)
                    calls += "made", slot, x._offset
                elif storage.is_state:
                    calls += "state", state.setdefault(storage, len(state)), x._offset
                else:
                    calls += self._window(storage, x._offset, x._layout)
            elif x is not None:
                self._numbers.append(x)
        for nbytes in loaded.sizes:
            storage = spare.pop() if spare else Storage(self.device, NO_BLOCK, 0)
            storage.device, storage.nbytes = self.device, nbytes
            storage.slot, storage.is_state = len(known), False
            known.append(storage)
            made.append(storage)
        self.room -= 1
        return made

    def _cut_back(self, calls: int, numbers: int, state: int, windows: int) -> None:
        """To these lengths, so that a refused op leaves nothing behind."""
        del self._calls[calls:], self._numbers[numbers:]
        self.state = {x: number for x, number in self.state.items() if number < state}
        self._windows = {x: number for x, number in self._windows.items() if number < windows}

    def _window(self, storage: Storage, offset: int, layout: Layout) -> tuple[str, int, int]:
        (low, high), itemsize = layout.reach, layout.dtype.itemsize
        key = storage, offset + low * itemsize, (high - low) * itemsize
        return "window", self._windows.setdefault(key, len(self._windows)), -low * itemsize

    def note_swap(self, old: Storage, new: Storage) -> None:
        if old in self.state:
            self.state[new] = self.state.pop(old)
        for storage in (old, new):
            if storage.slot is not None:
                self._made[storage.slot] = storage

    def close(self) -> tuple[Structure, list[Window], list[Any], list[Storage]]:
        """The structure, what `Program.run` takes, and the storages that are still referenced."""
        made = self._made
        windows, window_sizes, results, slots = [], [], [], []
        addresses, state_sizes = [0] * len(self.state), [0] * len(self.state)
        for storage, start, nbytes in self._windows:
            windows.append((storage, start))
            window_sizes.append(nbytes)
        for storage, number in self.state.items():
            addresses[number], state_sizes[number] = storage.address, storage.nbytes
        for slot, is_held in enumerate(still_held(made)):
            if not is_held:
                self._spare.append(made[slot])
            elif made[slot].nbytes >= 0:  # a traceback may hold even the fault flag's
                results.append(made[slot])
                slots.append(slot)
        made.clear()  # or a traceback that holds this segment would hold the spare ones
        structure = self._calls, window_sizes, state_sizes, slots
        return structure, windows, addresses + self._numbers, results


def graph_of(structure: Structure, device: Device) -> tuple[Graph, Interface]:
    """Its slots are the windows, the state, what the ops make, and then the numbers."""
    calls, window_sizes, state_sizes, results = structure
    firsts = {"window": 0, "state": len(window_sizes), "made": len(window_sizes + state_sizes)}
    first_number = firsts["made"] + sum(len(x.sizes) for x in calls if isinstance(x, LoadedPlan))
    state: dict[int, Buffer] = {}
    made: dict[int, Buffer] = {}
    numbers: list[Buffer] = []
    nodes, faults = [], []
    kept = {firsts["made"] + slot for slot in results}
    items: Iterator[Any] = iter(calls)

    def placed(x: Buffer) -> Buffer:
        if x.by_value:
            numbers.append(_at(x, first_number + len(numbers), 0))
            return numbers[-1]
        kind, number, offset = next(items), next(items), next(items)
        slot = firsts[kind] + number
        if kind == "state":
            whole = Layout.dense((state_sizes[number] // x.dtype.itemsize,), x.dtype)
            state[slot] = Buffer(slot, whole)
        return _at(x, slot, offset)

    for loaded in items:
        plan = loaded.plan
        inputs = tuple(x and placed(x) for x in plan.inputs)
        shift = firsts["made"] + len(made) - len(inputs)
        own = {x.slot + shift: _at(x, x.slot + shift, 0) for x in plan.allocations}
        overwritten = {inputs[i].slot for i in loaded.op.writes}
        outputs = tuple(
            _at(y, y.slot + shift, y.offset) for y in plan.outputs if y.slot + shift in own
        )
        writes = frozenset({*own, *overwritten})
        nodes.append(Node(loaded.op.name, loaded.op, inputs, outputs, writes, plan.target))
        made |= own
        kept |= overwritten & state.keys()
        faults += [] if plan.fault_slot is None else [plan.fault_slot + shift]
    interface = Interface(
        [Buffer(slot, Layout.dense((nbytes,), uint8)) for slot, nbytes in enumerate(window_sizes)],
        [*(state[slot] for slot in sorted(state)), *numbers],
        [made[firsts["made"] + slot] for slot in results],
        faults,
    )
    return Graph(device.target, nodes, made, frozenset({*kept, *faults})), interface


def _at(x: Buffer, slot: int, offset: int) -> Buffer:
    return Buffer(slot, x.layout, offset, x.by_value)
