"""Training steps of the reference workloads, beside PyTorch at its best."""

import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import tilegrad
from tilegrad import Tensor
from tilegrad.engine.jit.graph import buffers_of
from tilegrad.jit import trace
from tilegrad.models import WORKLOADS
from tilegrad.testing.timer import side_by_side

from . import rival
from .results import Results, Row, duration
from .torch_models import TWINS
from .training import Training

_FIRST_STEP = """
import time, torch, tilegrad, bench.training
tilegrad.get_default_device()
start = time.perf_counter()
training = bench.training.Training({!r})
tilegrad.jit.trace(training.step, static=True)(*training.batch(0)).item()
print(time.perf_counter() - start)
"""


def _ours(name: str, size: int, **mode: Any) -> Callable[[], Any]:
    """Each contestant has its own model. The rate is low, so that none runs into denormals."""
    training = Training(name, size, lr=1e-4)
    step = trace(training.step, **mode) if mode else training.step
    return partial(step, *map(Tensor, training.batch(0)))


def _theirs(name: str, size: int, graphed: bool = False, **compiling: Any) -> Callable[[], Any]:
    training, (network, make_optimizer) = Training(name, size), TWINS[name]
    model = network()
    state = {key: torch.tensor(x) for key, x in training.model.state_dict().items()}
    model.load_state_dict(model.state_dict() | state)
    model = model.to(rival.DEVICE, memory_format=torch.channels_last)
    optimizer = make_optimizer(model.parameters(), 1e-4, fused=True)
    for group in optimizer.param_groups:
        group["capturable"] = graphed
    x, labels = map(rival.tensor, training.batch(0))

    def loss_of(x: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())

    forward = torch.compile(loss_of, **compiling) if compiling else loss_of

    def step() -> Any:
        loss = forward(x, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _contestants(name: str, size: int, compiles: bool) -> dict[str, Callable[[], Any]]:
    steps = {
        "static": _ours(name, size, static=True),
        "traced": _ours(name, size, static=False),
        "eager": _ours(name, size),
        "torch eager": _theirs(name, size),
    }
    if compiles:
        torch.compiler.reset()
        steps["torch.compile"] = _theirs(name, size, dynamic=False)
    if compiles and rival.ON_GPU:
        steps["torch reduce-overhead"] = _theirs(name, size, dynamic=False, mode="reduce-overhead")
    losses = [step().item() for step in steps.values()]
    np.testing.assert_allclose(losses, losses[0], 1e-3, err_msg="the first losses differ")
    if rival.ON_GPU:  # these copy no batch in and no loss out, as our static step does
        steps["torch CUDA graph"] = rival.captured(_theirs(name, size, graphed=True))
    if compiles and rival.ON_GPU:
        compiled = _theirs(name, size, graphed=True, dynamic=False)
        steps["torch.compile, captured"] = rival.captured(compiled)
    return steps


def _times(name: str, size: int, compiles: bool, seconds: float) -> Row:
    times = side_by_side(_contestants(name, size, compiles), seconds)
    best = min(time for who, time in times.items() if who.startswith("torch"))
    ours = times["static"]
    spreads = {who: time.spread for who, time in times.items()}
    return {
        "seconds": ours,
        "spread": ours.spread,
        "ratio": ours / best,
        "times": times,
        "spreads": spreads,
    }


def _show_times(row: Row) -> str:
    lines = [f"{row['name']}: a static step takes {row['ratio']:.2f} of the best PyTorch time here"]
    for who, time in row["times"].items():
        lines.append(f"  {who:<24}{duration(time):>10}  ±{row['spreads'][who] / 2:.0%}")
    return "\n".join(lines)


def _costs(name: str, size: int) -> Row:
    """Memory is what a step needs beyond the weights, the optimizer's state and the batch."""
    eager, static, theirs = _ours(name, size), _ours(name, size, static=True), _theirs(name, size)
    eager(), theirs(), static.func.__wrapped__(*static.args)  # type: ignore[attr-defined]
    row: Row = {"torch bytes": rival.peak_bytes(theirs)}
    for who, step in {"eager": eager, "static": static}.items():
        gc.collect()
        tilegrad.reset_max_memory_stats()
        held = tilegrad.get_allocated_memory()
        step(), step()
        with tilegrad.profile() as profile:
            step()
        row[f"{who} bytes"] = tilegrad.get_max_allocated_memory() - held
        row[f"{who} launches"] = len(profile.launches)
    (program,) = static.func._ran.programs  # type: ignore[attr-defined]
    reaches = (x for launch in program.plan.launches for x in set(buffers_of(launch)))
    row["bytes moved"] = sum(
        min(x.size, x.layout.reach[1] - x.layout.reach[0]) * x.dtype.itemsize for x in reaches
    )
    return row


def _show_costs(row: Row) -> str:
    peaks = ", ".join(
        f"{row[f'{who} bytes'] / 1e6:.3g} MB {who}" for who in ("static", "eager", "torch")
    )
    launches = f"{row['static launches']} launches static, {row['eager launches']} eager"
    return f"{row['name']}: {launches}; {row['bytes moved'] / 1e6:.3g} MB moved; peak {peaks}"


def _first_step(name: str) -> Row:
    """In a new process, imports aside, from empty caches and then again."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | dict.fromkeys(("TILEGRAD_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
        command = sys.executable, "-c", _FIRST_STEP.format(name)
        return {
            x: float(subprocess.check_output(command, env=environment)) for x in ("cold", "warm")
        }


def _show_first_step(row: Row) -> str:
    return f"{row['name']}: {duration(row['cold'])} cold, {duration(row['warm'])} warm"


def run(results: Results, seconds: float, quick: bool) -> None:
    """The most telling figures come first, for all workloads, in case the run is cut short."""
    sizes = {name: 4 if quick else workload.batch_size for name, workload in WORKLOADS.items()}
    for name, size in sizes.items():
        results.add(f"{name} step", partial(_times, name, size, False, seconds), _show_times)
    for name, size in sizes.items():
        results.add(f"{name} costs", partial(_costs, name, size), _show_costs)
    if quick:
        return
    results.add("mlp first step", partial(_first_step, "mlp"), _show_first_step)
    for name, size in sizes.items():
        larger = partial(_times, name, 10 * size, False, seconds)
        results.add(f"{name} batch x10", larger, _show_times)
    for name, size in sizes.items():
        beside_all = partial(_times, name, size, True, seconds)
        results.add(f"{name} beside compile", beside_all, _show_times)
    for name in sorted(sizes.keys() - {"mlp"}):
        results.add(f"{name} first step", partial(_first_step, name), _show_first_step)
