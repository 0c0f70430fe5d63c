"""`launcher`, which starts a machine's ranks, watches them, and leaves none behind."""

from __future__ import annotations

import functools
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe, wait
from typing import Any

from .groups import DEFAULT_TIMEOUT, gpus_to_use
from .pickling import pickled
from .server import ANSWER_SECONDS, Server, connect, in_background, whole_number

# A new interpreter, since CUDA does not survive a fork. It does not import the main script again.
_START = (
    "import sys; from multiprocessing.connection import Connection; "
    "pipe = Connection(int(sys.argv[1])); sys.path[:], sys.argv[:] = pipe.recv(); "
    f"from {__package__}.rank import main; main(pipe)"
)
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2.0  # for the cause to show, once a rank has only said that it lost another
_EXIT_SECONDS = 10.0  # for a rank that has returned to run its exit handlers


class _Process:
    """One rank. It leads a process group, so that its own children can be ended with it."""

    def __init__(self, rank: int, environment: dict[str, str]) -> None:
        self.rank, self.state, self.text, self.value = rank, "running", "", b""
        self.pipe, its_end = Pipe()
        with its_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(its_end.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[its_end.fileno()],
                env=environment,
                start_new_session=True,
            )

    def tell(self, message: Any) -> None:
        with suppress(OSError):  # `update` reports the death
            self.pipe.send(message)

    def _ending(self) -> Any:
        """Does not reap the process, whose number must stay ours until its group is killed."""
        return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    @property
    def is_busy(self) -> bool:
        return self.state in ("running", "leaving")

    def update(self) -> None:
        ending = self._ending()
        with suppress(EOFError, OSError):
            while self.is_busy and self.pipe.poll():
                state, self.text, self.value = self.pipe.recv()
                self.state = self.state if state == "stack" else state
        if ending and self.is_busy:
            self.state, code = "died", ending.si_status
            self.text = f"exited with code {code} before its function returned"
            if ending.si_code != os.CLD_EXITED:
                name = next((x.name for x in signal.Signals if x == code), signal.strsignal(code))
                self.text = f"was killed by signal {code} ({name})"

    def describe(self) -> str:
        words = {
            "died": self.text,
            "running": f"was still running, at:\n{self.text}" if self.text else "does not respond",
            "leaving": "had returned from its function",
            "returned": "had returned from its function",
        }
        raised = f"raised:\n{self.text}"
        return f"rank {self.rank} {words.get(self.state, raised)}".strip()

    def end(self) -> None:
        try:
            deadline = time.monotonic() + _EXIT_SECONDS
            while self.state == "returned" and not self._ending() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self.pipe.close()


class _Machines:
    """What the launchers of one run tell each other through its store. It may be gone."""

    def __init__(self, master_ip: str, port: int, timeout: float) -> None:
        self._connecting = in_background(lambda: connect(master_ip, port, timeout))
        self.is_gone = False

    def _ask(self, question: Callable[[Any], Any]) -> Any:
        try:
            if self._connecting.done() and not self.is_gone:
                # With the cable pulled, a client of the store waits for ever.
                asking = in_background(lambda: question(self._connecting.result()))
                return asking.result(ANSWER_SECONDS)
        except (RuntimeError, OSError):  # the ranks notice that too, and say more
            self.is_gone = True
        return None

    def failure(self) -> str | None:
        return self._ask(lambda store: store.check(["failure"]) and store.get("failure").decode())

    def report(self, failure: str) -> None:
        self._ask(lambda store: store.compare_set("failure", "", failure))

    def gather(
        self, stage: str, ranks: int, size: int, seconds: float, stop: Callable[[], Any]
    ) -> None:
        """Says that `ranks` more have come to a stage, and waits for all `size` of them."""
        deadline = time.monotonic() + seconds
        count = self._ask(lambda store: store.add(stage, ranks))
        while count is not None and count < size and time.monotonic() < deadline and not stop():
            time.sleep(_POLL_SECONDS)
            count = self._ask(lambda store: store.add(stage, 0))


def _watch(processes: list[_Process], elsewhere: Callable[[], str | None]) -> None:
    """Returns when every rank has, and raises as soon as it is clear why one will not."""
    deadline = None
    while True:
        for process in processes:
            process.update()
        if causes := [x for x in processes if x.state in ("raised", "died")]:
            raise _failure(causes)
        if failure := elsewhere():
            raise RuntimeError(failure)
        stranded = [x for x in processes if x.state == "stranded"]
        busy = [x for x in processes if x.is_busy]
        if not stranded and not busy:
            return
        if stranded and deadline is None:
            deadline = time.monotonic() + _GRACE_SECONDS
            for process in busy:
                process.tell("where are you?")
        if deadline and time.monotonic() > deadline:
            raise _failure([x for x in processes if x not in stranded] + stranded)
        wait([x.pipe for x in busy], _POLL_SECONDS)


