"""How far a loader has come."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from ..engine.ops.random import as_seed, global_rng
from ..engine.state import check_keys

T = TypeVar("T")


class Position:
    """A seed, a pass and a batch. All that is random in a loader is a function of these."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed = global_rng._host_seed() if seed is None else as_seed(seed)
        self.passes = self.batches = 0  # those that are finished, and those given out since
        self.under_way = False

    def begin(self) -> tuple[int, int]:
        """The pass to make and its first batch. Only a loaded position starts in the middle."""
        if self.under_way:
            self._end()
        self.under_way = True
        return self.passes, self.batches

    def follow(self, this_pass: int, batches: Iterator[T]) -> Iterator[T]:
        for batch in batches:
            self.batches += self.passes == this_pass  # a later pass may have begun
            yield batch
        if self.passes == this_pass:
            self._end()

    def _end(self) -> None:
        self.passes, self.batches, self.under_way = self.passes + 1, 0, False

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "passes": self.passes, "batches": self.batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_keys("a loader's", state, "seed", "passes", "batches")
        self.seed, self.passes, self.batches = state["seed"], state["passes"], state["batches"]
        self.under_way = False
