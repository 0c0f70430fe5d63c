"""Which launches must wait for which, from what they declare that they read and write."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...kernels.plan import Buffer, Launch

_ORIGIN = np.empty(1, np.uint8)


def _bytes(x: Buffer) -> np.ndarray:
    """An array with the addresses that `x` would have if its slot began at `_ORIGIN`."""
    size, start = x.dtype.itemsize, as_strided(_ORIGIN, (2,), (x.offset,))[1:]
    return as_strided(start, (*x.shape, size), (*(size * s for s in x.strides), 1))


@lru_cache(4096)
def _share_bytes(a: Buffer, b: Buffer) -> bool:
    return bool(np.may_share_memory(_bytes(a), _bytes(b), max_work=1000))  # type: ignore[arg-type]


def overlap(a: Buffer, b: Buffer) -> bool:
    """Views of one slot may not, as the phases of a strided convolution do not."""
    return a.slot == b.slot and (a == b or _share_bytes(a, b))


def dependencies(launches: Sequence[Launch]) -> list[set[int]]:
    """For each launch, the earlier ones that it must follow. Some are implied by others."""
    writer: defaultdict[int, dict[Buffer, int]] = defaultdict(dict)  # by slot and view: the last
    readers: defaultdict[int, dict[Buffer, list[int]]] = defaultdict(dict)  # those since
    found = []
    for number, launch in enumerate(launches):
        read, written = set(launch.buffers), set(launch.written)
        waits = {i for x in read for y, i in writer[x.slot].items() if overlap(x, y)}
        for x in written:
            waits.update(*(users for y, users in readers[x.slot].items() if overlap(x, y)))
        for x in read - written:
            readers[x.slot].setdefault(x, []).append(number)
        for x in written:
            writer[x.slot][x], readers[x.slot][x] = number, []
        found.append(waits)
    return found


def longest_chain(launches: Sequence[Launch]) -> int:
    """How many launches must run one after another, however large the chip."""
    lengths: list[int] = []
    for waits in dependencies(launches):
        lengths.append(1 + max((lengths[i] for i in waits), default=0))
    return max(lengths, default=0)
