"""A traced function: its modes, its caches, and what it can tell of itself."""

from __future__ import annotations

import copy
import dataclasses
import functools
import numbers
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import MethodType
from typing import Any

import numpy as np

from ..device import get_device
from ..device.base import open_scopes
from ..nested import leaves
from ..observers import observers
from ..ops.matmul import allows_tf32
from ..profiler import profile
from ..tensor import Tensor
from .explain import explained
from .program import Program
from .static.guards import Change, is_plain
from .static.recorder import Recorder
from .static.recording import Recording
from .tracer import Programs, TraceError, Tracer, install
from .tuning.tuner import Tuner

_MOST_RECORDINGS = 16
_WARN_AFTER = 8
_MOST_FROZEN = 3  # kinds of arguments, such as a batch, a last batch and a test batch
_TENSOR = frozenset({Tensor})
_LAYOUT = attrgetter("_layout")


def _as_argument(x: Any) -> Any:
    torch = sys.modules.get("torch")  # there are no tensors of it before it is imported
    return Tensor(x) if isinstance(x, (np.ndarray, torch.Tensor) if torch else np.ndarray) else x


def _as_result(y: Any) -> Any:
    return Tensor(y) if isinstance(y, np.ndarray | np.generic | numbers.Real) else y


def _converted(convert: Callable[[Any], Any], nest: Any) -> Any:
    """A list or dict with nothing to convert stays the caller's own object."""
    if isinstance(nest, tuple | list | dict):
        items = list(nest.values() if isinstance(nest, dict) else nest)
        new = [_converted(convert, item) for item in items]
        if all(a is b for a, b in zip(items, new, strict=True)):
            return nest
        if isinstance(nest, dict):
            nest = copy.copy(nest)
            nest.update(zip(nest, new, strict=True))
            return nest
        return getattr(nest, "_make", type(nest))(new)
    return convert(nest)


class _Same:
    """Stands for an object in a key, and equals only what stands for that very object."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.thing is self.thing


def _outline(nest: Any) -> Any:
    """All of the arguments but the tensors' values, as a key."""
    if isinstance(nest, Tensor):
        return nest._layout
    if isinstance(nest, tuple | list):
        return type(nest), *map(_outline, nest)
    if isinstance(nest, dict):
        return type(nest), *((key, _outline(item)) for key, item in nest.items())
    return (type(nest), repr(nest)) if is_plain(nest) else _Same(nest)


