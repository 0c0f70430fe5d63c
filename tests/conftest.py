import hypothesis
import pytest

import tilegrad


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


@pytest.fixture(params=["cpu"])
def each_device(request):
    before = tilegrad.get_default_device()
    tilegrad.set_default_device(request.param)
    yield tilegrad.get_default_device()
    tilegrad.set_default_device(before)
