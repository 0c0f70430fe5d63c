"""The slots in which tapes, profilers, autocast and the tracer install themselves."""

import threading
from typing import Any


class _Observers(threading.local):
    """Each thread has its own."""

    tapes: tuple[Any, ...] = ()
    profilers: tuple[Any, ...] = ()
    autocast: Any = None
    tracer: Any = None


observers: _Observers = _Observers()
