"""Unchanged Triton kernels under `triton_cpu`, plain and checked, beside Triton's interpreter."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import torch

from tilegrad.testing import checked, triton_cpu
from tilegrad.testing.timer import side_by_side

from . import tutorials
from .results import Results, Row, duration, timed

_ROW = "{:<28}{:>12}{:>10}{:>8}{:>10}{:>8}"
_REFERENCES: dict[str, Any] = {
    "softmax": lambda x: x.softmax(1),
    "matmul": torch.matmul,
    "attention": partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True),
}
_SHAPES: dict[str, list[tuple[int, ...]]] = {
    "softmax": [(1024, 1000)],
    "matmul": [(512, 512)] * 2,
    "attention": [(4, 512, 64)] * 3,
}


def _inputs(kernel: str, quick: bool) -> list[Any]:
    torch.manual_seed(0)
    return [torch.randn([min(n, 64) if quick else n for n in x]) for x in _SHAPES[kernel]]


def _check(kernel: str, inputs: list[Any]) -> None:
    expected = _REFERENCES[kernel](*inputs)
    error = (getattr(tutorials, kernel)(*inputs) - expected).norm() / expected.norm()
    if not error < 1e-2:  # checked mode loses what TF32 does
        raise AssertionError(f"the results differ by {error:.2g} of their norm")


@contextmanager
def _interpreted(kernel: str, quick: bool) -> Iterator[Callable[[], None]]:
    """A call of the kernel in another process: the interpreter cannot share one with a compiler."""
    root = Path(__file__).parents[__name__.count(".")]
    path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    command = sys.executable, "-c", f"import {__name__} as x; x._serve({kernel!r}, {quick})"
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path}
    with Popen(command, 0, stdin=PIPE, stdout=PIPE, env=environment) as process:

        def call() -> None:
            assert process.stdin and process.stdout
            process.stdin.write(b"\n")
            if not process.stdout.readline():
                raise RuntimeError("the interpreter failed")

        yield call


def _serve(kernel: str, quick: bool) -> None:
    inputs = _inputs(kernel, quick)
    _check(kernel, inputs)
    for _ in sys.stdin:
        getattr(tutorials, kernel)(*inputs)
        print(flush=True)


def _measure(kernel: str, seconds: float, quick: bool) -> Row:
    inputs = _inputs(kernel, quick)
    plain = partial(getattr(tutorials, kernel), *inputs)
    with triton_cpu(), _interpreted(kernel, quick) as interpreted:
        _check(kernel, inputs)
        checked()(_check)(kernel, inputs)
        ours: dict[str, Any] = {"seconds": plain, "checked": checked()(plain)}
        times = side_by_side(ours | {"interpreter": interpreted}, seconds)
    return times | timed(times["seconds"], times["interpreter"])


def _show(row: Row) -> str:
    theirs = row["interpreter"]
    pairs = ((duration(row[x]), f"{theirs / row[x]:,.0f}×") for x in ("seconds", "checked"))
    return _ROW.format(row["name"], duration(theirs), *(text for pair in pairs for text in pair))


def run(results: Results, seconds: float, quick: bool) -> None:
    print(_ROW.format("", "interpreter", "tilegrad", "faster", "checked", "faster"))
    for kernel in _SHAPES:
        name = f"{kernel} {'x'.join(map(str, _inputs(kernel, quick)[0].shape))}"
        results.add(name, partial(_measure, kernel, seconds, quick), _show)
