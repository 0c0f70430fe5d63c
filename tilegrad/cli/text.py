"""Shows and writes users' text so that it stays text."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, TextIO

_NUMBER = re.compile(r"[+-]?\d+\.?\d*(e[+-]?\d+)?", re.IGNORECASE)


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)


def show(text: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    print(printable(text).encode(encoding, "replace").decode(encoding), file=file, flush=True)


def warn(text: str) -> None:
    show(f"tilegrad: warning: {text}", sys.stderr)


def shown_measures(measures: dict[str, float]) -> str:
    def shown(name: str, value: float) -> str:
        if name.endswith("accuracy"):
            return f"{value:.2%}"
        return format(value, ",.0f" if abs(value) >= 1e4 else ".4f" if abs(value) > 0.01 else ".3g")

    return ", ".join(f"{title(name)} {shown(name, value)}" for name, value in measures.items())


def title(measure: str) -> str:
    names = {"rmse": "RMSE", "mae": "MAE", "r2": "R²"}
    return " ".join(names.get(word, word) for word in measure.split("_"))


def _cell(x: Any) -> Any:
    """A spreadsheet takes a cell that starts with one of these signs for a formula."""
    if isinstance(x, str) and x.lstrip()[:1] in set("=+-@") and not _NUMBER.fullmatch(x):
        return "'" + x
    return x


def as_csv(rows: Iterable[Sequence[Any]], for_file: bool = True) -> bytes:
    """In UTF-8. Where that matters, a file starts with the mark by which Excel knows it."""
    # A writer quotes only the line breaks that it writes itself, and a bare \r would start a row.
    lines: list[str] = []
    csv.writer(SimpleNamespace(write=lines.append)).writerows(map(_cell, row) for row in rows)
    content = "".join(line.removesuffix("\r\n") + "\n" for line in lines)
    return content.encode("utf-8-sig" if for_file and not content.isascii() else "utf-8", "replace")
