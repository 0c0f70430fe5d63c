"""Collectives and a data-parallel step, on two GPUs if there are two, and else in a world of one.

NCCL carries them on real GPUs, and gloo anywhere else.
"""

import time
from functools import partial

import numpy as np

import tilegrad
from tilegrad import distributed as dist
from tilegrad.engine.distributed.groups import the_world
from tilegrad.kernels.dtypes import float32

from .results import Results, Row, duration
from .training import Training

_STEPS = 20


def _check_transport(rank: int, size: int) -> None:
    """Below the collectives, which in a world of one would leave the backend out."""
    device, transport = tilegrad.get_default_device(), the_world("nccl").transport
    given = np.arange(4 * size**2, dtype=np.float32).reshape(size, size, 4)  # by rank
    expected = {
        "all_reduce": given.sum(0),
        "broadcast": given[0],
        "all_gather": given,
        "reduce_scatter": given.sum(0)[rank],
        "all_to_all": given[:, rank],
    }
    for pattern, wanted in expected.items():
        storages = [device.upload(given[rank])]
        if pattern not in ("all_reduce", "broadcast"):
            storages.append(device.allocate(wanted.nbytes))
        transport.start(pattern, tuple(range(size)), float32, *storages)()
        device.read(storages[-1], 0, found := np.empty(wanted.shape, np.float32))
        np.testing.assert_array_equal(found, wanted, pattern)


def _rank(name: str) -> Row:
    rank, size = dist.get_rank(), dist.get_world_size()
    _check_transport(rank, size)
    training = Training(name, lr=1e-4)
    training.gm.attach(training.model.parameters(), dist.make_allreduce_cb("mean"))
    step = training.on_one_batch(rank, static=True)
    for _ in range(2):  # the first round compiles and captures
        start = time.perf_counter()
        for _ in range(_STEPS):  # a timer that chose the count would choose one for each rank
            step()
        tilegrad.synchronize()
    seconds = (time.perf_counter() - start) / _STEPS
    weights = training.model.state_dict()
    return {"seconds": seconds, "backend": dist.get_backend(), "ranks": size, "weights": weights}


def _measure(name: str) -> Row:
    ranks = min(tilegrad.get_device_count("gpu") or 2, 2)
    first, *others = dist.launcher(_rank, ranks)(name)
    weights = first.pop("weights")
    for other in others:
        np.testing.assert_equal(other["weights"], weights, "the ranks' weights differ")
    return dict(first, spread=0.0)


def _show(row: Row) -> str:
    world = f"{row['ranks']} rank(s) over {row['backend']}"
    return f"{row['name']}: {duration(row['seconds'])} on {world}, and the collectives are right"


def run(results: Results, seconds: float, quick: bool) -> None:
    name = "xor" if quick else "mlp"
    results.add(f"{name} data-parallel step", partial(_measure, name), _show)
