"""The search: which problems are timed, for how long, and when a candidate has won."""

from __future__ import annotations

import statistics
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from ....kernels.plan import Choice
from ...device.base import Device
from ...device.compiler import cores, in_parallel
from .table import Entries, TableFile
from .trial import Scratch, Trial

USUAL_SECONDS = 60.0

_LEAST_GAIN = 0.03
_HEAT_ROUNDS, _FINAL_ROUNDS = 5, 15


def _ratios(challenger: Trial, default: Trial, rounds: int) -> list[float]:
    """The quartiles of its time over the default's. Taken in turns, both meet the same drift."""
    return statistics.quantiles([challenger.seconds() / default.seconds() for _ in range(rounds)])


class Tuner:
    """Tunes the programs of one traced function, within one budget of seconds."""

    def __init__(self, budget: float) -> None:
        self.budget = self._left = budget

    def tune(self, device: Device, choices: Sequence[Choice], frozen: bool) -> None:
        """Gives the device's target a candidate for each choice. What it has already stays."""
        wanted = [x for x in choices if not x.pick(device.target.tuned.get(x.name))]
        if not wanted:
            return
        file = TableFile(device)
        entries = file.read()
        try:
            if self._unsettled(wanted, entries):
                with file.editing() as entries:
                    if unsettled := self._unsettled(wanted, entries):
                        summary = self._search(device, unsettled, frozen, entries)
                        tqdm.write(f"{summary}: {file.path}", sys.stderr)
        finally:
            found = {x.name: x.pick(entries.get(x.name, {}).get("choice")) for x in wanted}
            picks = {name: pick._asdict() for name, pick in found.items() if pick}
            device.retarget({**device.target.tuned, **picks})

    def _unsettled(self, choices: Sequence[Choice], entries: Entries) -> list[Choice]:
        """A search that its budget cut short is settled too, until a larger budget is given."""

        def is_settled(choice: Choice, entry: dict[str, Any]) -> bool:
            cut = entry.get("cut short by a budget of", self.budget)
            in_time = isinstance(cut, int | float) and cut >= self.budget
            return in_time and choice.pick(entry.get("choice")) is not None

        return [x for x in choices if not is_settled(x, entries.get(x.name, {}))]

    def _search(
        self, device: Device, choices: Sequence[Choice], frozen: bool, entries: Entries
    ) -> str:
        """Takes the longest first, each with its share of the time. Returns a line for people."""
        start, uses = time.monotonic(), Counter(x.name for x in choices)
        deadline, problems = start + self._left, {x.name: x for x in choices}

        def default(choice: Choice) -> Trial:
            return Trial(Scratch(device, choice), choice.candidates[0], frozen)

        # Off a terminal, the bar shows only if the search is long enough to need one.
        quiet: dict[str, Any] = {} if sys.stderr.isatty() else {"delay": 5, "mininterval": 5}
        with tqdm(
            desc="tuning", total=len(problems), unit=" problems", leave=False, **quiet
        ) as bar:
            weights = dict.fromkeys(problems, 0.0)
            if self._left > 0:
                in_parallel(Trial.fits, [*map(default, problems.values())])
            for name, choice in problems.items():
                if time.monotonic() < deadline:
                    weights[name] = uses[name] * default(choice).seconds()
            for name in sorted(problems, key=lambda name: -weights[name]):
                now = time.monotonic()
                share = weights[name] / (sum(weights.values()) or 1)
                entries[name] = self._race(
                    Scratch(device, problems[name]), frozen, now + share * (deadline - now)
                )
                weights[name] = 0
                bar.update()
        self._left = deadline - time.monotonic()
        won = sum(entries[k]["choice"] != x.candidates[0]._asdict() for k, x in problems.items())
        took = f"in {time.monotonic() - start:.0f} s on {device.describe()}"
        return f"tuned {len(problems)} problem(s) {took}, and beat the default in {won}"

    def _race(self, scratch: Scratch, frozen: bool, deadline: float) -> dict[str, Any]:
        """A problem's entry. The best of the heats runs again, since it may have been lucky."""
        default, *waiting = (Trial(scratch, x, frozen) for x in scratch.choice.candidates)
        entry, best, lowest = {"choice": default.candidate._asdict()}, None, 1 - _LEAST_GAIN
        while waiting and time.monotonic() < deadline:
            heat, waiting = waiting[: cores()], waiting[cores() :]
            for trial, fits in zip(heat, in_parallel(Trial.fits, heat), strict=True):
                if fits and trial.agrees_with(default):
                    _, ratio, _ = _ratios(trial, default, _HEAT_ROUNDS)
                    if ratio < lowest:
                        best, lowest = trial, ratio
        if best:
            _, ratio, high = _ratios(best, default, _FINAL_ROUNDS)
            if ratio < 1 - _LEAST_GAIN and high < 1:
                entry = {"choice": best.candidate._asdict(), "time over default": round(ratio, 3)}
        return entry | ({"cut short by a budget of": self.budget} if waiting else {})
