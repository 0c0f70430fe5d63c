"""What the trainer needs to know of a kind of problem."""

from typing import Any, Protocol

from ...data.resident_loader import ResidentLoader
from ...data.streamed_loader import StreamedLoader
from ...engine.tensor import Tensor
from ...nn import Module

Batches = ResidentLoader | StreamedLoader


class Task(Protocol):
    """A data set with its loss and its measures. It is made from the run's `Settings`."""

    summary: list[str]  # the data in a line for people, and then what was made of it
    fingerprint: str  # differs if the data does
    batches: Batches  # one pass is an epoch
    batch_size: int

    def network(self) -> Module:
        """A new network that fits the data."""

    def loss(self, model: Module, batch: tuple[Tensor, ...]) -> Tensor:
        """The mean loss of one of `batches`."""

    def evaluate(self, model: Module) -> dict[str, float]:
        """Measures on the test set, by name. One that ends in "accuracy" shows as a percentage."""

    def report(self, model: Module) -> dict[str, bytes]:
        """Files that show how the model does on the test set, by name."""

    def preprocessing(self) -> dict[str, Any]:
        """What someone who uses the saved weights needs, to prepare inputs in the same way."""

    def sample(self, model: Module) -> str | None:
        """Something that the trained model makes, for people to read, if it makes anything."""
