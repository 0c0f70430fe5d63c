"""Normalisation layers in which each sample has its own statistics."""

from typing import Any

from ..engine.ops.arguments import as_shape
from ..engine.ops.creation import ones, zeros
from ..engine.ops.layer_norm import group_norm, instance_norm, layer_norm, rms_norm
from ..engine.tensor import Parameter, Tensor
from .module import Module


class _Affine(Module):
    def __init__(self, shape: Any, eps: float, affine: bool, name: str | None) -> None:
        super().__init__(name)
        self.eps, self.affine = eps, bool(affine)
        self.weight = Parameter(ones(shape)) if affine else None
        self.bias = Parameter(zeros(shape)) if affine else None


class LayerNorm(_Affine):
    """(x - mean) / sqrt(var + eps) * weight + bias, over the last axes.

    x is (..., *normalized_shape), and the weight and the bias are `normalized_shape`.
    """

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        name: str | None = None,
    ) -> None:
        self.normalized_shape = as_shape("LayerNorm", normalized_shape)
        super().__init__(self.normalized_shape, eps, affine, name)

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.normalized_shape, self.affine, self.weight, self.bias, self.eps)

    def _settings(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class RMSNorm(Module):
    """x / sqrt(mean(x ** 2) + eps) * weight, over the last axes of (..., *normalized_shape)."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.normalized_shape, self.eps = as_shape("RMSNorm", normalized_shape), eps
        self.weight = Parameter(ones(self.normalized_shape)) if elementwise_affine else None

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def _settings(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class GroupNorm(_Affine):
    """(x - mean) / sqrt(var + eps) * weight + bias, over each group of channels in each sample.

    x is (N, C, ...), and the weight and the bias are (C,).
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        name: str | None = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: {num_channels} channels do not divide into {num_groups} groups"
            )
        super().__init__(num_channels, eps, affine, name)
        self.num_groups, self.num_channels = num_groups, num_channels

    def forward(self, x: Tensor) -> Tensor:
        return group_norm(x, self.num_groups, self.affine, self.weight, self.bias, self.eps)

    def _settings(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}"


class InstanceNorm(_Affine):
    """(x - mean) / sqrt(var + eps) * weight + bias, over each channel in each sample.

    x is (N, C, ...), and the weight and the bias are (C,).
    """

    def __init__(
        self, num_channels: int, eps: float = 1e-5, affine: bool = True, *, name: str | None = None
    ) -> None:
        super().__init__(num_channels, eps, affine, name)
        self.num_channels = num_channels

    def forward(self, x: Tensor) -> Tensor:
        return instance_norm(x, self.affine, self.weight, self.bias, self.eps)

    def _settings(self) -> str:
        return f"{self.num_channels}, eps={self.eps}"
