"""The recorder: a tracer that also notes what a call did, for replays, `check` and `dump`."""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from ...device.base import Storage
from ...dispatch import LoadedPlan
from ...mutation import make_state, unshare
from ...nested import leaves, map_leaves
from ...observers import observers
from ...tensor import Tensor
from ..program import Program
from ..tracer import Programs, TraceError, Tracer, untraced
from .guards import Guards
from .probes import are_identical, is_plain
from .recording import SITE, Action, Applied, Place, Recording, Run, Source, Value

AMBIGUOUS = "an argument of its last call is also a tensor that it names: call it with new data"
_BYTES_PER_OP = 2048  # on the host, roughly


def _always(value: Any) -> Place:
    return lambda arguments: value


def _attribute(owner: Place, field: str) -> Place:
    return lambda arguments: getattr(owner(arguments), field, None)


class Recorder(Tracer):
    """Notes each tensor from outside when the body first meets it, and where to find it again."""

    records = True

    def __init__(
        self,
        programs: Programs,
        mode: str | None,
        arguments: Sequence[Tensor],
        guards: Guards,
        keeps_ops: bool,
    ) -> None:
        super().__init__(programs, mode, arguments)
        self.recording, self._keeps_ops = Recording(guards), keeps_ops
        self.not_replayable: str | None = None  # the reason
        self._places: dict[Tensor, Place] = {}
        self._roaming: set[Tensor] = set()  # those that may be other objects in the next call
        self._used: set[Tensor] = set()
        self._views: dict[Any, Tensor] = {}  # the first from outside to show each piece of memory
        self._moved: dict[Tensor, None] = {}
        self._overwritten: dict[Tensor, None] = {}
        self._attributes: dict[tuple[Tensor, str], bool] = {}  # whether each has been written
        self._absent: set[tuple[Tensor, str]] = set()  # those that must start as None
        self._still_none: dict[tuple[Tensor, str], str] = {}  # those that a probe can watch
        self._new_state: dict[int, weakref.ref[Tensor]] = {}
        # A storage's register, and the offset that the register stands for.
        self._registers: dict[weakref.ref[Storage], tuple[int, int]] = {}
        self._numbers, self._needed = count(), set[int]()

    def begin(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        """Takes the function, and its arguments by name."""
        self.watch(function, "the function")
        self._nests = [(name, nest, leaves(nest)) for name, nest in arguments.items()]
        for name, _, values in self._nests:
            for value in values:
                if not isinstance(value, Tensor):
                    self.watch(value, name)
        for i, x in enumerate(self.arguments):
            self._found(x, itemgetter(i), f"tensor argument {i}")
        self.recording.inputs = [self._value(x) for x in self.arguments]
        if self.mode == "static":
            self.recording.guards.watch_draws(random.getstate, np.random.get_state)

    def watch(self, thing: Any, name: str | None = None) -> None:
        """Is given each module, optimizer and manager that takes part."""
        if self.mode == "static":
            with untraced():
                self.recording.guards.reach(thing, name or type(thing).__name__)

    def forbid(self, what: str) -> None:
        """Is told of something that a replay could not repeat."""
        if self.mode == "static":
            raise TraceError(f"a trace with static=True cannot {what}: do that between its calls")

    def _refuse_saving(self, why: str) -> None:
        self.recording.not_saveable = self.recording.not_saveable or why

    # Registers

    def _new_register(self, storage: Storage, offset: int = 0) -> int:
        self._registers[weakref.ref(storage)] = (register := next(self._numbers)), offset
        return register

    def _register(self, storage: Storage, is_needed: bool = True) -> tuple[int, int]:
        if weakref.ref(storage) not in self._registers:
            recording, register = self.recording, self._new_register(storage)
            owner = next((x for x in recording.state if x._storage is storage), None)
            if owner is None:
                recording.constants[register] = storage, 0
            else:
                recording.state_in_registers[register] = owner
        register, base = self._registers[weakref.ref(storage)]
        self._needed.update([register] * is_needed)
        return register, base

    def _value(self, x: Tensor, is_needed: bool = False) -> Value:
        register, base = self._register(x._storage, is_needed)
        return Value(register, x._offset - base, x._layout)

    # Tensors from outside

    def _found(self, x: Tensor | None, place: Place, name: str) -> None:
        """Takes a tensor that may be another object in the next call."""
        recording = self.recording
        if x is None:
            recording.sources.append(Source(name, place, None, None, 0))
        elif x in self._places:
            recording.identities.append((place, self._places[x]))
        else:
            if x._pinned:
                recording.identities.append((place, _always(x)))
            self._places[x] = place
            self._roaming.add(x)
            self._use(x, name)

    def _place(self, x: Tensor) -> Place:
        return self._places.setdefault(x, _always(x))

    def note_use(self, x: Tensor) -> None:
        # An optimizer may make its settings when it is first watched, which is not in the body.
        is_outside = x._born < self._first_key or (x._pinned and id(x) not in self._new_state)
        if is_outside and x not in self._used:
            self._use(x, f"a tensor of shape {x.shape}")

    def _use(self, x: Tensor, name: str) -> None:
        recording, place = self.recording, self._place(x)
        self._used.add(x)
        twin = self._views.setdefault((weakref.ref(x._storage), x._offset, x._layout), x)
        if twin is not x and any(twin is y for y in self.arguments):
            self._refuse_saving(AMBIGUOUS)
        if x._pinned:
            if self.mode == "static":  # or every replay would make a copy for today's aliases
                with untraced():
                    make_state(x)
            recording.state.append(x)
            recording.sites.append(SITE(x))
        else:
            if x._storage.is_state or weakref.ref(x._storage) in self._registers:
                unshare(x)  # to tell its views from those of the tensor that it is an alias of
            register = self._new_register(x._storage, x._offset)
            recording.sources.append(Source(name, place, x._layout, x.device, register))
        if self._keeps_ops and all(x is not y for y in self.arguments):
            recording.outside[self._value(x)] = x

    def will_meet_again(self, x: Tensor) -> bool:
        return x._born < self._first_key and x not in self._roaming

    def note_move(self, x: Tensor, value: Tensor) -> None:
        self.note_use(value)
        if x._born < self._first_key:
            self.note_use(x)
            self._moved[x] = None
            if all(x is not y for y in self.arguments):
                self._refuse_saving(f"it writes to a tensor of shape {x.shape} from outside")

    def note_write(self, x: Tensor) -> None:
        if not x._pinned and self.will_meet_again(x) and x not in self._used:
            with untraced():
                make_state(x)  # now, so that this call is like the later ones
        self.note_use(x)
        if not x._pinned:
            self._new_state[id(x)] = weakref.ref(x)
        elif id(x) not in self._new_state:
            self._overwritten[x] = None

    def note_attribute(self, x: Tensor, field: str, written: bool) -> None:
        if x._born < self._first_key:
            if not written and (x, field) not in self._attributes:
                name = f"the {field.strip('_')} of a tensor of shape {x.shape}"
                if (value := getattr(x, field, None)) is None:
                    self._absent.add((x, field))
                if value is None and all(x is not y for y in self.arguments):
                    self._still_none[x, field] = name
                else:
                    self._found(value, _attribute(self._place(x), field), name)
            self._attributes[x, field] = written or self._attributes.get((x, field), False)

    # What the body does

    def defer(self, loaded: LoadedPlan, inputs: Sequence[Any]) -> Sequence[Storage]:
        for x in inputs:
            if isinstance(x, Tensor):
                self.note_use(x)
        made = super().defer(loaded, inputs)
        self.recording.nbytes += _BYTES_PER_OP
        if self._keeps_ops:
            given = [self._value(x) if isinstance(x, Tensor) else self._number(x) for x in inputs]
            own = [self._result_register(y) for y in made]
            outputs = [
                Value(own[slot], offset, layout)
                if slot < 0
                else Value(given[slot].register, given[slot].offset + offset, layout)
                for slot, offset, layout in loaded.outputs
            ]
            self.recording.ops.append(Applied(loaded.op, loaded.device, given, outputs))
        return made

    def _number(self, x: Any) -> Any:
        """Its formula, if it has one."""
        return self.recording.guards.formulas.operands.get(id(x), (x, x))[1]

    def _result_register(self, y: Storage) -> int:
        known = self._registers.get(weakref.ref(y))
        return known[0] if known else self._new_register(y)

    def flush(self, is_last: bool = False) -> None:
        if any(x() is not None for x in self._new_state.values()):  # a replay would make it anew
            self.not_replayable = self.not_replayable or "state was made, which happens once"
        if is_last:
            self.recording.guards.close()
        super().flush(is_last)

    def note_run(self, program: Program, *values: Any) -> None:
        (_, window_sizes, _, _), windows, fixed, results = values
        recording = self.recording
        places = [(r, start - base) for x, start in windows for r, base in [self._register(x)]]
        formulas = [(i, f) for i, x in enumerate(fixed) if callable(f := self._number(x))]
        registers = [*map(self._result_register, results)]
        recording.steps.append(Run(program, places, fixed, formulas, registers))
        if program.device.capture:  # a graph has buffers of its own for these
            recording.nbytes += sum(window_sizes) + sum(y.nbytes for y in results)

    def graph_break(self, why: str) -> None:
        self._refuse_saving(why)
        super().graph_break(why)

    def before_action(self, action: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            self.note_use(x)
        super().before_action(action, tensors)
        constants, fresh = self.recording.constants, []
        registers = [self._register(x._storage)[0] for x in tensors]
        for x, register in zip(tensors, registers, strict=True):
            self.note_upload(x._storage, is_current=False)
            if register in constants and constants[register][0] is x._storage:
                constants[register] = x._storage.copied(), 0
                fresh.append(register)
        self.recording.steps.append(Action(action, registers, fresh))

    @contextmanager
    def aside(self, why: str) -> Iterator[None]:
        self.not_replayable = self.not_replayable or why
        with super().aside(why):
            yield

    # The end

    def _why_not_replayable(self, result: Any) -> Iterator[str]:
        guards = self.recording.guards
        for change in guards.changes():
            if change.is_numeric:
                raise TraceError(
                    f"{change} in the body of a trace with static=True, which a replay would not "
                    "repeat: do that between its calls, or keep the number in a Tensor"
                )
            yield f"{change} in the body"
        for name, nest, before in self._nests:
            if not are_identical(leaves(nest), before):
                yield f"the body changes what {name} holds"
        for y in leaves(result):
            if not (isinstance(y, Tensor) or is_plain(y) or guards.has_seen(y)):
                yield f"it returns a {type(y).__name__}, and not a tuple, a list or a dict"
        if any(not tape.closed for tape in observers.tapes):
            yield "the body leaves a GradManager recording"

    def finish(self, result: Any) -> None:
        """Completes the recording, once all has run."""
        recording, values = self.recording, dict[Tensor, Value]()

        def again(x: Any) -> Value | Place | None:
            """How a replay comes by what stands for `x`."""
            if not isinstance(x, Tensor):
                return None if x is None else _always(x)
            if x._born < self._first_key:
                return self._place(x)
            return values.setdefault(x, self._value(x, is_needed=True))

        # The body may also name one that it was given, which is known only once all is followed.
        named = [x for x in self._roaming if id(x) in recording.guards.tensors]
        recording.identities += [(self._places[x], _always(x)) for x in named]
        reasons = [*self._why_not_replayable(result)]
        self.not_replayable = self.not_replayable or next(iter(reasons), None)
        if absent := self._still_none:
            read = partial(map, getattr, *zip(*absent, strict=True), repeat(None))
            recording.guards.versioned.add([*absent.values()], read, [None] * len(absent))
        recording.overwritten = [*self._overwritten]
        recording.moves = [
            (self._place(x), self._value(x, is_needed=True)) for x in self._moved if not x._pinned
        ]
        recording.attributes = [
            (self._place(x), field, again(getattr(x, field, None)))
            for (x, field), written in self._attributes.items()
            if written and not (getattr(x, field, None) is None and (x, field) in self._absent)
        ]
        recording.result_values = [again(y) for y in leaves(result)]
        if isinstance(result, tuple | list | dict):
            recording.result = map_leaves(lambda _: None, result)
        if self._keeps_ops:
            tensors = [y for y in leaves(result) if isinstance(y, Tensor)]
            for y in tensors:
                self.note_use(y)
            recording.outputs = [*map(self._value, tensors)]
        for register in recording.state_in_registers.keys() - self._needed:
            del recording.state_in_registers[register]
        recording.nbytes += sum(x.nbytes for x, _ in recording.constants.values())
