"""The devices that tests run on."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import tilegrad

ROOT = Path(__file__).parent.parent


@contextmanager
def default_device(device):
    before = tilegrad.get_default_device()
    tilegrad.set_default_device(device)
    try:
        yield tilegrad.get_default_device()
    finally:
        tilegrad.set_default_device(before)


def simulated(name):
    """Passes a device's name through, unless this process cannot have that device."""
    if name.startswith("sim") and tilegrad.get_default_device().is_real_gpu:
        pytest.skip("NVIDIA's driver is loaded: run with TILEGRAD_DEVICE=sim:sm_90")
    return name


def run_python(*args, **environment):
    """Runs this checkout in a new process, and returns how it ended."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **{k: str(v) for k, v in environment.items()}}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
