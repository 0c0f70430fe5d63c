"""The slots in which tapes, profilers, autocast and the tracer install themselves."""

import threading
from typing import Any


class _Observers(threading.local):
    """Each thread has its own."""

    tapes: tuple[Any, ...] = ()
    profilers: tuple[Any, ...] = ()
    autocast: Any = None
    tracer: Any = None
    recorder: Any = None  # the tracer again, if it must also hear of what is not an op


observers: _Observers = _Observers()
