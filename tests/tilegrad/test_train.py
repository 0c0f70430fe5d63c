"""`tilegrad train`. What it says of bad data files is tested in data/test_files.py."""

import json
import math
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tilegrad import Tensor, get_default_device, load, models, optim, save
from tilegrad.cli import main
from tilegrad.cli.train import loop
from tilegrad.cli.train.folder import RunFolder
from tilegrad.cli.train.trainer import Trainer
from tilegrad.data.files import read_digits
from tilegrad.engine.jit.tuning import table, tuner
from tilegrad.engine.jit.tuning.trial import Trial

from ..devices import default_device, simulated
from ..engine.device.test_graphs import driver_calls  # noqa: F401
from .data.samples import images, write_cifar10, write_idx
from .test_checkpoint import described

SHORT = ("--epochs", 3)  # of five steps each, on the digits


def status(*args):
    return main(["train", *map(str, args)])


@pytest.fixture(autouse=True)
def default_device_is_restored():
    with default_device(get_default_device()):
        yield


@pytest.fixture
def train(capsys):
    """Runs the command, and returns its line of JSON."""

    def run(*args):
        assert status("--json", *args) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return run


@pytest.fixture
def refused(capsys):
    def check(message, *args):
        assert status(*args) == 1
        assert re.fullmatch(f"tilegrad: error: .*{message}.*\n", capsys.readouterr().err)

    return check


def contents(folder):
    checkpoint = described(load(folder / "checkpoint.safetensors"))
    return checkpoint, (folder / "metrics.jsonl").read_text()


def at_step(monkeypatch, number, action):
    """Makes `action` happen in the middle of a step: its batch is taken, and not yet learnt."""
    step = Trainer.step

    def interrupted(trainer, batch):
        if trainer.steps + 1 == number:
            monkeypatch.setattr(Trainer, "step", step)
            action()
        step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", interrupted)


def test_the_plain_command_learns_the_digits_and_says_little(capsys):
    assert status("--json") == 0
    *lines, last = capsys.readouterr().out.splitlines()
    assert json.loads(last)["test_accuracy"] >= 0.97
    assert [line.split()[0] for line in lines] == ["device:", "data:", "model:", "epoch", "done"]


def test_a_terminal_shows_one_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert status(*SHORT) == 0
    bar = capsys.readouterr().err
    assert "%|" in bar
    assert "\n" not in bar


@pytest.mark.parametrize(
    "amp", [["--amp"], pytest.param(["--amp", "bfloat16"], marks=pytest.mark.full)]
)
def test_mixed_precision_follows_float32(train, amp):
    full, mixed = train(*SHORT)["loss"], train(*SHORT, *amp)["loss"]
    assert mixed != full
    assert mixed == pytest.approx(full, rel=0.01)


def test_a_traced_run_has_the_bits_of_an_eager_one(train):
    traced, eager = (train("--epochs", 2, "--amp", *flag) for flag in ([], ["--eager"]))
    assert traced["loss"] == eager["loss"]


@pytest.mark.parametrize("amp", [[], pytest.param(["--amp"], marks=pytest.mark.full)])
def test_a_steady_step_is_one_driver_call(train, driver_calls, monkeypatch, amp):  # noqa: F811
    step, calls = Trainer.step, []
    monkeypatch.setattr(Trainer, "step", lambda *x: calls.append(driver_calls(lambda: step(*x))))
    options = "--model", "xor", "--epochs", 3, "--batch-size", 128, *amp
    loss = train(*options, "--device", simulated("sim:sm_90"))["loss"]
    assert calls[20:] == [["graph"]] * 13  # which takes in the start of an epoch
    assert loss == pytest.approx(train(*options, "--device", "cpu")["loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("seconds", "pauses"), [(0.001, [1, 5]), (0.04, [1, 3, 5]), (9, [1, 2, 3, 4, 5])]
)
def test_the_device_is_waited_for_after_each_run_of_steps(train, monkeypatch, seconds, pauses):
    """Steps that are queued on a GPU cannot be called back, so slow ones must not pile up."""
    step, mean_loss, made, read = Trainer.step, Trainer.mean_loss, [], set()
    clock = SimpleNamespace(monotonic=lambda: seconds * len(made))
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(Trainer, "step", lambda *x: made.append(step(*x)))
    monkeypatch.setattr(Trainer, "mean_loss", lambda x: read.add(x.steps) or mean_loss(x))
    train("--epochs", 1)
    assert sorted(read) == pauses


def test_the_saved_schedule_is_a_lambda_lr(tmp_path, monkeypatch):
    at_step(monkeypatch, 7, lambda: signal.raise_signal(signal.SIGINT))
    assert status(*SHORT, "--out", tmp_path) == 130
    saved, optimizer = load(tmp_path), optim.AdamW(models.mlp((64,)).parameters(), 0.003)
    schedule = optim.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / 15)) / 2)
    schedule.step(7)
    assert saved["schedule"] == schedule.state_dict()
    assert saved["optimizer"]["param_groups"] == optimizer.state_dict()["param_groups"]


