"""The file in which a card's measured choices are kept between runs."""

from __future__ import annotations

import fcntl
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton

from ...device.base import Device
from ...device.cpu.build import cache_folder

# For the name of a problem: its "choice", and for people how that came about.
Entries = dict[str, dict[str, Any]]


def table_name(device: Device) -> str:
    """Differs wherever another candidate may be the fastest."""
    return re.sub(r"[^\w.]+", "-", f"{device.card} triton {triton.__version__}")


class TableFile:
    def __init__(self, device: Device) -> None:
        self.path = cache_folder() / "tuning" / f"{table_name(device)}.json"

    def _parsed(self) -> Entries:
        try:
            entries = json.loads(self.path.read_bytes())
        except FileNotFoundError:
            return {}
        if not isinstance(entries, dict):
            raise ValueError("it holds no table")
        return {name: entry for name, entry in entries.items() if isinstance(entry, dict)}

    def read(self) -> Entries:
        try:
            return self._parsed()
        except ValueError:
            return {}

    @contextmanager
    def editing(self) -> Iterator[Entries]:
        """One process tunes at a time. The others would disturb its timings, and repeat them."""
        self.path.parent.mkdir(exist_ok=True)
        with self.path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                entries = self._parsed()
            except ValueError as error:
                entries, kept = {}, self.path.replace(self.path.with_suffix(".damaged"))
                print(f"tuning again, as the table is damaged ({error}): {kept}", file=sys.stderr)
            try:
                yield entries
            finally:  # what an interrupted run has measured is kept
                lines = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(entries.items())]
                draft = self.path.with_suffix(".part")
                draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
                draft.replace(self.path)
