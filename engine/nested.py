"""Values nested in tuples, lists and dicts."""

import copy
from collections.abc import Callable, Iterable
from typing import Any


def leaves(nest: Any) -> list[Any]:
    """The values that are not themselves tuples, lists or dicts, in order."""
    if not isinstance(nest, tuple | list | dict):
        return [nest]
    items = nest.values() if isinstance(nest, dict) else nest
    return [leaf for item in items for leaf in leaves(item)]


def map_leaves(f: Callable[[Any], Any], nest: Any) -> Any:
    """The same nesting, with `f(leaf)` in each leaf's place."""
    if isinstance(nest, dict):
        mapped = copy.copy(nest)
        for key, item in nest.items():
            mapped[key] = map_leaves(f, item)
        return mapped
    if isinstance(nest, tuple | list):
        items = [map_leaves(f, item) for item in nest]
        return getattr(nest, "_make", type(nest))(items)  # a named tuple is made by `_make`
    return f(nest)


def with_leaves(nest: Any, values: Iterable[Any]) -> Any:
    """The same nesting around other leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), nest)
