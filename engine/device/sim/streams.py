"""Streams and events under CUDA's rules: work runs late, in any order that they allow."""

from __future__ import annotations

import itertools
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn
from weakref import WeakValueDictionary

# As on a GPU, the host waits once this much work is queued on a stream.
_DEEPEST_QUEUE = 1024

lock = threading.RLock()
order = random.Random(0)  # which stream goes first; seeded, so that a failure repeats

_busy: list[Queue] = []
_handles = itertools.count(1)


@dataclass(eq=False)
class Task:
    """Work in a queue. It cannot start until `after`, from another queue, is done."""

    work: Callable[[], None] | None = None
    after: Task | None = None
    ended: float | None = None
    captured: tuple[Capture, frozenset[Task]] | None = None  # and the captured work before it


@dataclass(eq=False)
class Capture:
    """Work that is noted for a graph instead of being queued."""

    work: list[Task] = field(default_factory=list)
    # For each stream that takes part, the work that its next task would come after.
    streams: dict[Queue, frozenset[Task]] = field(default_factory=dict)
    error: str | None = None

    def add(self, queue: Queue, task: Task) -> Task:
        before = self.streams.get(queue, frozenset())
        if task.after:
            if not task.after.captured or task.after.captured[0] is not self:
                self.fail("a capturing stream cannot wait for work from outside its capture")
            before |= task.after.captured[1]
        if task.work:
            self.work.append(task)
            before |= {task}
        queue.capture, self.streams[queue], task.captured = self, before, (self, before)
        return task

    def fail(self, why: str) -> NoReturn:
        self.error = why
        raise RuntimeError(f"operation not permitted when stream is capturing: {why}")


class _Thread(threading.local):
    capture: Capture | None = None


thread = _Thread()


def forbid_in_capture(what: str) -> None:
    if thread.capture:
        thread.capture.fail(what)


class Queue:
    """The driver's side of a stream. The handle 0 means the default stream of a device."""

    by_handle: WeakValueDictionary[int, Queue] = WeakValueDictionary()  # noqa: RUF012

    def __init__(self, device: int, *, default: bool = False) -> None:
        self.device, self.handle = device, 0 if default else next(_handles)
        self.capture: Capture | None = None
        self.tasks: deque[Task] = deque()
        if not default:
            self.by_handle[self.handle] = self

    def add(self, work: Callable[[], None] | None = None, after: Task | None = None) -> Task:
        with lock:
            if capture := self.capture or (after and after.captured and after.captured[0]):
                return capture.add(self, Task(work, after))
            if len(self.tasks) >= _DEEPEST_QUEUE:
                run_until(self.tasks[_DEEPEST_QUEUE // 2])
            if self not in _busy:
                _busy.append(self)
            self.tasks.append(task := Task(work, after))
            return task

    def drain(self) -> None:
        run_until(self.add())

    def is_ready(self) -> bool:
        after = self.tasks[0].after
        return after is None or after.ended is not None


def run_until(goal: Task) -> None:
    """Runs work until `goal` is done.

    One stream goes as far as it can before the next, so that a missing wait shows whichever way
    the race is lost. Now and then the streams change places.
    """
    forbid_in_capture("the host waited for the device")
    with lock:
        order.shuffle(_busy)
        while goal.ended is None:
            if order.random() < 0.05:
                order.shuffle(_busy)
            queue = next(queue for queue in _busy if queue.is_ready())
            task = queue.tasks.popleft()
            if not queue.tasks:
                _busy.remove(queue)
            work, task.work, task.after = task.work, None, None
            try:
                if work:
                    work()
            finally:
                task.ended = time.perf_counter()


def drain_device(device: int) -> None:
    forbid_in_capture("the host waited for the device")
    with lock:
        for queue in [queue for queue in _busy if queue.device == device]:
            queue.drain()
