"""`load` of other programs' files."""

import argparse
import datetime
import io
import json
import os
import pickle
import zipfile
from collections import OrderedDict, defaultdict, deque
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

from tilegrad import Tensor, load, nn, optim

from .test_checkpoint import described, loaded


def pth(obj, **options):
    torch.save(obj, file := io.BytesIO(), **options)
    return file.getvalue()


def network(layers):
    return layers.Sequential(
        layers.Conv2d(2, 4, 3), layers.BatchNorm2d(4), layers.Conv2d(4, 4, 1, groups=2)
    )


@pytest.mark.parametrize(
    "write", [pth, lambda x: pth(x, _use_new_zipfile_serialization=False), safetensors.torch.save]
)
def test_pytorchs_weights_give_pytorchs_outputs(write):
    torch.manual_seed(0)
    theirs, ours, x = network(torch.nn), network(nn), torch.randn(2, 2, 5, 5)
    theirs(x)
    state = loaded(write(theirs.state_dict() | {"half": torch.tensor([1.5]).bfloat16()}))
    half = state.pop("half")
    assert (half.dtype.name, half.tolist()) == ("bfloat16", [1.5])
    ours.load_state_dict(state)
    np.testing.assert_allclose(ours.eval()(Tensor(x)), theirs.eval()(x).detach(), atol=1e-5)


def test_a_nested_pth_file():
    obj = {"epoch": 3, "parts": [(torch.nn.Parameter(torch.eye(2)[0]), None)]}
    expected = {"epoch": 3, "parts": [(np.float32([1, 0]), None)]}
    assert described(loaded(pth(obj))) == described(expected)


@pytest.mark.parametrize(
    "write", [pth, lambda x: pth(x, _use_new_zipfile_serialization=False), pickle.dumps]
)
def test_harmless_settings_beside_the_weights(write):
    kept = {
        "best": np.float64(0.75),
        "random": np.random.RandomState(0).get_state(),
        "classes": np.array(["cat", "dog"]),
        "others": [np.dtype("f4"), range(3), slice(2), {1}, frozenset([2]), b"\xff", 1j],
        "when": [datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(1)],
    }
    plainer = {
        "args": argparse.Namespace(lr=np.float32(0.5), out=Path("runs/a")),
        "config": SimpleNamespace(width=3),
        "losses": defaultdict(list, train=deque([1.0], 5)),
        "version": torch.__version__,
    }
    expected = {
        "args": argparse.Namespace(lr=0.5, out=PurePosixPath("runs/a")),
        "config": argparse.Namespace(width=3),
        "losses": {"train": [1.0]},
        "version": str(torch.__version__),
    }
    before = torch.serialization.get_safe_globals()
    np.testing.assert_equal(loaded(write(kept | plainer)), kept | expected)
    assert set(torch.serialization.get_safe_globals()) == set(before)
    with pytest.raises(ValueError, match="which is not numbers"):
        loaded(write(np.array([None])))


DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
    float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu complex64"""


@pytest.mark.parametrize("write", [pth, safetensors.torch.save])
def test_every_dtype(write):
    state = {name: torch.tensor([[1.0, 2.0]]).to(getattr(torch, name)) for name in DTYPES.split()}
    for name, x in loaded(write(state)).items():
        assert (x.dtype.name, x.tolist()) == (name, state[name].tolist())
        if name != "complex64":
            (model := nn.Linear(2, 1, bias=False)).load_state_dict({"weight": x})
            assert model.weight.tolist() == x.tolist()


def test_tied_weights_come_back_under_every_name(tmp_path):
    theirs = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3, bias=False))
    theirs[1].weight = theirs[0].weight
    safetensors.torch.save_model(theirs, tmp_path / "model.safetensors")
    for state in (load(tmp_path), loaded(pth(theirs.state_dict()))):
        assert {k: x.tolist() for k, x in state.items()} == {
            k: x.tolist() for k, x in theirs.state_dict().items()
        }
    ours = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    ours[1].weight = ours[0].weight
    ours.load_state_dict({"0.weight": state["0.weight"]})  # as transformers saves them
    assert ours[1].weight.tolist() == theirs[1].weight.tolist()


@pytest.mark.parametrize(("kind", "write"), [("bin", pth), ("safetensors", safetensors.torch.save)])
def test_weights_in_several_files(tmp_path, kind, write):
    places, index = {"a": f"1.{kind}", "b": f"2.{kind}"}, tmp_path / f"model.{kind}.index.json"
    for i, (key, name) in enumerate(places.items()):
        (tmp_path / name).write_bytes(write({key: torch.tensor([i])}))
    index.write_text(json.dumps({"weight_map": places}, indent=1), "utf-8-sig")
    for path in (index, tmp_path):
        assert {key: x.tolist() for key, x in load(path).items()} == {"a": [0], "b": [1]}
    for contents, message in [
        ({"weight_map": {"a": f"3.{kind}"}}, f"its part .*3.{kind} is missing"),
        ({"weight_map": {"c": f"1.{kind}"}}, f"places c in 1.{kind}, which lacks it"),
        ({"weight_map": {"a": f"../1.{kind}"}}, "outside its folder"),
        ({"model_type": "bert"}, "has no weight_map"),
    ]:
        index.write_text(json.dumps(contents))
        with pytest.raises(ValueError, match=message):
            load(index)


def megengine_pickle(obj, protocol=3):
    """MegEngine pickles NumPy 1's arrays, whose module has another name than NumPy 2's."""
    return pickle.dumps(obj, protocol).replace(b"cnumpy._core", b"cnumpy.core")


def test_megengines_weights_and_optimizer_load():
    model, rng = network(nn), np.random.default_rng(0)
    shapes = {"0.weight": (4, 2, 3, 3), "2.weight": (2, 2, 2, 1, 1)}
    weights = OrderedDict(
        (key, rng.random(shapes.get(key, (1, 4, 1, 1)), np.float32)) for key in model.state_dict()
    )
    names = [name for name, _ in model.named_parameters()]
    group = {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.0, "params": [*range(len(names))]}
    moments = {i: {"momentum_buffer": -weights[name]} for i, name in enumerate(names)}
    data = megengine_pickle(
        {"model": weights, "optimizer": {"param_groups": [group], "state": moments}}
    )
    assert b"numpy.core.multiarray" in data
    checkpoint, optimizer = loaded(data), optim.SGD(model.parameters(), 0.1)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    for i, (name, p) in enumerate(model.named_parameters()):
        np.testing.assert_array_equal(p, weights[name].reshape(p.shape))
        np.testing.assert_array_equal(optimizer.state_dict()["state"][i]["momentum_buffer"], -p)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_in_every_protocol(protocol):
    grid = np.arange(6, dtype=">i4").reshape(2, 3)
    obj = [
        grid,
        grid.T,
        np.float32(grid).T,
        np.ones(()),
        np.ones((0, 2)),
        np.float16(2),
        (1.5, "a"),
    ]
    obj.append(np.ones((2, 3, 4)).transpose(1, 2, 0))
    assert described(loaded(megengine_pickle(obj, protocol))) == described(obj)


@pytest.mark.parametrize("write", [pickle.dumps, pth])
def test_code_in_a_file_is_not_run(tmp_path, write):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ValueError, match=r"it asks for posix\.mkdir"):
        loaded(write({"weight": Intruder()}))
    assert not (tmp_path / "made").exists()


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(4)


def zipped(name, data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)
    return file.getvalue()


HUGE = 2**40
BAD_FILES = [
    (b"", "it has 0 bytes"),
    (b"version https://git-lfs", "it starts with b'version"),
    ((2**31).to_bytes(8, "little") + b"{}", "its header takes 2,147,483,656 bytes of its 10"),
    (with_header({"x": {"dtype": "U8", "shape": [HUGE], "data_offsets": [0, HUGE]}}), "truncated"),
    (with_header({"x": {"dtype": "U8", "shape": [HUGE], "data_offsets": [0, 4]}}), "damaged"),
    (b"\x80\x04\x8e" + HUGE.to_bytes(8, "little") + b"..", "truncated or damaged pickle"),
    (b"\x80\x04Nr\xff\xff\xff\x7f.", "numbers an object 2,147,483,647"),
    (pickle.dumps(np.ones(7), 3).replace(b"K\x07\x85", b"J\0\0\0\x7f\x85"), "has 7 values"),
    (pickle.dumps(np.array([None])), "which is not numbers"),
    (pickle.dumps(np.ndarray), "other than arrays and plain containers"),
    (zipped("model/data.pkl", bytes(10**6)), "it claims 1,000,000 bytes"),
    (zipped("x_train.npy", b""), "a zip archive with no data.pkl"),
    (pth(torch.nn.ReLU()), "asks for torch.nn.modules.activation.ReLU"),
    (pth(torch.full((9,), 7, dtype=torch.uint8)).replace(b"\7" * 9, bytes(9)), "checksum of"),
]


@pytest.mark.parametrize(("data", "message"), BAD_FILES, ids=[message for _, message in BAD_FILES])
def test_a_bad_file_is_explained(data, message):
    with pytest.raises(ValueError, match=f"cannot load the file: .*{message}"):
        loaded(data)


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps({"x": np.ones(3)}),
        pth({"x": torch.ones(3)}),
        pth({"x": torch.ones(3)}, _use_new_zipfile_serialization=False),
        safetensors.torch.save({"x": torch.ones(3)}),
    ],
    ids=["pickle", "pth", "old pth", "safetensors"],
)
def test_a_truncated_file_is_refused(data):
    for length in range(len(data)):
        with pytest.raises(ValueError, match="cannot load the file: "):
            loaded(data[:length])