def _failure(processes: list[_Process]) -> RuntimeError:
    error = RuntimeError("\n\n".join(process.describe() for process in processes))
    if processes[0].state == "raised":
        with suppress(Exception):  # not every exception can be rebuilt
            error.__cause__ = pickle.loads(processes[0].value)
    return error


def _run(job: bytes, ranks: range, settings: dict[str, Any]) -> list[Any]:
    size, master_ip, timeout = (settings[x] for x in ("world_size", "master_ip", "timeout"))
    threads = max(1, len(os.sched_getaffinity(0)) // len(ranks))
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
    with ExitStack() as stack:
        port = settings["port"]
        if ranks.start == 0:  # hosted here, the store outlives any rank
            port = stack.enter_context(Server(port, master_ip=master_ip)).port
        machines = _Machines(master_ip, port, timeout) if len(ranks) < size else None
        if machines:  # the host stays until the others have read the news
            linger = _GRACE_SECONDS if ranks.start == 0 else 0
            stack.callback(machines.gather, "gone", len(ranks), size, linger, lambda: False)
        processes: list[_Process] = []
        try:
            for rank in ranks:
                processes.append(_Process(rank, environment))
                stack.callback(processes[-1].end)
            for device, process in enumerate(processes):
                process.tell((sys.path, sys.argv))
                own = {"port": port, "rank": process.rank, "device": device}
                process.tell((settings | own, job))
            _watch(processes, machines.failure if machines else lambda: None)
            if machines:
                machines.gather("returned", len(ranks), size, timeout, machines.failure)
                _watch(processes, machines.failure)
        except BaseException as error:
            if machines:
                stopped = f"the launcher of rank {ranks.start} was stopped by {error!r}"
                machines.report(str(error) if isinstance(error, RuntimeError) else stopped)
            raise
    return [pickle.loads(process.value) for process in processes]


def launcher(
    func: Callable[..., Any] | None = None,
    n_gpus: int | None = None,
    world_size: int | None = None,
    rank_start: int = 0,
    master_ip: str = "localhost",
    port: int = 0,
    device_type: str = "xpu",
    backend: str = "auto",
    *,
    timeout: float = DEFAULT_TIMEOUT,
) -> Callable[..., Any]:
    """A decorator: a call runs `func` in one new process a device, and lists the results by rank.

        @launcher(n_gpus=2)
        def main(x):
            return all_reduce_sum(Tensor(x + get_rank())).item()

        main(10)  # [21, 21]

    `n_gpus` defaults to all the GPUs. With none, that many processes use the CPU. For several
    machines, call it on each with the run's `world_size`, the machine's first rank as
    `rank_start`, and the `master_ip` and `port` of rank 0's machine.

    If a rank fails, or keeps the others waiting for `timeout` seconds, all are ended, and a
    `RuntimeError` names it and gives its traceback or signal.
    """
    op = "launcher"
    if func is None:
        options = n_gpus, world_size, rank_start, master_ip, port, device_type, backend
        return lambda func: launcher(func, *options, timeout=timeout)
    if not callable(func):
        raise TypeError(f"{op}: expected a function, got {func!r}: write launcher(n_gpus=2)")

    @functools.wraps(func)
    def launch(*args: Any, **kwargs: Any) -> list[Any]:
        gpus = gpus_to_use(op, device_type, backend, timeout)
        count = whole_number(op, "n_gpus", (gpus or 1) if n_gpus is None else n_gpus, 1)
        if count > gpus > 0:
            raise ValueError(
                f"{op}: {count} ranks need a GPU each, and this machine has {gpus}: "
                'device_type="cpu" runs them on the CPU'
            )
        first = whole_number(op, "rank_start", rank_start, 0)
        size = count if world_size is None else world_size
        size = whole_number(op, "world_size", size, first + count)
        if not whole_number(op, "port", port, 0, 65535) and count < size:
            raise ValueError(f"{op}: a run on several machines needs a port that all of them know")
        try:
            job = pickled((func, args, kwargs))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"{op}: the function, its arguments and what it refers to go to new processes, but "
                f"{error}: make that object inside the function"
            ) from None
        settings = {"master_ip": master_ip, "port": port, "world_size": size, "timeout": timeout}
        settings |= {"backend": backend, "device_type": "gpu" if gpus else "cpu"}
        return _run(job, range(first, first + count), settings)

    return launch