def test_a_tuned_run_repeats_and_carries_its_table_along(train, tmp_path, monkeypatch):
    def parts(trial):
        return getattr(trial.candidate, "parts", 1)  # a join has none

    def weights(name, *flags):
        train(*options, *flags, "--out", tmp_path / name)
        return [x for array in load(tmp_path / name)["model"].values() for x in array.flat]

    timed = []
    monkeypatch.setattr(Trial, "seconds", lambda trial: timed.append(trial) or 1 / parts(trial))
    monkeypatch.setattr(Trial, "fits", lambda trial: parts(trial) == 2)  # few compiles
    monkeypatch.setattr(table, "cache_folder", lambda: tmp_path)
    options = "--model", "xor", "--epochs", 2, "--batch-size", 128
    untuned, tuned = weights("plain"), weights("whole", "--tune")
    assert timed
    timed.clear()
    assert weights("again", "--tune") == tuned != untuned == weights("plain again")
    assert weights("eager", "--tune", "--eager") == pytest.approx(tuned, abs=1e-5)
    choices = load(tmp_path / "whole")["tuning"]["table"]
    assert {name.split()[0] for name in choices} == {"matmul", "join"}

    at_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    assert status(*options, "--tune", "--out", tmp_path / "parts") == 130
    table.TableFile(get_default_device()).path.unlink()
    train("--resume", tmp_path / "parts")
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")
    assert not timed


def test_a_signal_ends_the_search_and_leaves_it_open(tmp_path, monkeypatch):
    def fits(trial):
        if trial.candidate != trial._scratch.choice.candidates[0] and not tried:
            tried.append(signal.raise_signal(signal.SIGTERM))

    tried = []
    monkeypatch.setattr(Trial, "fits", fits)
    monkeypatch.setattr(tuner, "cores", lambda: 1)
    monkeypatch.setattr(table, "cache_folder", lambda: tmp_path)
    assert status("--model", "xor", "--tune", "--out", tmp_path / "run") == 143
    assert table.TableFile(get_default_device()).read() == {}


def test_the_seed_decides_the_result(train):
    assert train(*SHORT)["loss"] == train(*SHORT)["loss"] != train(*SHORT, "--seed", 1)["loss"]


@pytest.mark.full
def test_each_kind_of_data_is_learnt(train, tmp_path):
    table = {key: x * 1e6 if key[0] == "x" else x for key, x in images((64,)).items()}
    np.savez(tmp_path / "table.npz", **table)
    cifar = write_cifar10(tmp_path / "cifar", images((3, 32, 32)))
    for path in (write_idx(tmp_path, images()), cifar, tmp_path / "table.npz"):
        assert train("--data", path, "--epochs", 40)["test_accuracy"] == 1


def test_out_holds_the_weights_the_metrics_and_a_plot(train, tmp_path):
    result = train(*SHORT, "--out", out := tmp_path / "new" / "run")
    assert {p.name for p in out.iterdir()} == {
        "checkpoint.safetensors",
        "metrics.jsonl",
        "curves.png",
        "confusion.csv",
        "confusion.png",
    }
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [(record["epoch"], record["step"]) for record in records] == [(1, 5), (2, 10), (3, 15)]
    assert records[-1].items() <= result.items()
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")

    checkpoint, model, (x, labels) = (
        load(out / "checkpoint.safetensors"),
        models.mlp((64,)),
        read_digits()[1],
    )
    model.load_state_dict(checkpoint["model"])
    mean, scale = (checkpoint["preprocessing"][name] for name in ("mean", "scale"))
    guesses = model(Tensor((x - mean) * scale)).numpy().argmax(1)
    assert (guesses == labels).mean() == result["test_accuracy"]
    confusion = np.loadtxt(out / "confusion.csv", int, delimiter=",", skiprows=1)[:, 1:]
    assert confusion.tolist() == [
        np.bincount(guesses[labels == i], minlength=10).tolist() for i in range(10)
    ]


@pytest.mark.parametrize(
    ("options", "step", "number"),
    [
        (SHORT, 7, signal.SIGINT),
        (SHORT, 10, signal.SIGTERM),  # the last of an epoch
        (SHORT, 15, signal.SIGINT),  # the last of all
        ((*SHORT, "--amp"), 3, signal.SIGINT),
        pytest.param(("--model", "cnn", "--epochs", 2), 14, signal.SIGINT, marks=pytest.mark.full),
    ],
)
def test_a_stopped_run_resumes_to_the_same_bits(
    train, tmp_path, monkeypatch, capsys, options, step, number
):
    train(*options, "--out", tmp_path / "whole")
    handler, out = signal.getsignal(number), tmp_path / "cut"
    at_step(monkeypatch, step, lambda: signal.raise_signal(number))
    assert status(*options, "--out", out) == 128 + number
    assert f"tilegrad train --resume {out}\n" in capsys.readouterr().err
    assert load(out / "checkpoint.safetensors")["step"] == step
    assert signal.getsignal(number) is handler
    train("--resume", out)
    assert contents(out) == contents(tmp_path / "whole")


