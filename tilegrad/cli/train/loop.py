"""The loop over epochs, with its progress bar, its saves, and a safe way out on Ctrl-C."""

import shlex
import signal
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from tqdm import tqdm

from ...distributed import get_rank
from ...engine.device.cpu.build import BuildError
from ..errors import blaming_the_input
from ..text import shown_measures
from .folder import RunFolder
from .networks import blaming_the_model
from .trainer import Trainer

# The most work that a crash can lose, within a long epoch.
_SECONDS_BETWEEN_SAVES = 60
# How much work a GPU is given ahead, and so how long a Ctrl-C may have to wait for it.
_SECONDS_BETWEEN_PAUSES = 0.1


class Stopped(Exception):
    """A signal has ended the run, which is saved."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


@contextmanager
def _noting_signals(signals: tuple[int, ...], hurry: Callable[[], None]) -> Iterator[list[int]]:
    """Lists a first signal instead of acting on it, since a step must not be cut in two."""
    noted: list[int] = []

    def note(number: int, frame: Any) -> None:
        if noted:
            raise KeyboardInterrupt
        noted.append(number)
        hurry()

    before = {number: signal.signal(number, note) for number in signals}
    try:
        yield noted
    except BuildError:
        if noted:  # Ctrl-C has also reached the C compiler
            raise KeyboardInterrupt from None
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def describe(trainer: Trainer) -> str:
    """The last finished epoch, in a line."""
    record = trainer.history[-1]
    measures = {name: value for name, value in record.items() if name not in ("epoch", "step")}
    return f"epoch {record['epoch']}/{trainer.settings.epochs}: {shown_measures(measures)}"


def _bar(trainer: Trainer) -> tqdm:
    """One for the whole run. Off a terminal, it shows only if the run is long enough to need it."""
    quiet: dict[str, Any] = {} if sys.stderr.isatty() else {"delay": 30, "mininterval": 30}
    return tqdm(
        initial=trainer.steps,
        total=trainer.total_steps,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
        dynamic_ncols=True,
        miniters=1,
        leave=False,
        disable=get_rank() > 0,
        **quiet,
    )


def _runs(trainer: Trainer, signals: list[int]) -> Generator[float, None, None]:
    """Trains to the end of the present epoch, in runs of steps. Gives the mean loss after each.

    Only that read waits for the device, so a run's length follows from the time of the one before.
    """
    last = trainer.steps - trainer.steps_in_epoch + len(trainer.task.batches)
    first, end, began = trainer.steps, trainer.steps + 1, time.monotonic()
    with blaming_the_input(), blaming_the_model(trainer.settings.model):
        for batch in trainer.begin_epoch():
            trainer.step(batch)
            if trainer.steps >= end or signals:
                loss = trainer.mean_loss()
                pace = (trainer.steps - first) / (time.monotonic() - began)
                yield loss
                first, began = trainer.steps, time.monotonic()
                end = min(first + int(pace * _SECONDS_BETWEEN_PAUSES), last)


def _epoch(trainer: Trainer, bar: tqdm, signals: list[int], pause: Callable[[bool], None]) -> None:
    bar.set_description_str(f"epoch {len(trainer.history) + 1}/{trainer.settings.epochs}", False)
    last = trainer.history[-1] if trainer.history else {}
    tests = {name: value for name, value in last.items() if name.startswith("test")}
    with closing(_runs(trainer, signals)) as losses:
        for loss in losses:
            bar.set_postfix_str(shown_measures({"loss": loss} | tests), False)
            bar.update(trainer.steps - bar.n)
            # The first test compiles kernels, which is where a Ctrl-C cannot wait.
            pause(trainer.steps == len(trainer.task.batches))
    with blaming_the_input(), blaming_the_model(trainer.settings.model):
        trainer.end_epoch()


def fit(trainer: Trainer, folder: RunFolder | None) -> None:
    """Trains to the end. With a folder, SIGINT and SIGTERM save the run and raise `Stopped`."""
    saved_on = (signal.SIGINT, signal.SIGTERM) if folder else ()
    with _noting_signals(saved_on, trainer.stop_tuning) as signals, _bar(trainer) as bar:
        drawn = time.monotonic()

        def pause(must_save: bool) -> None:
            nonlocal drawn
            due = bool(signals) or time.monotonic() - drawn > _SECONDS_BETWEEN_SAVES
            if folder and (must_save or due):
                folder.save(trainer)
            if folder and due:
                folder.draw(trainer.history)
                drawn = time.monotonic()
                if signals:
                    raise Stopped(
                        signals[0],
                        f"stopped and saved at step {trainer.steps:,} of {trainer.total_steps:,}. "
                        f"To go on: tilegrad train --resume {shlex.quote(str(folder.path))}",
                    )

        pause(must_save=True)  # a folder that cannot be written should fail now
        while len(trainer.history) < trainer.settings.epochs:
            _epoch(trainer, bar, signals, pause)
            pause(must_save=True)
        if folder:
            folder.draw(trainer.history)
            folder.write(trainer.report())
