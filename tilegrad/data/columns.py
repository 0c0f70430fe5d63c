"""What each column of a table is taken for, which is learnt from the training rows alone."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from .labels import key_of, some

if TYPE_CHECKING:
    from .table import Table

MOST_CATEGORIES = 100  # of one column. The rarer ones count as unknown
FEW = 20  # so many different values can always be categories or classes

# Such as Key, row_no, StoreID or userid, but not paid, bid or acid.
_IDENTIFIER = re.compile(
    r"((?i:(^|[\W_])(key|index|no|nr|number)|(?<![abcp])id)|[a-z]I[dD])[\W_]*$"
)
_QUANTITY = r"^[-+($€£¥ ]*\d[\d.,' ]*( ?[-)%$€£¥]| \pL{1,3}\d?|k?[gm]|[cm]m)?$"  # as (5) or 12 kg
_LOCAL_DATE = r"^\d{1,4}[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d{1,4}( .*)?$"


@dataclass(frozen=True)
class Column:
    name: str
    kind: str  # "numbers", "dates" or "categories". Any other is the reason to leave it out
    categories: list[str] = field(default_factory=list)
    gaps: int = 0  # among the training rows

    @property
    def is_used(self) -> bool:
        return self.kind in ("numbers", "dates", "categories")

    def read(self, table: Table, advice: str = "") -> np.ndarray:
        """A float64 for each row. A category is its place, or -1 if unknown. A gap is NaN."""
        if self.kind == "categories":
            return table.labels(self.name).numbered(self.categories)
        table.check_decimals(self.name)
        values, strange = (table.dates if self.kind == "dates" else table.numbers)(self.name)
        if strange.any():
            form = "dates as YYYY-MM-DD" if self.kind == "dates" else "plain numbers"
            raise ValueError(
                f"{table.cell(self.name, int(strange.argmax()))}, which needs {form}: "
                f"correct or empty such cells{advice}"
            )
        return values

    def __str__(self) -> str:
        if not self.is_used:
            return f"left out: {self.kind}"
        if self.kind == "categories":
            made = f"{len(self.categories)} categories ({some(self.categories, 4)})"
            return made + f", {self.gaps:,} empty" * bool(self.gaps)
        return f"{self.kind}, scaled" + f", {self.gaps:,} empty, filled" * bool(self.gaps)


def holds_numbers(table: Table, name: str, rows: np.ndarray) -> bool:
    """Whether the column is meant to. A few stray cells, or units, must not make it text."""
    values, strange = (x[rows] for x in table.numbers(name))
    good, bad = np.isfinite(values).sum(), strange.sum()
    if bad <= 0.1 * (good + bad):
        return bool(good)
    many = len(np.unique(table.labels(name).places[rows])) > FEW
    odd = strange & ~table.matches(name, _QUANTITY)[rows] | table.matches(name, _LOCAL_DATE)[rows]
    return bool(many and odd.sum() <= 0.1 * (good + bad))


def _identifies(name: str, values: np.ndarray, table: Table) -> bool:
    """Whole numbers that hardly repeat, and are named as keys are or just count the rows."""
    if len(np.unique(values)) < 0.9 * len(values) or (values % 1).any():
        return False
    counts = len(table) > FEW and (np.diff(np.sort(table.numbers(name)[0])) == 1).mean() > 0.9
    return bool(counts or _IDENTIFIER.search(name))


def learn_column(table: Table, name: str, rows: np.ndarray, kind: str | None = None) -> Column:
    """`kind` is "numbers" or "categories", if the user has said which."""
    if kind == "numbers" or (not kind and holds_numbers(table, name, rows)):
        column, values = "numbers", table.numbers(name)[0][rows]
    else:
        values, strange = (x[rows] for x in table.dates(name))
        if kind or np.isfinite(values).sum() <= 9 * strange.sum():
            return _learn_text(table, name, rows, forced=bool(kind))
        column = "dates"
    given = values[np.isfinite(values)]
    if not kind and column == "numbers" and len(given) > 1 and _identifies(name, given, table):
        return Column(name, "an identifier")
    if len(given) == len(rows) and given.min() == given.max():
        return Column(name, "always the same")
    return Column(name, column, gaps=len(rows) - len(given))


def _learn_text(table: Table, name: str, rows: np.ndarray, forced: bool) -> Column:
    groups = table.labels(name).take(rows).by_key()
    given = sum(group.total() for group in groups.values())
    if not groups or (len(groups) == 1 and given == len(rows)):
        return Column(name, "always the same" if groups else "empty")
    if not forced and table.matches(name, _LOCAL_DATE)[rows].sum() > 0.9 * given:
        return Column(name, "dates that are not written as YYYY-MM-DD")
    if not forced and (len(groups) > max(FEW, given / 2) or len(groups) == len(rows)):
        return Column(name, "an identifier" if len(groups) >= 0.9 * given else "free text")
    commonest = sorted(groups, key=lambda key: (-groups[key].total(), key))[:MOST_CATEGORIES]
    names = [max(sorted(groups[key]), key=groups[key].__getitem__) for key in commonest]
    return Column(name, "categories", sorted(names, key=key_of), len(rows) - given)
