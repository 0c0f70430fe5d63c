"""`benchmark`, the timer."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..engine.device import synchronize

_LEAST_SAMPLES, _USUAL_SAMPLES = 5, 25
_SPINNING_SECONDS = 0.015  # OpenMP's idle threads keep their cores for several milliseconds


class Timing(float):
    """The median seconds of a call. `spread` is the interquartile range, as a share of that."""

    samples: list[float]

    def __new__(cls, samples: list[float]) -> "Timing":
        self = super().__new__(cls, statistics.median(samples))
        self.samples = samples
        return self

    def __getnewargs__(self) -> Any:
        return (self.samples,)

    @property
    def median(self) -> float:
        return float(self)

    @property
    def spread(self) -> float:
        low, _, high = statistics.quantiles(self.samples)
        return (high - low) / self

    def __repr__(self) -> str:
        return f"{self * 1e6:,.1f} µs ± {self.spread / 2:.0%}"


def _mean_seconds(f: Callable[[], Any], calls: int, wait: Callable[[], None]) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        f()
    wait()
    return (time.perf_counter() - start) / calls


def _settle(f: Callable[[], Any], most_calls: int) -> None:
    """Calls `f` until the caches are its own, and the last contestant's threads are asleep.

    It takes no longer than a sample, so samples of a few milliseconds may still meet those threads.
    """
    end = time.perf_counter() + _SPINNING_SECONDS
    for _ in range(most_calls):
        f()
        if time.perf_counter() > end:
            return


def side_by_side(
    contestants: Mapping[str, Callable[[], Any]],
    seconds: float,
    wait: Callable[[], None] = synchronize,
) -> dict[str, Timing]:
    """Times each for about `seconds`, in turns, so that a drift of the machine meets them all."""
    calls, longest = {}, 0.0
    for name, f in contestants.items():
        for _ in range(3):  # the first call compiles, and a trace's second one captures
            f()
        once = min(_mean_seconds(f, 1, wait) for _ in range(2))
        calls[name] = max(1, int(seconds / _USUAL_SAMPLES / once))
        longest = max(longest, once * calls[name])
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(max(_LEAST_SAMPLES, min(_USUAL_SAMPLES, int(seconds / longest)))):
        for name, f in contestants.items():
            if len(contestants) > 1:
                _settle(f, calls[name])
            samples[name].append(_mean_seconds(f, calls[name], wait))
    return {name: Timing(taken) for name, taken in samples.items()}


def benchmark(f: Callable[..., Any], *args: Any, seconds: float = 0.5) -> Timing:
    """Times `f(*args)` for about `seconds`, after a warm-up, and waits for the device.

        t = benchmark(F.matmul, a, b)
        print(t, 2 * n**3 / t / 1e9, "GFLOP/s")

    The result is a float, the median seconds of a call, with `median`, `spread` and `samples`.
    The host's time counts too: to leave out most of it, time a `trace(static=True)` of many calls.
    """
    return side_by_side({"": partial(f, *args)}, seconds)[""]
