"""`DeviceLoader`, for a data set that fits on the device."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..engine.device import DeviceLike, get_device
from ..engine.dispatch import apply
from ..engine.ops.creation import arange
from ..engine.ops.random import Permute
from ..engine.tensor import Tensor
from ..kernels.dtypes import int64
from .arguments import at_least, common_length
from .position import Position


class DeviceLoader:
    """Keeps arrays on the device, and gives tuples of their rows as tensors, a batch at a time.

        for images, labels in DeviceLoader(x, y, batch_size=256):
            loss = F.cross_entropy(model(images / 255), labels)

    Kernels shuffle and gather, so a batch costs no upload and no wait. Each pass has a new order,
    which depends only on `seed`; with none, one comes from `tilegrad.random`.
    """

    def __init__(
        self,
        *arrays: Any,
        batch_size: int,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
        device: DeviceLike = None,
    ) -> None:
        self._length, self._device = common_length(self, arrays), get_device(device)
        self._batch_size = at_least(1, self, "batch_size", batch_size)
        self._shuffle, self._drop_last = shuffle, drop_last
        self._tensors = [Tensor(array, device=self._device) for array in arrays]
        self._position = Position(seed)

    def __len__(self) -> int:
        """The number of batches in a pass."""
        whole, left = divmod(self._length, self._batch_size)
        return whole + bool(left and not self._drop_last)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        this_pass, first = self._position.begin()
        key = self._key(this_pass)
        batches = (self._batch(key, i * self._batch_size) for i in range(first, len(self)))
        return self._position.follow(this_pass, batches)

    def _key(self, this_pass: int) -> list[Tensor]:
        return [Tensor(number, int64, self._device) for number in (self._position.seed, this_pass)]

    def _shuffled(self, key: list[Tensor], start: int, size: int) -> Tensor:
        """The numbers of `size` rows, from the place `start` on in a pass's order."""
        return apply(Permute(size), *key, start, self._length)

    def _batch(self, key: list[Tensor], start: int) -> tuple[Tensor, ...]:
        # `start` reaches the kernels as data. As a slice, it would need a plan for each batch.
        size = min(self._batch_size, self._length - start)
        if self._shuffle:
            rows = self._shuffled(key, start, size)
        else:
            rows = arange(size, device=self._device) + start
        return tuple(x[rows] for x in self._tensors)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, between passes or in the middle of one."""
        return self._position.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on with the batch that would have come after `state_dict`."""
        self._position.load_state_dict(state)
