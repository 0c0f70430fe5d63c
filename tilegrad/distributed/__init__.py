"""Training across processes and machines."""

from ..engine.distributed.buckets import make_allreduce_cb
from ..engine.distributed.collectives import bcast_list_
from ..engine.distributed.groups import (
    WORLD,
    Group,
    get_backend,
    get_master_ip,
    get_master_port,
    get_rank,
    get_world_size,
    group_barrier,
    init_process_group,
    is_distributed,
    new_group,
    synchronized,
)
from ..engine.distributed.launcher import launcher
from ..engine.distributed.server import Server, get_free_ports
from . import functional

__all__ = [
    "WORLD",
    "Group",
    "Server",
    "bcast_list_",
    "functional",
    "get_backend",
    "get_free_ports",
    "get_master_ip",
    "get_master_port",
    "get_rank",
    "get_world_size",
    "group_barrier",
    "init_process_group",
    "is_distributed",
    "launcher",
    "make_allreduce_cb",
    "new_group",
    "synchronized",
]
