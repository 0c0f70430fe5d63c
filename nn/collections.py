"""Modules that only hold others. A plain list or dict in an attribute does as well."""

from collections.abc import Iterable, Iterator, MutableMapping, MutableSequence
from typing import Any

from .module import Module


def _checked(holder: Module, member: Any) -> Module:
    if not isinstance(member, Module):
        raise TypeError(f"{type(holder).__name__}: holds modules, got a {type(member).__name__}")
    return member


class _Holder(Module):
    _held: Any
    __eq__, __hash__ = object.__eq__, object.__hash__  # a module is itself, whatever it holds

    def __len__(self) -> int:
        return len(self._held)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._held)

    def __delitem__(self, key: Any) -> None:
        del self._held[key]

    def _attributes(self) -> list[tuple[str, Any]]:
        held = self._held.items() if isinstance(self._held, dict) else enumerate(self._held)
        others = [item for item in super()._attributes() if item[0] != "_held"]
        return [*((str(key), module) for key, module in held), *others]


class ModuleList(_Holder, MutableSequence[Any]):
    """A list of modules, which are named by their positions."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self._held = [_checked(self, module) for module in modules or ()]

    def __getitem__(self, index: Any) -> Any:
        return ModuleList(self._held[index]) if isinstance(index, slice) else self._held[index]

    def __setitem__(self, index: Any, module: Any) -> None:
        self._held[index] = _checked(self, module)

    def insert(self, index: int, module: Module) -> None:
        """Puts a module in before this position."""
        self._held.insert(index, _checked(self, module))


class ModuleDict(_Holder, MutableMapping[str, Any]):
    """A dict of modules, which are also its attributes."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self._held = {}
        self.update(modules or {})

    def __getitem__(self, key: str) -> Any:
        return self._held[key]

    def __setitem__(self, key: str, module: Module) -> None:
        self._held[key] = _checked(self, module)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_held", ()):
            raise AttributeError(f"{type(self).__name__} has no {name}")
        return self._held[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            self[name] = value
        else:
            super().__setattr__(name, value)
