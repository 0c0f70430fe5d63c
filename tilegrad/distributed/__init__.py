"""Training across processes and machines."""

from ..engine.distributed.buckets import make_allreduce_cb as make_allreduce_cb
from ..engine.distributed.collectives import bcast_list_ as bcast_list_
from ..engine.distributed.groups import WORLD as WORLD
from ..engine.distributed.groups import Group as Group
from ..engine.distributed.groups import get_backend as get_backend
from ..engine.distributed.groups import get_master_ip as get_master_ip
from ..engine.distributed.groups import get_master_port as get_master_port
from ..engine.distributed.groups import get_rank as get_rank
from ..engine.distributed.groups import get_world_size as get_world_size
from ..engine.distributed.groups import group_barrier as group_barrier
from ..engine.distributed.groups import init_process_group as init_process_group
from ..engine.distributed.groups import is_distributed as is_distributed
from ..engine.distributed.groups import new_group as new_group
from ..engine.distributed.groups import synchronized as synchronized
from ..engine.distributed.launcher import launcher as launcher
from ..engine.distributed.server import Server as Server
from ..engine.distributed.server import get_free_ports as get_free_ports
from ..engine.exports import publish as _publish
from . import functional

_publish(globals(), functional)
