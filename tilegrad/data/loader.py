"""`DataLoader`, which prepares batches on the host."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from ..engine.state import check_keys
from .arguments import at_least
from .collator import Collator
from .position import Position
from .sampler import RandomSampler, Sampler, SequentialSampler
from .transform.base import Transform, as_transform
from .workers import prefetched

Task = tuple[list[int], list[int]]  # a batch's seed, and its indices


@contextmanager
def seeded(seed: list[int]) -> Iterator[None]:
    """Seeds NumPy's and Python's global generators for a while."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(str(seed))
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


class DataLoader:
    """Gives batches of NumPy arrays: the sampler's samples, transformed and then collated.

        loader = DataLoader(dataset, RandomSampler(dataset, 128), ToMode("CHW"), num_workers=2)
        for images, labels in loader:
            loss = F.cross_entropy(model(Tensor(images)), Tensor(labels))

    With no sampler, `batch_size`, `shuffle` and `drop_last` make one.

    With `num_workers`, that many processes each prepare a batch ahead, and must not use tensors.
    Their exceptions are raised here, as is `TimeoutError` after `timeout` seconds (0 for never).

    `np.random` and `random` are seeded for each batch, from `tilegrad.random` as it stood when the
    loader was made. So random transforms give the same batches with any number of workers.

    >>> dataset = tilegrad.data.dataset.ArrayDataset(np.arange(5))
    >>> sampler = tilegrad.data.SequentialSampler(dataset, batch_size=3)
    >>> [x.tolist() for (x,) in tilegrad.data.DataLoader(dataset, sampler)]
    [[0, 1, 2], [3, 4]]
    """

    def __init__(
        self,
        dataset: Any,
        sampler: Sampler | None = None,
        transform: Transform | None = None,
        collator: Collator | None = None,
        num_workers: int = 0,
        timeout: float = 0,
        *,
        batch_size: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
    ) -> None:
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise TypeError(
                f"DataLoader: the data needs __getitem__ and __len__, got {type(dataset).__name__}"
            )
        if sampler is not None and not isinstance(sampler, Iterable):
            raise TypeError(
                f"DataLoader: needs a sampler, such as RandomSampler(dataset, batch_size), "
                f"got {sampler!r:.60}"
            )
        if not timeout >= 0:
            raise ValueError(f"DataLoader: timeout cannot be negative, got {timeout}")
        self.dataset, self.timeout = dataset, timeout
        if sampler is None:
            kind = RandomSampler if shuffle else SequentialSampler
            sampler = kind(dataset, 1 if batch_size is None else batch_size, drop_last)
        elif batch_size is not None or shuffle or drop_last:
            raise ValueError(
                "DataLoader: a sampler makes the batches, so give batch_size and drop_last to it"
            )
        self.sampler = sampler
        self.transform = None if transform is None else as_transform(transform)
        self.collator = Collator() if collator is None else collator
        self.num_workers = at_least(0, self, "num_workers", num_workers)
        self._position = Position()
        self._sampler_at_start: dict[str, Any] = {}

    def __len__(self) -> int:
        """The number of batches in a pass."""
        return len(self.sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        this_pass, first = self._position.begin()
        self._sampler_at_start = self._sampler_state()
        rank = getattr(getattr(self.sampler, "sampler", self.sampler), "rank", 0)
        seed = [*divmod(self._position.seed % 2**64, 2**32), rank, this_pass]
        numbered = islice(enumerate(self.sampler), first, None)
        tasks = (([*seed, number], indices) for number, indices in numbered)
        batches = prefetched(self._batch, tasks, self.num_workers, self.timeout)
        return self._position.follow(this_pass, batches)

    def _batch(self, task: Task) -> Any:
        seed, indices = task
        with seeded(seed):
            samples: Any = [self.dataset[i] for i in indices]
            if self.transform is not None:
                samples = self.transform.apply_batch(samples)
            return self.collator.apply(samples)

    def _sampler_state(self) -> dict[str, Any]:
        return self.sampler.state_dict() if isinstance(self.sampler, Sampler) else {}

    def state_dict(self) -> dict[str, Any]:
        """Where the loader is, between passes or in the middle of one."""
        sampler = self._sampler_at_start if self._position.under_way else self._sampler_state()
        return {**self._position.state_dict(), "sampler": sampler}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on with the batch that would have come after `state_dict`."""
        check_keys("a DataLoader's", state, *self._position.state_dict(), "sampler")
        if state["sampler"]:
            self.sampler.load_state_dict(state["sampler"])
        self._position.load_state_dict(state)
