"""The rendezvous of a run: a key-value store, through which the ranks find each other."""

from __future__ import annotations

import ipaddress
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, Self

from ..ops.arguments import as_integer

# A store answers at once. Whatever listens and stays silent for this long is something else.
ANSWER_SECONDS = 8

_serving: set[Server] = set()  # a server lasts until it is closed, whether or not it is held


class RankLost(RuntimeError):
    """Another rank has not done its part. The cause is there, not here."""


def whole_number(op: str, what: str, value: Any, least: int, most: int | None = None) -> int:
    number = as_integer(op, what, value)
    if number < least or (most is not None and number > most):
        allowed = f"{least} or more" if most is None else f"from {least} to {most}"
        raise ValueError(f"{op}: {what} must be {allowed}, got {number}")
    return number


def in_background(work: Callable[[], Any]) -> Future[Any]:
    """For calls into torch that block, during which Python sees neither Ctrl-C nor the time."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """The address that a name stands for, in IPv4 if it has one."""
    try:
        family, address = min((x[0], str(x[4][0])) for x in socket.getaddrinfo(host, None))
    except (OSError, TypeError, UnicodeError) as error:
        raise ValueError(f"master_ip: cannot resolve {host!r}: {error}") from None
    if ipaddress.ip_address(address).is_unspecified:
        raise ValueError(f"master_ip must be the address at which ranks reach rank 0, not {host}")
    return family, address


def own_address(master_ip: str) -> str:
    """This machine's address on the way to the master. It is loopback if the master's is."""
    family, address = resolve(master_ip)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # only picks a route: nothing is sent
        return str(probe.getsockname()[0])


def get_free_ports(num: int) -> list[int]:
    """`num` different ports on which nothing listens now."""
    with ExitStack() as held:
        count = whole_number("get_free_ports", "num", num, 0)
        sockets = [held.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


class Server:
    """Hosts the meeting point of one run at `self.port`, until `close()` or the end of `with`.

    Port 0 picks a free one. It listens on `master_ip` alone, and so by default on loopback.
    """

    def __init__(self, port: int = 0, *, master_ip: str = "localhost") -> None:
        from torch.distributed import TCPStore

        port = whole_number("Server", "port", port, 0, 65535)
        family, address = resolve(master_ip)
        with socket.socket(family) as listener:  # left to itself, the store listens everywhere
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                listener.bind((address, port))
                listener.listen(socket.SOMAXCONN)
            except OSError as error:
                reason = f"cannot listen on port {port} of {master_ip}: {error.strerror}"
                raise OSError(error.errno, reason) from None
            self.port: int = listener.getsockname()[1]
            self._store = TCPStore(
                address,
                self.port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        _serving.add(self)

    def close(self) -> None:
        """Stops serving, and frees the port."""
        self._store = None
        _serving.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(master_ip: str, port: int, timeout: float) -> Any:
    """A client of the store, which may yet have to start."""
    from torch.distributed import TCPStore

    address, deadline = resolve(master_ip)[1], time.monotonic() + timeout
    while True:  # torch would wait too, but longer than asked, and with pages of warnings
        try:
            socket.create_connection((address, port), min(timeout, ANSWER_SECONDS)).close()
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"neither rank 0 nor a Server has listened on port {port} of {master_ip} "
                    f"within {timeout:g} seconds: {error}"
                ) from None
            time.sleep(0.05)
    patience = timedelta(seconds=min(timeout, ANSWER_SECONDS))
    try:
        client = in_background(lambda: TCPStore(address, port, timeout=patience))
        store = client.result(patience.total_seconds())
    except (TimeoutError, RuntimeError):
        raise OSError(
            f"port {port} of {master_ip} is in use by something that is not a Server"
        ) from None
    store.set_timeout(timedelta(seconds=timeout))
    return store
