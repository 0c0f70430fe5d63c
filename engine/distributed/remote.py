"""Tensors that go from one rank to another, and gradients that come back.

A gradient is a message like any other, and so can be differentiated again. Its topic is the number
of the message that it answers, so the two ranks need not walk back in the same order.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ..autodiff.tape import External, is_recording
from ..conversion import as_dtype
from ..device import DeviceLike, get_device
from ..device.base import Device, Storage
from ..dispatch import Call, Gradients, observers, outside
from ..ops.arguments import as_shape, tensor_argument
from ..ops.copies import as_tensor
from ..ops.views import alias
from ..tensor import Tensor
from .agreement import Header
from .exchange import describe, empty, row_major
from .groups import repeatable, the_world
from .server import whole_number

_new_number = itertools.count().__next__


class _Message(External, eq=False):
    """One end of a message. Each replay of a static trace gives it a new number."""

    op: str
    peer: int
    device: Device
    answers: _Message | None = None
    number: int = -1

    once = "a message to or from another rank"

    @property
    def topic(self) -> str:
        return f"gradient {self.answers.number}" if self.answers else "tensor"


class _Send(_Message):
    def __call__(self, x: Tensor | None) -> None:
        """None tells the sender of a tensor that no gradient has reached it."""
        p2p, header = the_world(self.op).p2p, describe(x)
        for tape in observers.tapes:
            tape.record_external(self, [x] if x is not None and tape.tracks(x) else [], [])

        def action(*data: Storage) -> None:
            self.number = _new_number()
            p2p.send(self.op, self.peer, self.topic, header | {"number": self.number}, *data)

        outside(action, *([] if x is None else [row_major(x, x.dtype)]))

    def backward(self, call: Call) -> Gradients:
        return (_Receive("the gradient of remote_send", self.peer, self.device, self)(),)


class _Receive(_Message):
    def __call__(self) -> Any:
        world = the_world(self.op)
        fills: list[Any] = []

        def fetch() -> Header:
            header = world.p2p.recv(self.op, self.peer, self.topic)
            self.number, fills[:] = header.pop("number"), [header.pop("fill", None)]
            return header

        header = repeatable(self.op, fetch)
        if header["shape"] is None:
            return None
        arrival = world.transport.gpu if header.get("nccl") else self.device
        y = empty(tuple(header["shape"]), np.dtype(header["dtype"]), arrival)
        if y.size:
            outside(lambda storage: fills.pop()(storage), y)
        y = as_tensor(y, y.dtype, self.device)
        if header["tracked"] and not is_recording():
            self._answer(None)
        for tape in observers.tapes:
            tape.record_external(self, [], [y] if header["tracked"] else [])
        return y

    def _answer(self, dy: Tensor | None) -> None:
        _Send("the gradient of remote_recv", self.peer, self.device, self)(dy)

    def backward(self, call: Call, dy: Tensor | None) -> Gradients:
        self._answer(dy)
        return ()


def _peer(op: str, what: str, rank: int) -> int:
    world = the_world(op)
    if whole_number(op, what, rank, 0, world.size - 1) == world.rank:
        raise ValueError(f"{op}: {what} must be another rank than this one, got {rank}")
    return int(rank)


def remote_send(inp: Tensor, dest_rank: int) -> Tensor:
    """Sends a tensor to `remote_recv` on another rank, without waiting for it, and returns it.

    If it is being recorded, backward waits for its gradient to come back. A rank with no loss of
    its own calls `gm.backward()`.
    """
    x = tensor_argument(inp)
    _Send("remote_send", _peer("remote_send", "dest_rank", dest_rank), x.device)(x)
    return alias(x)


def remote_recv(
    src_rank: int, shape: Any = None, dtype: Any = None, device: DeviceLike = None
) -> Tensor:
    """The next tensor that `src_rank` sends here. `shape` and `dtype` are checked if given.

    It is recorded if the sender's was, and backward then sends its gradient back.
    """
    op = "remote_recv"
    wanted = {
        "shape": None if shape is None else as_shape(op, shape),
        "dtype": None if dtype is None else as_dtype(dtype),
    }
    y = _Receive(op, _peer(op, "src_rank", src_rank), get_device(device or None))()
    for name, value in wanted.items():
        if value is not None and getattr(y, name) != value:
            raise ValueError(
                f"{op}: expected the {name} {value}, but rank {src_rank} sent {y.dtype} {y.shape}"
            )
    return y
