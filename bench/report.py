"""The GPU tests and the benchmarks, within a time limit, most important first."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

_ROOT = Path(__file__).parent.parent


def _stages(out: Path, quick: bool) -> list[tuple[str, int, list[str]]]:
    """Each has a name, a weight in the time that is left when it starts, and Python's arguments."""
    cores = min(len(os.sched_getaffinity(0)), 12)
    workers = ["-n", str(cores)] if importlib.util.find_spec("xdist") and not quick else []
    pytest = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *workers]

    def bench(name: str, label: str, pattern: str, rehearsed: str) -> list[str]:
        saved = ["--json", str(out / f"{label}.json"), "--plot", str(out / f"{label}.png")]
        chosen = (
            ["--filter", rehearsed, "--quick", "--seconds", "0.01"]
            if quick
            else ["--filter", pattern, "--seconds", "0.05"]
        )
        return ["-m", "bench", name, *saved, *chosen]

    first = "gpu and add" if quick else "gpu or pytorch"
    basics = ["tests/engine/device/test_launch.py"]
    basics += [] if quick else ["tests/tilegrad/test_models.py", "tests/engine/jit"]
    return [
        ("device tests", 4, [*pytest, *basics, "-k", first]),
        ("steps", 4, bench("steps", "steps", "^\\w+ (step|costs)", "xor")),
        (
            "kernel tests",
            4,
            [*pytest, "tests/kernels/test_table.py", "-k", "gpu and relu" if quick else "gpu"],
        ),
        ("kernels", 5, bench("kernels", "kernels", "", "^linear.* float16")),
        ("host", 1, bench("host", "host", "add|xor|mlp", "add|xor static")),
        ("more steps", 4, bench("steps", "more-steps", "compile|x10|first", "xor step")),
    ]


def _run(arguments: list[str], log: Path, seconds: float) -> str:
    path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=_ROOT,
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


def run(out: Path, seconds: float, quick: bool) -> int:
    """Leaves a log for each stage in `out`, with what results it had when it ended."""
    out = out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    deadline, stages, lines = time.monotonic() + seconds, _stages(out, quick), []
    for i, (name, weight, arguments) in enumerate(stages):
        start = time.monotonic()
        share = (deadline - start) * weight / sum(stage[1] for stage in stages[i:])
        outcome = _run(arguments, out / f"{name.replace(' ', '-')}.log", max(share, 0))
        lines.append(f"{name:<14}{time.monotonic() - start:>5.0f} s  {outcome}")
        print(lines[-1], flush=True)
        (out / "summary.txt").write_text("\n".join(lines) + "\n")
    print(f"The logs, figures and plots are in {out}")
    return any("FAILED" in line for line in lines)
