"""The GPU tests and the benchmarks, within a time limit, most important first."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tilegrad import get_default_device

ROOT = Path(__file__).resolve().parent.parent


class Stage(NamedTuple):
    name: str
    weight: int  # in the time that is left when it starts
    arguments: list[str]  # Python's
    tool: Sequence[str] = ()  # which runs Python


def _stages(out: Path, quick: bool, data: Path | None) -> list[Stage]:
    cores = min(len(os.sched_getaffinity(0)), 12)
    workers = ["-n", str(cores)] if importlib.util.find_spec("xdist") and not quick else []

    def tests(rehearsed: str, *paths: str) -> list[str]:
        options = ["-v", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", *workers]
        return ["-m", "pytest", *options, *([paths[0], "-k", rehearsed] if quick else paths)]

    def bench(name: str, label: str, pattern: str, rehearsed: str, *more: str) -> list[str]:
        saved = ["--json", str(out / f"{label}.json"), "--plot", str(out / f"{label}.png")]
        chosen = ["--filter", rehearsed if quick else pattern, *["--quick"] * quick]
        timed = ["--seconds", "0.01" if quick else "0.05"]
        return ["-m", "bench", name, *saved, *chosen, *timed, *more]

    train = ["-m", "tilegrad", "train", "--json", "--model", "xor" if quick else "cnn"]
    train += ["--epochs", "1"] if quick else ["--data", str(data.absolute())] if data else []
    rehearsal = ["--quick", "--filter", "^xor|^linear.* float16"] if quick else []
    basics = "tests/engine/device/test_launch.py", "tests/tilegrad/test_models.py"
    usual, tuned = "^\\w+ (step|costs|tf32|bfloat16)$", ["--tune", "1" if quick else "4"]
    stages = [
        Stage("compile", 8, ["-m", "bench", "compile", *rehearsal]),
        Stage("device tests", 6, tests("add", *basics, "tests/engine/jit")),
        Stage("gradients", 3, bench("gradients", "gradients", "", "xor (float32|bfloat16)")),
        Stage("steps", 6, bench("steps", "steps", usual, "xor [scb]")),
        Stage("train", 2, train),
        Stage("train tuned", 4, [*train, "--tune", "1" if quick else "15"]),
        Stage("nccl", 2, bench("nccl", "nccl", "", "")),
        Stage("kernel tests", 5, tests("relu", "tests/kernels/test_table.py")),
        Stage("kernels", 6, bench("kernels", "kernels", "", "^linear.* float16")),
        Stage("tuned steps", 4, bench("steps", "tuned-steps", "^\\w+ step", "xor step", *tuned)),
        Stage("host", 1, bench("host", "host", "add|xor|mlp", "add|xor static")),
        Stage("more steps", 5, bench("steps", "more-steps", "compile|x10|first|torch", "xor step")),
    ]
    if (sanitizer := shutil.which("compute-sanitizer")) and get_default_device().is_real_gpu:
        checked = bench("gradients", "sanitizer", "(mlp|cnn|gpt) float32", "xor float32")
        stages.insert(-2, Stage("sanitizer", 3, checked, [sanitizer, "--error-exitcode", "1"]))
    return stages


def _run(arguments: list[str], log: Path, seconds: float, tool: Sequence[str] = ()) -> str:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with log.open("w") as file:
        process = subprocess.Popen(
            [*tool, sys.executable, "-u", *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path},
            stdout=file,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(4)
            return "FAILED, and cut short" if "FAILED" in log.read_text() else "cut short"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run(out: Path, seconds: float, quick: bool, data: Path | None = None) -> int:
    """Leaves a log for each stage in `out`, with what results it had when it ended."""
    out = out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    deadline, stages, lines = time.monotonic() + seconds, _stages(out, quick, data), []
    for i, (name, weight, arguments, tool) in enumerate(stages):
        start = time.monotonic()
        share = (deadline - start) * weight / sum(stage.weight for stage in stages[i:])
        outcome = _run(arguments, out / f"{name.replace(' ', '-')}.log", max(share, 0), tool)
        lines.append(f"{name:<14}{time.monotonic() - start:>5.0f} s  {outcome}")
        print(lines[-1], flush=True)
        (out / "summary.txt").write_text("\n".join(lines) + "\n")
    print(f"The logs, figures and plots are in {out}")
    return any("FAILED" in line for line in lines)
