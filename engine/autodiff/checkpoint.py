"""`checkpoint`, which trades memory for a second forward pass."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..dispatch import Call, Gradients, Op, is_recorded, observers
from ..mutation import rewound
from ..nested import leaves, map_leaves
from ..tensor import Tensor, memory_of
from .function import check_output, snapshots
from .tape import External, Tape, is_recording, no_grad


@dataclass
class _Read:
    """A tensor from outside the checkpointed function, and what it held when that first used it."""

    tensor: weakref.ref[Tensor]
    value: Tensor
    written: bool = False


class _Reader(Tape):
    """Notes the tensors that come from outside: arguments, weights, the state of random streams."""

    def __init__(self) -> None:
        super().__init__()
        self.reads: dict[tuple[int, int], _Read] = {}
        self._made: set[int] = set()

    def record(self, op: Op, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        # Pauses do not count: what runs under `no_grad` has to repeat as well.
        for position, x in enumerate(inputs):
            if isinstance(x, Tensor) and x._key not in self._made:
                read = self.reads.setdefault((id(x), x._key), _Read(weakref.ref(x), x._snapshot()))
                read.written |= position in op.writes
        self._made.update(y._key for y in outputs)

    def record_external(self, op: External, inputs: Any, outputs: Any) -> None:
        if op.once:
            raise RuntimeError(f"checkpoint: f runs twice, so {op.once} must stay outside it")


def _is_same(x: Tensor, y: Tensor) -> bool:
    return (x._key, x._layout, memory_of(x)) == (y._key, y._layout, memory_of(y))


def _tensors(nest: Any) -> list[Tensor]:
    return [x for x in leaves(nest) if isinstance(x, Tensor)]


def _as_output(y: Any) -> Any:
    check_output("checkpoint", y)
    return y.detach() if isinstance(y, Tensor) else y


class _Recompute(Op, eq=False):
    f: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    reads: list[_Read]
    inputs: list[Tensor]

    def backward(self, call: Call, *grads: Tensor | None) -> Gradients:
        found: dict[int, Tensor] = {}
        with closing(Tape()) as tape:
            for x, wanted in zip(self.inputs, call.wanted, strict=True):
                if wanted:
                    tape.watch(x, partial(found.__setitem__, x._key))
            args, kwargs = snapshots(self.arguments)
            with ExitStack() as scopes:
                for read in reversed(self.reads):  # a tensor's earliest value is to stay
                    tensor = read.tensor()
                    if tensor is not None and (read.written or not _is_same(tensor, read.value)):
                        scopes.enter_context(rewound(tensor, read.value))
                ys = snapshots(_tensors(self.f(*args, **kwargs)))
            before, now = ([y.shape for y in outputs] for outputs in (call.outputs, ys))
            if before != now:
                raise RuntimeError(
                    f"checkpoint: f must compute the same when it runs again, but its outputs had "
                    f"the shapes {before} and now have {now}"
                )
            used = [y for y, dy in zip(ys, grads, strict=True) if dy is not None]
            tape.backward(used, [dy for dy in grads if dy is not None])
        return [found.get(x._key) for x in self.inputs]


def checkpoint(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`f(*args, **kwargs)`, which saves no inner value and runs again in backward.

        for block in self.blocks:
            x = checkpoint(block, x)

    Gradients also reach the parameters and other tensors that `f` uses. The second run sees the
    same tensor values and random numbers, and its writes, as to running statistics, are undone.
    """
    if not is_recording():
        return f(*args, **kwargs)
    arguments = snapshots((args, kwargs))
    # No tape would see a write to a recorded argument, so it must not reach the caller's tensor.
    args = tuple(snapshots(x) if is_recorded(*leaves(x)) else x for x in args)
    kwargs = {name: snapshots(x) if is_recorded(*leaves(x)) else x for name, x in kwargs.items()}
    with no_grad(), closing(_Reader()) as reader:
        result = f(*args, **kwargs)
        reader.record(Op(), _tensors((arguments, result)), [])
        result = map_leaves(_as_output, result)
    reads = list(reader.reads.values())
    inputs = list({r.value._key: r.value for r in reads if is_recorded(r.value)}.values())
    op = _Recompute(f, arguments, [r for r in reads if r.tensor() is not None], inputs)
    for tape in observers.tapes:
        tape.record(op, inputs, _tensors(result))
    return result