class Traced:
    """See `tilegrad.jit.trace`."""

    def __init__(
        self,
        function: Callable[..., Any],
        symbolic: bool,
        profiling: bool,
        opt_level: int,
        static: bool,
        new_log: Callable[..., Any] | None,
        tune_seconds: float = 0,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.enabled = True
        self._function, self._symbolic, self._static = function, symbolic, static
        self._name = getattr(function, "__name__", type(function).__name__)
        self._programs = Programs(opt_level, Tuner(tune_seconds) if tune_seconds else None)
        self._frozen_outlines: list[Any] = []
        self._recordings: list[tuple[Any, Recording, Any]] = []  # with keys and logs, latest first
        self._lock = threading.RLock()  # calls share the arena
        self._profiling, self._profile = profiling, profile()
        self._new_log, self._log = new_log, None
        self._ran: list[Program] | Recording = []
        self._times_recorded, self._reason = 0, "it has not been called"
        self._flaw: str | None = None  # why the last recording was not kept

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts anew, without what this one has compiled."""
        settings = self._symbolic, self._profiling, self._programs.opt_level, self._static
        budget = self._programs.tuner.budget if self._programs.tuner else 0
        return _copy, (type(self), self.enabled, self._function, *settings, self._new_log, budget)

    def _add_guards(self, guards: Any, name: str) -> None:
        guards.reach(self._function, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: Any = args
        if kwargs or not _TENSOR.issuperset(map(type, args)):
            args, kwargs = _converted(_as_argument, (args, kwargs))
            tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        tapes = observers.tapes and {tape.standing for tape in observers.tapes if not tape.pauses}
        if not self.enabled or observers.tracer is not None or False in tapes:
            return _converted(_as_result, self._function(*args, **kwargs))
        with self._lock:
            run = self._replay_or_record if self._static and not tapes else self._run_body
            if not self._profiling:
                return run(args, kwargs, tensors)
            with profile() as self._profile:
                return run(args, kwargs, tensors)

    def _traced_by(self, tracer: Tracer, args: Any, kwargs: Any) -> Any:
        if tracer.log:
            tracer.log.begin(
                self._function, [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
            )
        install(tracer)
        try:
            result = self._function(*args, **kwargs)
            if type(result) is not Tensor:
                result = _converted(_as_result, result)
        finally:  # after an exception, too, the state is what eager ops would have left
            install(None)
            tracer.flush()
            self._programs.trim(len(tracer.ran))
        if tracer.log:
            tracer.log.finish(result)
        self._ran, self._log = tracer.ran, tracer.log
        return result

    def _run_body(self, args: Any, kwargs: Any, tensors: Any) -> Any:
        self._programs.freezes = False
        tracer = Tracer(self._programs, self._symbolic, self._new_log and self._new_log())
        result = self._traced_by(tracer, args, kwargs)
        if tracer.compiled:
            again = (
                "its ops, their shapes or the results in use differed from those of earlier calls"
            )
            self._reason = again if self._times_recorded else "it was the first call"
            self._times_recorded += 1
        return result

    def _replay_or_record(self, args: Any, kwargs: Any, tensors: Any) -> Any:
        outline = [*map(_LAYOUT, args)] if tensors is args else _outline((args, kwargs))
        key = outline, observers.autocast, allows_tf32(), get_device(), not open_scopes
        obstacles = []
        for i, (known, recording, log) in enumerate(self._recordings):
            if known == key:
                obstacle = recording.obstacle(tensors)
                if obstacle is None:
                    if i:
                        self._recordings.insert(0, self._recordings.pop(i))
                    self._ran, self._log = recording, log
                    return recording.replay(tensors)
                obstacles.append((obstacle, recording))
        self._note_why(key, obstacles)
        self._programs.freezes = self._may_freeze(outline)

        recorder = Recorder(self._programs, self._new_log and self._new_log(), tensors)
        recorder.begin(self._function, {f"argument {i}": x for i, x in enumerate(args)} | kwargs)
        result = self._traced_by(recorder, args, kwargs)
        recorder.finish(result)
        self._flaw = recorder.flaw
        if not recorder.flaw:
            self._recordings.insert(0, (key, recorder.recording, recorder.log))
            del self._recordings[_MOST_RECORDINGS:]
        return result

    def _may_freeze(self, outline: Any) -> bool:
        """A function that meets many shapes would pay a compile for each, and so stays general."""
        known = self._frozen_outlines
        if outline not in known and len(known) < _MOST_FROZEN:
            known.append(outline)
        return outline in known and self._times_recorded <= _WARN_AFTER

    def _note_why(self, key: Any, obstacles: list[tuple[Change | str, Recording]]) -> None:
        for obstacle, recording in obstacles:
            if isinstance(obstacle, Change) and obstacle.probe.follow:
                # A schedule is expected to move, so this is no cause for a warning.
                self._recordings = [x for x in self._recordings if x[1] is not recording]
                self._reason = str(obstacle)
                return
        if obstacles or self._flaw:
            self._reason = str(obstacles[0][0] if obstacles and not self._flaw else self._flaw)
        elif not self._recordings:
            self._reason = "it was the first call"
        else:
            parts = (
                "the arguments' shapes or values",
                "autocast",
                "the matmul precision",
                "the device",
                "checked mode",
            )
            pairs = zip(parts, key, self._recordings[0][0], strict=True)
            self._reason = f"{next(part for part, new, old in pairs if new != old)} changed"
        self._times_recorded += 1
        if self._times_recorded == _WARN_AFTER + 1:
            warnings.warn(
                f"{self._name} has been recorded {_WARN_AFTER} times, and is now recorded again "
                f"because {self._reason}. Keep what varies in a Tensor, or leave static=True out",
                stacklevel=4,
            )

    def get_profile(self) -> dict[str, Any]:
        """The last call's launches, under "profiler": each with `kernel`, `op` and `seconds`."""
        if not self._profiling:
            raise TraceError("get_profile needs a trace with profiling=True")
        return {"profiler": [dataclasses.asdict(launch) for launch in self._profile.launches]}

    def explain(self) -> None:
        """Prints the last call's launches, what they take, and why it was last recorded."""
        programs = self._ran.programs if isinstance(self._ran, Recording) else self._ran
        print(*explained(self._name, programs), sep="\n")
        print(f"recorded {self._times_recorded} time(s), last because {self._reason}")


def _copy(kind: type[Traced], enabled: bool, *arguments: Any) -> Traced:
    traced = object.__new__(kind)
    Traced.__init__(traced, *arguments)
    traced.enabled = enabled
    return traced


@contextmanager
def exclude_from_trace() -> Iterator[None]:
    """A region of a traced function whose ops run at once. Values may be read in it."""
    tracer = observers.tracer
    if tracer is None:
        yield
        return
    tracer.forbid("exclude a region")
    with tracer.aside("it excludes a region"):
        yield
