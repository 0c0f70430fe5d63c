"""Edges of the op library that no row of the table draws, and what it says of bad input."""

import numpy as np
import pytest

import tilegrad
import tilegrad.functional as F
from tilegrad import Tensor, nn, random
from tilegrad.amp import autocast
from tilegrad.autodiff import GradManager
from tilegrad.testing import checked


def data(*shape, dtype="float32"):
    return Tensor(np.ones(shape), dtype)


def test_dropout_keeps_its_share_and_backward_uses_its_mask(each_device):
    x = data(20_001)
    with GradManager().attach(x) as gm:
        y = F.dropout(x, 0.25)
        again = F.dropout(x, 0.25)
        gm.backward(y, data(20_001))
    assert set(y.tolist()) == {0, np.float32(1 / 0.75)}
    assert y.numpy().mean() == pytest.approx(1, abs=0.02)
    assert x.grad.tolist() == y.tolist() != again.tolist()
    assert not F.dropout(x, 1).numpy().any()


@pytest.mark.parametrize(
    ("rows", "count", "replacement"), [(9001, 1, False), (9001, 3, False), (3, 3001, True)]
)
def test_multinomial_follows_the_weights(rows, count, replacement):
    weights = np.array([2, 0, 5, 1, 0], np.float32)
    with checked():
        drawn = random.multinomial(Tensor(np.tile(weights, (rows, 1))), count, replacement).numpy()
    assert (drawn.shape, drawn.dtype) == ((rows, count), "int32")
    first = drawn.ravel() if replacement else drawn[:, 0]
    np.testing.assert_allclose(np.bincount(first, minlength=5) / len(first), weights / 8, atol=0.02)
    assert weights[drawn].all()
    assert replacement or (np.diff(np.sort(drawn)) > 0).all()


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_is_one_launch_and_the_counters(replacement):
    weights = Tensor(np.where(np.arange(2 * 2053) % 1000 < 2, 3e38, 0).reshape(2, -1))
    with checked(), tilegrad.profile() as profile:
        drawn = random.multinomial(weights, 4, replacement).numpy()
    assert len(profile.launches) == 2
    assert np.take_along_axis(weights.numpy(), drawn, 1).all()


def test_multinomial_sorts_when_it_draws_very_many():
    drawn = random.multinomial(F.arange(4001.0), 4000).numpy()
    assert sorted(drawn) == [*range(1, 4001)]
    assert drawn[:1000].mean() > 2400 > 1200 > drawn[-1000:].mean()


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("weights", [[0, 0, 0], [2, -1, 1], [1, np.nan, 1], [1, np.inf, 1]])
def test_multinomial_reports_weights_that_it_cannot_draw_from(weights, replacement):
    with checked(), pytest.raises(IndexError, match=r"^multinomial: "):
        random.multinomial(Tensor([weights], "float32"), 2, replacement).numpy()


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("embedding", lambda index: F.embedding(index, data(3, 3))),
        ("gather", lambda index: F.gather(data(3), 0, index)),
        ("scatter", lambda index: F.scatter(data(3), 0, index, data(3))),
        ("one_hot", lambda index: F.one_hot(index, 3)),
        ("indexing_one_hot", lambda index: F.indexing_one_hot(data(3, 3), index)),
        pytest.param(
            "warp_perspective",
            lambda index: F.warp_perspective(data(3, 1, 2, 2), data(3, 3, 3), 2, index),
            marks=pytest.mark.full,
        ),
    ],
)
def test_an_index_out_of_range_names_its_op(op, call):
    with pytest.raises(IndexError, match=f"^{op}: an index was out of range"):
        call(Tensor([0, 3, 1])).numpy()
    call(Tensor([0, 2, 1])).numpy()


@pytest.mark.full
@pytest.mark.parametrize(("power", "expected"), [(0.5, [0, 3, -1.5]), (-1, [0, 0, 0])])
def test_a_norm_below_one_has_a_gradient_beside_a_zero(power, expected):
    x = Tensor([0.0, 1, -4])
    with GradManager().attach(x) as gm:
        gm.backward(F.norm(x, power))
    np.testing.assert_allclose(x.grad.numpy(), expected, 1e-6)


