"""Modules that show tilegrad's names under another library's, looked up when they are used."""

from __future__ import annotations

import difflib
import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn


@dataclass(frozen=True)
class Names:
    """What one module holds: the public names of `source`, each through `adapt`, and its `own`."""

    source: str | None = None
    own: Mapping[str, Any] = field(default_factory=dict)
    adapt: Callable[[str, Any], Any] = lambda name, value: value
    advice: Mapping[str, str] = field(default_factory=dict)  # on a library: for names left out

    def exported(self) -> dict[str, Any]:
        if self.source is None:
            return {}
        try:
            module = importlib.import_module(self.source)
        except ModuleNotFoundError as error:
            if not self.source.startswith(error.name or "?"):
                raise
            return {}
        return {name: getattr(module, name) for name in getattr(module, "__all__", ())}


def by_name(*things: Any) -> dict[str, Any]:
    return {x.__name__: x for x in things}


def defined_in(module: str) -> dict[str, Any]:
    """The functions and classes that a module has defined so far, but for its private ones."""
    own = (x for x in vars(sys.modules[module]).items() if not x[0].startswith("_"))
    return {name: x for name, x in own if getattr(x, "__module__", None) == module}


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports any module below the libraries in `table`. One that is not listed is empty."""

    def __init__(self, table: Mapping[str, Names]) -> None:
        self._table = table

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        ours = name.partition(".")[0] in self._table
        return ModuleSpec(name, self, is_package=True) if ours else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Mirror(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is nothing to run."""

    def module(self, name: str) -> ModuleType:
        return importlib.util.module_from_spec(ModuleSpec(name, self, is_package=True))

    def names(self, module: str) -> Names:
        if module in self._table:
            return self._table[module]
        above, _, name = module.rpartition(".")
        parent = self.names(above)
        source = parent.exported().get(name)
        if isinstance(source, ModuleType):
            return Names(source.__name__, adapt=parent.adapt)
        return Names()

    def listed(self, module: str) -> list[str]:
        names = self.names(module)
        below = [key.rpartition(".")[2] for key in self._table if key.rpartition(".")[0] == module]
        return sorted({*names.exported(), *names.own, *below})

    def look_up(self, module: str, name: str) -> Any:
        """The value of a name, which is `Unsupported` if there is none."""
        names, path = self.names(module), f"{module}.{name}"
        if name in names.own:
            return names.own[name]
        exported = names.exported()
        if path in self._table or isinstance(exported.get(name), ModuleType):
            return importlib.import_module(path)
        if name in exported:
            return names.adapt(name, exported[name])
        return Unsupported(name, (), {"_path": path, "_finder": self, "__module__": module})

    def refuse(self, path: str) -> NoReturn:
        raise NotImplementedError(f"{path} is not supported by tilegrad: {self._nearest(path)}")

    def _nearest(self, path: str) -> str:
        library, *parts = path.split(".")
        advice = self._table[library].advice
        for part in reversed(parts):
            if part in advice:
                return advice[part]
        known: dict[str, str] = {}
        # The first module to have a name keeps it, so the search starts beside the missing one.
        for module in (path.rpartition(".")[0], *self._table):
            for name in self.listed(module) if module.startswith(library) else ():
                known.setdefault(name, f"{module}.{name}")
        known = {name: place for name, place in known.items() if place != path}
        for closest in difflib.get_close_matches(parts[-1], known, n=1):
            return f"the nearest name that it has is {known[closest]}"
        while not self.listed(path):
            path = path.rpartition(".")[0]
        return f"dir({path}) lists the nearest names that it has"


class Mirror(ModuleType):
    __loader__: Finder

    def __getattr__(self, name: str) -> Any:
        finder = self.__loader__
        if name == "__all__":
            return [x for x in finder.listed(self.__name__) if not x.startswith("_")]
        if name.startswith("__") and name not in finder.names(self.__name__).own:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if source := self._owner_of_setting(name):
            return getattr(source, name)
        value = finder.look_up(self.__name__, name)
        if not isinstance(value, Unsupported):
            vars(self)[name] = value
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("__") and (source := self._owner_of_setting(name)):
            setattr(source, name, value)
        # Importing the module `megengine.tensor` must not hide the class of that name.
        elif not isinstance(value, Mirror) or isinstance(getattr(self, name), Mirror | Unsupported):
            super().__setattr__(name, value)

    def _owner_of_setting(self, name: str) -> ModuleType | None:
        """The source, if it has a property of this name, such as `amp.enabled`."""
        source = sys.modules.get(self.__loader__.names(self.__name__).source or "")
        return source if isinstance(getattr(type(source), name, None), property) else None

    def __dir__(self) -> list[str]:
        return self.__loader__.listed(self.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A name may be a module in one generation of a library and a function in another."""
        function = self.__loader__.names(self.__name__).own.get("__call__")
        return function(*args, **kwargs) if function else self.__loader__.refuse(self.__name__)


class Unsupported(type):
    """A missing name. It can be imported, subclassed and given to `isinstance`, and no more."""

    _path: str
    _finder: Finder

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Unsupported(name, (), {"_path": f"{cls._path}.{name}", "_finder": cls._finder})

    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        cls._finder.refuse(cls._path)

    __call__ = __bool__ = __iter__ = __getitem__ = __index__ = __float__ = __enter__ = _refuse
    __exit__ = _refuse

    def __repr__(cls) -> str:
        return f"<{cls._path}, which tilegrad does not support>"
