"""Every exchange gives the same bits under each kind of trace as it does eagerly."""

import itertools

import pytest
from numpy.testing import assert_equal

from tilegrad import Parameter, Tensor
from tilegrad import distributed as dist
from tilegrad.autodiff import GradManager
from tilegrad.distributed import functional as D
from tilegrad.jit import trace

from .test_collectives import COLLECTIVES, data
from .test_data_parallel import train

each_mode = pytest.mark.parametrize(
    "mode", [{}, {"symbolic": True}, {"static": True}], ids=["plain", "symbolic", "static"]
)


def check_calls(step, mode):
    """Returns how often the body ran. Results are read last, so replays must not overwrite them."""
    runs = itertools.count()

    @trace(**mode)
    def traced(x):
        next(runs)
        return step(x)

    inputs = [Tensor(data(dist.get_rank() + 3 * call)) for call in range(4)]
    found = [traced(x) for x in inputs]
    for x, results in zip(inputs, found, strict=True):
        assert_equal(*([y is None or y.numpy() for y in ys] for ys in (results, step(x))))
    return next(runs)


@each_mode
def test_collectives(ranks, mode):
    def work():
        w = Parameter(data(dist.get_rank()))
        gm = GradManager().attach(w)

        def step(x):
            with gm:
                ys = [getattr(D, name)(x * w, **options) for name, options, _ in COLLECTIVES]
                dist.group_barrier()
                gm.backward([y * y for y in ys if y is not None])
            grad, w.grad = w.grad, None
            return [*ys, grad]

        return check_calls(step, mode)

    assert ranks(work) == [1 if "static" in mode else 4] * 3


@each_mode
def test_a_ring_of_messages(ranks, mode):
    def work():
        rank, w = dist.get_rank(), Parameter(data(dist.get_rank()))
        gm = GradManager().attach(w)

        def step(x):
            with gm:
                D.remote_send(x * w, (rank + 1) % 3)
                D.remote_send(w, (rank + 1) % 3)
                y, _unused = (D.remote_recv((rank - 1) % 3) for _ in range(2))
                gm.backward(y * y)
            grad, w.grad = w.grad, None
            return [y, grad]

        return check_calls(step, mode)

    assert ranks(work) == [1 if "static" in mode else 4] * 3


@each_mode
def test_data_parallel_training(ranks, mode):
    assert_equal(ranks(train, 3, trace(**mode)), ranks(train, 3))


def test_a_replay_still_checks_the_other_ranks(ranks):
    def work():
        rank, x = dist.get_rank(), Tensor([1.0, 2.0])
        total = trace(lambda x: D.all_reduce_sum(x), static=True)
        total(x), total(x)
        with pytest.raises(ValueError, match=r"rank 1 is in all_reduce_sum\(float32 \(1,\)\)"):
            total(x[:1] if rank == 1 else x)
        if rank == 0:
            for y in (x, x, x[:1]):
                D.remote_send(y, 1)
        elif rank == 1:
            receive = trace(lambda: D.remote_recv(0), static=True)
            assert receive().tolist() == receive().tolist() == [1, 2]
            with pytest.raises(RuntimeError, match=r"a static trace recorded .*\[2\].*\[1\]"):
                receive()
        return total(x).tolist()

    assert ranks(work) == [[3, 6]] * 3
