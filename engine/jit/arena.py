"""Packs temporaries into one block of memory, by their lifetimes."""

from collections.abc import Mapping

from ...kernels.layout import VECTOR_BYTES
from ...kernels.target import cdiv
from ..device.base import Device, Storage

_LINE_BYTES = 128  # a GPU's cache line
_SMALL_BYTES = 4096  # a temporary below this may straddle one more line, and needs no padding


def packed(sizes: Mapping[int, int], lives: Mapping[int, range]) -> tuple[dict[int, int], int]:
    """An offset for each slot, and the size of the whole.

    The largest goes first, each into the lowest gap that is free for the whole of its life.
    """
    spans: dict[int, range] = {}
    for slot in sorted(sizes, key=lambda slot: -sizes[slot]):
        unit = _LINE_BYTES if sizes[slot] >= _SMALL_BYTES else VECTOR_BYTES
        life, size, offset = lives[slot], sizes[slot], 0
        neighbours = (
            span
            for other, span in spans.items()
            if lives[other].start < life.stop and life.start < lives[other].stop
        )
        for span in sorted(neighbours, key=lambda span: span.start):
            if offset + size <= span.start:
                break
            offset = max(offset, cdiv(span.stop, unit) * unit)
        spans[slot] = range(offset, offset + size)
    total = max((span.stop for span in spans.values()), default=0)
    return {slot: span.start for slot, span in spans.items()}, total


class Arena:
    """The memory that the programs of one function share on a device, as they never overlap."""

    def __init__(self, device: Device) -> None:
        self.storage: Storage = device.allocate(0)

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.storage.nbytes:
            device = self.storage.device
            self.storage = device.allocate(0)  # so that both are never held at once
            self.storage = device.allocate(nbytes)
