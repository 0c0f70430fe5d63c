"""tilegrad runs outside the checkout, from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from .devices import ROOT


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the sdist
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    run("git", "init", source)
    run("git", "-C", source, "add", ".")
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run("git", "-C", source, *identity, "-c", "commit.gpgsign=false", "commit", "-m", "All")
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_an_installed_copy_trains(packaged, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, source, symlinks=True, ignore=leftovers)
    alone = "--no-deps", "--no-index", "--no-build-isolation"
    run(sys.executable, "-m", "pip", "install", *alone, "--target", site, packaged(source))
    shutil.rmtree(source)

    names = {path.name for path in site.iterdir() if "-" not in path.name} - {"__pycache__"}
    assert names == {"bin", "tilegrad", "pytest_tilegrad.py"}
    own_files = {"cpu/prelude.h", "cpu/check.c", "sim/libcuda.c"}
    assert all((site / "tilegrad/engine/device" / name).is_file() for name in own_files)
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    where = run(sys.executable, "-c", "import tilegrad; print(tilegrad.nn.__file__)", **outside)
    assert where.startswith(str(site))
    output = run(site / "bin/tilegrad", "train", "--epochs", 10, "--json", **outside)
    assert json.loads(output.splitlines()[-1])["test_accuracy"] > 0.9
    if packaged is as_wheel:
        assert "--triton-checked" in run(sys.executable, "-m", "pytest", "--help", **outside)
        case = "--quick", "--seconds", 0.01, "--filter", "^add.*float32 forward"
        assert "GB/s" in run(site / "bin/tilegrad", "bench", "kernels", *case, **outside)
