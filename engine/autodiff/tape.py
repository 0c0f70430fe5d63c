"""The tape: a list of the ops that were applied to tracked values, and the walk back along it.

Tapes know values by their keys. No tensor refers to a tape, so there are no cycles, a tape's
memory goes when it closes, and a thread's tapes are nothing to another thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...kernels.dtypes import FLOATS
from ..dispatch import Call, Op, observers
from ..ops import alias, astype
from ..tensor import Tensor

Deliver = Callable[[Tensor], None]


class Node(NamedTuple):
    op: Op
    call: Call
    input_keys: list[int | None]  # None where the input is not tracked
    output_keys: list[int]


class Tape:
    """Records from its creation until it is closed."""

    def __init__(self) -> None:
        self.tracked: set[int] = set()
        self.pauses = 0
        self.closed = False
        self._leaves: set[int] = set()
        self._unused: set[int] = set()
        self._watchers: dict[int, Deliver] = {}
        # A bare key stands just before the first use of a watched value. Walking back, that is
        # where its gradient is complete.
        self._entries: list[Node | int] = []
        observers.tapes = (*_open_tapes(), self)

    def tracks(self, x: Tensor) -> bool:
        return not self.pauses and x._key in self.tracked

    def is_leaf(self, x: Tensor) -> bool:
        return x._key in self._leaves

    def watch(self, x: Tensor, deliver: Deliver) -> None:
        """Tracks `x` from now on. `deliver` gets its gradient, unless nothing reaches it."""
        if x._key in self.tracked:
            x._key = alias(x)._key  # earlier uses keep the old key, and so do not count
        else:
            self._leaves.add(x._key)
        self.tracked.add(x._key)
        self._unused.add(x._key)
        self._watchers[x._key] = deliver

    def record(self, op: Op, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        if self.pauses:
            return
        tracked = self.tracked
        keys = [x._key if isinstance(x, Tensor) and x._key in tracked else None for x in inputs]
        wanted = [key is not None for key in keys]
        if True not in wanted:
            return
        results = [y._key for y in outputs if y._layout.dtype in FLOATS]
        if not results:
            return
        tracked.update(results)
        self._mark_first_uses(keys)
        values = [*inputs, *outputs]
        kept = [x._layout if isinstance(x, Tensor) else x for x in values]
        for i in op.saves(wanted):
            if isinstance(values[i], Tensor):
                kept[i] = values[i]._snapshot()
        call = Call(kept[: len(inputs)], kept[len(inputs) :], wanted)
        self._entries.append(Node(op, call, keys, [y._key for y in outputs]))

    def _mark_first_uses(self, keys: Iterable[int | None]) -> None:
        for key in keys:
            if key in self._unused:
                self._unused.remove(key)
                self._entries.append(key)

    def stop(self) -> None:
        self.closed = True
        self.pauses += 1
        observers.tapes = _open_tapes()

    def close(self) -> None:
        self.stop()
        self.tracked, self._entries, self._watchers = set(), [], {}

    def backward(self, ys: Sequence[Tensor], dys: Sequence[Tensor]) -> bool:
        """Delivers the gradients and closes the tape. Returns whether any was delivered."""
        self.stop()
        try:
            grads: dict[int, Tensor] = {}
            for y, dy in zip(ys, dys, strict=True):
                _accumulate(grads, y._key, dy)
            self._mark_first_uses(grads)
            reached = False
            while self._entries:  # popping frees each saved value once it has been used
                entry = self._entries.pop()
                if isinstance(entry, Node):
                    _pull_back(entry, grads)
                elif entry in grads:
                    reached = True
                    self._watchers[entry](
                        grads.pop(entry) if entry in self._leaves else grads[entry]
                    )
            return reached
        finally:
            self.close()


def _open_tapes() -> tuple[Tape, ...]:
    return tuple(tape for tape in observers.tapes if not tape.closed)


def _accumulate(grads: dict[int, Tensor], key: int, grad: Tensor) -> None:
    grads[key] = grads[key] + grad if key in grads else grad


def _pull_back(node: Node, grads: dict[int, Tensor]) -> None:
    """Turns the gradients of a node's outputs into those of its inputs."""
    dys = [grads.pop(key, None) for key in node.output_keys]
    if all(dy is None for dy in dys):
        return
    dxs = node.op.backward(node.call, *dys)
    for key, x, dx in zip(node.input_keys, node.call.inputs, dxs, strict=False):
        if key is not None and dx is not None:
            _accumulate(grads, key, dx if dx.dtype == x.dtype else astype(dx, x.dtype))


@contextmanager
def paused(tapes: Iterable[Tape]) -> Iterator[None]:
    tapes = tuple(tapes)
    for tape in tapes:
        tape.pauses += 1
    try:
        yield
    finally:
        for tape in tapes:
            tape.pauses -= 1
