"""`StreamedLoader`, for arrays that stay on the host."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..engine.device import get_device
from ..engine.tensor import Tensor
from .device_loader import DeviceLoader
from .loader import seeded
from .position import Position
from .transform import Transform
from .workers import prefetched


class StreamedLoader(DeviceLoader):
    """Gives the whole batches that a `DeviceLoader` would, but uploads them one at a time.

    `augment` changes each image of the first array, which is (N, channels, height, width).
    """

    def __init__(
        self, *arrays: np.ndarray, batch_size: int, augment: Transform | None, workers: int
    ) -> None:
        self._arrays, self._augment, self._workers = arrays, augment, workers
        self._length, self._batch_size, self._drop_last = len(arrays[0]), batch_size, True
        self._device, self._position = get_device(), Position()

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        this_pass, first = self._position.begin()
        order = self._shuffled(self._key(this_pass), 0, self._length).numpy()
        size = self._batch_size
        seed = [*divmod(self._position.seed % 2**64, 2**32), this_pass]
        tasks = (([*seed, i], order[i * size : (i + 1) * size]) for i in range(first, len(self)))
        gathered = prefetched(self._gathered, tasks, self._workers, 0)
        batches = (tuple(Tensor(x, device=self._device) for x in batch) for batch in gathered)
        return self._position.follow(this_pass, batches)

    def _gathered(self, task: Any) -> list[np.ndarray]:
        seed, rows = task
        batch = [np.asarray(array[rows]) for array in self._arrays]
        if self._augment:
            with seeded(seed):
                for image in batch[0].transpose(0, 2, 3, 1):
                    image[...] = self._augment.apply(image)
        return batch
