"""The plots and the tables that show how a run went."""

import io
import warnings
from typing import Any

import numpy as np

from ..text import as_csv, printable, title

REPORTS = "confusion.csv", "confusion.png", "predictions.csv", "predictions.png"

_MOST_NAMED, _MOST_SHOWN = 30, 1000  # classes
_MOST_POINTS = 5000


def _figure(width: float, height: float) -> Any:
    # matplotlib takes a while to import. With no pyplot, it needs no display.
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _png(figure: Any) -> bytes:
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        figure.savefig(file := io.BytesIO(), format="png", dpi=120)
    return file.getvalue()


def _label(text: str) -> str:
    return printable(text[:30]).replace("$", r"\$")  # two of them would start a formula


def draw_curves(history: list[dict[str, float]]) -> bytes:
    """A panel for each measure, against the epoch."""
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    names = [name for name in history[0] if name not in ("epoch", "step")]
    epochs = [record["epoch"] for record in history]
    figure = _figure(4.5 * len(names), 3.2)
    for place, name in enumerate(names, 1):
        panel = figure.add_subplot(1, len(names), place)
        panel.plot(epochs, [record[name] for record in history], marker=".")
        panel.set(title=title(name), xlabel="epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if name.endswith("accuracy"):
            panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(alpha=0.3)
    return _png(figure)


def report_classes(classes: list[str], true: np.ndarray, predicted: np.ndarray) -> dict[str, bytes]:
    """The confusion matrix, with a row for each true class."""
    if (n := len(classes)) > _MOST_SHOWN:
        return {}
    counts = np.bincount(true * n + predicted, minlength=n * n).reshape(n, n)
    side = 3.5 + 0.3 * min(n, _MOST_NAMED)
    panel = (figure := _figure(side, side)).add_subplot()
    panel.imshow(counts, cmap="Blues", vmin=0)
    panel.set(xlabel="predicted", ylabel="true")
    if n <= _MOST_NAMED:
        names = [*map(_label, classes)]
        panel.set_xticks(range(n), names, rotation=45, ha="right")
        panel.set_yticks(range(n), names)
        for row, column in np.argwhere(counts):
            color = "white" if counts[row, column] > counts.max() / 2 else "black"
            panel.text(column, row, counts[row, column], ha="center", va="center", c=color, size=8)
    rows = [[name, *row] for name, row in zip(classes, counts.tolist(), strict=True)]
    table = as_csv([["true \\ predicted", *classes], *rows])
    return {"confusion.csv": table, "confusion.png": _png(figure)}


def report_values(
    target: str, true: np.ndarray, predicted: np.ndarray, rows: np.ndarray | None
) -> dict[str, bytes]:
    """The predicted values against the true ones. `rows` numbers the samples, if not from 0."""
    panel, step = (figure := _figure(5, 5)).add_subplot(), -(-len(true) // _MOST_POINTS)
    panel.plot(true[::step], predicted[::step], ".", alpha=0.5)
    panel.axline((true.mean(), true.mean()), slope=1, color="gray", linewidth=1)
    panel.set(xlabel=f"true {_label(target)}", ylabel=f"predicted {_label(target)}")
    panel.grid(alpha=0.3)
    numbers = range(len(true)) if rows is None else rows.tolist()
    lines = zip(numbers, true.tolist(), predicted.tolist(), strict=True)
    table = as_csv([("row", "true", "predicted"), *lines])
    return {"predictions.csv": table, "predictions.png": _png(figure)}
