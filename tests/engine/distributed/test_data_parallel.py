"""Ranks with a share of the batch each must do what one process does with all of it."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tilegrad
from tilegrad import Parameter, Tensor, data, nn, optim
from tilegrad import distributed as dist
from tilegrad import functional as F
from tilegrad.amp import GradScaler
from tilegrad.autodiff import GradManager
from tilegrad.engine.dispatch import apply
from tilegrad.engine.distributed.buckets import Pack, Unpack
from tilegrad.engine.distributed.transport import Transport
from tilegrad.functional.distributed import sync_batch_norm
from tilegrad.kernels.layout import Layout
from tilegrad.nn.sync_batch_norm import SyncBatchNorm


def train(size, wrap=lambda step: step):
    """The state after some steps on `size` ranks. One process uses no distributed name."""
    rank = dist.get_rank()
    if rank >= size:
        return None
    group = dist.new_group(range(size))
    tilegrad.random.seed(rank)
    norm = SyncBatchNorm(4, group=group) if size > 1 else nn.BatchNorm2d(4)
    conv, head = nn.Conv2d(2, 4, 3, bias=False), nn.Linear(36, 3)
    model = nn.Sequential(conv, norm, head)
    if size > 1:
        dist.bcast_list_(model.parameters() + model.buffers(), group)
    callback = dist.make_allreduce_cb("MEAN", group) if size > 1 else None
    gm = GradManager().attach(model.parameters(), callback)
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)

    @wrap
    def step(x, labels):
        with gm:
            gm.backward(F.cross_entropy(head(F.relu(norm(conv(x))).flatten(1)), labels))
        optimizer.step().clear_grad()

    rng = np.random.default_rng(0)
    for _ in range(5):
        x, labels = rng.normal(1, 2, (12, 2, 5, 5)), rng.integers(0, 3, 12)
        step(Tensor(x[rank::size]), Tensor(labels[rank::size]))
    return model.state_dict()


@pytest.mark.parametrize("size", [2, 3])
def test_the_weights_are_those_of_one_process(ranks, size):
    whole, (first, *others) = train(1), ranks(train, size)[:size]
    assert len(whole) == 7
    for key, value in whole.items():
        assert_allclose(first[key], value, rtol=1e-4, atol=2e-6, err_msg=key)
        for other in others:
            assert_array_equal(other[key], first[key])


def test_sync_batch_norm_with_uneven_shares_and_a_large_mean(ranks):
    rng = np.random.default_rng(0)
    x, dy = rng.normal(1e4, 1, (7, 4)).astype(np.float32), rng.normal(size=(7, 4))

    def work():
        share = [slice(0, 1), slice(1, 1), slice(1, 7)][dist.get_rank()]
        mine, norm = Tensor(x[share]), SyncBatchNorm(4)
        with GradManager().attach(mine) as gm:
            y = norm(mine)
            gm.backward(y, Tensor(dy[share]))
        if dist.get_rank() == 0:  # evaluation waits for nobody
            assert norm.eval()(mine).shape == (1, 4)
        return y.numpy(), mine.grad.numpy(), norm.running_mean.numpy(), norm.running_var.numpy()

    ys, dxs, means, variances = zip(*ranks(work), strict=True)
    whole, norm = torch.tensor(x).double().requires_grad_(), torch.nn.BatchNorm1d(4).double()
    (y := norm(whole)).backward(torch.tensor(dy))
    # float32 holds a mean of 10⁴ to a thousandth.
    assert_allclose(np.concatenate(ys), y.detach(), atol=3e-3)
    assert_allclose(np.concatenate(dxs), whole.grad, atol=5e-3)
    assert_allclose(means, [norm.running_mean] * 3, rtol=1e-6)
    assert_allclose(variances, [norm.running_var] * 3, rtol=1e-3)


def test_sync_batch_norm_takes_the_fused_kernels_and_has_a_second_derivative(ranks):
    rng = np.random.default_rng(0)
    x, dy, weight = rng.normal(size=(6, 4)), rng.normal(size=(6, 4)), rng.normal(size=4)

    def work():
        own = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
        mine, scale = Tensor(x[own]), Tensor(weight)

        def normalised():
            return sync_batch_norm(mine, None, None, scale, training=True)

        with tilegrad.profile() as profile, GradManager().attach([mine]) as gm:
            gm.backward(normalised(), Tensor(dy[own]))
        with GradManager().attach([scale]) as gm:  # which needs no other rank
            gm.backward(normalised(), Tensor(dy[own]))
        with GradManager().attach([mine]) as gm:
            (dx,) = gm.grad(normalised(), [mine], Tensor(dy[own]))
            (ddx,) = gm.grad((dx * dx).sum(), [mine])
        names = [launch.kernel for launch in profile.launches]
        assert {"batch_moments", "merge_ranks", "batch_gradient_sums"} <= set(names)
        assert len(names) <= 11
        return mine.grad.numpy(), ddx.numpy(), scale.grad.numpy()

    dxs, ddxs, dweights = zip(*ranks(work), strict=True)
    whole, scale = (torch.tensor(v, requires_grad=True) for v in (x, weight))
    y = torch.nn.functional.batch_norm(whole, None, None, scale, training=True)
    dx, dweight = torch.autograd.grad(y, (whole, scale), torch.tensor(dy), create_graph=True)
    assert_allclose(np.concatenate(dxs), dx.detach(), atol=1e-5)
    assert_allclose(sum(dweights), dweight.detach(), atol=1e-5)
    assert_allclose(np.concatenate(ddxs), torch.autograd.grad((dx * dx).sum(), whole)[0], atol=1e-4)


def test_sync_batch_norm_of_no_samples_leaves_its_statistics_alone(ranks):
    def work():
        norm = SyncBatchNorm(4)
        assert norm(F.zeros((0, 4))).shape == (0, 4)
        return norm.running_mean.tolist(), norm.running_var.tolist()

    assert ranks(work) == [([0] * 4, [1] * 4)] * 3


def test_sync_batch_norm_in_one_process():
    x = np.array([[0, 0], [2, 20]], np.float32)
    assert_array_equal(SyncBatchNorm(2)(Tensor(x)).numpy(), nn.BatchNorm1d(2)(Tensor(x)).numpy())
    y = sync_batch_norm(x, None, None, training=True, eps=4, eps_mode="MAX")
    assert_allclose(y.numpy(), [[-0.5, -1], [0.5, 1]], rtol=1e-6)
    y = sync_batch_norm(x, Tensor([0.0, 0.0]), Tensor([1.0, 100.0]), eps=4, eps_mode="max")
    assert_allclose(y.numpy(), [[0, 0], [1, 2]], rtol=1e-6)
    with pytest.raises(ValueError, match='eps_mode must be "additive" or "max"'):
        sync_batch_norm(x, None, None, eps_mode="min")
    with pytest.raises(ValueError, match=r"2 channels, but running_mean has the shape \(1,\)"):
        sync_batch_norm(x, Tensor([0.0]), Tensor([1.0]), eps_mode="max")


def test_a_bucket_holds_each_tensor_in_the_order_asked_for(each_device):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 9, shape) for shape in [(3, 5), (), (5001,), (2, 3)]]
    tensors = [Tensor(x, "float32") for x in arrays[:3]] + [Tensor(arrays[3], "float16")]
    layouts = tuple(Layout.dense(x.shape, x.dtype, range(x.ndim)[::-1]) for x in tensors)
    bucket = apply(Pack(layouts), 0.5, *tensors)
    padded = [np.pad(x.T.ravel(), (0, -x.size % 4)) for x in arrays]
    assert_array_equal(bucket.numpy(), np.concatenate(padded) / 2)
    for view, array in zip(apply(Unpack(layouts), bucket), arrays, strict=True):
        assert_array_equal(view.numpy(), array / 2)


def test_buckets_travel_while_backward_goes_on(ranks):
    def work():
        events, start = [], Transport.start

        def noting(*args):
            events.append("start")
            finish = start(*args)
            return lambda: (events.append("wait"), finish())

        weights = [Parameter(np.ones(size)) for size in (3, 5, 200_000)]
        gm = GradManager().attach(weights, lambda _, grad: events.append(grad.size) or grad)
        gm.attach(weights, dist.make_allreduce_cb("sum"))
        with pytest.MonkeyPatch.context() as patch, gm:
            patch.setattr(Transport, "start", noting)
            gm.backward([w * (dist.get_rank() + 1.0) for w in weights])
        return events, [set(w.grad.tolist()) for w in weights]

    events = [200_000, "start", 5, 3, "start", "wait", "wait"]
    assert ranks(work) == [(events, [{6}] * 3)] * 3


def test_the_callback_chains_accumulates_and_can_be_called(ranks):
    def work():
        rank, seen, callback = dist.get_rank(), [], dist.make_allreduce_cb("sum")
        w, half, unused = Parameter([1.0]), Parameter([1.0], "float16"), Parameter([1.0])
        chain = [callback, lambda _, g: seen.append(g.item()) or g * 2, callback]
        gm = GradManager().attach([w, half, unused], chain)
        for _ in range(2):
            with gm:
                gm.backward([w * float(rank), half * 2.0])
        direct = dist.make_allreduce_cb("mean")(w, Tensor([3.0 * rank]))
        assert half.grad.dtype == "float16"
        return seen, w.grad.item(), half.grad.item(), unused.grad, direct.item()

    assert ranks(work) == [([6, 3, 6, 3], 36, 72, None, 3)] * 3


def test_gradients_may_have_other_strides_on_each_rank_and_a_higher_order(ranks):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)

    def work():
        w = Parameter(values)
        with GradManager().attach(w, dist.make_allreduce_cb("sum")) as gm:
            gm.backward(w, Tensor(values.T).T if dist.get_rank() else Tensor(values))
        assert_array_equal(w.grad.numpy(), 3 * values)
        x, w.grad = Tensor(values), None
        with GradManager().attach(x) as outer, gm:
            gm.backward(w * x)
            outer.backward(w.grad)
        assert_array_equal(x.grad.numpy(), np.full((2, 3), 3))

    ranks(work)


def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks):
    def work():
        w = Parameter([1.0])
        with GradManager().attach(w, dist.make_allreduce_cb("mean")) as gm:
            GradScaler(4.0).backward(gm, w * (np.inf if dist.get_rank() == 1 else 1.0))
        optim.SGD([w], 0.1).step()
        return w.item()

    assert ranks(work) == [1, 1, 1]


def test_ranks_that_reach_different_tensors_are_told(ranks):
    def work():
        weights = [Parameter([1.0]), Parameter([1.0])]
        gm = GradManager().attach(weights, dist.make_allreduce_cb("sum"))
        with gm, pytest.raises(ValueError, match=r"rank 1 is in .* must reach the same ones"):
            gm.backward(weights[dist.get_rank() == 1] * 2)
        with gm, pytest.raises(ValueError, match="rank 1 is in a backward with no gradients"):
            gm.backward(None if dist.get_rank() == 1 else weights[0] * 2)
        with pytest.raises(ValueError, match="the run's backend is gloo, not nccl"):
            dist.make_allreduce_cb("sum", backend="nccl")

    ranks(work)
    with pytest.raises(ValueError, match='must be "sum" or "mean", not \'max\''):
        dist.make_allreduce_cb("max")


def test_samplers_share_the_data_out_by_themselves(ranks):
    def work():
        tilegrad.random.seed(dist.get_rank())
        dataset = range(11)
        alone = data.SequentialSampler(dataset, 11, world_size=1)
        return [i for batch in data.RandomSampler(dataset, 2) for i in batch], list(alone)

    shares, wholes = zip(*ranks(work), strict=True)
    assert [len(share) for share in shares] == [4, 4, 4]
    assert set().union(*shares) == set(range(11))
    assert wholes == ([list(range(11))],) * 3
