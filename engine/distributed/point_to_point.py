"""Point-to-point headers: small dicts, which go ahead of an exchange of tensors.

gloo and NCCL check neither shapes nor dtypes, and cannot say who is missing. So ranks first tell
each other what they are about to do. Headers go from host to host, and never wait for a GPU.
"""

from __future__ import annotations

import json
import queue
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch

from ..device.base import Storage
from .agreement import MEMORY, Header
from .server import RankLost
from .transport import Transport

_HEADER_BYTES = 4096  # the receiver must know the size beforehand
_MOST_UNREAD = 256  # a rank that is this far ahead of its receiver waits
_EXIT = "exit"
_EXIT_SECONDS = 3.0  # closing a connection may drop what its other end has yet to read


class _SendQueue:
    """A thread that completes the sends to one rank in order. Each lasts until it is received."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._unread, self._changed = 0, threading.Condition()
        threading.Thread(target=self._serve, daemon=True).start()

    def put(self, job: Callable[[], None]) -> None:
        with self._changed:
            self._unread += 1
        self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except Exception:  # nobody waits here, and the receiver will only know that it failed
                traceback.print_exc()
            with self._changed:
                self._unread -= 1
                self._changed.notify_all()

    def wait(self, most_unread: int, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._unread <= most_unread, timeout)


class PointToPoint:
    """Headers on one topic arrive in order. Sending does not wait for the receiver."""

    def __init__(self, transport: Transport, size: int) -> None:
        self._transport, self._timeout = transport, transport.timeout
        self._backend = transport.backend("headers", tuple(range(size)), nccl=False)
        self._queues = {peer: _SendQueue() for peer in range(size) if peer != transport.rank}
        self._arrived: dict[tuple[int, str], deque[Header]] = {}
        # A send's bytes must last until they are read, which for these is within `MEMORY` calls.
        self._posted = defaultdict[tuple[int, str], deque[Any]](lambda: deque(maxlen=4 * MEMORY))

    def send(
        self, op: str, peer: int, topic: str, header: Header, data: Storage | None = None
    ) -> None:
        """Sends a header, and with it the bytes that `data` holds now."""
        if not self._queues[peer].wait(_MOST_UNREAD, self._timeout):
            raise self._late(op, peer)
        header, send_data = header | {"topic": topic}, None
        if data is not None and data.nbytes:
            header |= {"nbytes": data.nbytes, "nccl": self._transport.uses_nccl(data.device)}
            send_data = self._transport.prepare_send(peer, data)
        with self._blaming(op, peer):
            work = self._start_send(peer, header)

        def complete() -> None:
            try:
                work.wait(timedelta(days=365))  # only a rank that is held up has cause to give up
            except RuntimeError:
                return  # that rank has gone, as the next header to or from it will show
            if send_data:
                send_data()

        self._queues[peer].put(complete)

    def post(self, peer: int, topic: str, header: Header) -> None:
        """Sends a header that may never be read, so nothing waits for it. Any thread may call."""
        with suppress(RuntimeError):  # that rank has gone
            self._posted[peer, topic].append(self._start_send(peer, header | {"topic": topic}))

    def _start_send(self, peer: int, header: Header) -> Any:
        text = bytearray(json.dumps(header).encode().ljust(_HEADER_BYTES))
        assert len(text) == _HEADER_BYTES, "a header is too long"
        return self._backend.send([torch.frombuffer(text, dtype=torch.uint8)], peer, 0)

    def recv(self, op: str, peer: int, topic: str, timeout: float | None = None) -> Header:
        """The next header on a topic. Its `["fill"](storage)` copies any bytes that came too."""
        while (peer, topic) not in self._arrived:
            if exited := self._arrived.get((peer, _EXIT)):
                raise RankLost(f"{op}: rank {peer} {exited[0]['reason']}")
            with self._blaming(op, peer, timeout):
                header = self._next(peer, timeout or self._timeout)
            self._arrived.setdefault((peer, header.pop("topic")), deque()).append(header)
        headers = self._arrived[peer, topic]
        if len(headers) == 1:
            del self._arrived[peer, topic]
        return headers.popleft()

    def _next(self, peer: int, timeout: float) -> Header:
        text = bytearray(_HEADER_BYTES)
        work = self._backend.recv([torch.frombuffer(text, dtype=torch.uint8)], peer, 0)
        work.wait(timedelta(seconds=timeout))
        header: Header = json.loads(text)
        if "nbytes" in header:
            header["fill"] = self._transport.receive(peer, header["nbytes"], header["nccl"])
        return header

    def unread(self, peer: int, topic: str) -> list[Header]:
        """What has come on a topic while headers on others were awaited."""
        return list(self._arrived.get((peer, topic), ()))

    def _late(self, op: str, peer: int) -> RankLost:
        return RankLost(
            f"{op}: rank {peer} has not taken part within the timeout of {self._timeout:g} seconds"
        )

    @contextmanager
    def _blaming(self, op: str, peer: int, timeout: float | None = None) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            if time.monotonic() - started >= 0.99 * (timeout or self._timeout):
                raise self._late(op, peer) from None
            raise RankLost(f"{op}: rank {peer} has ended, or its connection is lost") from error

    @contextmanager
    def naming_the_lost(self, op: str, ranks: Iterable[int]) -> Iterator[None]:
        """Around a collective, whose own error gives at most an address."""
        try:
            yield
        except RuntimeError:
            time.sleep(0.2)  # for the headers' connection to break as well
            for peer in self._queues.keys() & set(ranks):
                self.send(op, peer, "probe", {})
            raise

    def close(self, failure: str | None) -> None:
        """Delivers what is unread, unless this rank has failed, and says why it is leaving."""
        for peer, pending in self._queues.items():
            if not failure and not pending.wait(0, self._timeout):
                raise self._late("remote_send", peer)
        reason = "has finished without taking part"
        if failure:
            reason = f"has failed:\n{failure.encode('ascii', 'replace').decode()[-600:]}"
        for peer in self._queues:
            with suppress(RankLost):
                self.send("exit", peer, _EXIT, {"reason": reason})
        for peer in self._queues:
            with suppress(RankLost):
                self.recv("exit", peer, _EXIT, _EXIT_SECONDS)
        for pending in self._queues.values():
            pending.wait(0, _EXIT_SECONDS)
        self._posted.clear()
        del self._backend
