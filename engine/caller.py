"""Finds the user's own code among the calls that are under way."""

import sys
import warnings
from collections.abc import Iterator
from itertools import takewhile
from types import FrameType

_OWN = __name__.partition(".")[0] + "."


def frames() -> Iterator[FrameType]:
    """The caller's frame, and then those around it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_ours(frame: FrameType) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith((_OWN, "contextlib."))


def warn_user(message: str) -> None:
    """Warns at the user's line, so that Python shows it once for each such line."""
    level = len(list(takewhile(is_ours, frames()))) + 1
    warnings.warn(message, stacklevel=level)
