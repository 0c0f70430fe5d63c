"""The results of one run: a table as they come, a JSON file, a plot, and a comparison."""

import json
import os
import platform
import re
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tilegrad
from tilegrad.testing.timer import Timing

# A row has a "name", and then "seconds" and a "ratio" to its rival, or else an "error".
Row = dict[str, Any]


def timed(ours: Timing, rival: float, calls: int = 1) -> Row:
    return {"seconds": ours / calls, "spread": ours.spread, "ratio": ours / rival}


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}" if seconds * scale < 999 else f"999 {unit}"


def _processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


class Results:
    def __init__(self, benchmark: str, pattern: str, file: Path | None) -> None:
        device = tilegrad.get_default_device()
        self.rows: list[Row] = []
        self._pattern, self._file = pattern, file
        self.about: dict[str, Any] = {
            "benchmark": benchmark,
            "device": device.describe(),
            "measured on a GPU": device.is_real_gpu,
            "processor": _processor(),
            "versions": ", ".join(f"{name} {version(name)}" for name in ("torch", "triton")),
        }
        print("\n".join(f"{key}: {value}" for key, value in self.about.items()), flush=True)

    def add(self, name: str, measure: Callable[[], Row], show: Callable[[Row], str]) -> None:
        """Measures a case if it is wanted. One that fails does not stop the others."""
        if not re.search(self._pattern, name):
            return
        try:
            row = {"name": name, **measure()}
            print(show(row), flush=True)
        except Exception as error:
            traceback.print_exc()
            row = {"name": name, "error": repr(error)}
            print(f"{name}: FAILED", flush=True)
        self.rows.append(row)
        if self._file:
            draft = self._file.with_name(self._file.name + ".part")
            draft.write_text(json.dumps(self.about | {"rows": self.rows}, indent=1))
            draft.replace(self._file)

    def plot(self, file: Path) -> None:
        from matplotlib.figure import Figure

        ratios = {row["name"]: row["ratio"] for row in self.rows if "ratio" in row}
        if not ratios:
            return
        axes = Figure(figsize=(9, 1.2 + 0.2 * len(ratios)), layout="constrained").subplots()
        colours = ["tab:green" if ratio <= 1 else "tab:red" for ratio in ratios.values()]
        axes.barh([*ratios], [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", xlabel="our time over the rival's", ylim=(len(ratios), -1))
        axes.set_title(self.about["device"])
        axes.figure.savefig(file)  # type: ignore[union-attr]


def compare(first: Path, second: Path) -> str:
    runs = [json.loads(file.read_text()) for file in (first, second)]
    old, new = ({row["name"]: row for row in run["rows"] if "seconds" in row} for run in runs)
    named = zip((first, second), runs, strict=True)
    lines = [f"{file}: {run['device']}, {run['processor']}" for file, run in named]
    for name in (name for name in old if name in new):
        before, after = old[name]["seconds"], new[name]["seconds"]
        change = after / before - 1
        noise = " (within the spread)" * (abs(change) <= old[name]["spread"] + new[name]["spread"])
        lines.append(f"{name:<52}{duration(before):>10}{duration(after):>10}{change:>+8.0%}{noise}")
    return "\n".join([*lines, f"{len(old.keys() ^ new.keys())} cases are in only one run"])
