"""A traced function: its modes, its caches, and what it can tell of itself."""

from __future__ import annotations

import copy
import dataclasses
import functools
import numbers
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from ..caller import warn_user
from ..device import get_device
from ..device.base import open_scopes
from ..nested import leaves, map_leaves
from ..observers import observers
from ..ops.matmul import allows_tf32
from ..profiler import profile
from ..tensor import Tensor
from .explain import explained
from .program import Program
from .static.guards import Guards
from .static.probes import is_plain
from .static.recorder import Recorder
from .static.recording import Recording
from .tracer import Programs, TraceError, Tracer, install
from .tuning.tuner import Tuner

_MOST_BYTES = 512 << 20  # that a function's recordings keep alive, but for the last few
_LEAST_BYTES = 1 << 20  # that one is taken to, with its programs and graphs
_ALWAYS_KEPT = 4
_MOST_ALIKE = 16  # recordings for one kind of arguments, whose guards a call may all have to try
_WARN_AFTER = 8
_MOST_FROZEN = 3  # kinds of arguments, such as a batch, a last batch and a test batch
_DEEPEST = 300  # of an argument or a result, since the walks over them recurse
_TENSOR = frozenset({Tensor})
_LAYOUT = attrgetter("_layout")


def _as_argument(x: Any) -> Any:
    torch = sys.modules.get("torch")  # there are no tensors of it before it is imported
    return Tensor(x) if isinstance(x, (np.ndarray, torch.Tensor) if torch else np.ndarray) else x


def _as_result(y: Any) -> Any:
    return Tensor(y) if isinstance(y, np.ndarray | np.generic | numbers.Real) else y


def _converted(convert: Callable[[Any], Any], nest: Any, depth: int = 0) -> Any:
    """A list or dict with nothing to convert stays the caller's own object."""
    if isinstance(nest, tuple | list | dict):
        if depth >= _DEEPEST:
            raise ValueError(f"trace: a value is nested too deeply: the limit is {_DEEPEST}")
        items = list(nest.values() if isinstance(nest, dict) else nest)
        new = [_converted(convert, item, depth + 1) for item in items]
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


@dataclasses.dataclass(frozen=True)
class Options:
    symbolic: bool = False
    static: bool = False
    keeps_ops: bool = False  # for `dump`
    profiling: bool = False
    opt_level: int = 0
    tune_seconds: float = 0
    check: int = 0


class Call(NamedTuple):
    """What `dump` needs to know of a call besides its recording."""

    nest: Any  # `args` and `kwargs`, with the class `Tensor` for each tensor
    tensors: list[weakref.ref[Tensor]]
    autocast: Any
    returns_one: bool


