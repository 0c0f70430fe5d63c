"""Indexing reads, writes and differentiates as NumPy indexes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import tilegrad
from tests.devices import default_device
from tilegrad import Parameter, Tensor
from tilegrad.autodiff import GradManager
from tilegrad.engine.device.cpu.device import CpuDevice
from tilegrad.kernels.target import Target

SHAPE = (3, 5, 3)
MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 0, 0, 1]], bool)
ALL = slice(None)

INDICES = [
    1,
    (-1, slice(None, None, -2), None),
    (..., 0),
    (),
    np.int64(2),
    slice(2, 1),
    [2, 0, 2],
    [],
    range(2),
    np.array([[0, -1], [2, 0]]),
    ([0, 2], [1, 1], [2, 0]),
    ([[0], [2]], [1, 4, 1]),
    (ALL, [4, 4, 0]),
    (ALL, [1, 3], [0, 2]),
    ([0, 2], ALL, [1, 1]),
    (1, ALL, [0, 2]),
    (ALL, 1, [0, 2]),
    (ALL, [0, 1], ..., [0, 2]),
    (None, [0, 0], slice(1, 4)),
    MASK,
    (MASK, 1),
    (MASK, [2]),
    (ALL, MASK.T),
    (..., [True, False, True]),
    np.zeros(3, bool),
    True,
    (ALL, False),
]


def numbered(shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def on_device(index):
    if isinstance(index, tuple):
        return tuple(map(on_device, index))
    return Tensor(index) if isinstance(index, list | np.ndarray) and np.size(index) else index


def assert_equal(tensor, array):
    np.testing.assert_array_equal(tensor.numpy(), np.asarray(array, tensor.dtype), strict=True)


def check_read(data, index):
    x, weights = Tensor(data), numbered(data[index].shape)
    with GradManager().attach(x) as gm:
        y = x[index]
        gm.backward(y, weights)
    expected = np.zeros_like(data)
    np.add.at(expected, index, weights)
    assert_equal(y, data[index])
    assert_equal(x.grad, expected)


def check_write(data, index, values):
    """Each of `values` is another negative number, which shows where it went."""
    x, v, expected, weights = Tensor(data), Tensor(values), data.copy(), numbered(data.shape)
    expected[index] = values
    with GradManager().attach([x, v]) as gm:
        y = +x
        y[index] = v
        gm.backward(y, weights)
    assert_equal(y, expected)
    assert_equal(x, data)
    assert_equal(x.grad, np.where(expected < 0, 0, weights))
    assert_equal(v.grad, np.reshape([weights[expected == n].sum() for n in values.flat], v.shape))


@pytest.mark.parametrize("index", INDICES, ids=str)
@pytest.mark.parametrize("convert", [lambda index: index, on_device], ids=["host", "device"])
def test_reading_and_writing(index, convert):
    data = numbered(SHAPE)
    x = Tensor(data)
    assert_equal(x[convert(index)], data[index])
    for value in (-numbered(data[index].shape), 0):
        x[convert(index)] = data[index] = value
        assert_equal(x, data)


@pytest.mark.parametrize(
    "index",
    [
        *([2, 0, 2], ([[0], [2]], [1, 4, 1]), (1, ALL, [0, 2]), MASK, []),
        *(pytest.param(index, marks=pytest.mark.full) for index in INDICES),
    ],
    ids=str,
)
def test_gradients_of_reading_and_writing(index):
    data = numbered(SHAPE)
    check_read(data, index)
    check_write(data, index, -numbered(data[index].shape))
    check_write(data, index, np.array(-1, np.float32))


@given(st.data())
@settings(max_examples=8)
def test_drawn_slices(data):
    index = data.draw(npst.basic_indices((5, 3), allow_newaxis=True))
    check_read(numbered((5, 3)), index)


@pytest.mark.parametrize("columns", [(), (3,), (35,)])
@pytest.mark.parametrize(("rows", "count"), [(1, 2500), (7, 2500), (3000, 701), (5, 1)])
def test_the_gradient_sums_repeated_rows(rows, count, columns):
    rng = np.random.default_rng(0)
    index = rng.integers(-rows, rows, count)
    weights = rng.integers(-9, 9, (count, *columns)).astype(np.float32)
    expected = np.zeros((rows, *columns), np.float32)
    x = Tensor(expected)
    with GradManager().attach(x) as gm:
        gm.backward(x[Tensor(index)], weights)
    np.add.at(expected, index, weights)
    assert_equal(x.grad, expected)


def test_a_gradient_repeats_bit_for_bit_and_sums_halves_in_float32():
    index, grads = Tensor(np.arange(9001) % 2), []
    weights = np.random.default_rng(0).uniform(0, 1, 9001).astype(np.float16)
    for _ in range(2):
        x = Tensor([0, 0], "float16")
        with GradManager().attach(x) as gm:
            gm.backward(x[index], weights)
        grads.append(x.grad.numpy())
    np.testing.assert_array_equal(*grads)
    exact = [weights[start::2].sum(dtype=np.float64) for start in (0, 1)]
    np.testing.assert_allclose(grads[0], exact, rtol=2**-10)


def test_an_infinite_gradient_stays_in_its_row():
    x = Tensor([0.0, 0.0, 0.0])
    with GradManager().attach(x) as gm:
        gm.backward(x[[1, 0, 2, 1]], [1, np.inf, np.nan, 2])
    assert_equal(x.grad, [np.inf, 3, np.nan])


def test_a_mask_longer_than_a_block_of_blocks():
    mask = np.random.default_rng(0).random(1024 * 1025 + 5) < 0.01
    data = np.arange(mask.size, dtype=np.float32)
    assert_equal(Tensor(data)[Tensor(mask)], data[mask])


def test_the_last_of_many_writes_wins():
    index, expected = np.random.default_rng(0).integers(0, 50, 5001), np.zeros(51, np.float32)
    x = Tensor(expected)
    x[index] = expected[index] = numbered(5001)
    assert_equal(x, expected)


def test_strides_of_the_tensor_and_of_the_index_count():
    data, index = numbered(SHAPE), np.array([0, 9, 2, 9, 1], np.int32)
    assert_equal(Tensor(data).T[::-1][Tensor(index)[::2]], data.T[::-1][index[::2]])
    assert_equal(Tensor(data).T[:, Tensor(MASK).T], data.T[:, MASK.T])


@pytest.mark.parametrize(("dtype", "index_dtype"), [("bool", "uint8"), ("int64", "int64")])
def test_other_dtypes(dtype, index_dtype):
    data = (np.arange(201) % 3 * (2**60 + 1)).astype(dtype)
    x, index = Tensor(data, dtype), Tensor([200, 3, 1], index_dtype)
    assert_equal(x[index], data[[200, 3, 1]])
    x[index] = data[[200, 3, 1]] = data[:3].copy()
    assert x.dtype == dtype
    assert_equal(x, data)


def test_a_tensor_of_one_integer_indexes_as_the_integer():
    data = numbered(SHAPE)
    assert_equal(Tensor(data)[:, Tensor(-2)], data[:, -2])
    assert_equal(Tensor(data)[Tensor(1) : Tensor(3)], data[1:3])


def test_filling_by_a_mask_reads_nothing_back(monkeypatch):
    x = Tensor([1.0, -2.0, 3.0])
    with monkeypatch.context() as patch:
        patch.delattr(Tensor, "numpy")
        x[x < 0] = 0
    assert_equal(x, [1, 0, 3])


def test_a_parameter_is_written_in_place_and_its_views_keep_their_values():
    w = Parameter([1.0, 2.0, 3.0])
    address, view = w._storage.address, w[1:]
    w[[2, 0]] = w[:2]
    assert w._storage.address == address
    assert_equal(w, [2, 2, 1])
    assert_equal(view, [2, 3])


@pytest.mark.parametrize("bad", [3, -4, 2**31 - 1])
def test_a_bad_index_on_the_device_touches_nothing_and_raises_at_the_next_read(bad):
    x, index = Tensor([1.0, 2.0, 3.0]), Tensor([bad, 1])
    with GradManager().attach(x) as gm:
        y = x[index]
        gm.backward(y)
    x[index] = Tensor([8.0, 9.0])
    with pytest.raises(IndexError, match="indexing: an index was out of range"):
        y.numpy()
    assert_equal(y, [0, 2])
    assert_equal(x.grad, [0, 1, 0])
    assert_equal(x, [1, 9, 3])


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (3, "index 3 is out of range for axis 0 of size 3"),
        ((ALL, [0, -6]), "index -6 is out of range for axis 1 of size 5"),
        ([2**40], "out of range"),
        ((0, 0, 0, 0), "4 indices are too many"),
        ((MASK, MASK), "4 indices are too many"),
        ((..., ...), "one ellipsis"),
        (MASK.T, r"mask of shape \(5, 3\) does not fit"),
        (([0, 1], [0, 1, 2]), "do not broadcast"),
        (1.0, "got 1.0"),
        ("a", "got 'a'"),
        ([0.5], "got float64 values"),
    ],
    ids=str,
)
def test_a_bad_index_on_the_host_raises_at_once(index, message):
    x = Tensor(numbered(SHAPE))
    with pytest.raises(IndexError, match=message):
        x[index]
    with pytest.raises(IndexError, match=message):
        x[index] = 0


@pytest.mark.parametrize("index", [0, [0, 1], MASK], ids=str)
@pytest.mark.filterwarnings("ignore:this write is lost")
def test_a_value_that_does_not_fit_raises(index):
    with pytest.raises(ValueError, match=r"item assignment: cannot broadcast the shape \(2,\)"):
        Tensor(numbered(SHAPE))[index] = [1, 2]


def test_an_embeddings_gradient_takes_few_launches():
    table = Tensor(np.zeros((256, 35), np.float32))
    with GradManager().attach(table) as gm:
        y = table[Tensor(np.zeros((32, 64), np.int32))]
        with tilegrad.profile() as profile:
            gm.backward(y, y)
    assert len(profile.launches) <= 6


def check_every_kernel():
    data, index = numbered((5, 3)), np.arange(201) % 4 - 1
    check_read(data, index)
    check_write(data, index, -numbered((201, 3)))
    check_read(data, MASK[0])


def test_every_kernel_on_every_device(each_device):
    check_every_kernel()


@pytest.mark.full
def test_every_kernel_with_64_bit_offsets():
    with default_device(CpuDevice(Target(0, 2, 0, narrow_index_limit=0))):
        check_every_kernel()


@pytest.mark.parametrize(
    "use",
    [
        lambda parts: Tensor([0.0, 0.0]).__setitem__(ALL, parts),
        lambda parts: Tensor([0.0, 0.0]).set_value(parts),
        lambda parts: Tensor([0.0, 0.0]) + parts,
        tilegrad.functional.mean,
    ],
)
@pytest.mark.filterwarnings("ignore:this write is lost")
def test_a_list_does_not_swallow_the_gradients_of_its_tensors(use):
    x = Tensor([1.0, 2.0])
    with GradManager().attach(x):
        use([x[0].detach(), 1.0])
        with pytest.raises(TypeError, match=r"join them with F\.stack"):
            use([x[0], x[1]])
