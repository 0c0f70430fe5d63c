"""This process's place in a run: how it joins, and how it leaves."""

from __future__ import annotations

import os
import sys
import time
import traceback
from multiprocessing.util import Finalize
from typing import Any

from torch.distributed import PrefixStore

from .agreement import Agreement
from .point_to_point import PointToPoint
from .server import RankLost, Server, connect, in_background, own_address
from .transport import Ranks, Transport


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
        # torchrun keeps its store when it starts the ranks again.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = PrefixStore(f"tilegrad {attempt}", connect(master_ip, self.port, timeout))
        self.transport = Transport(store, rank, own_address(master_ip), timeout, gpu)
        self._joining = in_background(lambda: self._join(store, timeout))
        if port:  # the others cannot come before they have been told a port that was picked here
            try:
                self._joining.result()
            except BaseException:
                if server:
                    server.close()
                raise
        # Unlike atexit, this also runs at the end of a `multiprocessing.Process`.
        self._at_exit = Finalize(None, self._leave, exitpriority=0)

    def _join(self, store: Any, timeout: float) -> PointToPoint:
        place = f"port {self.port} of {self.master_ip}"
        if store.add(f"rank {self.rank}", 1) > 1:
            raise OSError(
                f"init_process_group: {place} is in use by a run that has its rank {self.rank}"
            )
        if (size := int(store.compare_set("size", "", str(self.size)))) != self.size:
            raise ValueError(
                f"init_process_group: world_size is {self.size} on rank {self.rank}, "
                f"but {size} on a rank that came earlier"
            )
        missing, deadline = list(range(self.size)), time.monotonic() + timeout
        while missing := [rank for rank in missing if not store.check([f"rank {rank}"])]:
            if time.monotonic() > deadline:
                raise RankLost(
                    f"init_process_group: rank {', '.join(map(str, missing))} has not come to "
                    f"{place} within the timeout of {timeout:g} seconds"
                )
            time.sleep(0.02)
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
