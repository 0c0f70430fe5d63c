"""Ctrl-C may land anywhere in a step, and training goes on rightly."""

import random
import signal
import sys
from contextlib import suppress
from inspect import CO_GENERATOR

import pytest

import tilegrad
from tilegrad import Tensor, nn, optim
from tilegrad.engine.jit.program import Program
from tilegrad.engine.observers import observers
from tilegrad.jit import trace

from .modes import MODES, bits, each_mode
from .test_static import Rig, SignSGD, batch

OPTIMIZERS = {"fused": lambda params: optim.AdamW(params, 0.1), "custom": SignSGD}


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def places(pytestconfig):
    """Draws some of the places that a call has."""
    count = 300 if pytestconfig.getoption("--full") else 9
    return lambda total: random.Random(0).sample(range(1, total), min(count, total - 1))


def interrupted(place, f, *args):
    """Sends SIGINT at the nth place where Python looks for signals. Counts the places passed."""
    passed = 0

    def count(frame, event, _):
        nonlocal passed
        # A generator that is being closed is called, but runs no instruction that looks.
        if event == "c_return" or (event == "call" and not frame.f_code.co_flags & CO_GENERATOR):
            passed += 1
            if passed == place:
                signal.raise_signal(signal.SIGINT)

    with suppress(KeyboardInterrupt):
        try:
            sys.setprofile(count)
            f(*args)
        finally:
            sys.setprofile(None)
        assert not 0 < place <= passed, f"the interrupt at {place} was swallowed"
    assert (observers.tapes, observers.tracer) == ((), None), place
    return passed


def started(optimizer, decorate, calls):
    """A rig after some steps, with a new rate and a gradient that has been accumulated."""
    tilegrad.random.seed(0)
    rig = Rig(OPTIMIZERS[optimizer])
    step = decorate(rig.step)
    for i in range(calls + 1):
        if i:
            step(batch(0))
        rig.optimizer.param_groups[0]["lr"] *= 0.5
        rig.backward(batch(1))
    return rig, step


def future(rig, step):
    return bits([rig.state(), step(batch(3)), step(batch(4)), rig.state()])


@each_mode
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("calls", [0, 1, 5])
def test_a_traced_step_is_made_whole_or_not_at_all(mode, optimizer, calls, places):
    before = future(*started(optimizer, lambda f: f, calls))
    rig, step = started(optimizer, lambda f: f, calls)
    step(x := batch(2))
    after = future(rig, step)
    for _ in range(2):  # the first may compile
        total = interrupted(0, started(optimizer, trace(**MODES[mode]), calls)[1], x)
    for place in places(total)[:: 1 if mode == "default" or calls == 5 else 3]:
        rig, step = started(optimizer, trace(**MODES[mode]), calls)
        interrupted(place, step, x)
        assert future(rig, step) in (before, after), place


@pytest.mark.parametrize("calls", [0, 1])
def test_eager_training_goes_on_from_where_it_was_stopped(calls, places):
    x = batch(2)
    for _ in range(2):
        total = interrupted(0, started("fused", lambda f: f, calls)[1], x)
    for place in places(total):
        (rig, step), twin = started("fused", lambda f: f, calls), Rig(OPTIMIZERS["fused"])
        interrupted(place, step, x)
        rig.optimizer.clear_grad()
        twin.model.load_state_dict(rig.model.state_dict())
        twin.optimizer.load_state_dict(rig.optimizer.state_dict())
        assert future(rig, step) == future(twin, twin.step), place


@each_mode
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("calls", [0, 1])
def test_a_step_that_runs_out_of_memory_changes_nothing(mode, optimizer, calls, monkeypatch):
    def fail(*args):
        raise MemoryError

    rig, step = started(optimizer, trace(**MODES[mode]), calls)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Program, "run", fail)
        step(batch(2))
    assert future(rig, step) == future(*started(optimizer, lambda f: f, calls))


@each_mode
def test_a_modules_hidden_state_is_put_back(mode):
    (cell := nn.Identity()).state = Tensor(3.0), None

    def step(x):
        cell.state = cell.state[0] * x, None
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trace(step, **MODES[mode])(Tensor(2.0))
    assert cell.state[0].item() == 3


def test_freeing_a_tensor_runs_no_python_that_could_swallow_an_interrupt():
    tensors = [batch(0), batch(0)]
    assert interrupted(0, tensors.pop) == interrupted(0, [None].pop)
