"""Joining a run, and groups of its ranks."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from ..device import get_default_device, get_device, get_device_count, set_default_device
from ..dispatch import outside
from .agreement import Header, Ranks
from .server import whole_number

if TYPE_CHECKING:
    from .world import World

_P = ParamSpec("_P")
_T = TypeVar("_T")

# Long enough for one rank to compile, test or save while the others wait.
DEFAULT_TIMEOUT = 300.0

_world: World | None = None


def the_world(op: str) -> World:
    if _world is None:
        raise RuntimeError(f"{op}: this process is in no run: use launcher or init_process_group")
    return _world


def check_backend(op: str, backend: Any) -> None:
    if backend not in ("nccl", "gloo", "auto"):
        raise ValueError(f'{op}: the backend must be "nccl", "gloo" or "auto", not {backend!r}')


def gpus_to_use(op: str, device_type: str, backend: str, timeout: float) -> int:
    """Checks the settings that all ranks share. Returns how many GPUs they have here, if any."""
    check_backend(op, backend)
    if device_type not in ("xpu", "gpu", "cuda", "cpu"):
        raise ValueError(f'{op}: device_type must be "gpu", "cpu" or "xpu", not {device_type!r}')
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ValueError(f"{op}: timeout must be a positive number of seconds, got {timeout!r}")
    on_cpu = device_type == "cpu" or (device_type == "xpu" and get_default_device() == "cpu")
    gpus = 0 if on_cpu else get_device_count("gpu")
    if not gpus and device_type in ("gpu", "cuda"):
        raise ValueError(f"{op}: device_type is {device_type!r}, but this machine has no GPU")
    if backend == "nccl" and not (gpus and get_device("gpu0").is_real_gpu):
        raise ValueError(f'{op}: the backend "nccl" needs real GPUs: use "gloo" or "auto"')
    return gpus


def _setting(what: str, given: Any, variable: str, least: int, most: int | None = None) -> int:
    """An argument, or else what torchrun has put in the environment."""
    if given is None:
        if variable not in os.environ:
            raise ValueError(
                f"init_process_group: needs {what}, or {variable} in the environment as torchrun "
                "sets it"
            )
        text = os.environ[variable]
        what, given = variable, int(text) if text.isdecimal() else text
    return whole_number("init_process_group", what, given, least, most)


def init_process_group(
    master_ip: str | None = None,
    port: int | None = None,
    world_size: int | None = None,
    rank: int | None = None,
    device: int | None = None,
    backend: str = "auto",
    device_type: str = "xpu",
    *,
    timeout: float = DEFAULT_TIMEOUT,
) -> None:
    """Makes this process one rank of a run, and waits for the others.

    They meet at `port` of `master_ip`, where rank 0 listens unless a `Server` does. With port 0,
    rank 0 picks one and returns at once, so that it can pass `get_master_port()` on. What is left
    out is read from torchrun's environment variables. GPU number `device` becomes the default
    device, or the CPU if there is none. A rank raises once it has waited `timeout` seconds.
    """
    global _world
    op = "init_process_group"
    if _world is not None:
        raise RuntimeError(f"{op}: this process is already rank {_world.rank} of a run")
    gpus = gpus_to_use(op, device_type, backend, timeout)
    size = _setting("world_size", world_size, "WORLD_SIZE", 1)
    rank = _setting("rank", rank, "RANK", 0, size - 1)
    port = _setting("port", port, "MASTER_PORT", 1 if rank else 0, 65535)
    master_ip = master_ip or os.environ.get("MASTER_ADDR", "localhost")
    if device is None and "LOCAL_RANK" not in os.environ:
        device = rank % max(gpus, 1)
    index = _setting("device", device, "LOCAL_RANK", 0)
    place: Any = get_device(f"gpu{index}" if gpus else "cpu")
    if gpus:
        place.api.cuda.set_device(place.index)  # NCCL works on the current one

    from .world import World

    gpu = place if place.is_real_gpu and backend != "gloo" else None
    _world = World(master_ip, port, size, rank, gpu, timeout)
    set_default_device(place)


def is_distributed() -> bool:
    """Whether this process has joined a run."""
    return _world is not None


def get_rank() -> int:
    """This process's number in its run, or 0 outside one."""
    return _world.rank if _world else 0


