"""Samplers, which say what samples go in each batch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..engine.distributed.groups import get_rank, get_world_size
from ..engine.ops.random import as_seed, global_rng
from ..engine.state import check_keys
from .arguments import at_least


class Sampler:
    """A subclass defines `__iter__`, which gives a list of indices for each batch of one pass."""

    def __iter__(self) -> Iterator[list[int]]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__")

    def state_dict(self) -> dict[str, Any]:
        """What fixes the next pass. A random subclass needs this for its loader to resume."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave."""


class MapSampler(Sampler):
    """Cuts the indices that a subclass's `sample()` gives into batches.

    `sample` may draw from `self.rng`, a NumPy `RandomState` that is seeded anew for each pass. With
    no `seed`, one comes from `tilegrad.random`. Each of `world_size` processes takes the share of
    its `rank`, and some samples are repeated if that makes the shares equal. In a distributed run
    both default to the run's.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        drop_last: bool = False,
        num_samples: int | None = None,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int | None = None,
    ) -> None:
        self.dataset, self.drop_last = dataset, drop_last
        self.batch_size = at_least(1, self, "batch_size", batch_size)
        self._total = len(dataset) if num_samples is None else num_samples
        world_size = get_world_size() if world_size is None else world_size
        if rank is None and world_size == get_world_size():
            rank = get_rank()
        self.world_size = at_least(1, self, "world_size", world_size)
        self.num_samples = -(-at_least(0, self, "num_samples", self._total) // self.world_size)
        self.rank = at_least(0, self, "rank", rank or 0)
        if self.rank >= self.world_size or (rank is None and self.world_size > 1):
            raise ValueError(
                f"{type(self).__name__}: needs a rank below {self.world_size}, got {rank}"
            )
        if seed is None:  # all ranks must draw the same order, or their shares would overlap
            seed = global_rng._host_seed() if self.world_size == 1 else 0
        self._seed, self._passes = as_seed(seed), 0
        self._seed_pass()

    def _seed_pass(self) -> None:
        # Unlike a Generator, a RandomState gives the same numbers in every version of NumPy.
        self.rng = np.random.RandomState([*divmod(self._seed % 2**64, 2**32), self._passes])

    def sample(self) -> Sequence[int] | np.ndarray:
        """The indices of one pass, for all ranks together."""
        raise NotImplementedError(f"{type(self).__name__} does not define sample")

    def __iter__(self) -> Iterator[list[int]]:
        self._seed_pass()
        self._passes += 1
        indices = np.asarray(self.sample())
        padded = np.resize(indices, len(indices) + -len(indices) % self.world_size)
        local, size = padded[self.rank :: self.world_size].tolist(), self.batch_size
        end = len(local) - len(local) % size if self.drop_last else len(local)
        return (local[start : start + size] for start in range(0, end, size))

    def __len__(self) -> int:
        """The number of batches in a pass."""
        whole, left = divmod(self.num_samples, self.batch_size)
        return whole + bool(left and not self.drop_last)

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "passes": self._passes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_keys("a sampler's", state, "seed", "passes")
        self._seed, self._passes = as_seed(state["seed"]), int(state["passes"])


def _chosen(owner: Sampler, dataset: Any, indices: Any) -> np.ndarray:
    if indices is None:
        return np.arange(len(dataset))
    chosen, size = np.asarray(indices), len(dataset)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise TypeError(f"{type(owner).__name__}: indices must be a list of integers")
    if (outside := chosen[(chosen < -size) | (chosen >= size)]).size:
        raise IndexError(f"{type(owner).__name__}: there is no sample {outside[0]} among {size}")
    return chosen


class SequentialSampler(MapSampler):
    """All the samples, or those in `indices`, in order."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        drop_last: bool = False,
        indices: Sequence[int] | None = None,
        world_size: int | None = None,
        rank: int | None = None,
    ) -> None:
        self.indices = _chosen(self, dataset, indices)
        super().__init__(dataset, batch_size, drop_last, len(self.indices), world_size, rank, 0)

    def sample(self) -> np.ndarray:
        return self.indices


class RandomSampler(MapSampler):
    """All the samples, or those in `indices`, in a new random order on each pass."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        drop_last: bool = False,
        indices: Sequence[int] | None = None,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int | None = None,
    ) -> None:
        self.indices = _chosen(self, dataset, indices)
        super().__init__(dataset, batch_size, drop_last, len(self.indices), world_size, rank, seed)

    def sample(self) -> np.ndarray:
        return self.rng.permutation(self.indices)


class ReplacementSampler(MapSampler):
    """`num_samples` independent draws a pass, evenly or in proportion to `weights`."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        drop_last: bool = False,
        num_samples: int | None = None,
        weights: Sequence[float] | None = None,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(dataset, batch_size, drop_last, num_samples, world_size, rank, seed)
        self.weights = None
        if weights is not None:
            given = np.asarray(weights, np.float64)
            if given.shape != (len(dataset),):
                raise ValueError(
                    f"ReplacementSampler: {len(dataset)} samples need as many weights, "
                    f"got the shape {given.shape}"
                )
            if not ((given >= 0).all() and 0 < given.sum() < np.inf):
                raise ValueError(
                    "ReplacementSampler: weights must be finite, not negative and not all 0"
                )
            self.weights = given / given.sum()

    def sample(self) -> np.ndarray:
        return self.rng.choice(len(self.dataset), self._total, p=self.weights)


class Infinite(Sampler):
    """One pass of `sampler` after another, without end."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    @property
    def batch_size(self) -> int:
        """That of `sampler`."""
        return self.sampler.batch_size  # type: ignore[attr-defined]

    def __iter__(self) -> Iterator[list[int]]:
        while True:
            batches = iter(self.sampler)
            if (first := next(batches, None)) is None:
                raise ValueError("Infinite: the sampler gives no batch")
            yield first
            yield from batches

    def state_dict(self) -> dict[str, Any]:
        return self.sampler.state_dict() if isinstance(self.sampler, Sampler) else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            self.sampler.load_state_dict(state)