@pytest.mark.full
@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: F.l1_loss(Tensor([1, 9], "uint8"), Tensor([2, 6], "uint8")), 2),
        (lambda: F.square_loss(Tensor([100, 0], "uint8"), Tensor([0, 200], "uint8")), 25_000),
        (lambda: F.square_loss(Tensor([257, 1], "float16"), data(2, dtype="float16")), 32_768),
        (lambda: F.dot(Tensor([200, 200], "uint8"), Tensor([2, 2], "uint8")), 800),
        (lambda: F.einsum("i,i,i", *[Tensor([100, -50], "int8")] * 3), 875_000),
        (lambda: F.scatter(data(3), 0, [1], np.float32(2)), [1, 2, 1]),
        (lambda: F.scatter(data(3), 0, [1, 2], Tensor(2.0)), [1, 2, 2]),
        (lambda: F.linspace(0.1, 0.7, 7)[::6], np.float32([0.1, 0.7])),
        (lambda: F.linspace(2, 4, 5), [2, 2.5, 3, 3.5, 4]),
        (lambda: F.eye(3, 5), np.eye(3, 5)),
        (lambda: F.meshgrid(Tensor([1, 2, 3]), Tensor([4, 5, 6]))[0][0], [1, 2, 3]),
        (lambda: F.meshgrid(Tensor([1, 2, 3]), Tensor([4]), indexing="ij")[0], [[1], [2], [3]]),
        (lambda: F.repeat(Tensor([1.0, 2, 3]), [2, 0, 1]), [1, 1, 3]),
        (lambda: F.topk(Tensor([5.0, 2, 7]), 2, kth_only=True)[0], 5),
        (
            lambda: F.topk_accuracy(Tensor([[1.0, 2, 3]] * 5), [2, 1, 1, 0, 0], (1, 2))[1],
            np.float32(0.6),
        ),
        (lambda: F.logsumexp(Tensor([-np.inf] * 3), 0), -np.inf),
        (lambda: F.logsumexp(Tensor([1000.0, 0, 0]), 0), 1000),
        (lambda: F.norm(Tensor([3.0, 0, 4]), 0), 2),
        (lambda: F.all(data(0)), True),
        (
            lambda: F.binary_cross_entropy(Tensor([0.0, 1, 1]), [1, 0, 1], False, "none"),
            [100, 100, 0],
        ),
        (lambda: F.left_shift(Tensor([1, 1, 1]), Tensor([3, 32, -1])), [8, 0, 0]),
    ],
)
def test_a_small_case(compute, expected):
    np.testing.assert_array_equal(compute().numpy(), expected)


def test_norm_has_no_slope_at_zero():
    x = Tensor([0.0, 0.0, 0.0])
    with GradManager().attach(x) as gm:
        gm.backward(F.norm(x))
    assert x.grad.tolist() == [0, 0, 0]


def test_an_unused_part_of_a_split_has_a_gradient_of_zero():
    x = data(9)
    with GradManager().attach(x) as gm:
        gm.backward(F.split(x, 3)[1], data(3))
    assert x.grad.tolist() == [0, 0, 0, 1, 1, 1, 0, 0, 0]


def test_layer_norm_keeps_a_small_deviation_about_a_large_mean():
    x = Tensor(np.random.default_rng(0).normal(1e4, 1, (5, 101)))
    np.testing.assert_allclose(F.layer_norm(x, 101, False).numpy().std(1), 1, rtol=1e-4)


def test_layer_norm_of_a_flat_row_is_zero():
    x = Tensor(np.random.default_rng(0).normal(size=(5, 1)).repeat(101, 1))
    assert not F.layer_norm(x, 101, False).numpy().any()


@pytest.mark.full
def test_a_warp_picks_its_images_and_survives_a_singular_matrix():
    images = Tensor(np.arange(45.0).reshape(1, 3, 3, 5) + 100 * np.arange(3)[:, None, None, None])
    mat = Tensor([np.eye(3), np.eye(3), np.zeros((3, 3))])
    with checked():
        warped = F.warp_perspective(images, mat, (3, 5), mat_idx=[2, 0, 1]).numpy()
    np.testing.assert_array_equal(warped[:2], images.numpy()[[2, 0]])


@pytest.mark.parametrize(
    ("f", "given", "result"),
    [
        (lambda x: F.scaled_dot_product_attention(x, x, x), "float32", "float16"),
        (lambda x: F.layer_norm(x, 7, False), "float16", "float32"),
        (lambda x: F.cumsum(x, 0), "float16", "float32"),
        (F.norm, "float16", "float32"),
        *(
            pytest.param(f, "float32", "float16", marks=pytest.mark.full)
            for f in [
                lambda x: nn.LSTM(7, 9)(x[None])[1][1],
                lambda x: nn.GRU(7, 9)(x[None])[0],
                lambda x: nn.ConvTranspose2d(1, 3, 3)(x[None, None]),
                lambda x: nn.MultiHeadAttention(7, 1)(*[x[None]] * 3, attn_mask=data(5, 5))[0],
            ]
        ),
    ],
)
def test_autocast_follows_pytorchs_lists(f, given, result):
    with autocast():
        assert f(data(5, 7, dtype=given)).dtype == result


