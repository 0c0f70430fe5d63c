"""What runs in each process that `launcher` starts."""

import gc
import io
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from ..device import synchronize
from .groups import init_process_group, the_world
from .pickling import pickled
from .server import RankLost


def _report(pipe: Connection, lock: threading.Lock, *message: Any) -> None:
    for stream in (sys.stdout, sys.stderr):  # the launcher may kill this process on the news
        with suppress(OSError, ValueError):
            stream.flush()
    with lock, suppress(OSError):
        pipe.send(message)


def _attend(pipe: Connection, lock: threading.Lock, main: int) -> None:
    """Tells the launcher where this rank is if it asks, and ends the rank if the launcher dies."""
    with suppress(EOFError, OSError):
        while True:
            pipe.recv()
            stack = traceback.extract_stack(sys._current_frames()[main])
            _report(pipe, lock, "stack", "".join(traceback.format_list(stack[2:])), None)
    os.killpg(0, signal.SIGKILL)


def main(pipe: Connection) -> None:
    """Joins the run, calls the function, and reports (outcome, text, pickled value)."""
    settings, job = pipe.recv()
    os.set_inheritable(pipe.fileno(), False)
    if isinstance(sys.stdout, io.TextIOWrapper):  # whole lines, so that the ranks' do not mingle
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    lock = threading.Lock()
    watched = pipe, lock, threading.get_ident()
    attendant = threading.Thread(target=_attend, args=watched, daemon=True)
    attendant.start()

    try:
        init_process_group(**settings)
        gc.freeze()  # collecting torch's objects would be most of the time that ending takes
        func, args, kwargs = pickle.loads(job)
        result = func(*args, **kwargs)
        try:
            result = pickled(result)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(f"launcher: cannot send the function's result back: {error}") from None
        synchronize()
        _report(pipe, lock, "leaving", "", None)
        the_world("launcher").leave()
    except BaseException as error:
        cause = None
        with suppress(Exception):  # not every exception can be pickled
            cause = pickled(error)
        outcome = "stranded" if isinstance(error, RankLost) else "raised"
        _report(pipe, lock, outcome, traceback.format_exc(), cause)
        attendant.join()  # ending now would make the others fail too, and hide the cause
    else:
        _report(pipe, lock, "returned", "", result)
