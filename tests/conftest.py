from contextlib import nullcontext

import hypothesis
import pytest

import tilegrad
from tilegrad.testing import checked

from .devices import default_device


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every class, chip and huge case")


def pytest_configure(config):
    full = config.getoption("--full")
    hypothesis.settings.register_profile(
        "tilegrad",
        max_examples=200 if full else 20,
        derandomize=not full,
        deadline=None,  # a first example compiles
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("tilegrad")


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
