"""`tilegrad train --ranks`."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.devices import ROOT, default_device
from tilegrad import get_default_device, load
from tilegrad.cli import main

from .test_launcher import eventually


def arguments(*words):
    return ["train", "--device", "cpu", *map(str, words)]


def status(*words):
    with default_device(get_default_device()):
        return main(arguments(*words))


@pytest.mark.parametrize("model", ["xor", pytest.param("cnn", marks=pytest.mark.full)])
def test_uneven_shares_give_the_run_of_one_process(model, tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(27, 8, 8)), rng.integers(0, 10, 27)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x[:9], y_test=y[:9])
    words = "--model", model, "--data", tmp_path / "data.npz", "--batch-size", 9, "--epochs", 1
    assert [status(*words, "--ranks", n, "--out", tmp_path / str(n)) for n in (1, 2)] == [0, 0]
    one, two = (load(tmp_path / name / "checkpoint.safetensors") for name in "12")
    assert two["history"] == [pytest.approx(one["history"][0], rel=1e-4)]
    for key, value in one["model"].items():
        assert_allclose(two["model"][key], value, rtol=1e-3, atol=1e-5, err_msg=key)


@pytest.mark.full
def test_a_mistake_that_the_ranks_find_takes_one_line(capfd):
    assert status("--batch-size", 1, "--ranks", 2) == 1
    assert capfd.readouterr().err == "tilegrad: error: a batch of 1 cannot be shared by 2 ranks\n"


@pytest.mark.full
def test_ctrl_c_saves_and_ends_the_ranks(tmp_path):
    code = "import signal, sys, tilegrad.cli as c; signal.signal(2, signal.default_int_handler); "
    words = arguments("--model", "xor", "--ranks", 2, "--epochs", 10**6, "--out", tmp_path)
    command = [sys.executable, "-c", code + "sys.exit(c.main())", *words]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as run:
        try:
            metrics = tmp_path / "metrics.jsonl"
            eventually(lambda: run.poll() or (metrics.exists() and metrics.read_text()), 200)
            run.send_signal(signal.SIGINT)
            output, errors = run.communicate(timeout=100)  # a live rank would hold the pipes open
        finally:
            run.kill()
    assert run.returncode == 130, errors
    assert (output.count("2 ranks"), output.count("model: xor")) == (1, 1)
    assert f"saved at step {load(tmp_path / 'checkpoint.safetensors')['step']:,} " in errors


def test_too_few_gpus(gpu, capsys):
    assert main(["train", "--ranks", "99", "--device", gpu.name]) == 1
    assert "needs the GPUs from gpu0 to gpu98, or --device cpu" in capsys.readouterr().err
