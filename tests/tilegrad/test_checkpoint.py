"""`save` and `load` of tilegrad's own files."""

import errno
import io
import math
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tilegrad
from tilegrad import Parameter, Tensor, load, nn, save
from tilegrad.engine import container


def saved(obj):
    save(obj, file := io.BytesIO())
    return file.getvalue()


def loaded(data, **options):
    return load(io.BytesIO(data), **options)


def described(x):
    """Plain values that are equal only if the types and the bits are."""
    if isinstance(x, dict):
        return {described(key): described(value) for key, value in x.items()}, [*map(described, x)]
    if isinstance(x, list | tuple):
        return type(x), *map(described, x)
    if isinstance(x, Tensor | np.ndarray | np.generic):
        array = np.asarray(x)
        return type(x), array.dtype.name, array.shape, array.astype(array.dtype.name).tobytes()
    return type(x), repr(x)


def every_kind():
    """What checkpoint_v1.safetensors holds. Neither may ever change."""
    return {
        "model": {"0.weight": np.arange(6, dtype=np.float32).reshape(2, 3).T},
        "tensors": [Tensor([1, 2], "int64"), Parameter([0.5], "bfloat16"), Tensor(True)],
        "state": {0: {"step": np.float32(3)}, (1, "a"): np.zeros((0, 2), np.float64)},
        "plain": (None, True, 2**70, -0.0, 0.1, math.inf, math.nan, "é", b"\0\xff"),
    }


def test_a_file_of_format_version_1_still_opens():
    sample = Path(__file__).with_name("checkpoint_v1.safetensors")
    assert described(load(sample)) == described(every_kind())


numbers = st.one_of(arrays.integer_dtypes(), arrays.floating_dtypes(), arrays.boolean_dtypes())
shapes = arrays.array_shapes(min_dims=0, min_side=0)
any_array = arrays.arrays(numbers, shapes).flatmap(
    lambda x: st.sampled_from([x, x.T, x[..., ::-1] if x.ndim else x[()]])
)
keys = st.sampled_from(["a", "a.b", "b", "", "0", 0, "__metadata__", None, (1, 2)])
nests = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | any_array,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
)


@given(nests)
def test_what_is_saved_comes_back(obj):
    assert described(loaded(saved(obj))) == described(obj)


def test_names_that_collide_stay_apart():
    obj = {"a.b": np.ones(1), "a": {"b": np.ones(2)}, "__metadata__": np.ones(3), **every_kind()}
    assert described(loaded(saved(obj))) == described(obj)


def test_a_state_dict_is_an_ordinary_safetensors_file(tmp_path):
    model, other = nn.Conv2d(3, 4, 2), nn.Conv2d(3, 4, 2)
    for keep_var in (False, True):
        save(model.state_dict(keep_var), path := tmp_path / "weights")
        np.testing.assert_equal(safetensors.numpy.load_file(path), model.state_dict())
        other.load_state_dict(load(str(path)))
        np.testing.assert_equal(other.state_dict(), model.state_dict())


def test_loaded_arrays_can_be_written():
    array = loaded(saved(np.ones(2, ml_dtypes.bfloat16)))
    array += 1
    assert array.tolist() == [2, 2]


def test_tensors_go_to_the_default_device_or_where_asked():
    data = container.pack(["tensor", "x", "gpu7"], {"x": np.float32([1])})
    assert loaded(data).device == tilegrad.get_default_device()
    for location in ("cpu", {"gpu7": "cpu"}, {"gpu7": "cpu"}.__getitem__):
        assert loaded(data, map_location=location).device == "cpu"
    with pytest.raises(ValueError, match=r"^there is no .*99"):
        loaded(data, map_location="gpu99")


def test_no_damage_goes_unnoticed():
    obj = {"weight": np.float32([1, 2]), "step": 7}
    data = saved(obj)
    for i in range(len(data)):
        flips = [data[:i] + bytes([data[i] ^ 1 << bit]) + data[i + 1 :] for bit in range(8)]
        for damaged in (data[:i], *flips):
            with pytest.raises(ValueError, match="cannot load the file: "):
                loaded(damaged)


def test_saving_does_not_copy_the_arrays(tmp_path):
    state = {"weight": np.ones(10**7, np.uint8)}
    tracemalloc.start()
    try:
        save(state, tmp_path / "big.safetensors")
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_nesting_has_a_limit():
    state = []
    for _ in range(199):
        state = [state]
    assert loaded(saved(state)) == state
    with pytest.raises(ValueError, match="the limit is 200"):
        saved([state])


def test_a_newer_format_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 2)
        data = saved(1)
    with pytest.raises(ValueError, match="format version 2, and this tilegrad reads up to 1"):
        loaded(data)


@pytest.mark.parametrize("tree", [["array", "absent"], ["code", "x"], ["dict", [[]]]])
def test_a_wrong_tree_is_refused(tree):
    with pytest.raises(ValueError, match="listed wrongly"):
        loaded(container.pack(tree, {}))


def test_what_cannot_be_saved_is_named_and_spoils_nothing(tmp_path):
    save(1, path := tmp_path / "file")
    loop = []
    loop.append(loop)
    for obj, message in (
        ({"model": nn.Linear(1, 1)}, r"model is a Linear: save its state_dict\(\)"),
        ({"a": [1, {2}]}, "a.1 is a set"),
        ({"names": np.array(["a"])}, "names has the dtype <U1"),
        (loop, "0 contains itself"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            save(obj, path)
    assert load(path) == 1


def test_a_full_disk_leaves_the_last_file_and_no_other(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(1, path := tmp_path / "file")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        save(2, path)
    assert (load(path), os.listdir(tmp_path)) == (1, ["file"])


def test_a_save_that_is_killed_leaves_the_last_file(tmp_path):
    save(1, path := tmp_path / "file")
    code = f"""import os, signal, tilegrad
os.fsync = lambda _: signal.raise_signal(signal.SIGKILL)
tilegrad.save(2, {str(path)!r})"""
    child = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert (child.returncode, load(path)) == (-signal.SIGKILL, 1)


def test_a_link_and_a_mode_survive_a_save(tmp_path):
    save(1, path := tmp_path / "file")
    path.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(path)
    save(2, link)
    assert (link.is_symlink(), load(path), path.stat().st_mode & 0o777) == (True, 2, 0o640)


def test_a_bad_path_is_named(tmp_path):
    for call in (load, lambda path: save(1, path)):
        with pytest.raises(FileNotFoundError, match="absent/file'"):
            call(tmp_path / "absent" / "file")
        with pytest.raises(IsADirectoryError):
            call(tmp_path)


def test_what_is_no_file_is_named():
    with pytest.raises(TypeError, match="the object and then a path"):
        save("run.safetensors", {"epoch": 1})
    with pytest.raises(TypeError, match="load: needs a path or a binary file, got NoneType"):
        load(None)
