"""Holds Ctrl-C back for a while, so that a step is made whole or not at all."""

import _signal  # type: ignore[import-not-found]  # `signal` adds 5 µs a call, for its enums
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
_SIGNALS = _signal.SIGINT, _signal.SIGTERM, _signal.SIGALRM  # whose handlers may raise

held: dict[int, Any] = {}  # the signals that wait, each with the frame that it came in


def uninterrupted(f: Callable[..., _T], *args: Any) -> _T:
    """Calls `f`, and then the handlers of the signals that came. A second one does not wait."""
    if threading.get_ident() != threading.main_thread().ident:  # only that runs handlers
        return f(*args)
    handlers = {x: handler for x in _SIGNALS if callable(handler := _signal.getsignal(x))}

    def hold(number: int, frame: Any) -> None:
        if held.pop(number, None) or has_ended:
            handlers[number](number, frame)
        else:
            held[number] = frame

    has_ended = False
    try:
        for number in handlers:
            _signal.signal(number, hold)
        return f(*args)
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        has_ended = True
        while held:
            number, frame = held.popitem()
            handlers[number](number, frame)
