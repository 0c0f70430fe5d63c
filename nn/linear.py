"""The fully connected layer."""

from ..engine.ops.creation import zeros
from ..engine.ops.matmul import linear
from ..engine.ops.random import global_rng
from ..engine.tensor import Parameter, Tensor
from .module import Module


class Linear(Module):
    """x @ weight.T + bias: (..., in_features) -> (..., out_features).

    The weight starts normal with deviation 1 / sqrt(in_features), and the bias at zero.

    >>> nn.Linear(7, 3)(F.ones((5, 7))).shape
    (5, 3)
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, name: str | None = None
    ) -> None:
        super().__init__(name)
        self.in_features, self.out_features = in_features, out_features
        std = max(in_features, 1) ** -0.5
        self.weight = Parameter(global_rng.normal(0, std, (out_features, in_features)))
        self.bias = Parameter(zeros(out_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def _settings(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"
