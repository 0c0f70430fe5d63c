"""Joined launches: how few they are, and that they do what the launches apart do."""

import gc
import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tilegrad
import tilegrad.functional as F
from bench.training import Training
from tilegrad import Tensor, nn, optim
from tilegrad.autodiff import GradManager
from tilegrad.engine.device.compiler import Specialization
from tilegrad.engine.device.report import KernelReport
from tilegrad.engine.jit.dependencies import dependencies
from tilegrad.engine.jit.graph import bytes_moved
from tilegrad.engine.jit.joining import rules, schedule
from tilegrad.engine.jit.joining.schedule import grouped
from tilegrad.jit import trace
from tilegrad.kernels.dtypes import float32
from tilegrad.kernels.layout import Layout
from tilegrad.kernels.plan import Buffer, Launch
from tilegrad.kernels.target import cdiv
from tilegrad.testing import KernelFault, checked

from ...devices import Planning, bodies, default_device, planning_for, static_step
from .modes import bits

MOST_LAUNCHES = {"xor": 2, "mlp": 6, "cnn": 18, "resnet": 110, "gpt": 60}


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("bfloat16", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", MOST_LAUNCHES)
def test_a_step_on_sm_90_has_few_launches(name, bfloat16, compiles):
    """Only with the compiler's reports are the joins that spill cut up again."""
    launches = static_step(name, bfloat16, 1, compiles).launches
    assert len(launches) <= MOST_LAUNCHES[name]
    assert name != "cnn" or sum(map(bytes_moved, launches)) <= 200e6


# What `python -m bench steps --filter costs` finds for torch 2.14 on the CPU.
PYTORCHS_PEAK = {
    "xor": 14_464,
    "mlp": 1_253_216,
    "cnn": 70_654_256,
    "resnet": 203_433_136,
    "gpt": 75_776_008,
}


@pytest.mark.parametrize("name", PYTORCHS_PEAK)
def test_a_step_needs_no_more_memory_than_pytorchs(name):
    with default_device(Planning("cpu")):
        training = Training(name)
        batch = [*map(Tensor, training.batch(0))]
        training.step(*batch)  # which gives the optimizer its state
        gc.collect()
        tilegrad.reset_max_memory_stats()
        held = tilegrad.get_allocated_memory()
        trace(training.step, static=True, opt_level=1)(*batch)
        assert 0 < tilegrad.get_max_allocated_memory() - held <= PYTORCHS_PEAK[name]


ACTIVATIONS = {"relu": F.relu, "tanh": F.tanh, "gelu": F.gelu, "sigmoid": F.sigmoid}
OPTIMIZERS = {
    "sgd": lambda weights: optim.SGD(weights, 0.1, momentum=0.9),
    # With a small eps, these turn the rounding of a gradient near zero into a whole step.
    "adam": lambda weights: optim.Adam(weights, 0.01, eps=0.01),
    "adagrad": lambda weights: optim.Adagrad(weights, 0.01, eps=0.01),
}


class Dense(nn.Module):
    def __init__(self, widths, activation, norm):
        super().__init__()
        self.shape, self.activation = (widths[0],), activation
        self.layers = [nn.Linear(*pair) for pair in pairwise(widths)]
        self.norms = [nn.LayerNorm(width) if norm else nn.Identity() for width in widths[1:-1]]

    def forward(self, x):
        for layer, norm in zip(self.layers, self.norms, strict=False):
            y = ACTIVATIONS[self.activation](norm(layer(x)))
            x = x + y if x.shape == y.shape else y
        return self.layers[-1](x)


class Convolutional(nn.Module):
    def __init__(self, channels, side, stride, activation):
        super().__init__()
        self.shape, self.activation = (3, side, side), activation
        self.first, self.norm = nn.Conv2d(3, channels, 3, 1, 1), nn.BatchNorm2d(channels)
        self.second, self.last = nn.Conv2d(channels, 8, 3, stride, 1), nn.Linear(8, 2)

    def forward(self, x):
        x = F.avg_pool2d(ACTIVATIONS[self.activation](self.norm(self.first(x))), 2)
        return self.last(self.second(x).mean((2, 3)))


def training(network, optimizer, batch_size, **mode):
    """Its step, the batch, and the model."""
    tilegrad.random.seed(0)
    model = network[0](*network[1:])
    gm, update = GradManager().attach(model.parameters()), OPTIMIZERS[optimizer](model.parameters())

    def step(x, labels):
        with gm:
            gm.backward(loss := F.cross_entropy(model(x), labels))
        update.step().clear_grad()
        return loss

    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(batch_size, *model.shape)), rng.integers(0, 2, batch_size)
    return trace(step, static=True, **mode) if mode else step, (Tensor(x), Tensor(labels)), model


