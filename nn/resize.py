"""Layers that make their input larger."""

from typing import Any

from ..engine.ops.arrange import pad, pixel_shuffle
from ..engine.ops.resample import interpolate
from ..engine.tensor import Tensor
from .module import Module


class Pad(Module):
    """`F.pad` as a layer: `pad_width` has a pair (before, after) for each axis."""

    def __init__(
        self,
        pad_width: Any,
        mode: str = "constant",
        constant_val: float = 0.0,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.pad_width, self.mode, self.constant_val = pad_width, mode, constant_val

    def forward(self, x: Tensor) -> Tensor:
        return pad(x, self.pad_width, self.mode, self.constant_val)


class PixelShuffle(Module):
    """Moves channels into pixels: (..., C * r * r, H, W) -> (..., C, H * r, W * r)."""

    def __init__(self, upscale_factor: int, *, name: str | None = None) -> None:
        super().__init__(name)
        self.upscale_factor = upscale_factor

    def forward(self, x: Tensor) -> Tensor:
        return pixel_shuffle(x, self.upscale_factor)


class Upsample(Module):
    """`F.interpolate` as a layer, for (N, C, H, W) or (N, C, L). The default mode is "nearest"."""

    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.size, self.scale_factor = size, scale_factor
        self.mode, self.align_corners = mode, align_corners

    def forward(self, x: Tensor) -> Tensor:
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)