def test_a_killed_run_resumes_to_the_same_bits(train, tmp_path):
    options = [*map(str, SHORT), "--out", str(out := tmp_path / "cut")]
    code = f"""import pytest, signal
from tests.tilegrad.test_train import at_step, status
at_step(pytest.MonkeyPatch(), 13, lambda: signal.raise_signal(signal.SIGKILL))
status(*{options})"""
    child = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert child.returncode == -signal.SIGKILL
    assert load(out / "checkpoint.safetensors")["step"] == 10
    train(*options, "--resume")
    train(*SHORT, "--out", tmp_path / "whole")
    assert contents(out) == contents(tmp_path / "whole")


def test_a_second_ctrl_c_leaves_the_last_timed_save(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_PAUSES", 0)
    at_step(monkeypatch, 4, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert status(*SHORT, "--out", tmp_path) == 130
    assert load(tmp_path / "checkpoint.safetensors")["step"] == 3


def test_a_finished_run_can_be_shown_or_made_longer(train, refused, tmp_path):
    first = train(*SHORT, "--out", out := tmp_path / "run")
    before = contents(out)
    assert train("--resume", out)["loss"] == first["loss"]
    longer = train("--resume", out, "--epochs", 5, "--out", tmp_path / "longer")
    assert (longer["step"], contents(out)) == (25, before)
    assert longer["loss"] < first["loss"]
    refused("--epochs must be 3 or more", "--resume", out, "--epochs", 2)


def test_a_run_is_never_overwritten_or_changed(train, refused, tmp_path):
    train(*SHORT, "--out", out := tmp_path / "run")
    before = contents(out)
    refused("already holds a run: add --resume", "--out", out)
    refused("started with --model mlp", "--resume", out, "--model", "cnn")
    refused("started with --batch-size 256", "--resume", out, "--batch-size", 8)
    refused("started without --amp", "--resume", out, "--amp")
    refused("is not the data", "--resume", out, "--data", write_idx(tmp_path, images()))
    assert contents(out) == before


def test_two_runs_cannot_share_a_folder(refused, tmp_path):
    with RunFolder(out := tmp_path / "run").locked():
        refused("another run is using", "--out", out)
    assert not out.exists()


def test_the_data_may_move(train, refused, tmp_path):
    (x_train, y_train), (x_test, y_test) = read_digits()
    np.savez(
        old := tmp_path / "old.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test
    )
    train(*SHORT, "--data", old, "--out", out := tmp_path / "run")
    new = old.rename(tmp_path / "new.npz")
    refused("old.npz does not exist", "--resume", out)
    assert train("--resume", out, "--data", new, "--epochs", 4)["epoch"] == 4


def test_a_bad_folder_is_named(refused, tmp_path):
    refused("needs the run's folder", "--resume")
    refused("no run to resume", "--resume", tmp_path)
    save({"weight": 1}, checkpoint := tmp_path / "checkpoint.safetensors")
    refused("was not written by tilegrad train", "--resume", tmp_path)
    refused("was not written by tilegrad train", "--out", tmp_path)
    checkpoint.write_bytes(checkpoint.read_bytes()[:-1])
    refused("checkpoint.safetensors: it is truncated", "--resume", tmp_path)
    refused("cannot write .*checkpoint.safetensors", "--out", checkpoint)


def test_a_run_that_blows_up_says_so_and_keeps_its_last_good_save(refused, tmp_path):
    refused("the loss is nan in epoch 1: try an --lr below", "--lr", 1e30, "--out", tmp_path)
    weights = load(tmp_path / "checkpoint.safetensors")["model"]
    assert all(np.isfinite(x).all() for x in weights.values())


def test_what_does_not_fit_is_named(refused, tmp_path):
    np.savez(tmp_path / "table.npz", **images((5,)))
    refused("cnn needs images", "--model", "cnn", "--data", tmp_path / "table.npz")
    refused("unknown device 'tpu'", "--device", "tpu")


@pytest.mark.parametrize(
    "args",
    [
        ("--epochs", 0),
        ("--lr", "nan"),
        ("--amp", "int8"),
        ("--out", ""),
        ("--lr", 1e39),
        ("--model", "vgg"),
        ("--image-size", "0x9"),
        ("--encoding", "hex"),
    ],
)
def test_a_bad_option_is_named(capsys, args):
    with pytest.raises(SystemExit, match="2"):
        status(*args)
    assert f"argument {args[0]}: " in capsys.readouterr().err


@pytest.mark.full
def test_a_gpu_follows_the_cpu_and_its_run_resumes_there(gpu, train, tmp_path):
    on_gpu = train(*SHORT, "--amp", "--device", gpu, "--out", tmp_path)
    on_cpu = train(*SHORT, "--amp", "--device", "cpu")
    assert on_gpu["device"] != on_cpu["device"]
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], rel=0.01)
    assert train("--resume", tmp_path, "--epochs", 4, "--device", "cpu")["loss"] < on_gpu["loss"]
