"""`GradManager`, which records computations and fills in `.grad`."""

from __future__ import annotations

import copy
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from ...kernels.dtypes import FLOATS
from ..mutation import version
from ..observers import observers
from ..ops import alias, as_tensor
from ..ops.arguments import tensor_list
from ..ops.creation import ones_like, zeros_like
from ..ops.hooks import as_gradient
from ..ops.views import broadcast_to, check_broadcasts
from ..tensor import Tensor, note_attached
from .tape import Tape

Callback = Callable[[Tensor, Tensor], Tensor | None]
Tensors = Tensor | Iterable[Tensor]


def seeds(op: str, y: Any, dy: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs, and their gradients in the same shapes: ones unless they are given."""
    ys = [] if y is None else tensor_list(op, y)
    if dy is None:
        given = [None] * len(ys)
    elif isinstance(dy, list | tuple) and (
        not isinstance(y, Tensor) or any(isinstance(grad, Tensor) for grad in dy)
    ):
        given = list(dy)
    else:
        given = [dy]
    if len(given) != len(ys):
        raise ValueError(f"{op}: got {len(ys)} outputs and {len(given)} gradients for them")
    dys = []
    for output, grad in zip(ys, given, strict=True):
        grad = ones_like(output) if grad is None else as_tensor(grad, output.dtype, output.device)
        check_broadcasts(op, grad.shape, output.shape)
        dys.append(grad if grad.shape == output.shape else broadcast_to(grad, output.shape))
    return ys, dys


def _deliver(
    passes: dict[int, Any], reference: weakref.ref[Tensor], callbacks: list[Callback], grad: Tensor
) -> None:
    tensor = reference()
    if tensor is None:
        return
    grad = alias(grad)  # one gradient may go to several tensors
    for place, callback in enumerate(callbacks):
        if id(callback) in passes:
            rest = partial(_deliver, passes, reference, callbacks[place + 1 :])
            passes[id(callback)].add(tensor, grad, rest)
            return
        result = callback(tensor, grad)
        if result is None:
            return
        grad = alias(as_gradient("a callback", result, grad, grad.device))
    tensor.grad = grad if tensor.grad is None else tensor.grad + grad


class GradManager:
    """Records what is computed from the attached tensors, and differentiates it.

        gm = GradManager().attach(model.parameters())
        with gm:
            loss = F.cross_entropy(model(x), labels)
            gm.backward(loss)
        optimizer.step().clear_grad()

    A manager also records another's backward, which gives higher orders. Managers joined as
    `with gm1 | gm2:` record together and do not.
    """

    def __init__(self) -> None:
        self._attached: dict[int, tuple[weakref.ref[Tensor], list[Callback]]] = {}
        self._tape: Tape | None = None
        self._passes: dict[int, Any] = {}  # of the callbacks that answer late, by their id
        self._edition = object()  # a new one for each `attach` outside a trace

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy is attached to the copies of the tensors, as in a copied trainer."""
        twin = memo[id(self)] = type(self)()
        for x in self.attached_tensors():
            twin.attach(copy.deepcopy(x, memo), self._attached[id(x)][1])
        return twin

    def _add_guards(self, guards: Any, name: str) -> None:
        guards.probe([f"what {name} has attached"], lambda: [self._edition], versioned=True)
        tensors = self.attached_tensors()
        guards.weights(tensors)
        for x in tensors:
            guards.reach((*x._hooks, *self._attached[id(x)][1]), f"a hook or callback of {name}")

    def attach(
        self, tensors: Tensors, callbacks: Callback | Iterable[Callback] | None = None
    ) -> Self:
        """Asks for the gradients of these float tensors, in this recording and all later ones.

        They are held weakly. Each callback `(tensor, grad)` gets the whole gradient as soon as it
        is complete, and what the last one returns is added to `.grad`.
        """
        chain = [] if callbacks is None else [callbacks] if callable(callbacks) else list(callbacks)
        if not all(map(callable, chain)):
            raise TypeError(f"attach: callbacks must be functions of (tensor, grad), got {chain}")
        listed = tensor_list("attach", tensors)
        if observers.recorder is None:
            self._edition = object()
            version.bump()
        for x in listed:
            if x.dtype not in FLOATS:
                raise TypeError(f"attach: only float tensors have gradients, got {x.dtype}")
        for x in {id(x): x for x in listed}.values():
            known = self._attached.get(id(x))
            if known is None or known[0]() is not x:
                self._attached[id(x)] = weakref.ref(x), []
                note_attached(x)
                self._watch(x)
            elif self._tape and x._key not in self._tape.tracked:
                self._watch(x)  # it was frozen when the recording began, or was overwritten since
            self._attached[id(x)][1].extend(chain)
        return self

    def attached_tensors(self) -> list[Tensor]:
        """The attached tensors that are still alive."""
        found = [reference() for reference, _ in self._attached.values()]
        alive = [x for x in found if x is not None]
        if len(alive) < len(found):
            self._attached = {id(x): self._attached[id(x)] for x in alive}
        return alive

    def _watch(self, x: Tensor) -> None:
        if self._tape and getattr(x, "requires_grad", True):
            self._tape.watch(x, partial(_deliver, self._passes, *self._attached[id(x)]))

    def record(self) -> AbstractContextManager[GradManager]:
        """Starts recording now. `with gm:` and `with gm.record():` also end it."""
        return _Recording(self.__enter__())

    def _start(self, group: object) -> None:
        if observers.recorder is not None:
            observers.recorder.watch(self)
        self._tape, self._passes = Tape(group), {}
        for x in self.attached_tensors():
            self._watch(x)

    def release(self) -> None:
        """Ends the recording, if there is one, and frees what it saved."""
        if self._tape:
            self._tape.close()
            self._tape = None

    def backward(self, y: Tensors | None = None, dy: Any = None) -> None:
        """Adds the gradients of `y` to the attached tensors' `.grad`, and ends the recording.

        `y` is a tensor or a list of them. `dy` is its gradient, which defaults to ones.
        """
        if not self._tape:
            raise RuntimeError(
                "backward needs a recording, and ends it: compute the loss and call backward "
                "once inside `with gm:`"
            )
        ys, dys = seeds("backward", y, dy)
        tape = self._tape
        try:
            self._tape = None
            reached = self._backward(tape, ys, dys)
        finally:
            tape.close()
        if ys and not reached:
            warnings.warn(
                "backward reached no attached tensor: was y computed from them while recording?",
                stacklevel=2,
            )

    def _backward(self, tape: Tape, ys: list[Tensor], dys: list[Tensor]) -> bool:
        """Lets a callback, such as the all-reduce, gather gradients and answer for them later.

        Its `_begin_backward(tensors)` gives an object with `add(tensor, grad, deliver)`, which is
        called in its place, and `finish()`, which delivers what is due and says whether any was.
        """
        passes = self._passes
        late: dict[int, tuple[Any, list[Tensor]]] = {}
        for reference, callbacks in self._attached.values():
            for callback in callbacks:
                if hasattr(callback, "_begin_backward") and (x := reference()) is not None:
                    late.setdefault(id(callback), (callback, []))[1].append(x)
        try:
            for key, (callback, tensors) in late.items():
                passes[key] = callback._begin_backward(tensors)
            reached = tape.backward(ys, dys)
            with tape.alone():
                while any(each.finish() for each in passes.values()):  # one may feed another
                    pass
            return reached
        finally:
            passes.clear()

    def grad(self, ys: Tensors, xs: Tensors, dys: Any = None) -> Any:
        """The gradients of `ys` with respect to `xs`: a tensor for a tensor, or else a list.

        They are recorded, so a loss may be made of them. `.grad` is left alone and the recording
        goes on. Each of `xs` is attached, or was computed from what is.

            with gm:
                gm.attach(x)
                slope = gm.grad(critic(x), x)
                gm.backward((slope**2).mean())
        """
        if not self._tape:
            raise RuntimeError("grad needs a recording: call it inside `with gm:`, before backward")
        sources = tensor_list("grad", xs)
        for x in sources:
            if x._key not in self._tape.tracked:
                raise ValueError(
                    f"grad: the {x.dtype} tensor of shape {x.shape} in xs is not being recorded: "
                    "attach it before it is used"
                )
        found = self._tape.gradients(*seeds("grad", ys, dys), sources)
        if sources and all(grad is None for grad in found):
            warnings.warn(
                "grad reached none of xs, and gives zeros: were they attached before their use?",
                stacklevel=2,
            )
        grads = [
            zeros_like(x) if grad is None else alias(grad)
            for x, grad in zip(sources, found, strict=True)
        ]
        return grads[0] if isinstance(xs, Tensor) else grads

    def __or__(self, other: GradManager | JoinedManagers) -> JoinedManagers:
        return JoinedManagers([self]).__or__(other)

    def __enter__(self) -> Self:
        if self._tape:
            raise RuntimeError("this GradManager is already recording")
        try:
            self._start(group=None)
            return self
        except BaseException:  # Ctrl-C, after which no `__exit__` comes
            self.release()
            raise

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __del__(self) -> None:
        self.release()


class JoinedManagers:
    """`gm1 | gm2`: managers that record together, and do not see each other's backward."""

    def __init__(self, managers: Iterable[GradManager]) -> None:
        self._managers = list(dict.fromkeys(managers))

    def __or__(self, other: GradManager | JoinedManagers) -> JoinedManagers:
        if isinstance(other, JoinedManagers):
            return JoinedManagers(self._managers + other._managers)
        if isinstance(other, GradManager):
            return JoinedManagers([*self._managers, other])
        return NotImplemented

    def record(self) -> AbstractContextManager[JoinedManagers]:
        """Starts all the recordings, or none if one is under way."""
        return _Recording(self.__enter__())

    def release(self) -> None:
        """Ends the recordings that are left."""
        for manager in self._managers:
            manager.release()

    def __enter__(self) -> Self:
        if any(manager._tape for manager in self._managers):
            raise RuntimeError("one of the joined GradManagers is already recording")
        try:
            for manager in self._managers:
                manager._start(group=self)
            return self
        except BaseException:
            self.release()
            raise

    def __exit__(self, *exception: object) -> None:
        self.release()


@dataclass
class _Recording:
    """A recording that has begun, as a context that ends it."""

    owner: Any

    def __enter__(self) -> Any:
        return self.owner

    def __exit__(self, *exception: object) -> None:
        self.owner.release()


class Grad:
    """One recording, which starts when it is made and ends when it is called or left.

        grad = Grad().wrt(x)
        grad(F.cos(x), F.ones_like(x))  # fills in x.grad

    Gradients are delivered as a `GradManager` delivers them.
    """

    def __init__(self) -> None:
        self._manager = GradManager()
        self._manager.record()

    def _under_way(self) -> GradManager:
        if not self._manager._tape:
            raise RuntimeError("this Grad has ended: make a new one")
        return self._manager

    def wrt(self, *xs: Tensor, callback: Callback | None = None) -> Self:
        """Asks for the gradients of these tensors. `callback(tensor, grad)` gets each one."""
        self._under_way().attach(xs, callback)
        return self

    def __call__(self, ys: Tensors, dys: Any = None) -> None:
        """Runs backward from `ys`, whose gradients are `dys`."""
        self._under_way().backward(ys, dys)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._manager.release()
