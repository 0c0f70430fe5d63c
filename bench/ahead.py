"""Compiles the kernels of the other benchmarks on all cores, to leave them in the cache."""

import multiprocessing
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import tilegrad
from tilegrad.engine.device.base import Run
from tilegrad.engine.device.compiler import Specialization, cores
from tilegrad.engine.device.cpu.device import CpuDevice
from tilegrad.kernels.plan import Launch, Plan
from tilegrad.kernels.target import Target

from . import kernels, rival
from .contestants import computing_in, ours
from .training import batch_sizes

_launches: dict[str, Launch] = {}  # the forked workers have them too


class _Planning(CpuDevice):
    """Keeps another target's launches, and runs none. Its memory is never touched."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.name = "planning"

    def load(self, plan: Plan, part: range) -> Run:
        _launches.update((Specialization(launch).key, launch) for launch in plan.launches)
        return lambda values: None


@contextmanager
def _planning() -> Iterator[None]:
    device = tilegrad.get_default_device()
    tilegrad.set_default_device(_Planning(device.target))
    try:
        yield
    finally:
        tilegrad.set_default_device(device)


def _steps(name: str, size: int, precision: str) -> None:
    with computing_in(precision):
        for mode in ({"static": True}, {"static": False}, {}):
            step = ours(name, size, precision, **mode)
            step(), step()  # the first one also makes the optimizer's state


def _work(quick: bool) -> Iterator[tuple[str, Callable[[], object]]]:
    for precision in rival.PRECISIONS:
        for name, size in batch_sizes(quick).items():
            yield f"{name} {precision}", partial(_steps, name, size, precision)
    yield from kernels.our_work(quick)


def _compile(key: str) -> None:
    tilegrad.get_default_device().compile(_launches[key])


def run(pattern: str, quick: bool) -> None:
    with _planning():
        for name, work in _work(quick):
            if re.search(pattern, name):
                work()
    print(f"compiling {len(_launches)} kernels on {cores()} cores", flush=True)
    # Processes, as Triton's front end is Python. Compiling needs no CUDA, which a fork would break.
    with multiprocessing.get_context("fork").Pool(cores()) as pool:
        pool.map(_compile, [*_launches], chunksize=1)
