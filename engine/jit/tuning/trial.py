"""Runs a problem's candidates on scratch memory, as a program would run them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from ....kernels.dtypes import FLOATS
from ....kernels.layout import VECTOR_BYTES, Layout
from ....kernels.plan import Buffer, Choice, Launch, Plan
from ...device.base import Device, Storage
from ...device.report import fits
from ..graph import renamed
from ..passes.expand import plan_from

_SAMPLE_SECONDS = 1e-3  # long beside a clock's step and a graph's launch
_MOST_REPEATS = 50
_WORKSPACE = 2**40  # the first of the slots that no graph has


def _span(views: Sequence[Buffer]) -> tuple[int, int]:
    """The bytes of their slot that some buffers reach, from where 16 bytes begin for them."""
    ends = [x.offset + end * x.dtype.itemsize for x in views for end in x.layout.reach]
    aligned = next((x.offset for x in views if x.layout.aligned), 0)
    return min(ends) - (min(ends) - aligned) % VECTOR_BYTES, max(ends)


class Scratch:
    """Memory with drawn values, in place of each slot that a problem reads or writes."""

    def __init__(self, device: Device, choice: Choice) -> None:
        self.device, self.choice = device, choice
        self._outputs = {y.slot for y in choice.outputs}
        self._rng = np.random.default_rng(0)
        self._blocks: dict[int, tuple[Storage, int, Buffer]] = {}

    def value(self, slot: int, views: Sequence[Buffer]) -> Any:
        """An address or a number."""
        x = views[0]
        if x.by_value:
            return x.dtype.type(1).item()
        if slot not in self._blocks:
            low, high = _span(views)
            drawn = self._rng.random((high - low) // x.dtype.itemsize, np.float32) - 0.5
            # Zero is a valid index, and is how a ticket must start.
            data = (drawn if x.dtype in FLOATS else (drawn > 0) & (x.dtype == bool)).astype(x.dtype)
            self._blocks[slot] = self.device.upload(data), low, x
        storage, low, _ = self._blocks[slot]
        return storage.address - low

    def results(self, run: Callable[[], None]) -> list[np.ndarray]:
        """The outputs' memory after `run`. What it leaves unwritten is zero."""
        blocks = [self._blocks[slot] for slot in self._outputs]
        arrays = [np.zeros(storage.nbytes // x.dtype.itemsize, x.dtype) for storage, _, x in blocks]
        for (storage, *_), array in zip(blocks, arrays, strict=True):
            self.device.write(storage, array)
        run()
        for (storage, *_), array in zip(blocks, arrays, strict=True):
            self.device.read(storage, 0, array)
        return arrays


class Trial:
    """One candidate."""

    def __init__(self, scratch: Scratch, candidate: Any, frozen: bool) -> None:
        self.candidate, self._scratch, self._device = candidate, scratch, scratch.device
        self._plan = plan = plan_from(scratch.device.target, _WORKSPACE)
        scratch.choice.fill(plan, candidate)
        self.launches: list[Launch] = [replace(x, frozen=frozen) for x in plan.launches]

    def fits(self) -> bool:
        """Compiles it, and says whether the chip holds it with no spill. Any thread may ask."""
        return all(fits(self._device, x) for x in self.launches)

    @cached_property
    def _run(self) -> Callable[[], None]:
        device, views = self._device, dict[int, list[Buffer]]()
        for launch in self.launches:
            for x in launch.buffers:
                views.setdefault(x.slot, []).append(x)
        given = [slot for slot in views if slot < _WORKSPACE]
        slots = {slot: i for i, slot in enumerate(given + [x.slot for x in self._plan.allocations])}
        plan = Plan(device.target, [_whole(slots[slot], views[slot]) for slot in given])
        plan.overwritten = [slots[y.slot] for x in self.launches for y in x.written]
        plan.allocations = [*renamed(tuple(self._plan.allocations), slots)]
        plan.launches = [*renamed(tuple(self.launches), slots)]
        self._workspace = [device.allocate(x.layout.nbytes) for x in plan.allocations]
        values = [self._scratch.value(slot, views[slot]) for slot in given]
        values += [x.address for x in self._workspace]
        run = device.load(plan, range(len(plan.launches)))
        return lambda: run(values)

    @cached_property
    def results(self) -> list[np.ndarray]:
        return self._scratch.results(self._run)

    def agrees_with(self, other: Trial) -> bool:
        """Whether their results differ by no more than another order of a sum can make them."""
        dtypes = {self._scratch.choice.dtype, *(y.dtype for y in other.results)} & FLOATS
        tolerance = max(1e-4, *(2 * float(ml_dtypes.finfo(dtype).eps) for dtype in dtypes))
        for ours, theirs in zip(self.results, other.results, strict=True):
            ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
            scale = np.abs(theirs).max(initial=0, where=np.isfinite(theirs))
            if not np.allclose(ours, theirs, 0, tolerance * scale, equal_nan=True):
                return False
        return True

    @cached_property
    def _repeated(self) -> tuple[int, Callable[[], None]]:
        run, device = self._run, self._device
        run()
        repeats = min(math.ceil(_SAMPLE_SECONDS / max(self._time(run), 1e-9)), _MOST_REPEATS)

        def repeated() -> None:
            for _ in range(repeats):
                run()

        replay = device.capture(repeated) if device.capture else repeated
        replay()  # a graph's first launch uploads it
        return repeats, replay

    def _time(self, run: Callable[[], None]) -> float:
        start = self._device.mark_time()
        run()
        return self._device.seconds_between(start, self._device.mark_time())

    def seconds(self) -> float:
        """One sample of its time, in a graph where there are graphs."""
        repeats, replay = self._repeated
        return self._time(replay) / repeats


def _whole(slot: int, views: Sequence[Buffer]) -> Buffer:
    x = views[0]
    if x.by_value:
        return replace(x, slot=slot)
    return Buffer(slot, Layout.dense((_span(views)[1] // x.dtype.itemsize,), x.dtype))
