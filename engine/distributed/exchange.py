"""The eight patterns in which a group exchanges tensors. Each is linear, and another's gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...kernels.dtypes import DType, working_dtype
from ...kernels.layout import Ints, Layout
from ..autodiff.tape import External, Refusal, is_recording, no_grad
from ..device.base import Device, Storage
from ..dispatch import Call, Gradients, apply, is_recorded, observers, outside
from ..ops.copies import astype
from ..ops.creation import Fill, zeros
from ..ops.views import reshape
from ..tensor import Tensor, wrap
from .agreement import Header, Ranks
from .groups import check_same_call, get_rank, the_world


@dataclass(frozen=True)
class Pattern:
    """`splits` takes, and `stacks` gives, a leading axis with one entry for each rank."""

    gradient: str
    sums: bool = False
    splits: bool = False
    stacks: bool = False
    to_first: bool = False  # whether only the group's first rank gets a result


PATTERNS = {
    "all_reduce": Pattern("all_reduce", sums=True),
    "reduce": Pattern("broadcast", sums=True, to_first=True),
    "broadcast": Pattern("reduce"),
    "all_gather": Pattern("reduce_scatter", stacks=True),
    "reduce_scatter": Pattern("all_gather", sums=True, splits=True),
    "gather": Pattern("scatter", stacks=True, to_first=True),
    "scatter": Pattern("gather", splits=True),
    "all_to_all": Pattern("all_to_all", splits=True, stacks=True),
}


def row_major(x: Tensor, dtype: DType) -> Tensor:
    """A new row-major copy, which is what a backend may read and overwrite."""
    with no_grad():
        return apply(Fill(x.shape, dtype), x)


def empty(shape: Ints, dtype: DType, device: Device) -> Tensor:
    layout = Layout.dense(shape, dtype)
    return wrap(device.allocate(layout.nbytes), 0, layout)


def describe(x: Tensor | None) -> Header:
    """What another rank must know of a tensor before its bytes come."""
    if x is None:
        return {"shape": None, "tracked": False}
    return {"shape": list(x.shape), "dtype": x.dtype.name, "tracked": is_recorded(x)}


def with_route(call: str, device: Device) -> str:
    """Ranks must also agree on the backend, which follows from where their tensors are."""
    return f"{call} over NCCL" if the_world(call).transport.uses_nccl(device) else call


def start(op: str, name: str, ranks: Ranks, dtype: DType, *data: Storage) -> Callable[[], None]:
    """Starts an exchange on which the ranks have agreed, and returns what waits for its end."""
    world = the_world(op)
    with world.p2p.naming_the_lost(op, ranks):
        finish = world.transport.start(name, ranks, dtype, *data)

    def wait() -> None:
        with world.p2p.naming_the_lost(op, ranks):
            finish()

    return wait


class Exchange(External):
    """One collective. It has no plan, since no kernel takes part."""

    op: str  # the public function, for errors
    call: str  # in words, all on which the ranks must agree
    pattern: str
    ranks: Ranks
    device: Device

    def __call__(self, x: Tensor | None) -> Any:
        """A rank with no tensor gives zeros. If none has one, the result is None."""
        if len(self.ranks) == 1:
            return None if x is None else reshape(x, self._result_shape(x.shape))
        y, headers = self.run(x, is_recorded(x))
        self.record(self, [] if x is None else [x], [] if y is None else [y], headers)
        return y

    def run(self, x: Tensor | None, tracked: bool) -> tuple[Any, list[Header]]:
        """The result, not yet recorded, and what each rank has said of itself."""
        pattern = PATTERNS[self.pattern]
        header = describe(x) | {"call": with_route(self.call, self.device), "tracked": tracked}
        header["recording"] = is_recording()
        source = None if x is None else row_major(x, self._carried(x.dtype))
        headers = check_same_call(self.op, self.ranks, header)
        given = next((header for header in headers if header["shape"] is not None), None)
        if given is None:
            return None, headers
        shape, dtype = tuple(given["shape"]), np.dtype(given["dtype"])
        carried = self._carried(dtype)
        if source is None:
            source = zeros(shape, carried, self.device)
        data = [source]
        if pattern.splits or pattern.stacks:
            data.append(empty(self._result_shape(shape), carried, self.device))
        if source.size:
            outside(lambda *xs: start(self.op, self.pattern, self.ranks, carried, *xs)(), *data)
        y = None if pattern.to_first and get_rank() != self.ranks[0] else astype(data[-1], dtype)
        return y, headers

    def _carried(self, dtype: DType) -> DType:
        return working_dtype(dtype) if PATTERNS[self.pattern].sums else dtype

    def _result_shape(self, shape: Ints) -> Ints:
        pattern = PATTERNS[self.pattern]
        return (len(self.ranks),) * pattern.stacks + shape[pattern.splits :]

    def record(
        self, op: External, inputs: list[Tensor], outputs: list[Tensor], headers: list[Header]
    ) -> None:
        """If any rank's input is tracked, all must take part in backward, with a loss or not."""
        if not any(header["tracked"] for header in headers):
            return
        idle = [rank for rank, x in zip(self.ranks, headers, strict=True) if not x["recording"]]
        for tape in observers.tapes:
            if idle:
                why = f"its gradient needs every rank, but rank {idle[0]} was not recording"
                tape.record(Refusal(f"{self.op}: {why}"), inputs, outputs)
            else:
                tape.record_external(op, inputs, outputs)

    def backward(self, call: Call, dy: Tensor | None = None) -> Gradients:
        pattern, words = PATTERNS[self.pattern].gradient, f"the gradient of {self.call}"
        return (Exchange(self.op, words, pattern, self.ranks, self.device)(dy),)
