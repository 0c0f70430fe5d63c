"""Layers take PyTorch's weights as they are, and give its values and gradients."""

import numpy as np
import pytest
import torch

import tilegrad.functional as F
from tilegrad import Tensor, nn, optim
from tilegrad.autodiff import GradManager
from tilegrad.engine.nested import leaves

T = torch.nn
FULL = pytest.mark.full


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def share_weights(ours, theirs):
    state = {
        key: normal(*x.shape, seed=i) / 2 for i, (key, x) in enumerate(theirs.state_dict().items())
    }
    assert {key: x.shape for key, x in ours.state_dict().items()} == {
        k: x.shape for k, x in state.items()
    }
    ours.load_state_dict(state)
    theirs.load_state_dict({key: torch.tensor(x) for key, x in state.items()})


def check(ours, theirs, *inputs, **options):
    """An array that is given twice becomes one tensor. Both layers get the same options."""

    def call(layer, convert):
        made = {id(x): convert(x) for x in inputs}
        named = {k: convert(x) if isinstance(x, np.ndarray) else x for k, x in options.items()}
        return [y for y in leaves(layer(*(made[id(x)] for x in inputs), **named)) if y is not None]

    share_weights(ours, theirs)
    expected = call(theirs, torch.tensor)
    dys = [normal(*y.shape, seed=9) for y in expected]
    with GradManager().attach(ours.parameters()) as gm:
        found = call(ours, Tensor)
        if ours.parameters():
            gm.backward(found, dys)
            torch.autograd.backward(expected, [*map(torch.tensor, dys)])
    exact = dict(theirs.named_parameters())
    grads = [(p.grad, exact[key].grad) for key, p in ours.named_parameters()]
    for y, z in [*zip(found, expected, strict=True), *grads]:
        np.testing.assert_allclose(y.numpy(), z.detach().numpy(), 1e-4, 1e-4, strict=True)


IMAGES, STEPS = normal(3, 9, 5, 5), normal(3, 5, 7)

TWINS = [
    ("GroupNorm", (3, 9), IMAGES),
    ("Embedding", (11, 9, -2), np.array([1, 9, 3, 1, 9], np.int32)),
    *(
        pytest.param(*twin, marks=FULL)
        for twin in [
            ("GRU", (7, 9, 2, True, True, 0.0, True), STEPS),
            ("Conv1d", (5, 3, 4, 1, "same", 1, 1, True, "reflect"), STEPS),
            ("ConvTranspose2d", (3, 5, 3, 2, 1, 1), IMAGES[:, :3]),
            ("RNNCell", (7, 9, False, "relu"), STEPS[0]),
            ("GRUCell", (7, 9), STEPS[0]),
            ("LSTMCell", (7, 9), STEPS[0]),
            ("PixelShuffle", (3,), IMAGES),
            ("Upsample", (None, 2), IMAGES[:, :3]),
            ("AdaptiveAvgPool2d", (3,), IMAGES[:, :3]),
            ("AdaptiveMaxPool2d", (1,), IMAGES[:, :3]),
            ("PReLU", (7,), STEPS[0]),
            ("RMSNorm", (7,), STEPS),
            ("LayerNorm", (7,), STEPS),
            ("GELU", (), STEPS),
            ("SiLU", (), STEPS),
            ("LeakyReLU", (0.3,), STEPS),
            ("RNN", (7, 9, 2), STEPS),
            ("LSTM", (7, 9, 3, False, False, 0.0, True), STEPS),
            ("Conv2d", (9, 9, 3, 1, (2, 1), 1, 9, True, "circular"), IMAGES),
            ("Conv2d", (9, 18, (2, 4), 1, "same", 1, 9, True, "replicate"), IMAGES),
        ]
    ),
]


@pytest.mark.parametrize(("name", "args", "x"), TWINS, ids=lambda x: x if type(x) is str else "")
def test_a_layer_equals_pytorchs(name, args, x):
    check(getattr(nn, name)(*args), getattr(T, name)(*args), x)


@FULL
@pytest.mark.parametrize(("channels", "groups"), [(6, 3), (9, 9)])
def test_a_grouped_transposed_convolution_equals_pytorchs(channels, groups):
    check(*(x.ConvTranspose2d(9, channels, 4, 2, 1, groups=groups) for x in (nn, T)), IMAGES)


def test_instance_norm_equals_pytorchs():
    check(nn.InstanceNorm(9), T.InstanceNorm2d(9, affine=True), IMAGES)


QUERIES, KEYS = normal(3, 5, 21), normal(3, 9, 21)
PADDING = np.arange(9) >= np.array([[9], [3], [6]])
FUTURE = np.triu(np.ones((5, 9), bool), 1)


