"""Computes a function in other processes, ahead of need and in order."""

import multiprocessing
import os
import pickle
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

# A forked worker shares the data set's memory, and lambdas and notebooks' classes need no pickle.
_FORK = multiprocessing.get_context("fork")


def _serve(function: Callable[[Any], Any], pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # so that the parent's death shows here as the end of the pipe
    # Or a child of this worker would leave the parent waiting for the rest of a batch.
    os.register_at_fork(after_in_child=pipe.close)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    with suppress(EOFError, ConnectionError):
        while True:
            task = pipe.recv()
            try:
                answer = pickle.dumps((function(task), None), pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                answer = _pickled_failure(error)
            pipe.send_bytes(answer)


def _pickled_failure(error: Exception) -> bytes:
    trace = "".join(traceback.format_exception(error))
    try:
        pickle.loads(answer := pickle.dumps((error, trace)))
    except Exception:  # not every exception can be rebuilt
        return pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))
    return answer


class _Worker:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.pipe, its_end = _FORK.Pipe()
        arguments = function, its_end, self.pipe
        self.process = _FORK.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        its_end.close()

    def give(self, task: Any) -> None:
        with suppress(ConnectionError):  # `take` reports the death
            self.pipe.send(task)

    def take(self, timeout: float) -> Any:
        started = time.monotonic()
        # A child that a C library forks would keep the pipe open after the worker's death.
        while not self.pipe.poll(min(timeout or 0.2, 0.2)) and self.process.is_alive():
            if timeout and time.monotonic() - started >= timeout:
                raise TimeoutError(f"DataLoader: a worker made no batch in {timeout} seconds")
        try:
            if not self.pipe.poll():
                raise EOFError
            result, trace = pickle.loads(self.pipe.recv_bytes())
        except (EOFError, OSError):
            self.process.join()
            code = self.process.exitcode or 0
            how = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with {code}"
            raise RuntimeError(
                f"DataLoader: a worker ended {how}. With num_workers=0 the cause may show"
            ) from None
        if trace is None:
            return result
        result.add_note(f"It was raised in a DataLoader's worker:\n{trace}")
        raise result

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def prefetched(
    function: Callable[[Any], Any], tasks: Iterable[Any], count: int, timeout: float
) -> Iterator[Any]:
    """function(task) for each task, from `count` workers, which end when this iterator does.

    A worker has one task at a time, so the two ends of its pipe never both wait to write. With no
    workers, this process computes each result when it is asked for.
    """
    workers: list[_Worker] = []
    busy: deque[_Worker] = deque()
    try:
        for task in tasks:
            if not count:  # not `map`, for which a data set's StopIteration would quietly end it
                yield function(task)
            elif len(workers) < count:
                workers.append(_Worker(function))
                busy.append(workers[-1])
                busy[-1].give(task)
            else:
                result = busy[0].take(timeout)
                busy[0].give(task)
                busy.rotate(-1)
                yield result
        for worker in busy:
            yield worker.take(timeout)
    finally:
        for worker in workers:
            worker.stop()
