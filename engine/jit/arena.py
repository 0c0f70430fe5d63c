"""Packs temporaries into one block of memory, by their lifetimes."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ...kernels.layout import VECTOR_BYTES
from ...kernels.target import cdiv
from ..device.base import Device, Storage

_LINE_BYTES = 128  # a GPU's cache line
_SMALL_BYTES = 4096  # a temporary below this may straddle one more line, and needs no padding


class Lifetimes:
    """A temporary lives from the first to the last of the steps that use its slot."""

    def __init__(self, steps: Sequence[Collection[int]], sizes: Mapping[int, int]) -> None:
        uses = [(slot, i) for i, slots in enumerate(steps) for slot in slots if slot in sizes]
        slots, self._users = np.array(sorted(uses), int).reshape(-1, 2).T
        self.slots, self._starts = np.unique(slots, return_index=True)
        self.sizes = np.array([sizes[slot] for slot in self.slots], int)

    def ends(self, times: np.ndarray | None = None) -> list[np.ndarray]:
        """Each one's first time and its last, if the steps run at these, or else in their order."""
        uses = self._users if times is None else times[self._users]
        return [f.reduceat(uses, self._starts) for f in (np.minimum, np.maximum)]

    def peak(self, times: np.ndarray | None = None) -> int:
        order = np.argsort(np.concatenate(self.ends(times)), kind="stable")
        return int(np.concatenate([self.sizes, -self.sizes])[order].cumsum().max(initial=0))


def packed(lives: Lifetimes) -> tuple[dict[int, int], int]:
    """An offset for each slot, and the size of the whole.

    Each goes into the lowest gap that is free for the whole of its life. Two orders are tried: the
    largest first, and before all others those that live when the most is in use.
    """
    (first, last), sizes = lives.ends(), lives.sizes
    in_use = np.zeros(last.max(initial=0) + 1, int)
    for start, end, size in zip(first, last, sizes, strict=True):
        in_use[start : end + 1] += size
    crowds = np.array([in_use[a : b + 1].max() for a, b in zip(first, last, strict=True)])

    def stops_for(order: np.ndarray) -> np.ndarray:
        stops = np.zeros_like(sizes)
        for i in order:
            unit, offset = _LINE_BYTES if sizes[i] >= _SMALL_BYTES else VECTOR_BYTES, 0
            beside = (first <= last[i]) & (first[i] <= last) & (stops > 0)
            for start, stop in sorted(np.array([stops - sizes, stops]).T[beside].tolist()):
                if offset + sizes[i] <= start:
                    break
                offset = max(offset, cdiv(stop, unit) * unit)
            stops[i] = offset + sizes[i]
        return stops

    orders = np.lexsort((first, -sizes)), np.lexsort((first, -sizes, -crowds))
    stops = min(map(stops_for, orders), key=lambda x: x.max(initial=0))
    offsets = zip(lives.slots.tolist(), (stops - sizes).tolist(), strict=True)
    return dict(offsets), int(stops.max(initial=0))


class Arena:
    """The memory that the programs of one function share on a device, as they never overlap."""

    def __init__(self, device: Device) -> None:
        self.storage: Storage = device.allocate(0)

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.storage.nbytes:
            device = self.storage.device
            self.storage = device.allocate(0)  # so that both are never held at once
            self.storage = device.allocate(nbytes)
