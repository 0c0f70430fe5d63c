"""The backend by which einops works on our tensors. einops finds it among its base's subclasses."""

from typing import Any

from einops._backends import AbstractBackend

from .. import functional as F
from ..engine.tensor import Tensor, layout_of


class TilegradBackend(AbstractBackend):
    framework_name = "tilegrad"

    def is_appropriate_type(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return layout_of(x).is_float

    def transpose(self, x: Tensor, axes: Any) -> Tensor:
        return F.transpose(x, axes)

    def reduce(self, x: Tensor, operation: str, axes: Any) -> Tensor:
        return getattr(F, operation)(x, axes)

    def add_axes(self, x: Tensor, n_axes: int, pos2len: dict[int, int]) -> Tensor:
        x = F.expand_dims(x, list(pos2len))
        return F.broadcast_to(x, [pos2len.get(axis, n) for axis, n in enumerate(x.shape)])

    def stack_on_zeroth_dimension(self, tensors: list[Tensor]) -> Tensor:
        return F.stack(tensors)

    def concat(self, tensors: list[Tensor], axis: int) -> Tensor:
        return F.concat(tensors, axis)

    add_axis = staticmethod(F.expand_dims)
    arange = staticmethod(F.arange)
    einsum = staticmethod(F.einsum)
    from_numpy = staticmethod(Tensor)
    tile = staticmethod(F.tile)
    to_numpy = staticmethod(Tensor.numpy)
