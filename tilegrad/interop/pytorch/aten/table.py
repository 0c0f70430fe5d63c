"""The table from an op's name to the function that stands for it.

A name such as "max" serves every overload, unless one such as "max.dim" has its own entry. Ops from
outside ATen have their namespace in front: "mine::swish". An in-place op uses the entry of its
plain form. A function takes the op's arguments, with our tensors and dtypes, and never returns one
of them as it is. It gets `device` only if it has that parameter.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Mapped = TypeVar("Mapped", bound=Callable[..., Any])

TABLE: dict[str, Callable[..., Any]] = {}


def maps(*names: str) -> Callable[[Mapped], Mapped]:
    """Enters the decorated function under these names."""

    def enter(function: Mapped) -> Mapped:
        TABLE.update(dict.fromkeys(names, function))
        return function

    return enter


class FirstOnly:
    """The results of an op of which only the first is offered."""

    def __init__(self, first: Any) -> None:
        self._first = first

    def __getitem__(self, index: int) -> Any:
        if index:
            raise NotImplementedError("only the values of this op are supported, not its indices")
        return self._first