def trained(*args, **mode):
    step, batch, model = training(*args, **mode)
    return [step(*batch).numpy() for _ in range(3)] + [*model.state_dict().values()]


def planned(*args, **mode):
    with default_device(Planning("sm_90")) as device:
        step, batch, _ = training(*args, **mode)
        step(*batch)
    return device.launches[-1][0].launches


activations, optimizers = st.sampled_from(list(ACTIVATIONS)), st.sampled_from(list(OPTIMIZERS))
widths = st.lists(st.integers(2, 130), min_size=2, max_size=5)
dense = st.tuples(st.just(Dense), widths, activations, st.booleans())
convolutional = st.tuples(
    st.just(Convolutional), st.integers(1, 40), st.integers(4, 20), st.integers(1, 3), activations
)
TINY = (Dense, [3, 9, 2], "tanh", False), "sgd", 7


@settings(max_examples=20)
@example((Dense, [126, 121, 104, 60, 101], "gelu", True), "adam", 300)
@given(dense, optimizers, st.integers(1, 300))
def test_any_small_dense_network_takes_few_launches(network, optimizer, batch_size):
    launches = planned(network, optimizer, batch_size, opt_level=1)
    assert len(launches) <= 2 * len(network[1])
    assert len(launches) <= max(cdiv(len(bodies(launches)), 2), 4)  # a lone wide layer takes four


def test_drawn_networks_train_as_in_eager_code(pytestconfig):
    @example((Dense, [700, 40, 40, 3], "gelu", True), "adam", 150)
    @example((Convolutional, 12, 10, 2, "tanh"), "sgd", 24)
    @given(dense | convolutional, optimizers, st.integers(2, 300))
    def check(network, optimizer, batch_size):
        args = network, optimizer, batch_size
        with default_device(planning_for("sm_90")), checked():
            eager = trained(*args)
            assert bits(trained(*args, opt_level=0)) == bits(eager)
            for ours, theirs in zip(trained(*args, opt_level=1), eager, strict=True):
                np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)

    drawn = {"max_examples": 12} if pytestconfig.getoption("--full") else {"phases": ["explicit"]}
    settings(**drawn)(check)()


def layouts_of_sums(launch):
    text = Specialization(launch).binary(90).ttgir()
    for name, layout in reversed(re.findall(r"^(#\w+) = (#ttg\..*)$", text, re.M)):
        text = re.sub(rf"{name}\b", layout, text)
    found = re.findall(r'"tt\.reduce".*?axis = (\d).*?\}\) : \(tensor<([^\n]*?)>\) ->', text, re.S)
    return [x for x in found if "xf32" in x[1]]


@pytest.mark.full
def test_a_join_keeps_the_order_of_sums_on_a_gpu_and_reads_nothing_as_constant():
    """The CPU can show neither: a sum follows its tile's layout, and `.nc` misses fresh stores."""
    launches = planned((Dense, [16, 32, 4], "relu", True), "sgd", 40, opt_level=0)
    joins = [x for x in launches if x.members]
    apart = [x for launch in bodies(joins) for x in layouts_of_sums(launch)]
    assert apart
    assert sorted(x for launch in joins for x in layouts_of_sums(launch)) == sorted(apart)
    assert not any("global.nc" in Specialization(x).binary(90).ptx() for x in joins)


def test_a_joined_step_replays_on_a_gpu(gpu):
    for ours, theirs in zip(trained(*TINY, opt_level=1), trained(*TINY), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)


def test_a_profile_and_a_fault_name_the_ops_inside():
    with default_device(planning_for("sm_90")):
        step, (x, labels), _ = training(*TINY, opt_level=1)
        step(x, labels)
        with tilegrad.profile() as profile:
            step(x, labels)
        (launch,) = profile.launches
        assert launch.kernel == "joined"
        assert {"Linear+tanh", "CrossEntropy", "Update"} <= set(launch.op.split(", "))
        heading, row, _ = str(profile).splitlines()
        assert row[heading.index("op") :] == launch.op
        with pytest.raises(IndexError, match="cross_entropy"):
            step(x, labels + 5).item()


def test_checked_mode_catches_a_false_promise_of_rows(monkeypatch):
    def across(x):
        return F.softmax(F.softmax(x, 1)[::-1], 1)

    def as_if_by_rows(self, launches):
        return rules.Run(launches[0].grid[0], tuple(launches), (1,) * len(launches))

    x = np.random.default_rng(0).normal(size=(512, 64))
    with default_device(planning_for("sm_90")), checked():
        assert bits(trace(across, opt_level=1)(x)) == bits(across(Tensor(x)))
        monkeypatch.setattr(rules.Rules, "_by_rows", as_if_by_rows)
        with pytest.raises(KernelFault, match="softmax"):
            trace(across, opt_level=1)(x)


