"""Activations as layers."""

from ..engine.ops.activation import gelu, leaky_relu, prelu, silu
from ..engine.ops.creation import full
from ..engine.ops.pointwise import relu, sigmoid, tanh
from ..engine.ops.softmax import softmax
from ..engine.tensor import Parameter, Tensor
from .module import Module


class ReLU(Module):
    """max(x, 0), for x of any shape."""

    def forward(self, x: Tensor) -> Tensor:
        return relu(x)


class Sigmoid(Module):
    """1 / (1 + exp(-x)), for x of any shape."""

    def forward(self, x: Tensor) -> Tensor:
        return sigmoid(x)


class Tanh(Module):
    """tanh(x), for x of any shape."""

    def forward(self, x: Tensor) -> Tensor:
        return tanh(x)


class Softmax(Module):
    """exp(x) / Σ exp(x) along an axis. With one or two dimensions, it defaults to the last."""

    def __init__(self, axis: int | None = None, *, name: str | None = None) -> None:
        super().__init__(name)
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x, self.axis)


class GELU(Module):
    """x Φ(x), where Φ is the normal distribution. `approximate="tanh"` is GPT-2's form."""

    def __init__(self, name: str | None = None, *, approximate: str = "none") -> None:
        super().__init__(name)
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return gelu(x, self.approximate)


class SiLU(Module):
    """x * sigmoid(x), for x of any shape."""

    def forward(self, x: Tensor) -> Tensor:
        return silu(x)


class LeakyReLU(Module):
    """x where it is positive, and x * negative_slope elsewhere, for x of any shape."""

    def __init__(self, negative_slope: float = 0.01, *, name: str | None = None) -> None:
        super().__init__(name)
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return leaky_relu(x, self.negative_slope)


class PReLU(Module):
    """max(x, 0) + weight * min(x, 0), with one slope or one for each channel of (N, C, ...)."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, *, name: str | None = None
    ) -> None:
        super().__init__(name)
        self.num_parameters = num_parameters
        self.weight = Parameter(full(num_parameters, float(init)))

    def forward(self, x: Tensor) -> Tensor:
        return prelu(x, self.weight)
