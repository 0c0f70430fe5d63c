"""The devices that tests run on."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

import tilegrad
from bench.training import Training
from tilegrad import Tensor
from tilegrad.engine.device.compiler import Specialization
from tilegrad.engine.device.cpu.device import CpuDevice
from tilegrad.engine.device.report import report
from tilegrad.jit import trace
from tilegrad.kernels.target import CHIPS, Target

ROOT = Path(__file__).parent.parent

# Whose plans the CPU runs. The last two bring large tiles and 64-bit indices to small problems.
TARGETS = {
    "cpu": Target(0, 2, 0),
    **CHIPS,
    "small": replace(CHIPS["sm_90"], multiprocessors=1),
    "wide": replace(CHIPS["sm_89"], narrow_index_limit=0),
}


@cache
def planning_for(target):
    device = CpuDevice(TARGETS[target])
    device.name = f"cpu for {target}"  # a random stream keeps its count for a device by name
    return device


class Planning(CpuDevice):
    """Keeps a chip's launches, each with its plan, and runs none."""

    def __init__(self, chip, compiles=False):
        super().__init__(TARGETS[chip])
        self.name, self.launches, self._compiles = f"plans for {chip}", [], compiles

    def compile(self, launch):
        return report(Specialization(launch).binary(self.target.arch)) if self._compiles else None

    def load(self, plan, part):
        self.launches += [(plan, launch) for launch in plan.launches]
        return lambda values: None


@contextmanager
def default_device(device):
    before = tilegrad.get_default_device()
    tilegrad.set_default_device(device)
    try:
        yield tilegrad.get_default_device()
    finally:
        tilegrad.set_default_device(before)


@cache
def static_step(name, bfloat16, opt_level=0, compiles=False):
    """A workload's plan for sm_90, once the optimizer has its state."""
    with default_device(Planning("sm_90", compiles)) as device:
        training = Training(name, bfloat16=bfloat16)
        step = trace(training.step, static=True, opt_level=opt_level)
        for _ in range(2):
            step(*map(Tensor, training.batch(0)))
    return device.launches[-1][0]


def bodies(launches):
    """The launches, with the members of each join in its place."""
    return [x for launch in launches for x in launch.members or [launch]]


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