def get_world_size() -> int:
    """How many ranks the run has, or 1 outside one."""
    return _world.size if _world else 1


def get_backend() -> str:
    """What carries the tensors of this rank's device: "nccl" or "gloo"."""
    return "nccl" if the_world("get_backend").transport.gpu else "gloo"


def get_master_ip() -> str:
    """The address at which the ranks have met."""
    return the_world("get_master_ip").master_ip


def get_master_port() -> int:
    """The port at which the ranks have met."""
    return the_world("get_master_port").port


class Group:
    """Some of a run's ranks, in an order. The first is the root of `broadcast` and its kin.

    Only the members need to make it. Groups of the same ranks are equal.
    """

    def __init__(self, proc_ranks: Iterable[int]) -> None:
        if not isinstance(proc_ranks, Iterable):
            raise TypeError(f"Group: needs a list of ranks, got {proc_ranks!r}")
        last = _world.size - 1 if _world else None
        self._ranks = tuple(whole_number("Group", "a rank", x, 0, last) for x in proc_ranks)
        if not self._ranks or len(set(self._ranks)) < len(self._ranks):
            raise ValueError(f"Group: needs one or more different ranks, got {self.proc_ranks}")

    @property
    def proc_ranks(self) -> list[int]:
        """The members' ranks in the run."""
        return list(self._ranks or range(get_world_size()))

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self.proc_ranks)

    @property
    def rank(self) -> int:
        """This process's place among the members."""
        return members("Group.rank", self).index(get_rank())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self._ranks == other._ranks

    def __hash__(self) -> int:
        return hash(self._ranks)

    def __repr__(self) -> str:
        return f"Group({self.proc_ranks})" if self._ranks else "WORLD"


WORLD = Group([0])
WORLD._ranks = ()  # all of them, however many there turn out to be


def new_group(proc_ranks: Iterable[int]) -> Group:
    """The same as `Group(proc_ranks)`."""
    return Group(proc_ranks)


def members(op: str, group: Group | None) -> Ranks:
    """The ranks of a group that this process is in. None stands for this process alone."""
    if group is None:
        return (get_rank(),)
    if not isinstance(group, Group):
        raise TypeError(f"{op}: group must be WORLD or come from new_group, got {group!r}")
    ranks = tuple(group.proc_ranks)
    if max(ranks) >= get_world_size():
        raise ValueError(f"{op}: {group} does not fit a world size of {get_world_size()}")
    if get_rank() not in ranks:
        raise ValueError(f"{op}: rank {get_rank()} is not in {group}")
    return ranks


def repeatable(op: str, fetch: Callable[[], _T]) -> _T:
    """Fetches facts from other ranks. A static trace is built on them, so replays check them."""
    first: list[_T] = []

    def action() -> None:
        facts = fetch()
        if not first:
            first.append(facts)
        elif facts != first[0]:
            raise RuntimeError(
                f"{op}: a static trace recorded {first[0]} from another rank, which now gives "
                f"{facts}: trace without static=True"
            )

    outside(action)
    return first[0]


def check_same_call(op: str, ranks: Ranks, header: Header, advice: str = "") -> list[Header]:
    return repeatable(op, lambda: the_world(op).agreement(ranks).check(op, ranks, header, advice))


def group_barrier(group: Group | None = WORLD) -> None:
    """Waits until every rank of the group has called it. Outside a run it does nothing."""
    if _world and len(ranks := members("group_barrier", group)) > 1:
        check_same_call("group_barrier", ranks, {"call": "group_barrier"})


def synchronized(func: Callable[_P, _T]) -> Callable[_P, _T]:
    """A decorator: no rank returns from `func` until all have finished it."""

    @functools.wraps(func)
    def waiting(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        result = func(*args, **kwargs)
        group_barrier()
        return result

    return waiting
