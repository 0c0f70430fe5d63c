"""Each collective, and its gradient, against PyTorch in one process."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tilegrad import Parameter, Tensor
from tilegrad import distributed as dist
from tilegrad.autodiff import GradManager, checkpoint, grad
from tilegrad.distributed import functional as D
from tilegrad.kernels.dtypes import TRITON_TYPES


def on_first(y, xs):
    return [y] + [None] * (len(xs) - 1)


# The name, its options, and what each rank gets from the list of all the inputs.
COLLECTIVES = [
    ("all_reduce_sum", {}, lambda xs: [sum(xs)] * len(xs)),
    ("all_reduce_max", {}, lambda xs: [torch.stack(xs).amax(0)] * len(xs)),
    ("all_reduce_min", {}, lambda xs: [torch.stack(xs).amin(0)] * len(xs)),
    ("reduce_sum", {}, lambda xs: on_first(sum(xs), xs)),
    ("broadcast", {}, lambda xs: [xs[0]] * len(xs)),
    ("all_gather", {}, lambda xs: [torch.cat(xs)] * len(xs)),
    ("all_gather", {"axis": -1}, lambda xs: [torch.cat(xs, 1)] * len(xs)),
    ("gather", {"axis": 1}, lambda xs: on_first(torch.cat(xs, 1), xs)),
    ("scatter", {"axis": 1}, lambda xs: xs[0].chunk(len(xs), 1)),
    ("reduce_scatter_sum", {}, lambda xs: sum(xs).chunk(len(xs))),
    (
        "all_to_all",
        {"split_axis": 1, "concat_axis": 0},
        lambda xs: [torch.cat([x.chunk(len(xs), 1)[i] for x in xs]) for i in range(len(xs))],
    ),
]
each_collective = pytest.mark.parametrize(
    ("name", "options", "reference"), COLLECTIVES, ids=[row[0] for row in COLLECTIVES]
)


def data(rank):
    """Small whole numbers, so that sums are exact and maxima tie."""
    return np.random.default_rng(rank).integers(-3, 4, (6, 12)).astype(np.float32)


def value_and_gradient(name, options, members):
    rank = dist.get_rank()
    if rank not in members:
        return None
    x = Tensor(data(rank).T).T  # not row-major
    with GradManager().attach(x) as gm:
        y = getattr(D, name)(x, dist.new_group(members), **options)
        gm.backward(None if y is None else y * y * (rank + 1.0))
    assert_array_equal(x.numpy(), data(rank))
    return [None if t is None else t.numpy() for t in (y, x.grad)]


def check(found, reference, members):
    xs = [torch.tensor(data(rank), requires_grad=True) for rank in members]
    ys = reference(xs)
    pairs = zip(members, ys, strict=True)
    sum((y * y * (rank + 1)).sum() for rank, y in pairs if y is not None).backward()
    for rank, x, y in zip(members, xs, ys, strict=True):
        for ours, theirs in zip(found[rank], (y, x.grad), strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                assert_allclose(ours, theirs.detach().numpy(), rtol=1e-6, strict=True)


@each_collective
@pytest.mark.parametrize("members", [[0, 1, 2], [2, 0]], ids=str)
def test_values_and_gradients(ranks, name, options, reference, members):
    check(ranks(value_and_gradient, name, options, members), reference, members)


@each_collective
def test_a_process_outside_a_run_is_a_group_of_one(name, options, reference):
    check([value_and_gradient(name, options, [0])], reference, [0])


@pytest.mark.parametrize(
    "dtypes",
    [["bool", "int16"], pytest.param(list(TRITON_TYPES), marks=pytest.mark.full)],
    ids=["those that gloo cannot sum", "all"],
)
def test_dtypes_travel_and_sums_do_not_wrap(ranks, dtypes):
    def work():
        for dtype in dtypes:
            x = np.array([0, 1, 100]).astype(dtype)
            assert_array_equal(D.all_gather(Tensor(x, dtype)).numpy(), np.tile(x, 3), strict=True)
            total = D.all_reduce_sum(Tensor(x, dtype))
            assert total.dtype == Tensor(x, dtype).sum().dtype
            assert total.tolist() == [3 * float(n) for n in x]

    ranks(work)


def test_numbers_empty_tensors_and_nan(ranks):
    def work():
        rank = dist.get_rank()
        assert D.all_reduce_sum(Tensor(float(rank))).shape == ()
        assert D.all_gather(Tensor(float(rank))).tolist() == [0, 1, 2]
        assert D.all_gather(Tensor(np.zeros((0, 2))), axis=1).shape == (0, 6)
        x = Tensor(np.where(np.arange(3) == rank, np.nan, 1))
        assert np.isnan([D.all_reduce_max(x).numpy(), D.all_reduce_min(x).numpy()]).all()
        assert D.broadcast(None if rank else Tensor([1, 2]), device="cpu").tolist() == [1, 2]
        assert D.scatter(None if rank else Tensor([5, 6, 7])).tolist() == [5 + rank]
        assert D.all_reduce_sum(Tensor(1.0), group=None).item() == 1

    ranks(work)


def test_a_gradient_needs_only_one_rank_with_a_loss(ranks):
    def work():
        x, logged = Tensor([1.0]), Tensor([1.0])
        with GradManager().attach([x, logged]) as gm:
            y = D.all_reduce_sum(x * 2)
            D.all_reduce_sum(logged)
            gm.backward(y if dist.get_rank() == 1 else None)
        return x.grad.item(), logged.grad

    assert ranks(work) == [(2, None)] * 3


def test_second_derivatives_checkpoints_and_gm_grad(ranks):
    def cubed_sum(x):
        y = D.all_reduce_sum(x)
        return y * y * y

    def work():
        x = Tensor(dist.get_rank() + 1.0)
        with GradManager().attach(x) as gm:
            y = D.broadcast(x)
            slope = gm.grad(y * y, y), gm.grad(y * y * (x if dist.get_rank() == 2 else 1.0), x)
            gm.backward(checkpoint(lambda: cubed_sum(x)))
        return grad(grad(cubed_sum))(x).item(), x.grad.item(), [s.item() for s in slope]

    # The losses add up to 3 s³, where s = 6, and the three slopes to 27 s².
    assert ranks(work) == [(324, 324, [2, 10]), (324, 324, [2, 0]), (324, 324, [2, 1])]


def test_a_second_derivative_where_one_rank_alone_has_the_loss(ranks):
    def work():
        x = Tensor(dist.get_rank() + 1.0)
        with GradManager().attach(x) as outer:
            with GradManager().attach(x) as inner:
                y = D.all_reduce_sum(x)
                inner.backward(y * y * y if dist.get_rank() == 0 else None)
            slope, x.grad = x.grad, None
            outer.backward(slope)
        return x.grad.item()

    # Each of the three slopes is 3 s², where s = 6.
    assert ranks(work) == [108] * 3


def test_bcast_list_overwrites_in_place(ranks):
    def work():
        rank = dist.get_rank()
        weight, count = Parameter(Tensor(data(rank).T).T), Tensor([rank])
        before, place = weight.detach(), (weight._storage.address, weight._layout)
        dist.bcast_list_([weight, count], dist.new_group([1, 0, 2]))
        assert_array_equal(weight.numpy(), data(1))
        assert_array_equal(before.numpy(), data(rank))
        assert (weight._storage.address, weight._layout, count.item()) == (*place, 1)

    ranks(work)


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda: D.all_reduce_sum(Tensor([1.0])), r"all_reduce_sum\(float32 \(1,\)\)"),
        (lambda: D.all_reduce_sum(Tensor([1, 2])), r"all_reduce_sum\(int32 \(2,\)\)"),
        (lambda: D.all_gather(Tensor([1.0, 2.0])), r"all_gather\(float32 \(2,\), axis=0\)"),
        (lambda: dist.bcast_list_([Tensor(1.0)]), r"bcast_list_\(tensor 0 of 1: float32 \(\)\)"),
        (dist.group_barrier, "group_barrier"),
    ],
)
def test_a_mismatch_raises_on_every_rank_and_spoils_nothing(ranks, odd, words):
    def work():
        usual = r"rank 0 is in all_reduce_sum\(float32 \(2,\)\), but rank 2 is in "
        with pytest.raises(ValueError, match=usual + words):
            odd() if dist.get_rank() == 2 else D.all_reduce_sum(Tensor([1.0, 2.0]))
        return D.all_reduce_sum(Tensor(1.0)).item()

    assert ranks(work) == [3, 3, 3]


def test_a_group_in_two_orders_raises_at_once(ranks):
    def work():
        group = dist.new_group([2, 0, 1] if dist.get_rank() == 2 else [0, 1, 2])
        with pytest.raises(ValueError, match=r"rank . lists its members in another order"):
            D.all_gather(Tensor([1.0]), group)
        return D.all_reduce_sum(Tensor(1.0)).item()

    assert ranks(work) == [3, 3, 3]


def test_bad_calls(ranks):
    def work():
        x, rank = Tensor([1.0, 2.0]), dist.get_rank()
        with pytest.raises(ValueError, match=r"axis 0 of \(2,\) does not split evenly among 3"):
            D.reduce_scatter_sum(x)
        with pytest.raises(ValueError, match="all_gather: there is no axis 1"):
            D.all_gather(x, axis=1)
        with pytest.raises(ValueError, match=f"rank {rank} is not in Group"):
            D.all_reduce_sum(x, dist.new_group([(rank + 1) % 3]))
        with pytest.raises(TypeError, match="group must be WORLD or come from new_group"):
            D.all_reduce_sum(x, [0, 1])
        if rank:
            D.all_reduce_sum(x)
        else:
            with GradManager().attach(x) as gm, pytest.raises(RuntimeError, match="rank 1 was not"):
                gm.backward(D.all_reduce_sum(x))

    ranks(work)
