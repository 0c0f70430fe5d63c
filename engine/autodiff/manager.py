"""`GradManager`, which records computations and fills in `.grad`."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from ...kernels.dtypes import FLOATS
from ..ops import alias, as_tensor
from ..ops.creation import ones_like
from ..ops.views import broadcast_to, check_broadcasts
from ..tensor import Tensor
from .tape import Tape

Callback = Callable[[Tensor, Tensor], Tensor | None]
Tensors = Tensor | Iterable[Tensor]


def tensor_list(op: str, tensors: Any) -> list[Tensor]:
    many = isinstance(tensors, Iterable) and not isinstance(tensors, Tensor)
    listed = list(tensors) if many else [tensors]
    for x in listed:
        if not isinstance(x, Tensor):
            raise TypeError(f"{op}: expected tensors, got {type(x).__name__}")
    return listed


def seeds(op: str, y: Any, dy: Any) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs, and their gradients in the same shapes: ones unless they are given."""
    ys = [] if y is None else tensor_list(op, y)
    given = [None] * len(ys) if dy is None else [dy] if isinstance(y, Tensor) else list(dy)
    if len(given) != len(ys):
        raise ValueError(f"{op}: got {len(ys)} outputs and {len(given)} gradients for them")
    dys = []
    for output, grad in zip(ys, given, strict=True):
        grad = ones_like(output) if grad is None else as_tensor(grad, output.dtype, output.device)
        check_broadcasts(op, grad.shape, output.shape)
        dys.append(grad if grad.shape == output.shape else broadcast_to(grad, output.shape))
    return ys, dys


def _deliver(
    reference: weakref.ref[Tensor], callbacks: list[Callback], grad: Tensor | None
) -> None:
    tensor = reference()
    if tensor is None or grad is None:
        return
    grad = alias(grad)  # one gradient may go to several tensors
    for callback in callbacks:
        grad = callback(tensor, grad)
        if grad is None:
            return
        grad = as_tensor(grad, tensor.dtype, tensor.device)
    tensor.grad = grad if tensor.grad is None else tensor.grad + grad


class GradManager:
    """Records what is computed from the attached tensors, and differentiates it.

    gm = GradManager().attach(model.parameters())
    with gm:
        loss = F.cross_entropy(model(x), labels)
        gm.backward(loss)
    optimizer.step().clear_grad()
    """

    def __init__(self) -> None:
        self._attached: dict[int, tuple[weakref.ref[Tensor], list[Callback]]] = {}
        self._tape: Tape | None = None

    def attach(
        self, tensors: Tensors, callbacks: Callback | Iterable[Callback] | None = None
    ) -> Self:
        """Asks for the gradients of these float tensors, in this recording and all later ones.

        They are held weakly. Each callback `(tensor, grad)` gets the whole gradient as soon as it
        is complete, and what the last one returns is added to `.grad`.
        """
        chain = [] if callbacks is None else [callbacks] if callable(callbacks) else list(callbacks)
        listed = tensor_list("attach", tensors)
        for x in listed:
            if x.dtype not in FLOATS:
                raise TypeError(f"attach: only float tensors have gradients, got {x.dtype}")
        for x in {id(x): x for x in listed}.values():
            known = self._attached.get(id(x))
            if known is None or known[0]() is not x:
                self._attached[id(x)] = weakref.ref(x), []
                self._watch(x)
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
            self._tape.watch(x, partial(_deliver, *self._attached[id(x)]))

    def record(self) -> AbstractContextManager[GradManager]:
        """Starts recording now. `with gm:` and `with gm.record():` also end it."""
        if self._tape:
            raise RuntimeError("this GradManager is already recording")
        self._tape = Tape()
        for x in self.attached_tensors():
            self._watch(x)
        return _Recording(self)

    def release(self) -> None:
        """Ends the recording, if there is one, and frees what it saved."""
        tape, self._tape = self._tape, None
        if tape:
            tape.close()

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
        tape, self._tape = self._tape, None
        if not tape.backward(ys, dys) and ys:
            warnings.warn(
                "backward reached no attached tensor: was y computed from them while recording?",
                stacklevel=2,
            )

    def __enter__(self) -> Self:
        self.record()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __del__(self) -> None:
        self.release()


@dataclass
class _Recording:
    """A recording that has begun, as a context that ends it."""

    manager: GradManager

    def __enter__(self) -> GradManager:
        return self.manager

    def __exit__(self, *exception: object) -> None:
        self.manager.release()
