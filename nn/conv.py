"""Convolution layers."""

import math
from typing import Any, ClassVar

from ..engine.ops.arguments import as_choice, as_count, as_pair
from ..engine.ops.arrange import pad
from ..engine.ops.conv import conv1d, conv2d, conv_transpose2d, padding_pairs
from ..engine.ops.conv3d import as_triple, conv3d, conv_transpose3d
from ..engine.ops.creation import zeros
from ..engine.ops.random import global_rng
from ..engine.tensor import Parameter, Tensor
from .module import Module

# The layers' modes of padding, and `pad`'s names for them.
_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def check_groups(layer: str, in_channels: int, out_channels: int, groups: int) -> None:
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"{layer}: {in_channels} and {out_channels} channels do not divide into {groups} groups"
        )


class _Conv(Module):
    _sides: ClassVar[int] = 2
    _transposed: ClassVar[bool] = False
    _function: ClassVar[Any]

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
        layer = type(self).__name__
        check_groups(layer, in_channels, out_channels, groups)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = self._sizes("kernel_size", kernel_size)
        self.stride = self._sizes("stride", stride)
        self.dilation = self._sizes("dilation", dilation)
        if isinstance(padding, str) and not self._transposed:
            self.padding: Any = as_choice(layer, "padding", padding, ("same", "valid"))
        else:
            self.padding = self._sizes("padding", padding, least=0)
        self.padding_mode = as_choice(layer, "padding_mode", padding_mode, _MODES)
        std = max(math.prod(self.kernel_size) * in_channels // groups, 1) ** -0.5
        first, last = (out_channels, in_channels)[:: -1 if self._transposed else 1]
        # Channels lie last in memory, where the kernels read them in wide loads.
        values = global_rng.normal(0, std, (first, *self.kernel_size, last // groups))
        self.weight = Parameter(values.transpose(0, -1, *range(1, self._sides + 1)))
        self.bias = Parameter(zeros(out_channels)) if bias else None

    def _sizes(self, what: str, value: Any, least: int = 1) -> tuple[int, ...]:
        if self._sides == 1:
            return (as_count(type(self).__name__, what, value, least),)
        return (as_pair if self._sides == 2 else as_triple)(type(self).__name__, what, value, least)

    def forward(self, x: Tensor) -> Tensor:
        return self._convolve(self._function, x, self.weight, self.bias)

    def _convolve(self, convolve: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros" and x.ndim == self._sides + 2:
            window = self.kernel_size, self.stride, self.dilation
            pairs = padding_pairs(type(self).__name__, padding, x.shape[2:], *window)
            x, padding = pad(x, [(0, 0), (0, 0), *pairs], _MODES[self.padding_mode]), 0
        return convolve(x, weight, bias, self.stride, padding, self.dilation, self.groups)

    def _settings(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        listed = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {listed}, bias={self.bias is not None}"


class Conv1d(_Conv):
    """As `Conv2d`, with one side: (N, in_channels, L) -> (N, out_channels, L')."""

    _sides, _function = 1, staticmethod(conv1d)


class Conv2d(_Conv):
    """(N, in_channels, H, W) -> (N, out_channels, H', W').

    H' = (H + 2 * padding - dilation * (kh - 1) - 1) // stride + 1, and W' likewise.
    The weight is (out_channels, in_channels / groups, kh, kw) and starts normal with deviation
    1 / sqrt(fan_in). The bias is (out_channels,) and starts at zero. `padding` may be "same" or
    "valid", and `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    """

    _function = staticmethod(conv2d)


class Conv3d(_Conv):
    """As `Conv2d`, with three sides: (N, in_channels, D, H, W) -> (N, out_channels, D', H', W')."""

    _sides, _function = 3, staticmethod(conv3d)


class _ConvTranspose(_Conv):
    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        name: str | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *window, groups, bias, name=name)
        self.output_padding = self._sizes("output_padding", output_padding, least=0)

    def _convolve(self, convolve: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        window = self.stride, self.padding, self.output_padding, self.dilation
        return convolve(x, weight, bias, *window, self.groups)


class ConvTranspose2d(_ConvTranspose):
    """`F.conv_transpose2d` as a layer: (N, in_channels, H, W) -> (N, out_channels, H', W').

    The weight is (in_channels, out_channels / groups, kh, kw), and starts as that of `Conv2d`.
    """

    _function = staticmethod(conv_transpose2d)


class ConvTranspose3d(_ConvTranspose):
    """As `ConvTranspose2d`, for (N, in_channels, D, H, W)."""

    _sides, _function = 3, staticmethod(conv_transpose3d)
