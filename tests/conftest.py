from contextlib import nullcontext

import hypothesis
import pytest
import torch

import tilegrad
from tilegrad.engine.device.sim import driver
from tilegrad.testing import checked

from .census import Census
from .devices import default_device


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every class, chip and huge case")


def pytest_configure(config):
    config.pluginmanager.register(Census(config))
    if not tilegrad.is_cuda_available():
        driver.stand_in()  # it moves Triton's cache, and all tests should share one
    torch.set_num_threads(1)  # the references are small, and the cores are busy compiling
    config.addinivalue_line("markers", "full: runs only in make test-full")
    full = config.getoption("--full")
    hypothesis.settings.register_profile(
        "tilegrad",
        max_examples=200 if full else 20,
        derandomize=not full,
        deadline=None,  # a first example compiles
        database=None,
        # Each step of shrinking may compile, so only the full run can afford it.
        phases=list(hypothesis.Phase)
        if full
        else [hypothesis.Phase.explicit, hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("tilegrad")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(autouse=True)
def seeded():
    tilegrad.random.seed(0)


@pytest.fixture
def gpu():
    """A GPU as the default device: a real one if there is one, and else a simulated one."""
    with default_device("gpu0" if tilegrad.is_cuda_available() else "sim:sm_90") as device:
        yield device


@pytest.fixture(params=["cpu", "checked", "gpu"])
def each_device(request):
    if request.param == "gpu":
        yield request.getfixturevalue("gpu")
    else:
        with (
            default_device("cpu") as cpu,
            checked() if request.param == "checked" else nullcontext(),
        ):
            yield cpu
