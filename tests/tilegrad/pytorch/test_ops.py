"""The table of ATen ops gives PyTorch's values and gradients."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as T

import tilegrad

from .compare import check_outputs, check_training


class Applied(nn.Module):
    """A function of parameters, which therefore get gradients."""

    def __init__(self, f, *shapes):
        super().__init__()
        self.f, self.xs = f, nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self):
        return self.f(*self.xs)


def write_to_views(x):
    y = x * 1
    seen_before, copied = y.t(), y.clone()
    y[:, 1] = 2
    y[1:3] += x[:2]
    y.view(-1)[3::9].neg_()
    y.t()[4].mul_(3)
    y.diagonal().zero_()
    return y, seen_before, copied


def write_to_a_piece(x):
    y = torch.arange(35.0).view(5, 7)
    y.split([3, 4], 1)[1].fill_(1)
    return x * y


def write_by_index(x):
    y, rows = x.clone(), torch.tensor([4, 0, 4])
    y[rows[:2]] = x[:2]
    y[x > 1] = 0
    return y, x.index_put((rows,), x[:3], accumulate=True), x.index_add(0, rows, x[:3])


def stop_gradients(x):
    y, z = x + 1, x + 2
    with torch.no_grad():
        frozen = x * x
        y.clamp_(min=0)
    z.detach()[1:] *= 3
    return y * z + x * frozen + x * x.detach() + (x.round() - x).detach()


def integers(x):
    n = torch.arange(-17, 18).view(5, 7)
    quotients = [torch.div(n, 4, rounding_mode=mode) for mode in ("trunc", "floor")]
    return x * n, *quotients, n % 4, n.fmod(4), n & 5, n | 5, n ^ 5, ~n, (n > 0) & (n < 9), n / 2


def labels(*shape):
    return torch.arange(math.prod(shape)).view(shape) % 3


def weights():
    return torch.arange(1.0, 8)


MATRIX, IMAGES, VOLUMES = [(5, 7)], [(3, 3, 5, 7)], [(3, 3, 5, 5, 7)]
QUICK = {
    "writes to views": (write_to_views, MATRIX),
    "a write to a piece": (write_to_a_piece, MATRIX),
    "stopped gradients": (stop_gradients, MATRIX),
    "integers": (integers, MATRIX),
    "halves and remainders": (lambda x: (x + (weights() / 2).round(), x % 0.75, x.trunc()), MATRIX),
    "padding that cuts": (
        lambda x: [T.pad(x, (-1, 2), how) for how in ("circular", "reflect")],
        MATRIX,
    ),
    "a decomposition": (lambda x: (T.softsign(x), T.softshrink(x), torch.hstack([x, x])), MATRIX),
}
FURTHER = {
    "writes by index": (write_by_index, MATRIX),
    "activations": (
        lambda x: [
            f(x) for f in (T.elu, T.selu, T.celu, T.mish, T.hardtanh, T.relu6, T.logsigmoid)
        ],
        MATRIX,
    ),
    "activations with settings": (
        lambda x: (T.softplus(x, 2, 1), T.threshold(x, 0.1, 3), T.glu(x[:4], 0), T.elu(x, 0.5)),
        MATRIX,
    ),
    "arithmetic": (
        lambda x, y: (
            *(torch.add(x, y, alpha=2), 1 - x, 2**x, x**3, x.addcmul(x, y, value=2)),
            *(x.lerp(y, 0.25), x.clamp(min=y), x.abs().log2(), x.erfc(), x.masked_fill(y > 0, 1)),
            (x * torch.tensor([math.nan, 1, 1, 1, 1, 1, 1])).detach().nan_to_num(2),
        ),
        MATRIX * 2,
    ),
    "products": (
        lambda x, y: (
            *(torch.addmm(x[0, :5], x, y.t()), torch.addmm(x[:, :5], x, y.t(), beta=2, alpha=3)),
            *(torch.einsum("ik,jk->ij", x, y), x.mv(y[0]), x[0].outer(y[0])),
            *(T.cosine_similarity(x, y), T.normalize(x), T.pairwise_distance(x, y)),
        ),
        MATRIX * 2,
    ),
    "reductions": (
        lambda x: (
            *(x.var(), x.std(1), x.var(0, unbiased=False), *torch.var_mean(x, 1, keepdim=True)),
            *(*x.max(1), *x.min(0, True), x.amax((0, 1)), x.norm(dim=1), x.norm(1), x.logsumexp(0)),
            *(x.cumsum(1), x.diff(), (x > 0).any(1), (x > 0).sum(), x.argmax(), x.softmax(0)),
        ),
        MATRIX,
    ),
    "orders": (lambda x: (*x.sort(1, True), *x.topk(3, 0, False), x.argsort()), MATRIX),
    "shapes": (
        lambda x: (
            *(
                x.movedim(0, 2),
                x.unflatten(1, (1, -1)).squeeze((1, 2)),
                x[:1].expand(2, -1, -1, -1),
            ),
            *(*x.chunk(2, 3), *x.split(3, 2), x.narrow(3, -4, 3), x.repeat(1, 2, 1, 1)),
            *(x.roll(2, 3), x.flip(2), x.repeat_interleave(2, 1), x.unfold(3, 3, 2), x.triu(1)),
            *(T.pad(x, (2, -1, 1, 0), value=2), T.pad(x, (1, 2, 0, 1), "circular")),
            *(T.pixel_unshuffle(x[..., :4, :6], 2), T.unfold(x, 3), x.diagonal(1, 2, 3)),
        ),
        IMAGES,
    ),
    "choices": (
        lambda x: (
            *(x[:, labels(2, 2)], x.gather(1, labels(5, 2)), x.index_select(1, labels(4))),
            *(x.scatter(1, labels(1, 3), 2.0), x.scatter_add(1, labels(5, 7), x)),
            *(T.one_hot(labels(4), 5), x[x > 0], (x > 0).nonzero(), *torch.where(x > 1)),
        ),
        MATRIX,
    ),
    "rarer ops": (
        lambda x: (
            *(x.cumprod(1), *x.median(1), *torch.std_mean(x, 1), *x.detach().aminmax(dim=0)),
            *(torch.cdist(x, x[:3] * 2), x.hypot(x + 1), torch.searchsorted(weights() / 9, x)),
            T.bilinear(x, x[:, :3], x[:2, :, None] * x[0, :3], x[0, :2]),
            *(
                x.scatter_reduce(1, labels(5, 7), x * 2, how, include_self=own)
                for how in ("sum", "mean", "amax", "amin")
                for own in (False, True)
            ),
            *T.max_pool2d(x[None], 3, 2, 1, return_indices=True),
            T.max_unpool2d(*T.max_pool2d(x[None].relu(), 2, return_indices=True), 2),
            torch.distributions.Normal(x, x.exp()).log_prob(x * 2),
            torch.distributions.Categorical(logits=x).entropy(),
        ),
        MATRIX,
    ),
    "bags": (
        lambda x: (
            *(
                T.embedding_bag(labels(7), x, torch.tensor([0, 2, 2]), mode=m)
                for m in ("sum", "mean")
            ),
            T.embedding_bag(labels(2, 2), x, mode="max", padding_idx=1),
            x.masked_scatter(x > 0, x.t()),
        ),
        MATRIX,
    ),
    "pooling": (
        lambda x: (
            *(
                T.max_pool2d(x, 2, ceil_mode=True),
                T.max_pool2d(x, 2, 1, 1, 2),
                T.max_pool1d(x[0], 3),
            ),
            *(T.avg_pool2d(x, 3, 2, 1), T.avg_pool2d(x, 2, ceil_mode=True), T.avg_pool1d(x[0], 2)),
            *(T.avg_pool2d(x, 4, 3, 1, True, pad) for pad in (False, True)),
            *(T.avg_pool2d(x[0], 2, divisor_override=3), T.adaptive_avg_pool1d(x[0], 3)),
            *(T.adaptive_max_pool2d(x, (2, 3)), T.adaptive_max_pool1d(x[0], 1)),
        ),
        IMAGES,
    ),
    "volumes": (
        lambda x, w: (
            *(T.conv3d(x, w, None, (2, 1, 1), 1), T.conv3d(x[0], w, padding="same")),
            *(T.conv3d(x, w[:, :1], groups=3, dilation=(2, 1, 1)), T.max_pool3d(x, 2, padding=1)),
            T.conv_transpose3d(x, w, w[0, 0, 0, 0], 2, 1, (1, 0, 1)),
            *(T.avg_pool3d(x, (3, 2, 2), 2, (1, 0, 0)), T.adaptive_avg_pool3d(x, (2, 1, 3))),
        ),
        [*VOLUMES, (3, 3, 3, 3, 3)],
    ),
    "convolutions": (
        lambda x, w: (
            *(
                T.conv2d(x[0], w, padding="same"),
                T.conv1d(x[0], torch.cat([w[0], w[1, :, :2]], 1), stride=2),
            ),
            *(
                T.conv_transpose2d(x, w, w[0, 0, 0], 2, 1, 1),
                T.conv_transpose1d(x[:, :, 0], w[0], None, 2),
            ),
        ),
        [*IMAGES, (3, 3, 3, 3)],
    ),
    "resizing": (
        lambda x, theta: (
            *(T.interpolate(x, scale_factor=2), T.interpolate(x, (4, 9), mode="bicubic")),
            *(T.interpolate(x, (7, 7), mode="bilinear", align_corners=True),),
            *(
                T.interpolate(x[0], 9, mode="linear"),
                T.interpolate(x, (3, 9), mode="nearest-exact"),
            ),
            T.grid_sample(x, T.affine_grid(theta, x.shape, False), align_corners=False),
        ),
        [*IMAGES, (3, 2, 3)],
    ),
    "norms": (
        lambda x, w: (T.group_norm(x, 1, w, w), T.instance_norm(x, weight=w), T.rms_norm(x, (7,))),
        [*IMAGES, (3,)],
    ),
    "losses": (
        lambda x, y: (
            T.cross_entropy(x, labels(5), weights(), ignore_index=1, label_smoothing=0.1),
            *(T.cross_entropy(x, y.softmax(1), weights()), T.cross_entropy(x[0], labels(1)[0])),
            *(T.nll_loss(x, labels(5), weights()), T.mse_loss(x, y), T.l1_loss(x, y)),
            *(T.smooth_l1_loss(x, y, beta=0.5), T.huber_loss(x, y, "none", 0.5)),
            T.kl_div(x, y.softmax(1), reduction="batchmean"),
            T.binary_cross_entropy(x.sigmoid(), y.sigmoid(), weights()),
            T.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=weights()),
        ),
        MATRIX * 2,
    ),
    "creation": (
        lambda x: (
            *(
                x + torch.eye(5, 7),
                x.new_full((2,), 3),
                torch.full_like(x, 2),
                x.new_ones(3).long(),
            ),
            *(torch.linspace(0, 1, 5), torch.arange(1, 2, 0.25), torch.zeros(2, dtype=torch.bool)),
            *torch.meshgrid(x[0], x[1], indexing="ij"),
        ),
        MATRIX,
    ),
}
CASES = [
    *(pytest.param(*case, id=name) for name, case in QUICK.items()),
    *(pytest.param(*case, id=name, marks=pytest.mark.full) for name, case in FURTHER.items()),
]


@pytest.mark.parametrize(("f", "shapes"), CASES)
def test_values_and_gradients(f, shapes):
    check_training(Applied(f, *shapes), steps=1)


def test_random_ops_draw_again_in_each_call():
    def draws(x):
        noise = torch.randn_like(x), torch.rand(x.shape), x.new_empty(x.shape).bernoulli_(0.25)
        return *noise, torch.randint(2, 5, x.shape), torch.empty_like(x).normal_(3, 0.5)

    model = tilegrad.from_torch(Applied(draws, (4001,)))
    first, second = ([y.numpy() for y in model()] for _ in range(2))
    assert all((a != b).any() for a, b in zip(first, second, strict=True))
    assert [y.mean() for y in first] == pytest.approx([0, 0.5, 0.25, 3, 3], abs=0.06)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.GRU(7, 5, 2, bidirectional=True), (3, 3, 7)),
        (lambda: nn.RNN(7, 5, nonlinearity="relu", bias=False), (3, 7)),
        (lambda: nn.LSTM(7, 5, 2, proj_size=3, batch_first=True), (3, 3, 7)),
        (lambda: nn.LSTMCell(7, 5), (3, 7)),
        (lambda: nn.GRUCell(7, 5), (3, 7)),
        (lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (5, 3, 7)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(7, 5)), (3, 7)),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(7, 5)), (3, 7)),
        (lambda: nn.utils.spectral_norm(nn.Linear(7, 5)), (3, 7)),
        (lambda: nn.PReLU(7), (3, 7)),
        (lambda: nn.LocalResponseNorm(3), (3, 5, 3, 3)),
    ],
)
def test_a_layer(make, shape):
    x = torch.randn(shape)
    original = nn.Sequential(nn.Linear(shape[-1], shape[-1]), make())
    model = check_training(original, x, steps=2)
    check_outputs(model.eval(), original.eval(), x)
