"""`profile`, which lists and times kernel launches."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .device.base import Device
from .dispatch import observers


@dataclass(frozen=True)
class TimedLaunch:
    """One kernel launch. `start` counts from the first launch on its device."""

    kernel: str
    op: str
    device: str
    start: float
    seconds: float


class profile:
    """Records every kernel launch that this thread makes.

        with tilegrad.profile() as p:
            step()
        print(p)  # a table by kernel
        p.save("trace.json")  # for chrome://tracing or Perfetto

    `p.launches` lists them in order, each with `.kernel` and `.seconds`.
    """

    def __init__(self) -> None:
        self._marks: list[tuple[str, str, Device, Any, Any]] = []

    def __enter__(self) -> Self:
        observers.profilers += (self,)
        return self

    def __exit__(self, *exception: object) -> None:
        observers.profilers = tuple(p for p in observers.profilers if p is not self)

    def note(self, kernel: str, op: str, device: Device, start: Any, end: Any) -> None:
        self._marks.append((kernel, op, device, start, end))

    @property
    def launches(self) -> list[TimedLaunch]:
        origins: dict[Device, Any] = {}
        launches = []
        for kernel, op, device, start, end in self._marks:
            since = device.seconds_between(origins.setdefault(device, start), start)
            seconds = device.seconds_between(start, end)
            launches.append(TimedLaunch(kernel, op, device.describe(), since, seconds))
        return launches

    def __str__(self) -> str:
        launches = self.launches
        times: dict[tuple[str, str], list[float]] = {}
        for launch in launches:
            times.setdefault((launch.kernel, launch.op), []).append(launch.seconds)
        total = sum(launch.seconds for launch in launches)
        row = "{:<26}{:>9}{:>11}{:>11}{:>8}  {}".format  # a joined launch has many ops
        rows = [row("kernel", "launches", "total ms", "mean µs", "share", "op")]
        for (kernel, op), each in sorted(times.items(), key=lambda item: -sum(item[1])):
            spent, share = sum(each), f"{sum(each) / (total or 1):.1%}"
            mean = f"{spent / len(each) * 1e6:.1f}"
            rows.append(row(kernel, len(each), f"{spent * 1e3:.3f}", mean, share, op))
        devices = ", ".join(dict.fromkeys(launch.device for launch in launches)) or "no device"
        return "\n".join([*rows, f"{len(launches)} launches in {total * 1e3:.3f} ms on {devices}"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace."""
        events = [
            {
                "name": launch.kernel,
                "cat": launch.op,
                "ph": "X",
                "ts": launch.start * 1e6,
                "dur": launch.seconds * 1e6,
                "pid": os.getpid(),
                "tid": launch.device,
            }
            for launch in self.launches
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))
