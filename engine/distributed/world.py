"""This process's place in a run: how it joins, and how it leaves."""

from __future__ import annotations

import os
import secrets
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.util import Finalize
from typing import Any

from torch.distributed import PrefixStore

from .agreement import Agreement, Ranks
from .point_to_point import PointToPoint
from .server import RankLost, Server, connect, in_background, own_address
from .transport import Transport


def _host(master_ip: str, port: int) -> Server | None:
    """A new server, or None if the port is not ours to take, since one may be there already."""
    try:
        return Server(port, master_ip=master_ip)
    except OSError:
        if not port:
            raise
        return None


class World:
    """All the ranks of a run, as one of them sees it. `gpu` is its device if NCCL is to be used."""

    def __init__(
        self, master_ip: str, port: int, size: int, rank: int, gpu: Any, timeout: float
    ) -> None:
        server = _host(master_ip, port) if rank == 0 else None
        self.master_ip, self.port = master_ip, server.port if server else port
        self.size, self.rank = size, rank
        self._agreements: dict[Ranks, Agreement] = {}
        self._place, self._timeout = f"port {self.port} of {master_ip}", timeout
        store = PrefixStore("tilegrad", connect(master_ip, self.port, timeout))
        if "TORCHELASTIC_RESTART_COUNT" in os.environ and port:
            store = PrefixStore(self._attempt(store), store)
        self.transport = Transport(store, rank, own_address(master_ip), timeout, gpu)
        self._joining = in_background(lambda: self._join(store))
        if port:  # the others cannot come before they have been told a port that was picked here
            try:
                self._joining.result()
            except BaseException:
                if server:
                    server.close()
                raise
        # Unlike atexit, this also runs at the end of a `multiprocessing.Process`.
        self._at_exit = Finalize(None, self._leave, exitpriority=0)

    def _wait_for(self, ranks: Iterable[int], has_come: Callable[[int], bool]) -> None:
        deadline = time.monotonic() + self._timeout
        while ranks := [rank for rank in ranks if not has_come(rank)]:
            if time.monotonic() > deadline:
                raise RankLost(
                    f"init_process_group: rank {', '.join(map(str, ranks))} has not come to "
                    f"{self._place} within the timeout of {self._timeout:g} seconds"
                )
            time.sleep(0.02)

    def _attempt(self, store: Any) -> str:
        """A name for this start of the ranks, since torchrun keeps its store from one to the next.

        Its count of restarts will not do: each machine counts only its own failures. So rank 0
        makes one up, and each other rank asks for it under a token that no earlier start has used.
        """
        token = secrets.token_hex(8)

        def is_told(rank: int) -> bool:
            if store.check([f"rank {rank} asks"]):
                store.set(store.get(f"rank {rank} asks").decode(), token)
            return bool(store.check([f"rank {rank} knows {token}"]))

        if self.rank == 0:
            self._wait_for(range(1, self.size), is_told)
            return token
        store.set(f"rank {self.rank} asks", token)
        self._wait_for([0], lambda _: store.check([token]))
        name: str = store.get(token).decode()
        store.set(f"rank {self.rank} knows {name}", "")
        return name

    def _join(self, store: Any) -> PointToPoint:
        if store.add(f"rank {self.rank}", 1) > 1:
            raise OSError(
                f"init_process_group: {self._place} is in use by a run that has its rank "
                f"{self.rank}"
            )
        if (size := int(store.compare_set("size", "", str(self.size)))) != self.size:
            raise ValueError(
                f"init_process_group: world_size is {self.size} on rank {self.rank}, "
                f"but {size} on a rank that came earlier"
            )
        self._wait_for(range(self.size), lambda rank: store.check([f"rank {rank}"]))
        return PointToPoint(self.transport, self.size)

    @property
    def p2p(self) -> PointToPoint:
        return self._joining.result()

    def agreement(self, ranks: Ranks) -> Agreement:
        ranks = tuple(sorted(ranks))  # those who disagree on the order must still meet
        if ranks not in self._agreements:
            self._agreements[ranks] = Agreement(self.p2p, self.rank, ranks)
        return self._agreements[ranks]

    def _leave(self) -> None:
        error = sys.exception() or getattr(sys, "last_value", None)
        failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if failed and not self._joining.done():
            return
        for agreement in self._agreements.values():
            agreement.close()
        self.p2p.close("".join(traceback.format_exception(error)) if failed else None)
        if not failed:  # or else it might wait for a collective that will never end
            self.transport.close()
            for agreement in self._agreements.values():
                agreement.check_none_waits()

    def leave(self) -> None:
        """Does now what is otherwise done when the process ends."""
        self._at_exit()
