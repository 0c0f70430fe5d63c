"""Training on tables, pictures and users' models, and then `predict` and `export`."""

import csv
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from tilegrad import load, save
from tilegrad.cli.text import as_csv
from tilegrad.cli.train import supervised
from tilegrad.data.files import read_digits

from .commands import command, houses, write_pictures, write_table  # noqa: F401
from .data.samples import images
from .test_onnx import onnx, run_onnx
from .test_train import at_step, contents

# ruff: noqa: F811

full = pytest.mark.full
OLD_RUN = Path(__file__).parent / "run_v1"  # `--model xor --epochs 3` in version 0.1

OURS = """from tilegrad import nn
def build(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0] * shape[1] * shape[2], outputs))
"""
THEIRS = """from torch import nn
def build(shape, outputs):
    first = nn.Linear(*shape, 16, bias=False)
    return nn.Sequential(first, nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, outputs))
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def pets():
    arrays = images()
    for part in ("train", "test"):
        write_pictures(Path("pets", part), arrays[f"x_{part}"], arrays[f"y_{part}"])
    Path("net.py").write_text(OURS)
    return "--data", "pets", "--model", "net.py:build", "--batch-size", 20, "--lr", 0.01


def column(rows, name):
    return np.array([row[name] for row in rows], float)


def test_a_table_from_training_to_onnx(command):
    write_table(Path("houses.csv"), houses())
    header, *new = houses(64, seed=1)
    write_table(Path("new.csv"), [header, *new])
    options = "--data", "houses.csv", "--target", "price", "--ignore", "band", "--epochs", 30
    result = command.train(*options, "--test", "new.csv", "--out", "run")
    assert "id      left out: an identifier" in command.out
    assert "R² 0." in command.out
    true, predicted = (
        np.array([x[5] for x in new], float),
        column(command.predict("run", "new.csv"), "prediction"),
    )
    errors = predicted - true
    assert result["test_rmse"] == pytest.approx(np.sqrt((errors**2).mean()))
    assert result["test_mae"] == pytest.approx(abs(errors).mean())
    assert 0.85 < result["test_r2"] == pytest.approx(1 - (errors**2).mean() / true.var())
    with open("run/predictions.csv") as file:
        assert_allclose(column(list(csv.DictReader(file)), "predicted"), predicted)

    shuffled = [[x.upper().replace(".", ",") for x in row[4::-1]] for row in [header, *new]]
    rows = command.predict("run", write_table(Path("other.csv"), shuffled, delimiter=";"))
    assert [(row["id"], float(row["prediction"])) for row in rows] == [
        (row[0], y) for row, y in zip(new, predicted, strict=True)
    ]
    gappy = [header, ["1", "", "", *new[0][3:]], ["2", "", *new[0][2:]]]
    command("predict", "run", write_table(Path("other.csv"), gappy))
    assert "area is empty in 2 of 2" in command.err and "rooms is empty in 1 of 2" in command.err
    write_table(Path("other.csv"), [row[:2] + row[3:] for row in [header, *new]])
    command.refuses("other.csv has no column rooms", "predict", "run", "other.csv")
    command.refuses("would overwrite", "predict", "run", "new.csv", "--out", "./new.csv")

    command("export", "run", "model.onnx")
    (columns,) = (json.loads(x.value) for x in onnx.load("model.onnx").metadata_props)
    assert [x["name"] for x in columns] == header[1:5]
    command("export", "run", "model.safetensors")
    assert "metadata" not in command.out and json.loads(command.out.splitlines()[-1]) == columns

    def number(cell, column):
        return (
            np.nan
            if not cell
            else column["categories"].index(cell)
            if "categories" in column
            else cell
        )

    x = np.array([[*map(number, row[1:], columns)] for row in new], np.float32)
    assert_allclose(run_onnx("model.onnx", x)[0][:, 0], predicted, 1e-5)


def test_no_command_overwrites_what_a_run_was_made_from(command, pets):
    table = write_table(Path("predictions.csv"), houses())
    command.refuses("would overwrite", "train", "--data", table, "--target", "price", "--out", ".")
    save({"1.bias": np.ones(3, np.float32)}, "model.safetensors")
    command.train(*pets, "--epochs", 1, "--weights", "model.safetensors", "--out", "run")
    command.refuses("would overwrite", "export", "run", "model.safetensors")
    command.refuses("would overwrite", "predict", "run", "pets", "--out", "net.py")
    command.refuses("a picture", "predict", "run", "pets", "--out", next(Path().rglob("0*.png")))


def test_text_stays_text_in_a_spreadsheet():
    cells = ["=1+1", "+a", "-2+3", "@x", "\t=1", "-1.5", 'a "b", c', -3]
    assert next(csv.reader([as_csv([cells]).decode()])) == [
        *("'=1+1", "'+a", "'-2+3", "'@x", "'\t=1", "-1.5", 'a "b", c', "-3")
    ]
    assert as_csv([["a\r=1", "b"]]) == b'"a\r=1",b\n'
    assert as_csv([["Köln"]]) == "Köln\n".encode("utf-8-sig")


def test_pictures_and_a_users_model_from_training_to_onnx(command, pets):
    result = command.train(*pets, "--epochs", 3, "--out", "run")
    command("predict", "run", "pets/test", "--out", "out.csv")
    with open("out.csv") as file:
        rows = list(csv.DictReader(file))
    right = [row["prediction"] == Path(row["file"]).parent.name for row in rows]
    assert 0.5 < np.mean(right) == result["test_accuracy"]
    x = np.stack([Image.open(row["file"]) for row in rows])
    shares = np.stack([column(rows, f"p({name})") for name in ("dark", "grey", "light")], 1)
    np.save("x.npy", x)
    assert_allclose(column(command.predict("run", "x.npy"), "p(dark)"), shares[:, 0])
    Image.fromarray(x[0]).convert("RGB").save("=one.BMP")
    ((file, _, dark, *_),) = map(dict.values, command.predict("run", "=one.BMP"))
    assert (file, float(dark)) == ("'=one.BMP", pytest.approx(shares[0, 0], abs=1e-5))
    np.save("x.npy", x[:, :5])
    command.refuses(r"takes samples of \(1, 8, 8\)", "predict", "run", "x.npy")

    Path("net.py").rename("moved.py")
    command.refuses("net.py does not exist.*--model", "export", "run", "model.onnx")
    command("export", "run", "model.onnx", "--model", "moved.py:build")
    assert_allclose(run_onnx("model.onnx", np.float32(x[:, None]))[1], shares, atol=1e-5)
    command.refuses("name it model.onnx", "export", "run", "run/checkpoint.safetensors")
    Path("net.py").write_text(OURS + "# edited\n")
    command("predict", "run", "pets/test")
    assert "has changed since" in command.err


def test_test_pictures_are_not_taken_for_a_class(command, pets):
    Path("pets/test").rename("pets/train/val")
    command.refuses("val holds test pictures", "train", "--data", "pets/train")
    test = Path("pets/train/val").rename("pets/train/later")
    command.refuses("later holds test pictures", "train", "--data", "pets/train", "--test", test)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_of_no_known_range_are_refused(command, pets, dtype):
    Image.fromarray(np.ones((8, 8), dtype)).save("pets/train/dark/scan.tif")
    command.refuses("scan.tif has float or signed pixels", "train", *pets)


def test_streamed_data_gives_the_same_bits(command, pets, monkeypatch):
    command.train(*pets, "--epochs", 3, "--out", "resident")
    monkeypatch.setattr(supervised, "_MOST_RESIDENT", 0)
    command.train(*pets, "--epochs", 3, "--out", "streamed")
    assert "streamed" in command.out.splitlines()[1]
    assert contents(Path("streamed")) == contents(Path("resident"))


def assert_resumes(command, monkeypatch, *options):
    result = command.train(*options, "--out", "whole")
    at_step(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGINT))
    assert command.status("train", *options, "--out", "cut") == 130
    command.train("--resume", "cut")
    assert contents(Path("cut")) == contents(Path("whole"))
    return result


def test_an_augmented_run_resumes_to_the_same_bits(command, pets, monkeypatch):
    augmented = assert_resumes(command, monkeypatch, *pets, "--epochs", 3, "--augment")
    assert augmented["loss"] != command.train(*pets, "--epochs", 3)["loss"]
    command.refuses("without --image-size", "train", "--resume", "cut", "--image-size", 4)


def test_weights_that_fit_are_started_from(command, pets):
    trained = command.train(*pets, "--epochs", 3, "--out", "run")
    still = command.train(*pets, "--epochs", 1, "--lr", 0, "--weights", "run", "--out", "still")
    assert still["test_accuracy"] == trained["test_accuracy"]
    np.testing.assert_equal(load("still")["model"], load("run")["model"])
    state = {"module.1.weight": torch.ones(3, 64), "module.1.bias": torch.ones(9)}
    torch.save({"state_dict": state, "best": np.float64(1)}, "other.pth")
    command.train(*pets, "--epochs", 1, "--lr", 0, "--weights", "other.pth", "--out", "other")
    assert "1 of 2 tensors" in command.out and "another shape: 1.bias" in command.out
    assert (load("other")["model"]["1.weight"] == 1).all()
    save({"w": np.ones(1)}, "no.safetensors")
    command.refuses("no tensor of .* fits", "train", *pets, "--weights", "no.safetensors")
    command.refuses("cannot read .*none.pth", "train", *pets, "--weights", "none.pth")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", r"has no function build\(shape, outputs\)"),
        ("def build(", "SyntaxError"),
        ("def build(shape, outputs):\n    return 1 / 0", "net.py, line 2: ZeroDivisionError"),
        ("def build(shape, outputs): pass", "not a NoneType"),
        (OURS.replace("], outputs", "], 5"), r"must give \(20, 3\) .* but gives \(20, 5\)"),
    ],
)
def test_a_fault_in_the_users_model_is_named(command, pets, source, message):
    Path("net.py").write_text(source)
    command.refuses(message, "train", *pets)


@pytest.fixture
def torch_options():
    Path("net.py").write_text(THEIRS)
    write_table(Path("houses.csv"), houses())
    return "--data", "houses.csv", "--target", "band", "--model", "net.py", "--lr", 0.03


@full
@pytest.mark.parametrize("more", [[], ["--amp"], ["--tune", 2]], ids=str)
def test_a_pytorch_model_trains_resumes_and_exports(command, torch_options, monkeypatch, more):
    result = assert_resumes(command, monkeypatch, *torch_options, "--epochs", 8, *more)
    assert result["test_accuracy"] > 0.8
    assert [*command.predict("cut", "houses.csv")[0]] == [
        *("id", "prediction", "p(=fair)", "p(cheap)", "p(steep)")
    ]
    command("export", "cut", "model.onnx")
    assert run_onnx("model.onnx", np.zeros((5, 5), np.float32))[1].shape == (5, 3)


@full
@pytest.mark.parametrize("kind", ["table", "pictures"])
def test_ranks_give_the_run_of_one_process(command, request, kind):
    options = request.getfixturevalue("torch_options" if kind == "table" else "pets")
    options += ("--augment",) * (kind == "pictures")
    for n in (1, 2):
        command("train", *options, "--epochs", 2, "--device", "cpu", "--ranks", n, "--out", n)
    assert load("2")["history"][-1] == pytest.approx(load("1")["history"][-1], rel=1e-3)


@full
def test_a_gpu_streams_through_workers(command, pets, gpu):
    on_gpu, on_cpu = (
        command.train(*pets, "--epochs", 2, "--augment", "--device", x) for x in (gpu, "cpu")
    )
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], rel=1e-3)


def test_a_run_of_version_0_1_predicts_exports_and_resumes(command):
    shutil.copytree(OLD_RUN, "run")
    old, (x, labels) = load("run"), read_digits()[1]
    np.savez("digits.npz", x_test=x[:, 0], y_test=labels)
    guesses = column(command.predict("run", "digits.npz"), "prediction")
    assert (guesses == labels).mean() == old["history"][-1]["test_accuracy"]
    command("export", "run", "model.onnx")
    assert (run_onnx("model.onnx", np.float32(x))[0].argmax(1) == guesses).all()
    for epochs in (4, 5):
        assert (
            command.train("--resume", "run", "--epochs", epochs)["loss"]
            < old["history"][-1]["loss"]
        )
    assert load("run")["preprocessing"]["mean"] == old["preprocessing"]["mean"]

    old["settings"]["data"] = "gone.npz"
    save(old, "run/checkpoint.safetensors")
    assert (column(command.predict("run", "digits.npz"), "prediction") == guesses).all()
    assert "without gone.npz" in command.err


def test_a_saved_run_on_a_table_predicts_and_resumes(command):
    """The sample is `--target band --ignore price --model xor --epochs 3 --tune` on `houses()`."""
    shutil.copytree(OLD_RUN.with_name("run_v2"), "run")
    write_table(Path("houses.csv"), houses())
    rows = command.predict("run", "houses.csv")
    assert_allclose(column(rows[:3], "p(steep)"), [0.37947, 0.297431, 0.340049], atol=1e-5)
    assert command.train("--resume", "run")["test_accuracy"] == 0.4875


def best_of_scikit_learn(train, test, regression):
    from sklearn import linear_model, neural_network, pipeline, preprocessing

    rivals = [
        linear_model.LogisticRegression(),
        neural_network.MLPClassifier(random_state=0, max_iter=1000),
    ]
    if regression:
        rivals = [linear_model.LinearRegression(), linear_model.RidgeCV()]
        rivals.append(neural_network.MLPRegressor(random_state=0, max_iter=1000))
        train, test = ((x, (y - train[1].mean()) / train[1].std()) for x, y in (train, test))
    scaled = (pipeline.make_pipeline(preprocessing.StandardScaler(), x) for x in rivals)
    return max(rival.fit(*train).score(*test) for rival in scaled)


@full
@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize("name", ["wine", "breast_cancer", "diabetes", "price", "band"])
def test_the_defaults_come_near_scikit_learn(command, name):
    from sklearn import datasets

    from .data.test_tables import read

    if hasattr(datasets, f"load_{name}"):
        bunch = getattr(datasets, f"load_{name}")()
        rows = [[*bunch.feature_names, name], *np.c_[bunch.data, bunch.target].tolist()]
    else:
        rows = [row[:5] + [row[5 if name == "price" else 6]] for row in houses(1000)]
    result = command.train("--data", write_table(Path("t.csv"), rows), "--target", name)
    data = read(Path("t.csv"), name)

    def encoded(x):
        parts = [
            values[:, None] == np.arange(len(made.categories))
            if made.categories
            else np.nan_to_num(values, nan=mean)[:, None]
            for values, made, mean in zip(
                x.T, data.preparation.used_columns, data.preparation.mean, strict=True
            )
        ]
        return np.hstack(parts)

    regression = not data.preparation.classes
    best = best_of_scikit_learn(*((encoded(x), y) for x, y in (data.train, data.test)), regression)
    ours = result["test_r2" if regression else "test_accuracy"]
    print(f"{name}: {ours:.4f}, scikit-learn {best:.4f}")
    assert ours >= best - (0.05 if regression else 0.03)
