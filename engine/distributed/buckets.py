"""Data parallelism: the callback that sums gradients over the ranks while backward goes on."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...kernels.buckets import plan_pack, plan_unpack
from ...kernels.dtypes import float32
from ...kernels.layout import Layout
from ..autodiff.manager import Callback
from ..autodiff.tape import Deliver
from ..device.base import Device, Storage
from ..dispatch import Op, apply, is_recorded, outside
from ..mutation import is_state
from ..ops.copies import astype
from ..tensor import Tensor, layout_of
from .agreement import Ranks
from .exchange import Exchange, start, with_route
from .groups import WORLD, Group, check_backend, check_same_call, get_backend, members, the_world

# A small first bucket starts the exchange early. Later ones double, since each costs a round trip.
_FIRST_BYTES, _MOST_BYTES = 1 << 19, 1 << 25

_OP = "make_allreduce_cb"
_ADVICE = ". Every rank must attach the same tensors, and its loss must reach the same ones"


class Pack(Op):
    layouts: tuple[Layout, ...]

    planner = plan_pack


class Unpack(Op):
    layouts: tuple[Layout, ...]

    planner = plan_unpack


@dataclass
class _Bucket:
    """Gradients on one device that travel together."""

    places: list[int] = field(default_factory=list)  # among the callback's tensors
    layouts: list[Layout] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    deliveries: list[Deliver] = field(default_factory=list)
    nbytes: int = 0

    def describe(self, method: str) -> str:
        """Two tensors of one shape must not be taken for each other, so their places count too."""
        facts = [(x.shape, x.strides, x.dtype.name) for x in self.layouts]
        checksum = zlib.crc32(repr((self.places, facts)).encode())
        return (
            f"the all-reduce of {len(facts)} gradients of {self.nbytes // 4} values to a {method}, "
            f"from attached tensor {self.places[0]} to {self.places[-1]} (checksum {checksum:08x})"
        )

    def send(self, ranks: Ranks, method: str) -> Callable[[], None]:
        """Starts the exchange, and returns what waits for it and delivers the sums."""
        layouts, deliveries = tuple(self.layouts), self.deliveries
        packed = apply(Pack(layouts), 1 / len(ranks) if method == "mean" else 1.0, *self.grads)
        call = with_route(self.describe(method), packed.device)
        agreement = the_world(_OP).agreement(ranks)
        under_way: list[tuple[int, Callable[[], None]]] = []

        def begin(storage: Storage) -> None:
            number = agreement.check_unless_usual(_OP, ranks, call, _ADVICE)
            with agreement.explaining(_OP, number):
                under_way.append((number, start(_OP, "all_reduce", ranks, float32, storage)))

        def end(_: Storage) -> None:
            number, wait = under_way.pop()
            with agreement.explaining(_OP, number):
                wait()

        def finish() -> None:
            outside(end, packed)
            sums = apply(Unpack(layouts), packed)
            for deliver, total, layout in zip(deliveries, sums, layouts, strict=True):
                deliver(astype(total, layout.dtype))

        outside(begin, packed)
        return finish


class _Pass:
    """The callback's work in one backward."""

    def __init__(self, callback: _AllReduce, tensors: Sequence[Tensor]) -> None:
        self._callback, self._ranks = callback, members(_OP, callback.group)
        self._places = {id(x): place for place, x in enumerate(tensors)}
        self._filling: dict[Device, _Bucket] = {}
        self._finishes: list[Callable[[], None]] = []
        self._silent = len(self._ranks) > 1

    def add(self, tensor: Tensor, grad: Tensor, deliver: Deliver) -> None:
        self._silent = False
        if len(self._ranks) == 1 or not grad.size:
            return deliver(grad)
        if is_recorded(grad):  # for a higher order, which a bucket does not have
            return deliver(self._callback(tensor, grad))
        bucket = self._filling.setdefault(grad.device, _Bucket())
        bucket.places.append(self._places.get(id(tensor), -1))
        # The strides of a gradient may differ between ranks. Those of its weight do not.
        order = layout_of(tensor).order if is_state(tensor) else None
        bucket.layouts.append(Layout.dense(grad.shape, grad.dtype, order))
        bucket.grads.append(grad)
        bucket.deliveries.append(deliver)
        bucket.nbytes += grad.size * float32.itemsize
        if bucket.nbytes >= min(_FIRST_BYTES << len(self._finishes), _MOST_BYTES):
            self._send(grad.device)

    def _send(self, device: Device) -> None:
        self._finishes.append(self._filling.pop(device).send(self._ranks, self._callback.method))

    def finish(self) -> bool:
        if self._silent:  # or the others would take this rank's next backward for the present one
            self._silent, header = False, {"call": "a backward with no gradients"}
            check_same_call(_OP, self._ranks, header, _ADVICE)
        for device in list(self._filling):
            self._send(device)
        finishes, self._finishes = self._finishes, []
        for finish in finishes:
            finish()
        return bool(finishes)


@dataclass(frozen=True, eq=False)
class _AllReduce:
    method: str  # "sum" or "mean"
    group: Group | None

    def __call__(self, tensor: Tensor, grad: Tensor) -> Tensor:
        """One gradient at once, for a caller other than a manager."""
        ranks = members(_OP, self.group)
        call = f"the all-reduce of a gradient({grad.dtype} {grad.shape}) to a {self.method}"
        share = grad / len(ranks) if self.method == "mean" else grad
        return Exchange(_OP, call, "all_reduce", ranks, grad.device)(share)

    def _begin_backward(self, tensors: Sequence[Tensor]) -> _Pass:
        return _Pass(self, tensors)


def make_allreduce_cb(
    reduce_method: str, group: Group | None = WORLD, backend: str | None = None
) -> Callback:
    """A callback for `attach` that replaces each gradient with its "sum" or "mean" over the ranks.

        gm = GradManager().attach(model.parameters(), callbacks=make_allreduce_cb("mean"))

    Gradients travel in buckets while backward goes on. `.grad` and any later callbacks get them
    by the time it returns. `backend`, if it names one, must be the run's.
    """
    if not isinstance(reduce_method, str) or reduce_method.lower() not in ("sum", "mean"):
        raise ValueError(f'{_OP}: reduce_method must be "sum" or "mean", not {reduce_method!r}')
    check_backend(_OP, "auto" if backend is None else backend)
    if len(members(_OP, group)) > 1 and backend not in (None, "auto", get_backend()):
        raise ValueError(f"{_OP}: the run's backend is {get_backend()}, not {backend}")
    return _AllReduce(reduce_method.lower(), group)
