"""Training steps of the reference workloads, beside PyTorch at its best."""

import gc
import os
import subprocess
import sys
import tempfile
from functools import partial

import tilegrad
from tilegrad.engine.jit.graph import bytes_moved
from tilegrad.testing.timer import side_by_side

from . import converted, rival
from .contestants import computing_in, contestants, ours, theirs
from .results import Results, Row, duration, timed
from .training import batch_sizes

_FIRST_STEP = """
import time, torch, tilegrad.bench.training
tilegrad.get_default_device()
start = time.perf_counter()
training = tilegrad.bench.training.Training({!r})
tilegrad.jit.trace(training.step, static=True, opt_level=1)(*training.batch(0)).item()
print(time.perf_counter() - start)
"""


def _times(
    name: str, size: int, seconds: float, tune: float, precision: str, compiles: bool = False
) -> Row:
    with computing_in(precision):
        times = side_by_side(contestants(name, size, precision, compiles, tune), seconds)
    best = min(time for who, time in times.items() if who.startswith("torch"))
    spreads = {who: time.spread for who, time in times.items()}
    return timed(times["static"], best) | {"times": times, "spreads": spreads}


def _show_times(row: Row) -> str:
    lines = [f"{row['name']}: a static step takes {row['ratio']:.2f} of the best PyTorch time here"]
    for who, time in row["times"].items():
        lines.append(f"  {who:<30}{duration(time):>10}  ±{row['spreads'][who] / 2:.0%}")
    if tuned := row["times"].get("tuned"):
        lines.append(f"  tuning leaves {tuned / row['seconds']:.2f} of the static step's time")
    return "\n".join(lines)


def _costs(name: str, size: int) -> Row:
    """Memory is what a step needs beyond the weights, the optimizer's state and the batch."""
    eager, other = ours(name, size), theirs(name, size)
    static = ours(name, size, static=True, opt_level=1)
    eager(), other(), static.func.__wrapped__(*static.args)  # type: ignore[attr-defined]
    row: Row = {"torch bytes": rival.peak_bytes(other)}
    for who, step in {"eager": eager, "static": static}.items():
        gc.collect()
        tilegrad.reset_max_memory_stats()
        held = tilegrad.get_allocated_memory()
        for _ in range(2):  # each loss is dropped at once, as PyTorch's is
            step()
        with tilegrad.profile() as profile:
            step()
        row[f"{who} bytes"] = tilegrad.get_max_allocated_memory() - held
        row[f"{who} launches"] = len(profile.launches)
    (program,) = static.func._ran.programs  # type: ignore[attr-defined]
    row["bytes moved"] = sum(map(bytes_moved, program.plan.launches))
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


def run(results: Results, seconds: float, quick: bool, tune: float) -> None:
    """The most telling figures come first, for all workloads, in case the run is cut short."""
    sizes = batch_sizes(quick)

    def time_all(label: str, precision: str, factor: int = 1, compiles: bool = False) -> None:
        for name, size in sizes.items():
            times = partial(_times, name, factor * size, seconds, tune, precision, compiles)
            results.add(f"{name} {label}", times, _show_times)

    time_all("step", "float32")
    for name, size in sizes.items():
        results.add(f"{name} costs", partial(_costs, name, size), _show_costs)
    for precision in rival.PRECISIONS[1:]:
        time_all(precision, precision)
    for name, size in sizes.items():
        beside = partial(converted.beside_handwritten, name, size, seconds)
        results.add(f"{name} from torch", beside, converted.show)
    if quick:
        return
    results.add("mlp first step", partial(_first_step, "mlp"), _show_first_step)
    time_all("batch x10", "float32", factor=10)
    time_all("beside compile", "float32", compiles=True)
    for name in sorted(sizes.keys() - {"mlp"}):
        results.add(f"{name} first step", partial(_first_step, name), _show_first_step)
    for precision in rival.PRECISIONS[1:] if rival.ON_GPU else ():
        time_all(f"{precision} beside compile", precision, compiles=True)
