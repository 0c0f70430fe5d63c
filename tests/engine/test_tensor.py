"""Tensors are values, and take data as users have it."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilegrad.functional as F
from tilegrad import Parameter, Tensor


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1.5], "float32"),
        ([1], "int32"),
        ([True], "bool"),
        (np.float16(2), "float16"),
        (np.array([7], np.uint16), "int32"),
        (np.array([1, 2], ">i2")[::-1], "int16"),
    ],
)
def test_data_keeps_its_values_in_a_supported_dtype(data, dtype):
    x = Tensor(data)
    assert (x.dtype, x.tolist()) == (np.dtype(dtype), np.asarray(data).tolist())


@pytest.mark.parametrize(
    ("data", "dtype"), [(2**31, None), (1e39, None), (256, "uint8"), (-1, "uint8"), (2**70, None)]
)
def test_a_value_that_does_not_fit_never_wraps(data, dtype):
    with pytest.raises(OverflowError, match="does not fit"):
        Tensor(data, dtype)


def test_results_have_megengines_dtypes():
    half, brain, whole = Tensor([1], "float16"), Tensor([1], "bfloat16"), Tensor([3])
    results = half + 1.5, half + brain, whole / 2, whole * 1.5, (whole > 0).sum(), F.arange(3)
    names = ["float16", "float32", "float32", "float32", "int32", "int32"]
    assert [y.dtype.name for y in results] == names


@pytest.mark.parametrize("kind", [Tensor, Parameter])
def test_no_holder_sees_a_later_write(kind):
    data = np.ones((2, 3), np.float32)
    x = kind(data)
    holders = [x.detach(), x.T, x[0], x.reshape(-1), x.numpy(), copy.copy(x), Tensor(x), data]
    x += 1
    x[0] = 5
    assert x.tolist() == [[5] * 3, [2] * 3]
    assert all((np.asarray(holder) == 1).all() for holder in holders)
    view = x[1]
    view[:2] = 9
    assert x.tolist() == [[5] * 3, [2] * 3]


def test_a_parameter_keeps_its_address_shape_and_dtype():
    p = Parameter([1.0, 2.0])
    address, before = p._storage.address, p.detach()
    p.set_value(3)
    assert (p._storage.address, p.tolist(), before.tolist()) == (address, [3, 3], [1, 2])
    with pytest.raises(ValueError, match=r"cannot broadcast the shape \(3,\) to \(2,\)"):
        p.set_value([1, 2, 3])
    with pytest.raises(AttributeError, match="set_value"):
        p.data = before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_stands_alone(duplicate):
    p = Parameter(Tensor([[1.0, 2.0], [3.0, 4.0]]).T, name="p")
    twin = duplicate(p)
    p += 1
    assert (type(twin), twin.name, twin.tolist()) == (Parameter, "p", [[1, 3], [2, 4]])
    assert twin._layout is p._layout


def test_an_op_keeps_its_input_while_another_thread_replaces_it():
    x, done = F.full(1 << 20, 1.0), threading.Event()

    def replace():
        while not done.is_set():
            x.set_value(F.full(1 << 20, 1.0))
            F.full(1 << 20, 5.0)  # it takes the memory that `x` has just left

    with ThreadPoolExecutor(1) as pool:
        replacing = pool.submit(replace)
        try:
            least = {(-x).numpy().min() for _ in range(100)}
        finally:
            done.set()
    replacing.result()
    assert least == {-1}
