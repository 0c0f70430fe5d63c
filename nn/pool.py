"""Pooling layers."""

from typing import Any

from ..engine.ops.pool import avg_pool2d, max_pool2d
from ..engine.ops.resample import adaptive_avg_pool2d, adaptive_max_pool2d
from ..engine.tensor import Tensor
from .module import Module


class _Pool(Module):
    def __init__(
        self, kernel_size: Any, stride: Any = None, padding: Any = 0, *, name: str | None = None
    ) -> None:
        super().__init__(name)
        self.kernel_size, self.padding = kernel_size, padding
        self.stride = kernel_size if stride is None else stride

    def _settings(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"


class MaxPool2d(_Pool):
    """The maximum of each window: (N, C, H, W) -> (N, C, H', W').

    H' = (H + 2 * padding - kernel_size) // stride + 1. The stride defaults to the window's size.
    """

    def forward(self, x: Tensor) -> Tensor:
        return max_pool2d(x, self.kernel_size, self.stride, self.padding)


class AvgPool2d(_Pool):
    """The mean of each window, in the shapes of `MaxPool2d`: (N, C, H, W) -> (N, C, H', W').

    `mode="average"` counts the padding as zeros.
    """

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        mode: str = "average_count_exclude_padding",
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, name=name)
        self.mode = mode

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool2d(x, self.kernel_size, self.stride, self.padding, self.mode)


class _AdaptivePool(Module):
    def __init__(self, oshp: Any, *, name: str | None = None) -> None:
        super().__init__(name)
        self.oshp = oshp

    def _settings(self) -> str:
        return str(self.oshp)


class AdaptiveAvgPool2d(_AdaptivePool):
    """Averages (N, C, H, W) down to (N, C, *oshp)."""

    def forward(self, x: Tensor) -> Tensor:
        return adaptive_avg_pool2d(x, self.oshp)


class AdaptiveMaxPool2d(_AdaptivePool):
    """Takes maxima of (N, C, H, W), down to (N, C, *oshp)."""

    def forward(self, x: Tensor) -> Tensor:
        return adaptive_max_pool2d(x, self.oshp)
