"""DLPack, and data as users have it."""

import gc

import ml_dtypes
import numpy as np
import pytest
import torch

from tilegrad import Parameter, Tensor, from_dlpack
from tilegrad.engine.device import foreign, get_device
from tilegrad.engine.tensor import wrap

VALUES = np.arange(24).reshape(2, 3, 4) % 7
DTYPES = ["float32", "float16", "bfloat16", "int32", "int16", "int8", "uint8", "bool"]


class OnlyDLPack:
    """An array of some other library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_goes_to_torch_and_back(dtype):
    x = Tensor(VALUES, dtype)
    theirs = torch.from_dlpack(x)
    assert theirs.dtype == getattr(torch, dtype)
    assert theirs.tolist() == x.tolist()
    for source in (theirs, OnlyDLPack(theirs)):
        back = from_dlpack(source)
        assert (back.dtype, back.tolist()) == (x.dtype, x.tolist())


@pytest.mark.parametrize("index", [np.s_[1], np.s_[:, ::-1, 1::2], np.s_[1, 2, 3], np.s_[:, :0]])
def test_views_are_exported_and_imported(index):
    array = VALUES.astype(np.float32)
    exported = np.from_dlpack(Tensor(array, device="cpu")[index])
    np.testing.assert_array_equal(exported, array[index], strict=True)
    imported = from_dlpack(OnlyDLPack(np.asarray(array[index])))
    np.testing.assert_array_equal(imported.numpy(), array[index], strict=True)


def test_neither_side_sees_the_others_writes():
    ours = Parameter([1.0, 2.0])
    theirs = torch.from_dlpack(ours)
    back = from_dlpack(theirs)
    theirs += 10
    ours += 100
    assert (ours.tolist(), theirs.tolist(), back.tolist()) == ([101, 102], [11, 12], [1, 2])


def test_an_export_outlives_its_tensor(each_device):
    theirs = torch.from_dlpack(Tensor([1.0, 2.0]))
    gc.collect()
    others = [Tensor([7.0, 7.0]) for _ in range(8)]
    assert theirs.tolist() == [1, 2] != others[0].tolist()


def test_sharing_is_refused():
    with pytest.raises(BufferError, match="copy=False"):
        Tensor([1.0]).__dlpack__(copy=False)
    with pytest.raises(BufferError, match="copy=False"):
        from_dlpack(np.ones(2), copy=False)
    with pytest.raises(TypeError, match="__dlpack__, got list"):
        from_dlpack([1.0])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1, 1:, ::2],
        lambda x: x[1, 2, 3],
        lambda x: x[0, 0].expand(5, 4),
        lambda x: x[:0],
    ],
)
def test_the_copy_that_stays_on_a_device_keeps_strides(view):
    theirs = view(torch.tensor(VALUES, dtype=torch.float32))
    storage, layout = foreign.copy_in(theirs, get_device("cpu"))
    np.testing.assert_array_equal(wrap(storage, 0, layout).numpy(), theirs.numpy(), strict=True)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1.0, 2, 3], "float32"),
        (range(1, 4), "int32"),
        (np.array([1, 2, 3], np.float64), "float32"),
        (np.array([1, 2, 3], ">f4"), "float32"),
        (np.array([1, 2, 3], ">f2"), "float16"),
        (np.array([1, 2, 3], ">i8"), "int32"),
        (np.array([1, 2, 3], np.uint16), "int32"),
        (np.array([3, 2, 1], np.float32)[::-1], "float32"),
        (read_only(np.array([1, 2, 3], np.int8)), "int8"),
        (np.frombuffer(b"\0" + np.float32([1, 2, 3]).tobytes(), "f4", offset=1), "float32"),
        (torch.tensor([1.0, 2, 3], requires_grad=True) * 1, "float32"),
        (torch.tensor([1, 2, 3], dtype=torch.bfloat16), "bfloat16"),
        (torch.tensor([1, 2, 3], dtype=torch.float64), "float32"),
        (torch.tensor([1, 0, 2, 0, 3])[::2], "int32"),
    ],
)
def test_data_as_users_have_it(data, dtype):
    made = [Tensor(data), *([from_dlpack(data)] if hasattr(data, "__dlpack__") else [])]
    for x in made:
        assert (x.dtype, x.tolist()) == (dtype, [1, 2, 3])


def test_a_list_of_tensors_is_stacked():
    assert Tensor([Tensor([1, 2]), Tensor([3, 4])]).tolist() == [[1, 2], [3, 4]]
    assert Tensor([Tensor(1.5), 2]).tolist() == [1.5, 2]


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (torch.tensor([2**31]), None),
        (np.array([2**63], np.uint64), "int64"),
        ([2**64], None),
        ([1e39], None),
        (np.array([1e5], ml_dtypes.bfloat16), "float16"),
        ([-1], "uint8"),
        ([float("nan")], "int32"),
    ],
)
def test_a_value_that_does_not_fit_raises(data, dtype):
    with pytest.raises(OverflowError, match="does not fit"):
        Tensor(data, dtype)


@pytest.mark.parametrize("data", ["text", [None], [1j], torch.ones(1, dtype=torch.complex64)])
def test_what_is_not_real_numbers_raises(data):
    with pytest.raises(TypeError, match="real numbers or bools"):
        Tensor(data)