def test_a_join_that_spills_is_cut_up(monkeypatch):
    def spills_past_four(self, launch):
        return KernelReport("joined", 255, 8 * (len(launch.members) > 4), 0, 1.0, False, (), 128)

    whole = planned(*TINY, opt_level=1)
    monkeypatch.setattr(Planning, "compile", spills_past_four)
    cut = planned(*TINY, opt_level=1)
    assert len(whole) == 1
    assert max(len(x.members) for x in cut) in (3, 4)
    assert [x.op for x in bodies(cut)] == [x.op for x in bodies(whole)]
    assert all(x.grid[0] == 1 for x in cut if x.members), "each must still reuse memory"


def test_a_second_stage_takes_tickets_only_from_its_own_first_stage():
    """Where a join is cut in two, the launch before it may be another."""
    with default_device(Planning("sm_90")) as device:
        a, b, c = F.zeros((128, 2048)), F.zeros((2048, 64)), F.zeros((128, 64))
        trace(lambda: F.softmax(c, 0) + a @ b)()
    other, first, second = device.launches[-1][0].launches

    def groups_of_tickets(*launches):
        (branch,), *_ = grouped(launches, rules.Rules(device.target, exact=True))
        return branch.tail.programs if branch.tail else 0

    assert groups_of_tickets(first, second) == second.joining.groups > 1
    assert groups_of_tickets(other, second) <= 1


@settings(max_examples=20)
@given(st.lists(st.tuples(*[st.integers(0, 99)] * 3), max_size=30), st.sampled_from([2, 64, 2048]))
def test_a_schedule_with_no_memory_to_spare_keeps_its_order_and_its_peak(recipe, rows):
    ops = (
        lambda a, b: F.softmax(a, 1) + b,
        lambda a, b: a * b.sum(0),
        lambda a, b: a @ (b.T @ a),
        lambda a, b: F.concat([a[1:], b[:1]]),
    )

    def f(*values):
        for op, *operands in recipe:
            values += (ops[op % len(ops)](*(values[i % len(values)] for i in operands)),)
        return sum(x.sum() for x in values[-3:])

    with default_device(Planning("sm_90")) as device:
        trace(f)(F.zeros((rows, 32)))
    plan = device.launches[-1][0]
    launches, sizes = plan.launches, {x.slot: x.layout.nbytes for x in plan.allocations}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "_FEW_BYTES", 0)
        patch.setattr(schedule, "_SLACK", 1)
        groups = grouped(launches, rules.Rules(device.target, exact=True), sizes)

    places, steps = {}, []
    for number, group in enumerate(groups):
        for side, branch in enumerate(group):
            places |= {x: (number, side, turn) for turn, x in enumerate(branch.launches)}
        slots = [x.slots for branch in group for x in branch.launches]
        steps += slots if sum(x.head.programs for x in group) == 1 else [set().union(*slots)]
    assert len(places) == len(launches) == sum(len(x.launches) for y in groups for x in y)
    for launch, waits in zip(launches, dependencies(launches), strict=True):
        number, side, turn = places[launch]
        for earlier in (places[launches[i]] for i in waits):
            assert earlier[0] < number or (number, side, 0) <= earlier < (number, side, turn)

    def peak(steps):
        alive = (set().union(*steps[: i + 1]) & set().union(*steps[i:]) for i in range(len(steps)))
        return max(sum(sizes.get(slot, 0) for slot in slots) for slots in alive)

    assert peak(steps) <= peak([x.slots for x in launches])


def test_a_full_chip_is_left_alone():
    with default_device(Planning("sm_90")) as device:
        a, b = F.zeros((4096, 4096)), F.zeros((4096, 1024))
        trace(lambda a, b: (F.softmax(a, 0), b @ b.T), opt_level=1)(a, b)
    assert not any(x.members for x in device.launches[-1][0].launches)


def test_launches_wait_only_for_those_whose_bytes_they_share():
    whole = Buffer(0, Layout.dense((8,), float32))
    even, odd = (whole.slice(0, range(first, 8, 2)) for first in (0, 1))

    def launch(**args):
        return Launch(None, (1, 1, 1), args, frozenset({"out"}), {})

    launches = launch(out=even), launch(out=odd), launch(x=whole), launch(x=odd), launch(out=even)
    assert dependencies(launches) == [set(), set(), {0, 1}, {1}, {0, 2}]
