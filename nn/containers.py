"""Layers that arrange other layers or their values, and compute nothing."""

import copy
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, Self

from ..engine.ops.views import alias, flatten
from ..engine.tensor import Tensor
from .module import Module


class Sequential(Module):
    """Applies modules one after another. They are named 0, 1, 2, or by the keys of one dict.

    >>> list(nn.Sequential(nn.Linear(7, 3), nn.ReLU()).state_dict())
    ['0.bias', '0.weight']
    """

    def __init__(self, *args: Any, name: str | None = None) -> None:
        super().__init__(name)
        named = len(args) == 1 and isinstance(args[0], Mapping)
        layers = dict(args[0]) if named else {str(i): layer for i, layer in enumerate(args)}
        self._order = list(map(str, layers))
        for key, layer in zip(self._order, layers.values(), strict=True):
            if hasattr(Sequential, key) and not hasattr(getattr(Sequential, key), "makes_way"):
                raise ValueError(
                    f"Sequential: a layer cannot be named {key!r}, which it uses itself"
                )
            self._set_layer(key, layer)

    def _set_layer(self, key: str, layer: Any) -> None:
        if not isinstance(layer, Module):
            raise TypeError(f"Sequential: takes modules one by one, got {type(layer).__name__}")
        setattr(self, key, layer)

    def _append(self, layer: Module, name: str | None = None) -> Self:
        """Without a name, it takes the first free number from its place on."""
        key = name or next(str(i) for i in count(len(self)) if str(i) not in self._order)
        self._set_layer(key, layer)
        self._order = list(dict.fromkeys([*self._order, key]))
        return self

    def _shown_children(self) -> list[tuple[str, Module]]:
        others = [(key, child) for key, child in self.named_children() if key not in self._order]
        return [*zip(self._order, self, strict=True), *others]

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Module]:
        return (getattr(self, key) for key in self._order)

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return getattr(self, self._order[index])
        # A copy, since a subclass's `__init__` may take anything. The hooks were for the whole.
        part = copy.copy(self)
        part._order, part._hooks = self._order[index], None
        for key in set(self._order) - set(part._order):
            delattr(part, key)
        return part

    def __setitem__(self, index: int, layer: Module) -> None:
        self._set_layer(self._order[index], layer)

    def __delitem__(self, index: int | slice) -> None:
        """The other layers keep their names, and so their keys in the state."""
        for key in self._order[index] if isinstance(index, slice) else [self._order[index]]:
            delattr(self, key)
        del self._order[index]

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
