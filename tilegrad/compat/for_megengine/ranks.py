"""MegEngine's `distributed` package: tilegrad's own, with the names that its programs also use."""

from ... import distributed, get_device_count
from ..mirror import Names


class Server(distributed.Server):
    """tilegrad's, with MegEngine's name for the port."""

    @property
    def py_server_port(self) -> int:
        return self.port


_NAMES = Names(
    "tilegrad.distributed",
    {
        "AllreduceCallback": distributed.make_allreduce_cb,
        "Server": Server,
        "get_device_count_by_fork": get_device_count,
        "launcher": distributed.launcher,  # which the module of that name must not hide
    },
)

MODULES = {
    f"megengine.distributed{part}": _NAMES
    for part in ("", ".group", ".helper", ".launcher", ".server", ".util")
} | {"megengine.distributed.functional": Names("tilegrad.functional.distributed")}
