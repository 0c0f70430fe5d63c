"""The host's cost of the CUDA path: Triton's real launcher, on a driver that runs nothing.

torch's allocator and streams are stand-ins too. No figure here is a measurement of a GPU.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl

from tilegrad import Tensor
from tilegrad.autodiff import GradManager
from tilegrad.engine.device.sim import driver
from tilegrad.engine.tensor import memory_of
from tilegrad.testing.timer import side_by_side

from .results import Results, Row, duration
from .training import Training, batch_sizes

_ADDS = 100  # in one recording


@triton.jit
def add(x: tl.tensor, y: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < size) + tl.load(y + i, i < size), i < size)


def _bare_launches(x: Tensor) -> Callable[[], None]:
    """With no allocation, and with a pointer that costs no more to ask than a torch tensor."""
    pointer = SimpleNamespace(data_ptr=memory_of(x)[0].address.__int__, dtype=tl.float32)

    def launch() -> None:
        for _ in range(_ADDS):
            add[(1,)](pointer, pointer, pointer, 1024, BLOCK=1024)

    return launch


def _adds(x: Tensor, recorded: bool) -> None:
    with GradManager().attach([x] * recorded):
        y = x
        for _ in range(_ADDS):
            y = y + x


def _beside_a_launch(f: Callable[[], Any], count: int, seconds: float) -> Row:
    bare = _bare_launches(Tensor(np.zeros(1024)))
    ours, launches = side_by_side({"ours": f, "bare": bare}, seconds).values()
    each, launch = ours / count, launches / _ADDS
    return {"seconds": each, "spread": ours.spread, "launch": launch, "ratio": each / launch}


def _step(name: str, size: int, seconds: float, **mode: Any) -> Row:
    return _beside_a_launch(Training(name, size).on_one_batch(**mode), 1, seconds)


def _show(row: Row) -> str:
    bare = f"{row['ratio']:>9.2f} bare launches of {duration(row['launch'])}"
    return f"{row['name']:<24}{duration(row['seconds']):>10}  ±{row['spread'] / 2:<4.0%}{bare}"


def run(results: Results, seconds: float, quick: bool) -> None:
    driver.stop_executing()
    x = Tensor(np.zeros(1024))
    for name, recorded in {"eager add": False, "recorded eager add": True}.items():
        adds = partial(_adds, x, recorded)
        results.add(name, partial(_beside_a_launch, adds, _ADDS, seconds), _show)
    modes: dict[str, Any] = {"eager": {}, "traced": {"static": False}, "static": {"static": True}}
    for name, size in batch_sizes(quick).items():
        for label, mode in modes.items():
            results.add(f"{name} {label} step", partial(_step, name, size, seconds, **mode), _show)
