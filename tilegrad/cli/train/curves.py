"""The plot of a run."""

from typing import BinaryIO


def draw_curves(history: list[dict[str, float]], file: BinaryIO) -> None:
    """Writes a PNG with a panel for each measure, against the epoch."""
    # matplotlib takes a while to import. With no pyplot, it needs no display.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    names = [name for name in history[0] if name not in ("epoch", "step")]
    epochs = [record["epoch"] for record in history]
    figure = Figure(figsize=(4.5 * len(names), 3.2), layout="constrained")
    for place, name in enumerate(names, 1):
        panel = figure.add_subplot(1, len(names), place)
        panel.plot(epochs, [record[name] for record in history], marker=".")
        panel.set(title=name.replace("_", " "), xlabel="epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if name.endswith("accuracy"):
            panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(alpha=0.3)
    figure.savefig(file, format="png", dpi=120)
