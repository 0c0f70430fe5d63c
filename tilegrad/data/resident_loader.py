"""`ResidentLoader`, whose batches a static trace gathers for itself."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np

from ..engine.mutation import make_state
from ..engine.ops.creation import zeros
from ..engine.tensor import Tensor
from .device_loader import DeviceLoader


class ResidentLoader(DeviceLoader):
    """Has the whole batches that a `DeviceLoader` would give, but leaves them to `gather`.

    A pass puts its order on the device and gives an empty tuple for each batch, so a step needs no
    argument, and finds all that it reads at addresses that never change.
    """

    def __init__(self, *arrays: np.ndarray, batch_size: int) -> None:
        super().__init__(*arrays, batch_size=batch_size, drop_last=True)
        self._rows = zeros((len(self), batch_size), "int32", self._device)
        for x in (self._rows, *self._tensors):
            make_state(x)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        this_pass, first = self._position.begin()
        order = self._shuffled(self._key(this_pass), 0, self._rows.size)
        self._rows.set_value(order.reshape(self._rows.shape))
        return self._position.follow(this_pass, repeat((), len(self) - first))

    def gather(self, number: Tensor) -> tuple[Tensor, ...]:
        """The batch with this number in the present pass."""
        rows = self._rows[number]
        return tuple(x[rows] for x in self._tensors)
