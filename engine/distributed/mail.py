"""Notes between ranks: small dicts, which go ahead of every exchange of tensors.

gloo and NCCL check neither shapes nor dtypes, and cannot say who is missing. So ranks first tell
each other what they are about to do. Notes go from host to host, and never wait for a GPU.
"""

from __future__ import annotations

import json
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch

from ..device.base import Storage
from .server import RankLost
from .transport import Ranks, Transport

Note = dict[str, Any]

_NOTE_BYTES = 4096  # the receiver must know the size beforehand
_MOST_UNREAD = 256  # a rank that is this far ahead of its receiver waits
_FAREWELL = "farewell"
_FAREWELL_SECONDS = 3.0  # closing a connection may drop what its other end has yet to read


class _Outbox:
    """A thread that sees one rank's mail off in order, since a send lasts until it is received."""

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


class Mail:
    """Notes on one topic arrive in order. Posting does not wait for the receiver."""

    def __init__(self, transport: Transport, size: int) -> None:
        self._transport, self._timeout = transport, transport.timeout
        self._backend = transport.backend("notes", tuple(range(size)), nccl=False)
        self._outboxes = {peer: _Outbox() for peer in range(size) if peer != transport.rank}
        self._arrived: dict[tuple[int, str], deque[Note]] = {}

    def post(self, op: str, peer: int, topic: str, note: Note, data: Storage | None = None) -> None:
        """Sends a note, and with it the bytes that `data` holds now."""
        if not self._outboxes[peer].wait(_MOST_UNREAD, self._timeout):
            raise self._late(op, peer)
        note, send_data = note | {"topic": topic}, None
        if data is not None and data.nbytes:
            note |= {"nbytes": data.nbytes, "nccl": self._transport.uses_nccl(data.device)}
            send_data = self._transport.prepare_send(peer, data)
        text = json.dumps(note).encode().ljust(_NOTE_BYTES)
        assert len(text) == _NOTE_BYTES, f"{op}: a note is too long"
        with self._blaming(op, peer):
            work = self._backend.send(
                [torch.frombuffer(bytearray(text), dtype=torch.uint8)], peer, 0
            )

        def see_off() -> None:
            try:
                work.wait(timedelta(days=365))  # only a rank that is held up has cause to give up
            except RuntimeError:
                return  # that rank has gone, as the next note to or from it will show
            if send_data:
                send_data()

        self._outboxes[peer].put(see_off)

    def collect(self, op: str, peer: int, topic: str, timeout: float | None = None) -> Note:
        """The next note on a topic. If bytes came with it, `note["fill"](storage)` copies them."""
        while (peer, topic) not in self._arrived:
            if farewell := self._arrived.get((peer, _FAREWELL)):
                raise RankLost(f"{op}: rank {peer} {farewell[0]['reason']}")
            with self._blaming(op, peer):
                note = self._next(peer, timeout or self._timeout)
            self._arrived.setdefault((peer, note.pop("topic")), deque()).append(note)
        notes = self._arrived[peer, topic]
        if len(notes) == 1:
            del self._arrived[peer, topic]
        return notes.popleft()

    def _next(self, peer: int, timeout: float) -> Note:
        text = bytearray(_NOTE_BYTES)
        work = self._backend.recv([torch.frombuffer(text, dtype=torch.uint8)], peer, 0)
        work.wait(timedelta(seconds=timeout))
        note: Note = json.loads(text)
        if "nbytes" in note:
            note["fill"] = self._transport.receive(peer, note["nbytes"], note["nccl"])
        return note

    def exchange(self, op: str, ranks: Ranks, note: Note) -> list[Note]:
        """The notes of all these ranks, once each has given its own."""
        peers = [rank for rank in ranks if rank in self._outboxes]
        topic = str(hash(tuple(sorted(ranks))))  # those who disagree on the order must still meet
        for peer in peers:
            self.post(op, peer, topic, note)
        return [self.collect(op, rank, topic) if rank in peers else note for rank in ranks]

    def _late(self, op: str, peer: int) -> RankLost:
        return RankLost(
            f"{op}: rank {peer} has not taken part within the timeout of {self._timeout:g} seconds"
        )

    @contextmanager
    def _blaming(self, op: str, peer: int) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            if time.monotonic() - started >= 0.99 * self._timeout:
                raise self._late(op, peer) from None
            raise RankLost(f"{op}: rank {peer} has ended, or its connection is lost") from error

    @contextmanager
    def naming_the_lost(self, op: str, ranks: Iterable[int]) -> Iterator[None]:
        """Around a collective, whose own error gives at most an address."""
        try:
            yield
        except RuntimeError:
            time.sleep(0.2)  # for the notes' connection to break as well
            for peer in self._outboxes.keys() & set(ranks):
                self.post(op, peer, "probe", {})
            raise

    def close(self, failure: str | None) -> None:
        """Delivers what is unread, unless this rank has failed, and says why it is leaving."""
        for peer, outbox in self._outboxes.items():
            if not failure and not outbox.wait(0, self._timeout):
                raise self._late("remote_send", peer)
        reason = "has finished without taking part"
        if failure:
            reason = f"has failed:\n{failure.encode('ascii', 'replace').decode()[-600:]}"
        for peer in self._outboxes:
            with suppress(RankLost):
                self.post("exit", peer, _FAREWELL, {"reason": reason})
        for peer in self._outboxes:
            with suppress(RankLost):
                self.collect("exit", peer, _FAREWELL, _FAREWELL_SECONDS)
        for outbox in self._outboxes.values():
            outbox.wait(0, _FAREWELL_SECONDS)
        del self._backend
