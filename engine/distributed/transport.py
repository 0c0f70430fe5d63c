"""Moves the bytes of storages between ranks, through gloo or NCCL.

Backends are made directly, not as torch's process groups: only its members then take part in making
one, and a program's own use of torch.distributed is left alone.
"""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as c10d

from ...kernels.dtypes import DType
from ..device.base import Device, Storage
from .agreement import Ranks


def _gloo(store: Any, rank: int, size: int, timeout: timedelta, address: str) -> Any:
    gloo = c10d.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timeout
    # Left to itself, gloo listens on whatever the machine's name resolves to.
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        options._devices = [gloo.create_device(interface=named.split(",")[0])]
    else:
        options._devices = [gloo.create_device(hostname=address)]
    return gloo(store, rank, size, options)


def _nccl(store: Any, rank: int, size: int, timeout: timedelta, address: str) -> Any:
    if ipaddress.ip_address(address).is_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return c10d.ProcessGroupNCCL(store, rank, size, timeout)


def _begin(backend: Any, pattern: str, dtype: DType, source: Any, target: Any) -> Any:
    """Starts a collective on tensors of bytes. The root is the group's first rank."""
    size, is_first = backend.size(), backend.rank() == 0

    def numbers(data: Any) -> Any:
        return data.view(getattr(torch, dtype.name))

    def shares(data: Any) -> list[Any]:
        step = len(data) // size
        return [data[i * step : (i + 1) * step] for i in range(size)]

    match pattern:
        case "all_reduce":
            return backend.allreduce([numbers(target)])
        case "reduce":
            return backend.reduce([numbers(target)])
        case "broadcast":
            return backend.broadcast([target])
        case "all_gather":
            return backend.allgather([shares(target)], [source])
        case "reduce_scatter":
            return backend.reduce_scatter([numbers(target)], [list(map(numbers, shares(source)))])
        case "gather":
            return backend.gather([shares(target)] if is_first else [], [source])
        case "scatter":
            return backend.scatter([target], [shares(source)] if is_first else [])
    return backend.alltoall_base(target, source, [], [])


def _host_bytes(nbytes: int) -> Any:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def _on_host(storage: Storage) -> Any:
    copy = _host_bytes(storage.nbytes)
    storage.device.read(storage, 0, copy.numpy())
    return copy


class Transport:
    """NCCL carries what is on `gpu`, if there is one. gloo carries the rest, through the host."""

    def __init__(self, store: Any, rank: int, address: str, timeout: float, gpu: Any) -> None:
        self.rank, self.timeout, self.gpu = rank, timeout, gpu
        self._store, self._address = store, address
        self._backends: dict[str, Any] = {}
        self._streams: dict[int, Any] = {}  # for the sends to each rank
        # Memory must not be reused while a backend has it, even if its tensor is dropped.
        self._lent: dict[object, Sequence[Storage]] = {}

    def uses_nccl(self, device: Device) -> bool:
        return device is self.gpu

    def backend(self, purpose: str, ranks: Ranks, nccl: bool) -> Any:
        """Connects these ranks on first use, which waits for them all."""
        name = f"{purpose} {ranks} {nccl}"
        if name not in self._backends:
            # A client of the store waits for one key at a time, and threads may each want one.
            store = c10d.PrefixStore(name, self._store.clone())
            timeout = timedelta(seconds=self.timeout)
            self._backends[name] = (_nccl if nccl else _gloo)(
                store, ranks.index(self.rank), len(ranks), timeout, self._address
            )
        return self._backends[name]

    def start(
        self, pattern: str, ranks: Ranks, dtype: DType, *storages: Storage
    ) -> Callable[[], None]:
        """Starts a collective from the first storage into the last, and returns what ends it.

        NCCL's stream waits for the current one at the start, and the current one for it at the
        end. Kernels launched in between overlap with the exchange, and the host waits for neither.
        """
        device = storages[0].device
        nccl = self.uses_nccl(device)
        staged = not nccl and device != "cpu"
        data = [_on_host(x) if staged else x.memory for x in storages]
        work = _begin(self.backend("collectives", ranks, nccl), pattern, dtype, data[0], data[-1])
        self._lent[work] = storages

        def finish() -> None:
            work.wait()
            del self._lent[work]
            if staged:
                device.write(storages[-1], data[-1].numpy())

        return finish

    def _on_gpu(self, nbytes: int) -> Any:
        place = torch.device("cuda", self.gpu.index)
        return self.gpu.api.empty(nbytes, dtype=torch.uint8, device=place)

    def prepare_send(self, peer: int, storage: Storage) -> Callable[[], None]:
        """Copies the bytes now, and returns what sends them, for another thread to call.

        Each direction has a backend of its own. On a shared one, two ranks that both send before
        they receive would block NCCL's stream.
        """
        pair = self.rank, peer
        if not self.uses_nccl(storage.device):
            data = _on_host(storage)
            return lambda: self.backend("messages", pair, False).send([data], 1, 0).wait()
        cuda, index = self.gpu.api.cuda, self.gpu.index
        if peer not in self._streams:
            self._streams[peer] = cuda.Stream(index)
        stream, data, copied = self._streams[peer], self._on_gpu(storage.nbytes), cuda.Event()
        data.copy_(storage.memory)
        copied.record(cuda.current_stream(index))

        def send() -> None:
            cuda.set_device(index)  # or leaving the stream would open a context on GPU 0
            with cuda.stream(stream):
                stream.wait_event(copied)
                self.backend("messages", pair, True).send([data], 1, 0).wait()
            stream.synchronize()  # only now may the allocator have the copy back

        return send

    def receive(self, peer: int, nbytes: int, nccl: bool) -> Callable[[Storage], None]:
        """Takes the next bytes that `peer` sends, and returns what copies them into a storage."""
        data = self._on_gpu(nbytes) if nccl else _host_bytes(nbytes)
        self.backend("messages", (peer, self.rank), nccl).recv([data], 0, 0).wait()
        if nccl:
            return lambda storage: storage.memory.copy_(data)
        return lambda storage: storage.device.write(storage, data.numpy())

    def close(self) -> None:
        """Ends the backends' threads, which would abort the process if they outlived Python."""
        while self._backends:
            self._backends.popitem()[1].shutdown()
