"""The tracer of a static trace, which also writes a recording of the call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter, is_, itemgetter
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from ....kernels.layout import VECTOR_BYTES
from ...device.base import Storage
from ...dispatch import LoadedPlan, Operand
from ...nested import leaves, map_leaves
from ...observers import observers
from ...tensor import Tensor, new_key
from ..program import Program, Window
from ..tracer import Programs, TraceError, Tracer, untraced
from .guards import is_plain
from .recording import Action, Place, Recording, Run, Source, Value, copied


def _always(value: Any) -> Place:
    return lambda arguments: value


def _attribute(owner: Place, field: str) -> Place:
    return lambda arguments: getattr(owner(arguments), field, None)


class Recorder(Tracer):
    """Notes each tensor from outside when the body first meets it, and where to find it again."""

    mode = "static"

    def __init__(self, programs: Programs, log: Any, arguments: Sequence[Tensor]) -> None:
        super().__init__(programs, True, log)
        self.recording = Recording()
        self.flaw: str | None = None  # why this call must not be replayed
        self._arguments = arguments
        self._first_key = new_key()
        self._places: dict[Tensor, Place] = {}
        self._used: set[Tensor] = set()
        self._moved: dict[Tensor, None] = {}
        self._overwritten: dict[Tensor, None] = {}
        self._attributes: dict[tuple[Tensor, str], bool] = {}  # whether each has been written
        self._absent: set[tuple[Tensor, str]] = set()  # those that must start as None
        self._still_none: dict[str, dict[Tensor, str]] = {}  # those of them that a probe can watch
        self._new_state: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        # A storage's register, and the offset that the register stands for.
        self._registers: WeakKeyDictionary[Storage, tuple[int, int]] = WeakKeyDictionary()

    def begin(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        """Takes the function, and its arguments by name."""
        self.watch(function, "the function")
        self._nests = [(name, nest, leaves(nest)) for name, nest in arguments.items()]
        for name, _, values in self._nests:
            for value in values:
                if not isinstance(value, Tensor):
                    self.watch(value, name)
        for i, x in enumerate(self._arguments):
            self._found(x, itemgetter(i), f"tensor argument {i}")

    def watch(self, thing: Any, name: str | None = None) -> None:
        with untraced():
            self.recording.guards.reach(thing, name or type(thing).__name__)

    def forbid(self, what: str) -> None:
        raise TraceError(f"a trace with static=True cannot {what}: do that between its calls")

    # Tensors from outside

    def _new_register(self, storage: Storage, offset: int = 0, constant: bool = False) -> int:
        self.recording.registers.append((storage, offset) if constant else None)
        self._registers[storage] = len(self.recording.registers) - 1, offset
        return self._registers[storage][0]

    def _found(self, x: Tensor | None, place: Place, name: str) -> None:
        """Takes a tensor that may be another object in the next call."""
        recording = self.recording
        if x is None:
            recording.sources.append(Source(name, place, None, None, 0))
        elif x in self._places:
            recording.identities.append((place, self._places[x]))
        else:
            if x._pinned or id(x) in recording.guards.tensors:  # the body may name it too
                recording.identities.append((place, _always(x)))
            self._places[x] = place
            self._use(x, name)

    def _place(self, x: Tensor) -> Place:
        return self._places.setdefault(x, _always(x))

    def note_use(self, x: Tensor) -> None:
        if x._born < self._first_key and x not in self._used:
            self._use(x, f"a tensor of shape {x.shape}")
        super().note_use(x)

    def _use(self, x: Tensor, name: str) -> None:
        recording, place = self.recording, self._place(x)
        self._used.add(x)
        if x._pinned:
            with untraced():
                x._claim()  # or every replay would make a copy for today's other holders
            recording.state.append(x)
            recording.addresses.append(x._storage.address)
            return
        if x._storage.is_state or x._storage in self._registers:
            # Its views must be told from those of the tensor that it shares memory with today.
            low, high = (end * x.dtype.itemsize for end in x._layout.reach)
            phase = (x._offset + low) % VECTOR_BYTES
            x._storage, x._offset = (
                copied(x._storage, x._offset + low, high - low, phase),
                phase - low,
            )
        register = self._new_register(x._storage, x._offset)
        recording.sources.append(Source(name, place, x._layout, x.device, register))

    def note_move(self, x: Tensor, value: Tensor) -> None:
        self.note_use(value)
        if x._born < self._first_key:
            self.note_use(x)
            self._moved[x] = None
        super().note_move(x, value)

    def note_attribute(self, x: Tensor, field: str, written: bool) -> None:
        if x._born < self._first_key:
            if not written and (x, field) not in self._attributes:
                name = f"the {field.strip('_')} of a tensor of shape {x.shape}"
                if (value := getattr(x, field)) is None:
                    self._absent.add((x, field))
                if value is None and all(x is not y for y in self._arguments):
                    self._still_none.setdefault(field, {})[x] = name
                else:
                    self._found(value, _attribute(self._place(x), field), name)
            self._attributes[x, field] = written or self._attributes.get((x, field), False)

    # What the body does

    def defer(self, loaded: LoadedPlan, inputs: Sequence[Operand]) -> Sequence[Storage]:
        for x in inputs:
            if isinstance(x, Tensor):
                self.note_use(x)
        return super().defer(loaded, inputs)

    def claim(self, x: Tensor) -> None:
        self.note_use(x)
        if not x._pinned:
            self._new_state[id(x)] = x
        elif id(x) not in self._new_state:
            self._overwritten[x] = None
        super().claim(x)

    def flush(self) -> None:
        if self._new_state:  # a replay would make it anew each time
            self.flaw = self.flaw or "state was made, which happens once"
        super().flush()

    def _register(self, storage: Storage) -> tuple[int, int]:
        if storage not in self._registers:
            owners = (x for x in self.recording.state if x._storage is storage)
            owner = next(owners, None) if storage.is_state else None
            register = self._new_register(storage, constant=owner is None)
            if owner is not None:
                self.recording.state_in_registers.append((register, owner))
        return self._registers[storage]

    def note_run(
        self, program: Program, windows: list[Window], fixed: list[Any], results: list[Storage]
    ) -> None:
        places = [(r, start - base) for x, start in windows for r, base in [self._register(x)]]
        registers = [self._new_register(y) for y in results]
        self.recording.steps.append(Run(program, places, fixed, registers))

    def before_action(self, action: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            self.note_use(x)
        super().before_action(action, tensors)
        known, fresh = self.recording.registers, []
        registers = [self._register(x._storage)[0] for x in tensors]
        for x, register in zip(tensors, registers, strict=True):
            self.uploads.discard(x._storage)
            if known[register] is not None and known[register][0] is x._storage:
                known[register] = copied(x._storage), 0
                fresh.append(register)
        self.recording.steps.append(Action(action, registers, fresh))

    @contextmanager
    def aside(self, why: str) -> Iterator[None]:
        self.flaw = self.flaw or why
        with super().aside(why):
            yield

    # The end

    def _value(self, x: Tensor) -> Value:
        register, base = self._register(x._storage)
        return Value(register, x._offset - base, x._layout)

    def _again(self, x: Any) -> Value | Place | None:
        """How a replay comes by what stands for `x`."""
        if not isinstance(x, Tensor):
            return None if x is None else _always(x)
        return self._place(x) if x._born < self._first_key else self._value(x)

    def finish(self, result: Any) -> None:
        """Completes the recording, once all has run."""
        recording = self.recording
        for change in recording.guards.changes():
            if change.is_numeric:
                raise TraceError(
                    f"{change} in the body of a trace with static=True, which a replay would not "
                    "repeat: do that between its calls, or keep the number in a Tensor"
                )
            self.flaw = self.flaw or f"{change} in the body"
        for name, nest, before in self._nests:
            if len(now := leaves(nest)) != len(before) or not all(map(is_, now, before)):
                self.flaw = f"the body changes what {name} holds"
        for y in leaves(result):
            if not (isinstance(y, Tensor) or is_plain(y) or recording.guards.has_seen(y)):
                self.flaw = f"it returns a {type(y).__name__}, and not a tuple, a list or a dict"
        if any(not tape.closed for tape in observers.tapes):
            self.flaw = "the body leaves a GradManager recording"
        for field, names in self._still_none.items():
            recording.guards.expect(
                [*names.values()], partial(map, attrgetter(field), [*names]), None
            )
        recording.overwritten = [*self._overwritten]
        recording.moves = [(self._place(x), self._value(x)) for x in self._moved if not x._pinned]
        recording.attributes = [
            (self._place(x), field, self._again(getattr(x, field)))
            for (x, field), written in self._attributes.items()
            if written and not (getattr(x, field) is None and (x, field) in self._absent)
        ]
        recording.result_values = [self._again(y) for y in leaves(result)]
        if isinstance(result, tuple | list | dict):
            recording.result = map_leaves(lambda _: None, result)
