"""Keeps a kernel's hints and assertions in its TTIR, so that checked mode can test them.

Triton leaves a `tl.device_assert` out unless it is debugging. It turns a hint such as
`tl.multiple_of` into an attribute, which has no line of its own and is lost if its op is folded.
This file wraps those methods of Triton's front end, which are private.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton
from triton.language.semantic import TritonSemantic

from .compiler import functions_in

# From 3.9 on, Triton makes a program's threads wait for one another before an atomic releases.
ATOMICS_HAVE_BARRIERS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)

_HINTS = ("multiple_of", "max_contiguous", "max_constancy")
_MARK = "tilegrad hint"

_keeping = ContextVar("keeping", default=False)


def are_made_by(kernel: Any) -> bool:
    pattern = "|".join((*_HINTS, "device_assert", r"\bassert\b"))
    ours = (x for x in functions_in(kernel) if not x.fn.__module__.startswith("triton.language"))
    return any(re.search(pattern, x.src) for x in ours)


@contextmanager
def kept(wanted: bool = True) -> Iterator[None]:
    """In TTIR that this thread makes, assertions stay, and each hint is a `tt.print` as well."""
    token = _keeping.set(wanted)
    try:
        yield
    finally:
        _keeping.reset(token)


def hint_in(prefix: str) -> tuple[str, list[int]] | None:
    """The hint and its values, if a `tt.print` with this prefix stands for one."""
    if not prefix.startswith(_MARK):
        return None
    name, *values = prefix.removeprefix(_MARK).split()
    return name, [*map(int, values)]


def _keeping_hint(hint: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(semantic: Any, x: Any, values: list[int]) -> Any:
        result = hint(semantic, x, values)
        if _keeping.get() and not x.dtype.is_floating():
            prefix = " ".join((_MARK, hint.__name__, *map(str, values)))
            semantic.builder.create_print(prefix, False, [x.handle], [True])
        return result

    return wrapper


def _keeping_assert(device_assert: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(semantic: Any, holds: Any, message: str, mask: Any) -> Any:
        # Integers may wrap, unless the user asks Triton itself to debug.
        if not _keeping.get() or semantic.builder.options.debug or "overflow detected" in message:
            return device_assert(semantic, holds, message, mask)
        holds = holds if mask is None else semantic.or_(holds, semantic.not_(mask))
        semantic.builder.create_assert(holds.handle, message)
        return None

    return wrapper


for _name in _HINTS:
    setattr(TritonSemantic, _name, _keeping_hint(getattr(TritonSemantic, _name)))
TritonSemantic.device_assert = _keeping_assert(TritonSemantic.device_assert)
