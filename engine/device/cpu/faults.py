"""The words that every report of a fault in a kernel shares."""

import linecache
from collections.abc import Sequence

import numpy as np


def program_name(number: int, grid: Sequence[int]) -> str:
    ids = tuple(map(int, np.unravel_index(number, tuple(grid), order="F")))
    return f"program {ids if tuple(grid[1:]) != (1, 1) else number}"


def quoted(source: bytes, lead: str = "at") -> str:
    """A "file:line" and the text there, to follow the first line of a report."""
    file, _, line = source.decode().rpartition(":")
    text = linecache.getline(file, int(line or 0)).strip()
    return f"\n  {lead} {source.decode()}\n    {text}".rstrip() if source else ""
