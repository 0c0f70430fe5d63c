"""Random programs, and the reference workloads, give the same bits in every mode."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilegrad
import tilegrad.functional as F
from bench.training import Training
from tilegrad import Parameter, Tensor, optim
from tilegrad.autodiff import GradManager
from tilegrad.jit import trace
from tilegrad.models import WORKLOADS

from ...devices import default_device, planning_for
from .modes import MODES, compare, kernels_of


def written(a, b):
    a = +a
    a[1:] = b[:-1]
    return a


def kept(a, state):
    state += a.detach().mean(0)
    return a * state


# Each takes two (rows, 7) values, the weights, and a buffer.
STEPS = {
    "add": lambda a, b, w, state: a + b,
    "mul": lambda a, b, w, state: a * b * 0.5,
    "relu": lambda a, b, w, state: F.relu(a),
    "linear": lambda a, b, w, state: F.linear(a, *w),
    "reversed": lambda a, b, w, state: a[::-1],
    "softmax": lambda a, b, w, state: F.softmax(a, 1),
    "centred": lambda a, b, w, state: a - b.mean(0),
    "half": lambda a, b, w, state: a.astype("float16").astype("float32"),
    "noise": lambda a, b, w, state: a * tilegrad.random.uniform(size=a.shape),
    "written": lambda a, b, w, state: written(a, b),
    "kept": lambda a, b, w, state: kept(a, state),
}
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9)),
    min_size=2,
    max_size=6,
)
BETWEEN = st.lists(st.sampled_from(["", "weights", "rate", "rows"]), min_size=4, max_size=5)


def test_random_programs(pytestconfig):
    @settings(max_examples=60 if pytestconfig.getoption("--full") else 8)
    @given(PROGRAMS, BETWEEN, st.sampled_from([Tensor, Parameter]))
    def check(program, between, kind):
        def scenario(traced):
            w = Parameter(tilegrad.random.normal(0, 0.3, (7, 7))), Parameter(F.ones(7))
            state, rows, results = kind(F.ones(7)), 5, []
            gm, optimizer = GradManager().attach(w), optim.SGD(w, 0.01, momentum=0.9)

            @traced
            def step(x):
                with gm:
                    values = [F.linear(x, *w), x]
                    for name, i, j in program:
                        a, b = values[-1 - i % len(values)], values[j % len(values)]
                        values.append(STEPS[name](a, b, w, state))
                    gm.backward((values[-1] + values[0]).mean())
                optimizer.step().clear_grad()
                return values[-1], values[len(values) // 2]

            for i, change in enumerate(between):
                rows += 2 * (change == "rows")
                optimizer.param_groups[0]["lr"] *= 0.5 if change == "rate" else 1
                if change == "weights":
                    w[0].set_value(w[0].T)
                x = Tensor(np.random.default_rng(i).normal(size=(rows, 7)))
                results += [step(x), [p.detach() for p in (*w, state)]]
            return results

        compare(scenario, *MODES)

    check()


def workload(name, steps, batch_size):
    def scenario(traced):
        training = Training(name, batch_size)
        training.step = traced(training.step)
        return training.losses(steps), training.model.state_dict()

    return scenario


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_on_the_cpu(name):
    with default_device("cpu"):
        assert compare(workload(name, 4, 4 if name == "gpt" else 16), *MODES) == 1


# Their joined launches take minutes to build twice, as the simulated GPU must.
_SLOW = {"resnet", "gpt"} if not tilegrad.is_cuda_available() else set()


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.full if x in _SLOW else ()) for x in WORKLOADS]
)
def test_a_workload_on_a_gpu(name, gpu):
    compare(workload(name, 3, None), *MODES)


@pytest.mark.parametrize(("name", "most"), [("xor", 13), ("mlp", 24), ("gpt", 140)])
def test_fusion_alone_leaves_few_launches(name, most):
    with default_device("cpu"):
        training = Training(name)
        step, batch = trace(training.step, static=True), [*map(Tensor, training.batch(0))]
        step(*batch)
        assert 10 < len(kernels_of(step, *batch)) <= most


def test_the_arena_is_no_larger_than_the_eager_peak():
    with default_device(planning_for("cpu")):
        training = Training("resnet", 16)
        batch = [*map(Tensor, training.batch(0))]
        training.step(*batch)
        tilegrad.reset_max_memory_stats()
        held = tilegrad.get_allocated_memory()
        training.step(*batch)
        eager = tilegrad.get_max_allocated_memory() - held
        step = trace(training.step, static=True)
        step(*batch)
        assert eager / 2 < tilegrad.get_allocated_memory() - held <= eager
