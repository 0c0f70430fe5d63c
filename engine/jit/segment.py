"""A segment: the ops that a trace has deferred, and not yet run."""

from __future__ import annotations

import sys
from itertools import compress
from typing import Any

from ...kernels.dtypes import uint8
from ...kernels.layout import Layout
from ...kernels.plan import Buffer
from ..device.base import Device, Storage
from ..dispatch import LoadedPlan, Places
from .graph import Graph, Node
from .program import Interface, Window


def _bytes(slot: int, nbytes: int) -> Buffer:
    return Buffer(slot, Layout.dense((nbytes,), uint8))


class Segment:
    """Memory from outside is either state, or a window onto the part of a storage that is read.

    So `structure` holds no address, no number and no offset of a batch within its data set.
    """

    def __init__(self, device: Device, spare: dict[int, Storage]) -> None:
        """`spare` has unused storages by slot, which cost less to use again than to make."""
        self.device, self._spare = device, spare
        # For each op: its plan, its first new slot, and a slot and an offset for each input.
        self.calls: list[tuple[Any, ...]] = []
        self.windows: list[Window] = []
        self.fixed: list[Any] = []  # addresses of state, and numbers
        self.state: dict[Storage, int] = {}
        self.made: dict[int, Storage] = {}
        self._window_slots: dict[tuple[Storage, int, int], int] = {}
        self._sizes: list[tuple[int, int]] = []  # the slots of state, with their bytes
        self.slots = 0

    def _new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def _window(self, storage: Storage, offset: int, layout: Layout) -> tuple[int, int]:
        low, high = layout.reach
        start = offset + low * layout.dtype.itemsize
        key = storage, start, (high - low) * layout.dtype.itemsize
        if key not in self._window_slots:
            self._window_slots[key] = self._new_slot()
            self.windows.append((storage, start))
        return self._window_slots[key], offset - start

    def add(self, loaded: LoadedPlan, inputs: Any, places: Places) -> None:
        """Defers an op, and extends `places` with storages for its outputs."""
        # This runs for every op of every step, hence its plain locals.
        call: list[Any] = [loaded, 0]
        state, spare = self.state, self._spare
        for i, place in enumerate(places):
            if place is None:
                if inputs[i] is not None:
                    call += self._new_slot(), 0
                    self.fixed.append(inputs[i])
                continue
            storage, offset = place
            slot = storage.slot
            if slot is None:
                if not storage.is_state:
                    slot, offset = self._window(storage, offset, inputs[i]._layout)
                elif (slot := state.get(storage)) is None:
                    slot = state[storage] = self.slots
                    self.slots = slot + 1
                    self.fixed.append(storage.address)
                    self._sizes.append((slot, storage.nbytes))
            call.append(slot)
            call.append(offset)
        slot = call[1] = self.slots
        for nbytes in loaded.sizes:
            storage = spare.pop(slot) if slot in spare else Storage(self.device, None, 0, slot)
            self.made[slot] = storage
            storage.device = self.device
            storage.nbytes = nbytes
            storage.is_state = False
            places.append((storage, 0))
            slot += 1
        self.slots = slot
        self.calls.append(tuple(call))

    def swap(self, old: Storage, new: Storage) -> None:
        """`Storage.swap`, for two that may both have slots here."""
        old.swap(new)
        if old in self.state:
            self.state[new] = self.state.pop(old)
        for storage in (old, new):
            if storage.slot is not None:
                self.made[storage.slot] = storage

    def holds(self, storage: Storage) -> bool:
        return storage.slot is not None or storage in self.state

    def take_results(self) -> list[Storage]:
        """Removes from `made` what something else still references."""
        counts = map(sys.getrefcount, self.made.values())  # 2 with no holder but the dict and map
        return [*map(self.made.pop, [*compress(self.made, map((2).__lt__, counts))])]

    def structure(self, results: list[Storage]) -> tuple[Any, ...]:
        """Segments with equal structures can share a program."""
        windows = tuple([(slot, key[2]) for key, slot in self._window_slots.items()])
        return tuple(self.calls), windows, tuple(self._sizes), tuple([y.slot for y in results])


def graph_of(structure: tuple[Any, ...], device: Device) -> tuple[Graph, Interface]:
    calls, windows, state, results = structure
    fixed: dict[int, Buffer] = {}
    made: dict[int, Buffer] = {}
    state_bytes = dict(state)
    nodes, faults, kept = [], [], set(results)
    for loaded, first, *where in calls:
        plan, pairs = loaded.plan, zip(where[::2], where[1::2], strict=True)
        inputs = tuple(x and _at(x, *next(pairs)) for x in plan.inputs)
        for x in filter(None, inputs):
            if x.by_value:
                fixed[x.slot] = x
            elif x.slot in state_bytes:
                whole = Layout.dense((state_bytes[x.slot] // x.dtype.itemsize,), x.dtype)
                fixed[x.slot] = Buffer(x.slot, whole)
        shift = first - len(inputs)
        own = {x.slot + shift: _at(x, x.slot + shift, 0) for x in plan.allocations}
        overwritten = {inputs[i].slot for i in loaded.op.writes}
        outputs = tuple(
            _at(y, y.slot + shift, y.offset) for y in plan.outputs if y.slot + shift in own
        )
        nodes.append(
            Node(loaded.op.name, loaded.op, inputs, outputs, frozenset({*own, *overwritten}))
        )
        made |= own
        kept |= overwritten & state_bytes.keys()
        faults += [] if plan.fault_slot is None else [plan.fault_slot + shift]
    interface = Interface(
        [_bytes(*window) for window in windows],
        [fixed[slot] for slot in sorted(fixed)],
        [made[slot] for slot in results],
        faults,
    )
    return Graph(device.target, nodes, made, frozenset({*kept, *faults})), interface


def _at(x: Buffer, slot: int, offset: int) -> Buffer:
    return Buffer(slot, x.layout, offset, x.by_value)
