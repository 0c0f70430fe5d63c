"""Each kernel family, forward and backward, beside PyTorch's op."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import tilegrad
from tilegrad import Parameter, Tensor, optim
from tilegrad.autodiff import GradManager, no_grad
from tilegrad.engine.tensor import layout_of
from tilegrad.interop.values import roofline
from tilegrad.jit import trace
from tilegrad.testing.timer import side_by_side

from . import rival
from .cases import Case, cases
from .results import Results, Row, duration, timed

_DTYPES = ("float32", "float16", "bfloat16")
_TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}  # of the result's norm
_CALLS_IN_A_GRAPH = 10
_ROW = "{:<52}{:>10}{:>8}{:>10}{:>7}{:>16}{:>10}"


def _timed(ours: Callable[[], Any], theirs: Callable[[], Any], seconds: float) -> Row:
    """On a GPU both are replayed as graphs, so that no time of the host's counts."""
    capture = tilegrad.get_default_device().capture
    calls = _CALLS_IN_A_GRAPH if capture else 1

    def repeated(f: Callable[[], Any]) -> None:
        for _ in range(calls):
            f()

    if capture:
        ours, theirs = capture(partial(repeated, ours)), partial(repeated, theirs)
        theirs = rival.captured(theirs) if rival.ON_GPU else theirs
    own, other = side_by_side({"ours": ours, "theirs": theirs}, seconds).values()
    return timed(own, other, calls) | {"torch": other / calls}


def _with_rates(row: Row, nbytes: int, flops: float, dtype: str, quick: bool) -> Row:
    bandwidth, peak = roofline(str(rival.DEVICE), dtype, 256 if quick else None)
    work = {"bytes/s": nbytes, "flop/s": flops, "roofline": max(nbytes / bandwidth, flops / peak)}
    return row | {name: amount / row["seconds"] for name, amount in work.items()}


def _check(ours: Any, theirs: Any, dtype: str) -> None:
    for x, y in zip(ours, theirs, strict=True):
        found, expected = torch.from_dlpack(x).float(), y.detach().float()
        error = ((found - expected).norm() / (expected.norm() + 1e-30)).item()
        if not error <= _TOLERANCES[dtype]:
            raise AssertionError(f"the results differ by {error:.2g} of their norm")


def _drawn(shape: tuple[int, ...], dtype: str, channels_last: bool = False) -> Tensor:
    """Random values, made on the device."""
    if len(shape) == 4 and channels_last:
        return _drawn((shape[0], *shape[2:], shape[1]), dtype).transpose(0, 3, 1, 2)
    return tilegrad.random.normal(size=shape).astype(dtype)


def _twin(x: Tensor) -> Any:
    """PyTorch's copy, with the same strides."""
    order = layout_of(x).order
    return torch.from_dlpack(x.transpose(order) if order else x).permute(np.argsort(order).tolist())


class _Ours:
    """Our side of a case: its operands, and its forward and backward pass."""

    def __init__(self, case: Case, dtype: str) -> None:
        self._images = not case.name.startswith("attention")
        self.xs = [_drawn(shape, dtype, self._images) for shape in case.shapes]
        if case.name.startswith("batch_norm"):  # cuDNN wants its weights in float32
            self.xs[1:] = [x.astype("float32") for x in self.xs[1:]]
        self.labels = [np.random.default_rng(0).integers(0, *case.labels)] if case.labels else []
        self.forward = partial(case.ours, *self.xs, *map(Tensor, self.labels))
        self.y = self.forward()
        self.dy = _drawn(self.y.shape, dtype, self._images)

    def both_ways(self) -> Any:
        with GradManager().attach(self.xs) as gm:
            y = self.forward()
            with no_grad():
                return gm.grad(y, self.xs, self.dy)


def _measure(
    case: Case, dtype: str, backward: bool, seconds: float, quick: bool, tune: float
) -> Row:
    own = _Ours(case, dtype)
    ours, our_pass, xs, y = own.forward, own.both_ways, own.xs, own.y
    if tune:  # which leaves its choices to eager code too
        trace(our_pass if backward else ours, tune=tune)()
    theirs = [*map(_twin, xs)]
    other = partial(case.theirs, *theirs, *map(rival.tensor, own.labels))
    _check([ours()], [other()], dtype)
    nbytes = sum(x.size * x.dtype.itemsize for x in (*xs, y))
    if not backward:
        return _with_rates(_timed(ours, other, seconds), nbytes, case.flops, dtype, quick)

    their_dy = _twin(own.dy)
    for x in theirs:
        x.requires_grad_()

    def their_pass() -> Any:
        return torch.autograd.grad(other(), theirs, their_dy)

    _check(our_pass(), their_pass(), dtype)
    flops = case.flops * (1 + case.backward_flops)
    return _with_rates(_timed(our_pass, their_pass, seconds), 3 * nbytes, flops, dtype, quick)


def _measure_adamw(sizes: list[int], seconds: float, quick: bool) -> Row:
    ours, theirs = [], []
    for size in sizes:
        y = _twin(x := _drawn((size,), "float32"))
        ours.append(Parameter(x))
        theirs.append(torch.nn.Parameter(y.clone()))
        ours[-1].grad, theirs[-1].grad = x, y
    own = optim.AdamW(ours, 1e-3)
    other = torch.optim.AdamW(theirs, 1e-3, fused=True, capturable=rival.ON_GPU)
    own.step(), other.step()
    _check(ours, theirs, "float32")
    return _with_rates(_timed(own.step, other.step, seconds), 28 * sum(sizes), 0, "float32", quick)


def _show(row: Row) -> str:
    flops, nbytes = row["flop/s"] / 1e9, row["bytes/s"] / 1e9
    rate = f"{flops:,.0f} GFLOP/s" if flops else f"{nbytes:,.1f} GB/s"
    times = duration(row["seconds"]), f"±{row['spread'] / 2:.0%}", duration(row["torch"])
    return _ROW.format(row["name"], *times, f"{row['ratio']:.2f}", rate, f"{row['roofline']:.0%}")


def our_work(quick: bool) -> Iterator[tuple[str, Callable[[], Any]]]:
    """By name, what launches the kernels of each case."""

    def both_ways(case: Case, dtype: str) -> Any:
        return _Ours(case, dtype).both_ways()

    for dtype in _DTYPES:
        for case in cases(rival.ON_GPU, quick):
            yield f"{case.name} {dtype}", partial(both_ways, case, dtype)


def run(results: Results, seconds: float, quick: bool, tune: float) -> None:
    print(_ROW.format("", "tilegrad", "spread", "PyTorch", "ratio", "rate", "roofline"))
    sizes = [math.prod(shape) for shape in [(256, 784), (128, 256), (100, 128), (10, 100)]]
    results.add("adamw mlp", partial(_measure_adamw, sizes, seconds, quick), _show)
    every = [(case, dtype) for dtype in _DTYPES for case in cases(rival.ON_GPU, quick)]
    # A report may run out of time, and the large 16-bit figures tell the most of a GPU.
    every.sort(
        key=lambda x: rival.ON_GPU and (x[1] != "float16", math.prod(x[0].shapes[0]) < 2**22)
    )
    for case, dtype in every:
        for backward in (False, True):
            name = f"{case.name} {dtype} {'with backward' if backward else 'forward'}"
            results.add(name, partial(_measure, case, dtype, backward, seconds, quick, tune), _show)
