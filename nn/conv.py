"""Convolution layers."""

import math
from typing import Any

from ..engine.ops.arguments import as_pair
from ..engine.ops.conv import conv2d
from ..engine.ops.creation import zeros
from ..engine.ops.random import global_rng
from ..engine.tensor import Parameter, Tensor
from .module import Module


class Conv2d(Module):
    """(N, in_channels, H, W) -> (N, out_channels, H', W').

    The weight is (out_channels, in_channels / groups, kh, kw) and starts normal with deviation
    1 / sqrt(fan_in). The bias is (out_channels,) and starts at zero.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"Conv2d: {in_channels} and {out_channels} channels "
                f"do not divide into {groups} groups"
            )
        if padding_mode != "zeros":
            raise NotImplementedError(
                f'Conv2d: the only padding_mode is "zeros", got {padding_mode!r}'
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = as_pair("Conv2d", "kernel_size", kernel_size)
        self.stride = as_pair("Conv2d", "stride", stride)
        self.padding = as_pair("Conv2d", "padding", padding, least=0)
        self.dilation = as_pair("Conv2d", "dilation", dilation)
        # Channels lie last in memory, where the kernels read them in wide loads.
        taps = (*self.kernel_size, in_channels // groups)
        values = global_rng.normal(0, max(math.prod(taps), 1) ** -0.5, (out_channels, *taps))
        self.weight = Parameter(values.transpose(0, 3, 1, 2))
        self.bias = Parameter(zeros(out_channels)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(
            x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )

    def _settings(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        listed = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {listed}, bias={self.bias is not None}"
