"""Layers that arrange other layers or their values, and compute nothing."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..engine.ops.views import alias, flatten
from ..engine.tensor import Tensor
from .module import Module


class Sequential(Module):
    """Applies modules one after another. They are named 0, 1, 2, or by the keys of one dict."""

    def __init__(self, *args: Any, name: str | None = None) -> None:
        super().__init__(name)
        named = len(args) == 1 and isinstance(args[0], Mapping)
        layers = dict(args[0]) if named else {str(i): layer for i, layer in enumerate(args)}
        self._order = list(layers)
        for key, layer in layers.items():
            if not isinstance(layer, Module):
                raise TypeError(f"Sequential: takes modules one by one, got {type(layer).__name__}")
            setattr(self, key, layer)

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Module]:
        return (getattr(self, key) for key in self._order)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential({key: getattr(self, key) for key in self._order[index]})
        return getattr(self, self._order[index])

    def __setitem__(self, index: int, layer: Module) -> None:
        setattr(self, self._order[index], layer)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


class Identity(Module):
    """Returns its input's value."""

    def forward(self, x: Any) -> Any:
        return alias(x) if isinstance(x, Tensor) else x


class Flatten(Module):
    """Merges axes, by default all but the first: (N, C, H, W) -> (N, C * H * W)."""

    def __init__(self, start_axis: int = 1, end_axis: int = -1, *, name: str | None = None) -> None:
        super().__init__(name)
        self.start_axis, self.end_axis = start_axis, end_axis

    def forward(self, x: Tensor) -> Tensor:
        return flatten(x, self.start_axis, self.end_axis)
