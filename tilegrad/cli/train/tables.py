"""A table with a column to predict."""

from pathlib import Path

import numpy as np

from ...data.columns import FEW, Column, holds_numbers, learn_column
from ...data.files import Split
from ...data.labels import find_classes, hold_out, key_of, some
from ...data.limits import MOST_FEATURES
from ...data.table import Format, Table
from .data import Data, assembled, numbered, with_targets
from .settings import Settings

_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt"}


def _check_no_totals(table: Table) -> None:
    for name, text in table.last_row().items():
        key = key_of(text)
        if key.rstrip(":") in _TOTALS and table.labels(name).by_key()[key].total() == 1:
            raise ValueError(f"{table.cell(name, len(table) - 1)}: delete that row of totals")


def _is_regression(table: Table, target: str, task: str | None) -> bool:
    """Text is classes, and so are a few whole numbers that repeat."""
    if task or not holds_numbers(table, target, np.arange(len(table))):
        return task == "regression"
    values = table.numbers(target)[0]
    distinct = np.unique(values[np.isfinite(values)])
    return bool(len(distinct) > min(FEW, len(values) / 2) or (distinct % 1).any())


def _targets(table: Table, target: str, classes: list[str]) -> np.ndarray:
    if classes:
        return numbered(str(table.path), table.labels(target), classes)
    return Column(target, "numbers").read(table, ", or give --task classification")


def _learn_columns(table: Table, rows: np.ndarray, target: str, settings: Settings) -> list[Column]:
    kinds = {key_of(name): "numbers" for name in settings.numbers}
    kinds |= {key_of(name): "categories" for name in settings.categories}
    columns = [
        Column(name, "as --ignore asks")
        if key_of(name) in map(key_of, settings.ignore)
        else learn_column(table, name, rows, kinds.get(key_of(name)))
        for name in table.names
        if name != target
    ]
    if not any(column.is_used for column in columns):
        made = some(f"{column.name} ({column.kind})" for column in columns) or "none"
        raise ValueError(
            f"{table.path} has no column to learn from: beside {target} it has {made}. "
            "--numbers and --categories keep a column"
        )
    return columns


def _samples(table: Table, columns: list[Column]) -> np.ndarray:
    advice = ", or name the column in --categories or --ignore"
    return np.stack([column.read(table, advice) for column in columns], 1)


def read_tables(path: Path, settings: Settings) -> Data:
    format = Format(settings.separator, settings.decimal, settings.encoding, settings.header_row)
    table, notes = Table(path, [settings.target] if settings.target else [], format), list[str]()
    if not settings.target:
        raise ValueError(f"name the column to predict with --target: {some(table.names, 40)}")
    table.check_has([*settings.ignore, *settings.categories, *settings.numbers])
    _check_no_totals(table)
    target = next(name for name in table.names if key_of(name) == key_of(settings.target))
    where, classes = f"the column {target} of {path}", []
    if not _is_regression(table, target, settings.task):
        classes = find_classes(where, table.labels(target), settings.exact_labels, notes)
        if not settings.task and len(classes) > max(FEW, len(table) / 2):
            raise ValueError(
                f"{where} has {len(classes):,} different texts, such as {some(classes, 3)}: "
                "if they are classes, give --task classification"
            )
    y = _targets(table, target, classes)
    rows = np.flatnonzero(with_targets(target, y, notes))
    if not settings.test:
        parts = hold_out(y[rows].astype(int if classes else float), settings.seed, bool(classes))
        rows, test_rows = (rows[part] for part in parts)

    columns = _learn_columns(table, rows, target, settings)
    used = [column for column in columns if column.is_used]
    x = test_x = _samples(table, used)
    other, test_y = table, y
    if settings.test:
        other = Table(Path(settings.test), [target, *(c.name for c in used)], format)
        _check_no_totals(other)
        test_x, test_y = _samples(other, used), _targets(other, target, classes)
        test_rows = np.flatnonzero(with_targets(f"{target} of {other.path}", test_y, notes))

    width = min(max(len(name) for name in table.names), 30)
    lines = [f"{column.name:{width}}  {column}" for column in columns]
    lines.append(f"{target:{width}}  the target: {'classes' if classes else 'a number'}")
    train, test = Split(x[rows], y[rows]), Split(test_x[test_rows], test_y[test_rows])
    data = assembled(train, test, classes, lines + notes)
    data.test_rows, preparation = other.row_numbers[test_rows], data.preparation
    preparation.columns, preparation.target = columns, target
    for place in (place for place, column in enumerate(used) if column.categories):
        preparation.mean[place], preparation.scale[place] = 0, 1
    if (features := preparation.input_shape[0]) > MOST_FEATURES:
        raise ValueError(f"{path} gives {features:,} features, and the limit is {MOST_FEATURES:,}")
    return data
