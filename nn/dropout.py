"""The dropout layer."""

from ..engine.ops.arguments import check_probability
from ..engine.ops.dropout import dropout
from ..engine.tensor import Tensor
from .module import Module


class Dropout(Module):
    """In training, zeroes each value with this probability and scales the rest by 1 / (1 - p)."""

    def __init__(self, drop_prob: float = 0.0, *, name: str | None = None) -> None:
        super().__init__(name)
        check_probability("Dropout", "drop_prob", drop_prob)
        self.drop_prob = drop_prob

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.drop_prob, self.training)

    def _settings(self) -> str:
        return str(self.drop_prob)
