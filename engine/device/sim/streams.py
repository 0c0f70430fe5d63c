"""Streams and events under CUDA's rules: work runs late, in any order that they allow."""

from __future__ import annotations

import itertools
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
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


class Queue:
    """The driver's side of a stream. The handle 0 means the default stream of a device."""

    by_handle: WeakValueDictionary[int, Queue] = WeakValueDictionary()  # noqa: RUF012

    def __init__(self, device: int, *, default: bool = False) -> None:
        self.device, self.handle = device, 0 if default else next(_handles)
        self.tasks: deque[Task] = deque()
        if not default:
            self.by_handle[self.handle] = self

    def add(self, work: Callable[[], None] | None = None, after: Task | None = None) -> Task:
        with lock:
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
    with lock:
        for queue in [queue for queue in _busy if queue.device == device]:
            queue.drain()
