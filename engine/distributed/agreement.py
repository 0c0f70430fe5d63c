"""How the ranks of a group make sure that they are in the same call.

They exchange headers, but not for a call that the history of the group predicts, as it does each
bucket of gradients after the first steps. All have the same history, so either all leave out the
header, or one is in another call and sends its own. That one then waits in vain, until the others
have stood still for a moment and say where they are.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from .server import RankLost

if TYPE_CHECKING:
    from .point_to_point import PointToPoint

Ranks = tuple[int, ...]
Header = dict[str, Any]

_STANDSTILL_SECONDS = 0.5
_ANSWER_SECONDS = 3.0
MEMORY = 1024  # calls, after which the history is dropped, and so all late headers are read


class Agreement:
    """The calls of one set of ranks, as one of them counts them."""

    def __init__(self, p2p: PointToPoint, rank: int, ranks: Ranks) -> None:
        self._p2p, self._rank, self._peers = p2p, rank, [x for x in ranks if x != rank]
        self._topic = str(hash(ranks))
        self.count = 0
        self._last: tuple[Any, int] = None, 0  # the latest predictable call, and its number
        self._history: dict[tuple[Any, int], Header] = {}  # what came so many calls after one
        self._skipped = self._announced = 0  # the numbers of the latest calls with no header
        self._mismatch: str | None = None
        self._closed = threading.Event()
        self._witness = threading.Thread(target=self._watch, daemon=True)

    def check(self, op: str, ranks: Ranks, header: Header, advice: str = "") -> list[Header]:
        """Waits for all the ranks' headers, and raises on each of them if their "call" differs."""
        self._count_call(op)
        header = header | {"order": hash(ranks), "number": self.count}
        for peer in self._peers:
            self._p2p.send(op, peer, self._topic, header)
        headers = [header if x == self._rank else self._answer(op, x, header) for x in ranks]
        for rank, other in zip(ranks, headers, strict=True):
            if other["order"] != hash(ranks):
                raise ValueError(
                    f"{op}: the ranks do not match: the group is {list(ranks)} on rank "
                    f"{self._rank}, but rank {rank} lists its members in another order"
                )
        for rank, other in zip(ranks, headers, strict=True):
            if other["call"] != headers[0]["call"]:
                raise ValueError(
                    f"{op}: the ranks do not match: rank {ranks[0]} is in {headers[0]['call']}, "
                    f"but rank {rank} is in {other['call']}{advice}"
                )
        return [{k: v for k, v in other.items() if k != "number"} for other in headers]

    def check_unless_usual(self, op: str, ranks: Ranks, call: str, advice: str) -> int:
        """For an all-reduce of gradients. Returns the call's number, for `explaining`."""
        context, header = (self._last[0], self.count - self._last[1]), {"call": call, "of": ranks}
        if self._history.get(context) == header:
            self._count_call(op)
            if not self._skipped:
                self._witness.start()
            self._skipped = self.count
        else:
            self.check(op, ranks, header, advice)
            self._history[context] = header
        self._last = call, self.count
        return self.count

    def _count_call(self, op: str) -> None:
        if self._mismatch:
            raise ValueError(f"{op}: the group cannot go on, since {self._mismatch}")
        self.count += 1
        if self.count % MEMORY == 0:
            self._history.clear()

    def _next(self, op: str, peer: int, number: int, timeout: float | None = None) -> Header:
        """A rank's next header, but for the late ones of calls before `number`."""
        while True:
            header = self._p2p.recv(op, peer, self._topic, timeout)
            if "call" in header or header["number"] >= number:
                return header

    def _answer(self, op: str, peer: int, own: Header) -> Header:
        header = self._next(op, peer, self.count)
        if header["number"] > self.count or "call" not in header:
            raise self._part_ways(op, self._rank, own, peer)
        if header["number"] < self.count:
            raise self._part_ways(op, peer, header, self._rank)
        return header

    def _part_ways(self, op: str, rank: int, header: Header, other: int) -> ValueError:
        """`other` has started a collective that cannot be called off, and `rank` never joins."""
        self._mismatch = (
            f"the ranks do not match: rank {rank} is in {header['call']}, but rank {other} has "
            "gone on with the all-reduce of gradients that came next in the earlier steps"
        )
        return ValueError(f"{op}: {self._mismatch}")

    def _watch(self) -> None:
        seen = 0
        while not self._closed.wait(_STANDSTILL_SECONDS):
            if seen == self._skipped:
                self._announce()
            seen = self._skipped

    def _announce(self) -> None:
        if (number := self._skipped) > self._announced:
            self._announced = number
            for peer in self._peers:
                self._p2p.post(peer, self._topic, {"number": number})

    @contextmanager
    def explaining(self, op: str, number: int) -> Iterator[None]:
        """Around a collective that may have had no headers: asks who has not come to it."""
        try:
            yield
        except RuntimeError:
            if number <= self._skipped:
                self._announce()
                for peer in self._peers:
                    header = self._next(op, peer, number, _ANSWER_SECONDS)
                    if "call" in header and header["number"] <= self.count:
                        raise self._part_ways(op, peer, header, self._rank) from None
            raise

    def close(self) -> None:
        self._closed.set()
        if self._skipped:
            self._witness.join()

    def check_none_waits(self) -> None:
        """Once the ranks have said goodbye. NCCL would leave one that waits to its own timeout."""
        for peer in self._peers:
            late = [x for x in self._p2p.unread(peer, self._topic) if "call" not in x]
            if late and late[-1]["number"] > self.count:
                raise RankLost(
                    f"rank {self._rank} has finished, but rank {peer} has gone on to another "
                    "all-reduce of gradients: every rank must make as many steps"
                )
