import gc
import warnings
from contextlib import nullcontext
from random import Random

import hypothesis
import pytest

import tilegrad
from tilegrad.engine.device.sim import driver
from tilegrad.testing import checked

from .driver import simulate_unless_there_is_a_gpu

simulate_unless_there_is_a_gpu()

import torch  # noqa: E402

from .census import Census  # noqa: E402
from .devices import default_device  # noqa: E402


def part(text):
    number, count = map(int, text.split("/"))
    if not 1 <= number <= count:
        raise ValueError(text)
    return number, count


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="every class, chip and huge case")
    parser.addoption("--part", type=part, metavar="K/N", help="runs the Kth of N slices of tests")
    parser.addoption("--sample", type=float, default=1, help="runs about this share of the tests")
    parser.addoption("--seed", type=int, default=0, help="of the table's examples, and of --sample")


def pytest_configure(config):
    config.pluginmanager.register(Census(config))
    with warnings.catch_warnings(action="ignore"):  # torch finds the stand-in lacking
        if not tilegrad.is_cuda_available():
            driver.stand_in()  # it moves Triton's cache, and all tests should share one
    torch.set_num_threads(1)  # the references are small, and the cores are busy compiling
    config.addinivalue_line("markers", "full: runs only in make test-full")
    config.addinivalue_line("markers", "grows: tries more in make test-full")
    config.addinivalue_line("markers", "gpu: runs on a real GPU if there is one")
    full = config.getoption("--full")
    hypothesis.settings.register_profile(
        "tilegrad",
        max_examples=50 if full else 10,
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


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {}).values()
        if "gpu" in (*item.fixturenames, *(x for x in parameters if isinstance(x, str))):
            item.add_marker("gpu")
        if hypothesis.is_hypothesis_test(item.obj) or "pytestconfig" in item.fixturenames:
            item.add_marker("grows")
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    yield  # -m and -k select here
    seed, share = config.getoption("--seed"), config.getoption("--sample")
    items[:] = [item for item in items if Random(f"{seed} {item.nodeid}").random() < share]
    number, count = config.getoption("--part") or (1, 1)
    items[:] = items[len(items) * (number - 1) // count : len(items) * number // count]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and transformers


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
