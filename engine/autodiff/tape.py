"""The tape: a list of the ops that were applied to tracked values, and the walk back along it.

Tapes know values by their keys. No tensor refers to a tape, so there are no cycles, a tape's
memory goes when it closes, and a thread's tapes are nothing to another thread.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, ClassVar, NamedTuple

from ..dispatch import Call, Gradients, Op, observers
from ..ops import alias, astype
from ..ops.hooks import Handle, as_gradient, hooks_of
from ..tensor import Tensor

Deliver = Callable[[Tensor], None]


class External(Op):
    """Trades values with a party that no tape sees. That party waits for the VJP, so every
    backward runs it, and the outputs are tracked whatever the inputs are."""

    once: ClassVar[str] = ""  # what to call it in an error, if neither it nor its VJP can repeat


@dataclass(slots=True)
class Node:
    op: Op
    call: Call
    input_keys: list[int | None]  # None where the input is not tracked
    output_keys: list[int]
    always: bool = False  # whether its VJP runs even if no gradient reaches it


class Watch(NamedTuple):
    """Stands just before a value's first use. Walking back, its gradient is complete there."""

    key: int
    deliver: Deliver


class Tape:
    """Records from its creation until it is closed.

    Every tape records the others' backward, which gives higher orders, unless they share a `group`.
    """

    standing = False  # whether it is always open, so that a trace should compile in spite of it
    differentiates = True

    def __init__(self, group: object = None) -> None:
        self.tracked: set[int] = set()
        self.pauses = 0
        self.closed = False
        self._group = group or object()
        self._leaves: set[int] = set()
        self._unused: dict[int, Watch] = {}
        self._hooks: dict[int, list[Handle]] = {}
        self._entries: list[Node | Watch] = []
        observers.tapes = (*_open_tapes(), self)

    def tracks(self, x: Tensor) -> bool:
        return not self.pauses and x._key in self.tracked

    def is_leaf(self, x: Tensor) -> bool:
        return x._key in self._leaves

    def watch(self, x: Tensor, deliver: Deliver) -> None:
        """Tracks `x`. `deliver` gets the gradient of its uses from now on, if there is one."""
        if x._key not in self.tracked:
            self.tracked.add(x._key)
            self._leaves.add(x._key)
            self.add_hooks(x._key, x._hooks)
        self._unused[x._key] = Watch(x._key, deliver)

    def add_hooks(self, key: int, handles: Sequence[Handle]) -> None:
        if handles and key in self.tracked:
            self._hooks.setdefault(key, []).extend(handles)

    # Recording

    def record(self, op: Op, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        if self.pauses:
            return
        # This runs for every op of every step, hence plain loops.
        tracked = self.tracked
        keys: list[int | None] = []
        wanted, kept = [], []
        for x in inputs:
            is_tensor = isinstance(x, Tensor)
            want = is_tensor and x._key in tracked
            wanted.append(want)
            keys.append(x._key if want else None)
            kept.append(x._layout if is_tensor else x)
        if True not in wanted:
            return
        made: list[Any] = []
        results, differentiable = [], False
        for y in outputs:
            results.append(y._key)
            made.append(y._layout)
            if y._layout.is_float:
                tracked.add(y._key)
                differentiable = True
        if not differentiable:
            return
        for i in op.saves(wanted):
            i -= len(inputs) + len(outputs) if i >= len(inputs) else 0
            if i < 0:
                made[i] = outputs[i]._snapshot()
            elif isinstance(inputs[i], Tensor):
                kept[i] = inputs[i]._snapshot()
        if self._unused:
            self._mark_first_uses(keys)
        self._entries.append(Node(op, Call(kept, made, wanted, observers.autocast), keys, results))

    def record_identity(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Records that each output is its input's value, with a VJP that every walk runs."""
        if self.pauses:
            return
        wanted = [self.tracks(x) for x in inputs]
        self.tracked.update(y._key for y, want in zip(outputs, wanted, strict=True) if want)
        layouts = [x._layout for x in inputs]
        keys = [x._key if self.tracks(x) else None for x in inputs]
        self._add(Node(op, Call(layouts, layouts, wanted), keys, [y._key for y in outputs], True))

    def record_barrier(self, op: Op, inputs: Iterable[int], outputs: Collection[int]) -> None:
        """Records that some keys depend on others through `op`, whose VJP is to raise."""
        keys: list[int | None] = [key for key in inputs if key in self.tracked]
        if keys and outputs and not self.pauses:
            self.tracked.update(outputs)
            self._add(Node(op, Call([], [], [True] * len(keys)), keys, list(outputs)))

    def record_external(
        self, op: External, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        if self.pauses or (op.once and not inputs and not outputs):
            return
        keys = [x._key if self.tracks(x) else None for x in inputs]
        self.tracked.update(y._key for y in outputs)
        call = Call([x._layout for x in inputs], [], [key is not None for key in keys])
        self._add(Node(op, call, keys, [y._key for y in outputs], True))

    def _add(self, node: Node) -> None:
        self._mark_first_uses(node.input_keys)
        self._entries.append(node)

    def _mark_first_uses(self, keys: Iterable[int | None]) -> None:
        for key in keys:
            if key in self._unused:
                self._entries.append(self._unused.pop(key))

    def _stop(self) -> None:
        self.closed = True
        self.pauses += 1
        observers.tapes = _open_tapes()

    def close(self) -> None:
        self._stop()
        self.tracked, self._entries, self._unused, self._hooks = set(), [], {}, {}

    def note_gradients(self, node: Node, grads: Gradients) -> None:
        """Is shown what a VJP gave, in the backward of this tape or of another."""

    # Walking back

    def backward(self, ys: Sequence[Tensor], dys: Sequence[Tensor]) -> bool:
        """Delivers the gradients and closes the tape. Returns whether it had anything to do."""
        self._stop()
        try:
            self._mark_first_uses(y._key for y in ys)
            return self._walk(self._entries, ys, dys)
        finally:
            self.close()

    def gradients(
        self, ys: Sequence[Tensor], dys: Sequence[Tensor], xs: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The gradients of `xs`, or None where there is no path. The tape records on meanwhile."""
        found: dict[int, Tensor] = {}
        watches = {x._key: Watch(x._key, partial(found.__setitem__, x._key)) for x in xs}
        entries: list[Node | Watch] = [watches[key] for key in watches if key in self._leaves]
        downstream, sent = set(watches), False
        for node in self._entries:
            if isinstance(node, Watch):
                continue
            keys = [key if key in downstream else None for key in node.input_keys]
            wanted = [key is not None for key in keys]
            external = node.op if isinstance(node.op, External) else None
            if external and external.once:  # the other party answers only a backward
                sent |= True in wanted
                why = f"grad cannot follow a value through {external.once}: use backward"
                node, wanted = Node(Refusal(why), node.call, keys, node.output_keys), [sent]
            if True in wanted or external:
                downstream.update(node.output_keys)
            if True in wanted or node.always:
                call = replace(node.call, wanted=wanted)
                entries.append(replace(node, call=call, input_keys=keys))
            entries += [watches[key] for key in node.output_keys if key in watches]
        self._walk(entries, ys, dys)
        return [found.get(x._key) for x in xs]

    def alone(self) -> AbstractContextManager[None]:
        """Keeps the other tapes of its group from seeing this one's backward."""
        return paused([t for t in observers.tapes if t._group is self._group and t is not self])

    def _walk(
        self, entries: list[Node | Watch], ys: Sequence[Tensor], dys: Sequence[Tensor]
    ) -> bool:
        with self.alone():
            grads: dict[int, Tensor] = {}
            for y, dy in zip(ys, dys, strict=True):
                _accumulate(grads, y._key, dy)
            hooks, reached = dict(self._hooks), False
            while entries:  # popping frees each saved value once it has been used
                entry = entries.pop()
                if isinstance(entry, Node):
                    for key in entry.output_keys if hooks else ():
                        _run_hooks(hooks, grads, key)
                    if isinstance(entry.op, External):  # the attached tensors may be its party's
                        reached = reached or any(key in grads for key in entry.output_keys)
                    _pull_back(entry, grads)
                elif (key := entry.key) in grads:
                    reached, leaf = True, key in self._leaves
                    # A hook waits for the whole gradient, which uses before `watch` add to.
                    if key in hooks and (leaf or not _is_used(key, entries)):
                        _run_hooks(hooks, grads, key)
                    entry.deliver(grads.pop(key) if leaf else grads[key])
            return reached


class Refusal(Op):
    """Stands where no gradient can pass."""

    why: str

    def backward(self, call: Call, *grads: Any) -> Gradients:
        raise NotImplementedError(self.why)


def _open_tapes() -> tuple[Tape, ...]:
    return observers.tapes and tuple([tape for tape in observers.tapes if not tape.closed])


def _is_used(key: int, entries: Iterable[Node | Watch]) -> bool:
    return any(isinstance(entry, Node) and key in entry.input_keys for entry in entries)


def _accumulate(grads: dict[int, Tensor], key: int, grad: Tensor) -> None:
    grads[key] = grads[key] + grad if key in grads else grad


def _run_hooks(hooks: dict[int, list[Handle]], grads: dict[int, Tensor], key: int) -> None:
    for hook in hooks_of(hooks.pop(key, ())) if key in grads else ():
        grad = grads[key]
        result = hook(alias(grad))  # other keys may hold this very object
        if result is not None:
            grads[key] = as_gradient("a tensor's hook", result, grad, grad.device)


def _pull_back(node: Node, grads: dict[int, Tensor]) -> None:
    """Turns the gradients of a node's outputs into those of its inputs."""
    dys, due = [], node.always
    for key in node.output_keys:
        due = due or key in grads
        dys.append(grads.pop(key, None))
    if not due:
        return
    # A VJP runs under its forward's autocast, whichever is in force now.
    outer, observers.autocast = observers.autocast, node.call.autocast
    try:
        dxs = node.op.backward(node.call, *dys)
    finally:
        observers.autocast = outer
    for tape in observers.tapes:
        tape.note_gradients(node, dxs)
    for to, x, dx in zip(node.input_keys, node.call.inputs, dxs, strict=False):
        if to is not None and dx is not None:
            _accumulate(grads, to, dx if dx._layout.dtype == x.dtype else astype(dx, x.dtype))


def is_recording() -> bool:
    return any(tape.differentiates and not tape.pauses for tape in observers.tapes)


class paused:
    """A context that these tapes do not see. Every step has several, so it is no generator."""

    def __init__(self, tapes: Sequence[Tape]) -> None:
        self._tapes = tapes

    def __enter__(self) -> None:
        for tape in self._tapes:
            tape.pauses += 1

    def __exit__(self, *exception: object) -> None:
        for tape in self._tapes:
            tape.pauses -= 1


class no_grad:
    """A context, or with `@no_grad()` a function, that the recordings under way do not see.

    A recording that starts inside it works as usual.
    """

    def __init__(self) -> None:
        self._scopes = ExitStack()

    def __enter__(self) -> None:
        self._scopes.enter_context(paused(observers.tapes))

    def __exit__(self, *exception: object) -> None:
        self._scopes.close()

    def __call__(self, f: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(f)
        def function(*args: Any, **kwargs: Any) -> Any:
            with paused(observers.tapes):
                return f(*args, **kwargs)

        @wraps(f)
        def generator(*args: Any, **kwargs: Any) -> Any:
            """Each stretch between two yields is hidden, and what the caller does is not."""
            with closing(f(*args, **kwargs)) as steps:
                sent = None
                while True:
                    try:
                        with paused(observers.tapes):
                            value = steps.send(sent)
                    except StopIteration as stop:
                        return stop.value
                    sent = yield value

        return generator if inspect.isgeneratorfunction(f) else function