@pytest.mark.parametrize(
    ("settings", "inputs", "options"),
    [
        ({}, (QUERIES,) * 3, {}),
        *(
            pytest.param(*case, marks=FULL)
            for case in [
                ({}, (QUERIES, KEYS, KEYS), {"key_padding_mask": PADDING, "attn_mask": FUTURE}),
                ({"bias": False}, (QUERIES,) * 3, {"need_weights": True}),
                ({}, (QUERIES, KEYS, KEYS), {"need_weights": True, "average_attn_weights": True}),
                ({"kdim": 7, "vdim": 7}, (QUERIES, STEPS, STEPS), {"attn_mask": normal(9, 5, 5)}),
                (
                    {"add_bias_kv": True, "add_zero_attn": True},
                    (QUERIES, KEYS, KEYS),
                    {"key_padding_mask": PADDING, "attn_mask": FUTURE, "is_causal": True},
                ),
            ]
        ),
    ],
)
def test_attention_equals_pytorchs(settings, inputs, options):
    theirs = T.MultiheadAttention(21, 3, batch_first=True, **settings)
    options = {"need_weights": False, "average_attn_weights": False} | options
    check(nn.MultiHeadAttention(21, 3, **settings), theirs, *inputs, **options)


def test_a_two_layer_lstm_follows_pytorch_for_ten_steps():
    """Each step goes on from the state that the one before left."""
    ours, theirs = nn.LSTM(7, 9, 2), T.LSTM(7, 9, 2).double()
    share_weights(ours, theirs)
    gm, optimizer = GradManager().attach(ours.parameters()), optim.SGD(ours.parameters(), 1.0)
    torch_optimizer, state, torch_state, losses = (
        torch.optim.SGD(theirs.parameters(), 1.0),
        None,
        None,
        [],
    )
    for step in range(10):
        x, target = normal(5, 3, 7, seed=step), np.full((5, 3, 9), 0.5, np.float32)
        with gm:
            out, state = ours(Tensor(x), state)
            gm.backward(loss := F.square_loss(out, Tensor(target)))
        optimizer.step().clear_grad()
        out, torch_state = theirs(torch.tensor(x).double(), torch_state)
        expected, torch_state = (out - 0.5).square().mean(), [x.detach() for x in torch_state]
        torch_optimizer.zero_grad()
        expected.backward()
        torch_optimizer.step()
        assert loss.item() == pytest.approx(expected.item(), 1e-5)
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


@FULL
def test_dropout_applies_only_in_training():
    x = Tensor(STEPS)
    for layer in (nn.Dropout(0.5), nn.GRU(7, 9, 2, dropout=0.5)):
        first, second = (leaves(layer(x))[0].numpy() for _ in range(2))
        assert (first != second).any()
        np.testing.assert_array_equal(*(leaves(layer.eval()(x))[0].numpy() for _ in range(2)))


def test_an_embedding_starts_as_asked():
    assert not nn.Embedding(11, 9, padding_idx=3).weight.numpy()[3].any()
    frozen = nn.Embedding(5, 7, max_norm=2.5, initial_weight=STEPS[0], freeze=True)
    lengths = np.linalg.norm(STEPS[0], axis=1, keepdims=True)
    assert lengths.min() < 2.5 < lengths.max() and not frozen.weight.requires_grad
    expected = STEPS[0] / np.maximum(lengths / 2.5, 1)
    np.testing.assert_allclose(frozen(F.arange(5)).numpy(), expected, rtol=1e-6)


def test_the_pad_layer_pads():
    padded = nn.Pad([(1, 0), (0, 2)], constant_val=3)(Tensor(STEPS[0]))
    np.testing.assert_array_equal(
        padded.numpy(), np.pad(STEPS[0], [(1, 0), (0, 2)], constant_values=3)
    )


@pytest.mark.parametrize(
    "shape", [(7, 7), *(pytest.param(x, marks=FULL) for x in [(5, 3, 3), (9, 5)])]
)
def test_orthogonal_weights(shape):
    weight = F.zeros(shape)
    nn.init.orthogonal_(weight, gain=2)
    singular_values = np.linalg.svd(weight.numpy().reshape(shape[0], -1), compute_uv=False)
    np.testing.assert_allclose(singular_values, 2, rtol=1e-5)


@pytest.mark.parametrize(("mean", "std", "a", "b"), [(0, 1, -2, 2), (1, 2, 2, 9), (0, 0.02, -2, 2)])
def test_truncated_normal_weights(mean, std, a, b):
    weight = F.zeros(20_001)
    nn.init.trunc_normal_(weight, mean, std, a, b)
    values, whole = weight.numpy(), np.random.default_rng(0).normal(mean, std, 10**6)
    assert a <= values.min() and values.max() <= b
    shares = np.linspace(0.05, 0.95, 10)
    expected = np.quantile(whole[(whole >= a) & (whole <= b)], shares)
    np.testing.assert_allclose(np.quantile(values, shares), expected, atol=0.05 * std)
