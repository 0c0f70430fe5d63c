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
        return [
            TimedLaunch(
                kernel,
                op,
                device.describe(),
                device.seconds_between(origins.setdefault(device, start), start),
                device.seconds_between(start, end),
            )
            for kernel, op, device, start, end in self._marks
        ]

    def __str__(self) -> str:
        launches = self.launches
        times: dict[tuple[str, str], list[float]] = {}
        for launch in launches:
            times.setdefault((launch.kernel, launch.op), []).append(launch.seconds)
        total = sum(launch.seconds for launch in launches)
        rows = [
            f"{'kernel':<26}{'op':<24}{'launches':>9}{'total ms':>11}{'mean µs':>11}{'share':>8}"
        ]
        for (kernel, op), each in sorted(times.items(), key=lambda item: -sum(item[1])):
            spent = sum(each)
            figures = (
                f"{spent * 1e3:>11.3f}{spent / len(each) * 1e6:>11.1f}{spent / (total or 1):>8.1%}"
            )
            rows.append(f"{kernel:<26}{op:<24}{len(each):>9}{figures}")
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
