"""The search: which problems are timed, for how long, and when a candidate has won."""

from __future__ import annotations

import statistics
import sys
import time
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
_RATIO, _CUT_SHORT = "time over default", "cut short by a budget of"  # fields of an entry

Problems = dict[str, list[Choice]]  # by name, each use in a program


def _ratios(challenger: Trial, default: Trial, rounds: int) -> list[float]:
    """The quartiles of its time over the default's. Taken in turns, both meet the same drift."""
    return statistics.quantiles([challenger.seconds() / default.seconds() for _ in range(rounds)])


class Tuner:
    """Tunes the programs of one traced function, within one budget of seconds."""

    def __init__(self, budget: float) -> None:
        self.budget = self._left = budget
        self.stopped = False  # a signal's handler may set it: what is not finished is left open

    def tune(
        self, device: Device, choices: Sequence[Choice], frozen: bool, share: float = 1
    ) -> None:
        """Gives the device's target a candidate for each choice, in a share of the time left.

        What the target has already stays.
        """
        wanted = [x for x in choices if not x.pick(device.target.tuned.get(x.name))]
        if not wanted:
            return
        file = TableFile(device)
        entries = file.read()
        try:
            if self._unsettled(wanted, entries):
                with file.editing() as entries:
                    start, unsettled = time.monotonic(), self._unsettled(wanted, entries)
                    timed = self._search(device, unsettled, frozen, entries, share * self._left)
                    self._left -= time.monotonic() - start
                    if timed:
                        won = sum(_RATIO in entries[name] for name in timed)
                        tqdm.write(
                            f"tuned {len(timed)} problem(s) in {time.monotonic() - start:.0f} s on "
                            f"{device.describe()}, and beat the default in {won}: {file.path}",
                            sys.stderr,
                        )
        finally:
            found = {x.name: x.pick(entries.get(x.name, {}).get("choice")) for x in wanted}
            picks = {name: pick._asdict() for name, pick in found.items() if pick}
            device.retarget({**device.target.tuned, **picks})

    def _unsettled(self, choices: Sequence[Choice], entries: Entries) -> Problems:
        """A search that its budget cut short is settled too, until a larger budget is given."""
        problems: Problems = {}
        for choice in choices:
            entry = entries.get(choice.name, {})
            cut = entry.get(_CUT_SHORT, self.budget)
            in_time = isinstance(cut, int | float) and cut >= self.budget
            if not (in_time and choice.pick(entry.get("choice"))):
                problems.setdefault(choice.name, []).append(choice)
        return problems

    def _search(
        self, device: Device, problems: Problems, frozen: bool, entries: Entries, seconds: float
    ) -> list[str]:
        """Takes the longest first, each with its share of the time. Lists those that got some."""
        deadline, timed = time.monotonic() + seconds, []

        def default(uses: list[Choice]) -> Trial:
            return Trial(Scratch(device, uses[0]), uses[0].candidates[0], frozen)

        # Off a terminal, the bar shows only if the search is long enough to need one.
        quiet: dict[str, Any] = {} if sys.stderr.isatty() else {"delay": 5, "mininterval": 5}
        with tqdm(desc="tuning", total=len(problems), unit="problem", leave=False, **quiet) as bar:
            weights = dict.fromkeys(problems, 0.0)
            if seconds > 0:
                in_parallel(Trial.fits, [*map(default, problems.values())])
                weights = {name: len(x) * default(x).seconds() for name, x in problems.items()}
            for name in sorted(problems, key=lambda name: -weights[name]):
                now, share = time.monotonic(), weights[name] / (sum(weights.values()) or 1)
                end = now + share * (deadline - now)
                entry = self._race(device, problems[name], frozen, entries.get(name, {}), end)
                if self.stopped:
                    break
                entries[name] = entry
                timed += [name] if weights.pop(name) else []
                bar.update()
        return timed

    def _race(
        self, device: Device, uses: list[Choice], frozen: bool, known: dict[str, Any], end: float
    ) -> dict[str, Any]:
        """A problem's new entry. The best of the heats runs again, since it may have been lucky."""
        scratch = Scratch(device, uses[0])
        default, *waiting = (Trial(scratch, x, frozen) for x in uses[0].candidates)
        entry, to_beat = {"choice": default.candidate._asdict()}, 1 - _LEAST_GAIN
        if uses[0].pick(known.get("choice")) and isinstance(known.get(_RATIO), float):
            entry, to_beat = {key: known[key] for key in ("choice", _RATIO)}, known[_RATIO]
        best, lowest = None, to_beat
        while waiting and time.monotonic() < end and not self.stopped:
            heat, waiting = waiting[: cores()], waiting[cores() :]
            for trial, fits in zip(heat, in_parallel(Trial.fits, heat), strict=True):
                if fits and trial.agrees_with(default):
                    _, ratio, _ = _ratios(trial, default, _HEAT_ROUNDS)
                    if ratio < lowest:
                        best, lowest = trial, ratio
        if best:
            _, ratio, high = _ratios(best, default, _FINAL_ROUNDS)
            # Other uses of the problem have other epilogues, which need registers too.
            others = (Trial(Scratch(device, x), best.candidate, frozen) for x in uses[1:])
            if ratio < to_beat and high < 1 and all(x.fits() for x in others):
                entry = {"choice": best.candidate._asdict(), _RATIO: round(ratio, 3)}
        return entry | ({_CUT_SHORT: self.budget} if waiting else {})
