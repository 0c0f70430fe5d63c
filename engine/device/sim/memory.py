"""Simulated device memory, which is handed out as torch's caching allocator does it."""

import weakref
from collections import defaultdict, deque

import numpy as np

from .streams import Queue, drain_device, lock

# A device address has its device's number above these bits, so the host cannot follow it.
ADDRESS_BITS = 52

_ALIGNMENT = 512
_SPARE_BYTES = 1 << 30

_spare: defaultdict[tuple[Queue, int], list[np.ndarray]] = defaultdict(list)
_freed: deque[tuple[Queue, np.ndarray]] = deque()  # filled by finalisers, which may run anywhere
_spare_bytes = 0


def host_address(address: int, device: int) -> int:
    """Where the bytes of a device address really are."""
    if address and address >> ADDRESS_BITS != device + 1:
        raise RuntimeError(f"an illegal address, {address:#x}, is not in this GPU's memory")
    return address % (1 << ADDRESS_BITS)


def _take(queue: Queue, size: int) -> np.ndarray:
    """A freed block is reused at once on the stream that allocated it, whoever else may use it."""
    global _spare_bytes
    with lock:
        while _freed:
            owner, block = _freed.popleft()
            _spare[owner, block.size].append(block)
            _spare_bytes += block.size
        if _spare[queue, size]:
            _spare_bytes -= size
            return _spare[queue, size].pop()
        if _spare_bytes > _SPARE_BYTES:
            for device in {owner.device for owner, _ in _spare}:
                drain_device(device)  # as cudaFree does
            _spare.clear()
            _spare_bytes = 0
    room = np.empty(size + _ALIGNMENT, np.uint8)
    block = room[-room.ctypes.data % _ALIGNMENT :][:size]
    block[: 1 << 24] = 0xFF  # NaN in every float type
    return block


class Block:
    """An allocation. Queued work does not keep it from being reused, just as on a GPU."""

    def __init__(self, queue: Queue, nbytes: int) -> None:
        self.queue = queue
        block = _take(queue, -(-nbytes // _ALIGNMENT) * _ALIGNMENT)
        # The collector would finalise this object even if a storage in a cycle then revives it.
        # It does not track arrays, so the view dies only when nothing can.
        self.bytes = block[:]
        weakref.finalize(self.bytes, _freed.append, (queue, block)).atexit = False