class Traced:
    """See `tilegrad.jit.trace`."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.enabled = True
        self._function, self._options = function, options
        self._name = getattr(function, "__name__", type(function).__name__)
        tuner = Tuner(options.tune_seconds) if options.tune_seconds else None
        self._programs = Programs(options.opt_level, tuner)
        self._frozen_outlines: list[Any] = []
        self._recordings: list[tuple[Any, Recording, Any]] = []  # with keys and calls, latest first
        self._varying: defaultdict[int, set[str]] = defaultdict(set)  # see `Settings`
        self._lock = threading.RLock()  # calls share the arena
        self._profile = profile()
        self._ran: list[Program] | Recording = []
        self._call: Call | None = None
        self._calls, self._times_recorded, self._reason = 0, 0, "it has not been called"
        self._not_replayable: str | None = None  # why the last recording was not kept

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts anew, without what this one has compiled."""
        return _copy, (type(self), self.enabled, self._function, self._options)

    def _add_guards(self, guards: Any, name: str) -> None:
        guards.reach(self._function, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: Any = args
        if kwargs or not _TENSOR.issuperset(map(type, args)):
            args, kwargs = _converted(_as_argument, (args, kwargs), -2)  # two levels are ours
            tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        tapes = observers.tapes and {tape.standing for tape in observers.tapes if not tape.pauses}
        if not self.enabled or observers.tracer is not None or False in tapes:
            return _converted(_as_result, self._function(*args, **kwargs))
        with self._lock:
            run = self._replay_or_record if self._options.static and not tapes else self._run_body
            if not self._options.profiling:
                return run(args, kwargs, tensors)
            with profile() as self._profile:
                return run(args, kwargs, tensors)

    def _traced_by(self, tracer: Tracer, args: Any, kwargs: Any) -> Any:
        try:
            install(tracer)
            try:
                result = self._function(*args, **kwargs)
                if type(result) is not Tensor:
                    result = _converted(_as_result, result)
            except MemoryError:
                raise
            except Exception:  # the state is then what eager ops would have left
                tracer.flush(is_last=True)
                raise
            tracer.flush(is_last=True)
            install(None)
        except BaseException:
            install(None)
            tracer.roll_back()
            raise
        self._programs.trim(len(tracer.ran))
        self._ran, self._call = tracer.ran, None
        return result

    def _recorded(self, mode: str | None, args: Any, kwargs: Any, tensors: Any) -> Any:
        """The result, and the recorder that has seen the call."""
        options, guards = self._options, Guards(self._varying)
        keeps_ops = options.keeps_ops or bool(options.check)
        recorder = Recorder(self._programs, mode, tensors, guards, keeps_ops)
        nest = map_leaves(lambda x: Tensor if isinstance(x, Tensor) else x, (args, kwargs))
        try:
            named = {f"argument {i}": x for i, x in enumerate(args)} | kwargs
            recorder.begin(self._function, named)
            result = self._traced_by(recorder, args, kwargs)
        finally:
            guards.close()
        recorder.finish(result)
        call = Call(
            nest, [*map(weakref.ref, tensors)], observers.autocast, isinstance(result, Tensor)
        )
        self._ran, self._call = recorder.recording, call
        return result, recorder

    def _run_body(self, args: Any, kwargs: Any, tensors: Any) -> Any:
        self._programs.freezes, mode = False, "symbolic" if self._options.symbolic else None
        if self._options.keeps_ops:
            result, tracer = self._recorded(mode, args, kwargs, tensors)
        else:
            result = self._traced_by(tracer := Tracer(self._programs, mode, tensors), args, kwargs)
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
        obstacles, checked, check = [], None, self._options.check
        self._calls += 1
        for i, (known, recording, call) in enumerate(self._recordings):
            if known == key:
                if obstacle := recording.obstacle(tensors):
                    obstacles.append(obstacle)
                    continue
                if check and not self._calls % check:
                    checked = self._recordings.pop(i)[1]
                    break
                if i:
                    self._recordings.insert(0, self._recordings.pop(i))
                self._ran, self._call = recording, call
                return recording.replay(tensors)
        if not checked:
            self._note_why(key, obstacles)
        self._programs.freezes = self._may_freeze(outline)

        result, recorder = self._recorded("static", args, kwargs, tensors)
        self._not_replayable = recorder.not_replayable
        if not recorder.not_replayable:
            self._keep(key, recorder.recording)
        if checked and (how := checked.difference(recorder.recording, tensors)):
            raise TraceError(
                f"{self._name} no longer does what was recorded: {how}. Its Python depends on "
                "something that the guards cannot see, so the replays since the last check may "
                "be wrong: pass that as an argument, or keep it in a Tensor"
            )
        if recorder.recording.guards.has_drawn and not recorder.not_replayable:
            warn_user(
                f"{self._name} draws random numbers from NumPy or `random`, and every replay will "
                "use these same ones: draw with tilegrad.random, or pass them as a tensor argument"
            )
        return result

    def _keep(self, key: Any, recording: Recording) -> None:
        """Those that were used longest ago make room."""
        kept: list[tuple[Any, Recording, Any]] = []
        nbytes = alike = 0
        for entry in [(key, recording, self._call), *self._recordings]:
            alike += (is_alike := entry[0] == key)
            if not (is_alike and alike > _MOST_ALIKE):
                nbytes += _LEAST_BYTES + entry[1].nbytes
                kept += [entry] * (nbytes <= _MOST_BYTES or len(kept) < _ALWAYS_KEPT)
        self._recordings = kept

    def _may_freeze(self, outline: Any) -> bool:
        """A function that meets many shapes would pay a compile for each, and so stays general."""
        known = self._frozen_outlines
        if outline not in known and len(known) < _MOST_FROZEN:
            known.append(outline)
        return outline in known and self._times_recorded <= _WARN_AFTER

    def _note_why(self, key: Any, obstacles: list[Any]) -> None:
        if obstacles or self._not_replayable:
            self._reason = str(self._not_replayable or obstacles[0])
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
            warn_user(
                f"{self._name} has been recorded {_WARN_AFTER} times, and is now recorded again "
                f"because {self._reason}. Keep what varies in a Tensor, or leave static=True out"
            )

    def get_profile(self) -> dict[str, Any]:
        """The last call's launches, under "profiler": each with `kernel`, `op` and `seconds`."""
        if not self._options.profiling:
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
    if observers.recorder is not None:
        observers.recorder.forbid("exclude a region")
    with tracer.aside("it excludes a region"):
        yield