INTEGERS = {"dtype": "int32"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.concat([]), "concat: needs at least one"),
        (lambda: F.concat([data(2, 3), data(2, 4)]), r"only along axis 0, got \(2, 3\) and \(2, 4"),
        (lambda: F.stack([data(2), data()]), r"stack: the shapes must be equal"),
        (lambda: F.split(data(4), [3, 1]), "split: the places must rise from 0 to 4"),
        (lambda: F.split(data(4), 0), "at least 1, got 0"),
        (lambda: F.pad(data(2, 2), [(1, 1)]), r"pad: the shape \(2, 2\) needs 2 pairs"),
        (lambda: F.pad(data(2), [(1, 1)], "mirror"), "one of constant, reflect"),
        (lambda: F.gelu(data(2), "fast"), "gelu: approximate must be one of none, tanh"),
        (lambda: F.prelu(data(2, 3, 4), data(4)), "needs 1 or 3 slopes, got 4"),
        (lambda: F.dropout(data(2), 1.5), "drop_prob must be from 0 to 1"),
        (lambda: F.left_shift(data(2), 1), "left_shift: the operands must be integers"),
        (lambda: F.layer_norm(data(2, 3), 4, False), r"must end with \(4,\), got \(2, 3\)"),
        (lambda: F.layer_norm(data(2, 3), 3, data(3), data(3)), "affine must be True or False"),
        (lambda: F.group_norm(data(2, 4, 3), 3, False), "4 channels do not divide into 3"),
        (lambda: F.group_norm(data(2, 4, 3), 2, True, data(3)), r"weight must have the shape \(4,"),
        (lambda: F.embedding(data(2), data(4, 3)), "indices must be integers, got float32"),
        (lambda: F.gather(data(2, 3), 1, data(3, 1, **INTEGERS)), "longer only along axis 1"),
        (lambda: F.embedding([0], data(4, 3), 0.5), "embedding: padding_idx must be integers"),
        (lambda: F.embedding([0], data(4, 3), max_norm=-1), "max_norm must be above 0, got -1"),
        (lambda: F.einsum(data(2), [0]), "einsum: the equation must be a string"),
        (lambda: F.interpolate(data(1, 1, 2, 2), scale_factor=np.inf), "interpolate: scale_factor"),
        (lambda: F.interpolate(data(1, 1, 2, 2), None, "nearest"), "interpolate: scale_factor"),
        (lambda: nn.Embedding(-1, 2), "Embedding: a size cannot be negative"),
        (lambda: nn.MultiHeadAttention(4, 2.0), "MultiHeadAttention: num_heads must be integers"),
        (lambda: nn.MultiHeadAttention(0, 2), "embed_dim must be an integer of at least 1"),
        (lambda: F.topk(data(3), 4), "topk: k is 4"),
        (lambda: F.einsum("ij,jk", data(2, 3), data(4, 5)), "einsum: j in 'ij,jk'"),
        (lambda: F.einsum("ij->k", data(2, 3)), "letters must be distinct and used"),
        (lambda: F.einsum("ijk", data(2, 3)), r"'ijk' does not fit the shape \(2, 3\)"),
        (lambda: F.interpolate(data(1, 1, 2, 2)), "either size or scale_factor"),
        (lambda: F.interpolate(data(1, 1, 2, 2), scale_factor=0.1), "cannot resize"),
        (lambda: F.warp_affine(data(1, 1, 2, 2), data(3, 3), 2), r"the shape \(1, 2, 3\)"),
        (lambda: F.nms(data(3, 5), data(3), 0.5), r"boxes \(N, 4\) and scores \(N,\)"),
        (lambda: F.conv1d(data(1, 3, 5), data(2, 4, 3)), r"conv1d: .* \(N, 4, L\)"),
        (lambda: F.conv_transpose2d(data(1, 3, 2, 2), data(2, 3, 3, 3)), "does not fit the weight"),
        (lambda: F.binary_cross_entropy(data(3, 1), data(3)), r"the shape \(3, 1\), got \(3,\)"),
        (lambda: F.scaled_dot_product_attention(data(2, 3), data(2, 4), data(2, 4)), "L, E"),
        (lambda: F.scaled_dot_product_attention(*[data(2, 3)] * 3, data(3, 3)), "attn_mask"),
        (lambda: nn.MultiHeadAttention(4, 2)(*[data(3, 4)] * 3), r"needs \(N, L, 4\)"),
        (lambda: nn.LSTM(7, 9)(data(5, 7)), r"LSTM: the input must have the shape \(L, N, 7\)"),
        (lambda: nn.LSTM(7, 9)(data(5, 3, 7), data(1, 3, 9)), r"a pair \(h, c\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
