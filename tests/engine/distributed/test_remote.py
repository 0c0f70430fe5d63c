"""Models that are split over ranks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilegrad
from tilegrad import Tensor, nn
from tilegrad import distributed as dist
from tilegrad.autodiff import GradManager, checkpoint, grad
from tilegrad.distributed.functional import all_reduce_sum, remote_recv, remote_send


def stages(count):
    tilegrad.random.seed(0)
    layers = [nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(count)]
    return layers, tilegrad.random.normal(size=(4, 8))


def pipeline(count):
    rank, (layers, x) = dist.get_rank(), stages(count)
    if rank >= count:
        return []
    with GradManager().attach(layers[rank].parameters()) as gm:
        y = layers[rank](remote_recv(rank - 1) if rank else x)
        if rank < count - 1:
            remote_send(y, rank + 1)
        gm.backward((y * y).mean() if rank == count - 1 else None)
    return [p.grad.numpy() for p in layers[rank].parameters()]


@pytest.mark.parametrize("count", [2, 3])
def test_a_pipeline_gives_the_gradients_of_the_whole_model(ranks, count):
    layers, x = stages(count)
    model = nn.Sequential(*layers)
    with GradManager().attach(model.parameters()) as gm:
        y = model(x)
        gm.backward((y * y).mean())
    found = [grad for stage in ranks(pipeline, count) for grad in stage]
    for ours, p in zip(found, model.parameters(), strict=True):
        assert ours.any()
        assert_allclose(ours, p.grad.numpy(), rtol=1e-5, atol=1e-7)


def test_there_and_back_to_the_second_order(ranks):
    def cube(x):
        if dist.get_rank() == 0:
            remote_send(x, 1)
            return remote_recv(1) * x
        y = remote_recv(0)
        remote_send(y * y, 0)
        return x * 0

    def work():
        if dist.get_rank() < 2:
            return grad(cube)(Tensor(2.0)).item(), grad(grad(cube))(Tensor(3.0)).item()

    assert ranks(work)[0] == (12, 18)


def test_a_ring_may_send_before_it_receives(ranks):
    def work():
        rank = dist.get_rank()
        x = Tensor(np.full(1 << 21, rank, np.float32))  # more than a socket holds
        with GradManager().attach(x) as gm:
            remote_send(x, (rank + 1) % 3)
            all_reduce_sum(Tensor(0.0))  # a collective may overtake it
            y = remote_recv((rank - 1) % 3, x.shape, "float32")
            gm.backward(y * (rank + 1.0))
        return set(y.tolist()), set(x.grad.tolist())

    assert ranks(work) == [({2}, {2}), ({0}, {3}), ({1}, {1})]


def test_gradients_find_their_tensors_in_any_order(ranks):
    def work():
        xs = [Tensor([1.0]) for _ in range(4)]
        if dist.get_rank() == 0:
            with GradManager().attach(xs) as gm:
                for x in xs:
                    remote_send(x, 1)
                gm.backward()
        elif dist.get_rank() == 1:
            for factor in (10.0, 20.0):  # a backward for each micro-batch
                with GradManager() as gm:
                    gm.backward(remote_recv(0) * factor)
            remote_recv(0)  # not recorded here
            with GradManager() as gm:
                remote_recv(0)  # not used
                gm.backward()
        return [None if x.grad is None else x.grad.item() for x in xs]

    assert ranks(work)[0] == [10, 20, None, None]


def test_what_is_sent_is_a_value_and_is_tracked_only_if_it_was(ranks):
    arrays = [np.array([True, False]), np.zeros((0, 3), np.float32), np.array(7, np.int16)]

    def work():
        with GradManager() as gm:
            if dist.get_rank() == 0:
                x = tilegrad.Parameter([1.0, 2.0])
                for value in (*map(Tensor, arrays), x[::-1]):
                    remote_send(value, 2)
                x += 1
            dist.group_barrier()
            if dist.get_rank() == 2:
                for array in arrays:
                    assert_array_equal(remote_recv(0).numpy(), array, strict=True)
                y = remote_recv(0)
                assert y.tolist() == [2, 1]
                with pytest.warns(UserWarning, match="reached no attached tensor"):
                    gm.backward(y)

    ranks(work)


def test_gm_grad_stays_on_its_rank(ranks):
    def work():
        x = Tensor(3.0)
        with GradManager().attach(x) as gm:
            if dist.get_rank() == 0:
                remote_send(x, 1)
                with pytest.raises(NotImplementedError, match="another rank"):
                    gm.grad(remote_recv(1), x)
                gm.backward()
                return x.grad.item()
            if dist.get_rank() == 1:
                y = remote_send(remote_recv(0), 0)
                slope = gm.grad(y * y, y)
                gm.backward(slope * slope)

    assert ranks(work)[0] == 24


def test_bad_messages(ranks):
    def work():
        x, rank = Tensor([1.0, 2.0]), dist.get_rank()
        with pytest.raises(ValueError, match="dest_rank must be another rank"):
            remote_send(x, rank)
        with pytest.raises(ValueError, match="src_rank must be from 0 to 2, got 3"):
            remote_recv(3)
        with GradManager().attach(x), pytest.raises(RuntimeError, match=r"checkpoint: .* twice"):
            checkpoint(remote_send, x, (rank + 1) % 3)
        if rank == 0:
            remote_send(x, 1)
            remote_send(x, 2)
        else:
            wrong = {"shape": (3,)} if rank == 1 else {"dtype": "int32"}
            with pytest.raises(ValueError, match=r"expected the .* rank 0 sent float32 \(2,\)"):
                remote_recv(0, **wrong)

    ranks(work)
    with pytest.raises(RuntimeError, match="remote_recv: this process is in no run"):
        remote_recv(1)
