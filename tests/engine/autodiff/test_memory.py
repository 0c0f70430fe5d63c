"""What a recording keeps, and for how long."""

import gc
import sys
import weakref

import numpy as np
import pytest

import tilegrad
import tilegrad.functional as F
from tests.engine.autodiff.values import X, assert_close, every, vector
from tilegrad import Parameter, Tensor, nn, optim
from tilegrad.autodiff import Function, Grad, GradManager, checkpoint, grad


@pytest.fixture(autouse=True)
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def assert_level(step, steps):
    def measure(steps):
        for _ in range(steps):
            step()
        return len(gc.get_objects()), tilegrad.get_allocated_memory()

    objects, held = measure(5)
    assert measure(steps) == (objects, held)


class Square(Function):
    def forward(self, x):
        self.x = x
        self.save_for_backward(x)
        return x * x

    def backward(self, dy):
        return dy * self.x + dy * self.saved_tensors[0]


class Net(nn.Module):
    def __init__(self):
        self.w, self.square = Parameter(X), Square()

    def forward(self, x):
        return self.square(checkpoint(F.sin, x * self.w))


def test_a_thousand_steps_leave_objects_and_bytes_level():
    net = Net()
    net.register_backward_hook(lambda *_: None)
    gm, optimizer = GradManager().attach(net.parameters()), optim.SGD(net.parameters(), 1e-3, 0.9)

    def step():
        with gm:
            x = vector()
            gm.attach(x, lambda _, grad: grad)
            y = net(x)
            y.register_hook(lambda grad: grad)
            with net.w.register_hook(lambda grad: grad):
                gm.backward(y + gm.grad(y, x))
        optimizer.step().clear_grad()

    assert_level(step, 1000)


def run_to_the_end(x):
    Grad().wrt(x)(x * x)


def left_unused(x):
    with Grad().wrt(x):
        x * x


def dropped(x):
    backward = Grad().wrt(x)
    x * x
    del backward


def joined(x):
    with GradManager().attach(x) | GradManager().attach(x):
        x * x


def failed(x):
    try:
        with GradManager().attach(x, lambda *_: 1 / 0) as gm:
            gm.backward(x * x)
    except ZeroDivisionError:
        pass


def functional(x):
    grad(lambda x: grad(lambda y: (x * y).sum())(x).sum())(x)


@pytest.mark.parametrize("use", [run_to_the_end, left_unused, dropped, joined, failed, functional])
def test_no_way_of_ending_a_recording_leaks(use):
    x = vector()
    assert_level(lambda: use(x), 10)


@pytest.mark.parametrize(
    ("f", "kept"),
    [
        (lambda x: x + 1.0, 0),
        (lambda x: x * Tensor(2.0) - x, 0),
        (lambda x: x.reshape(-1, 1)[::-1].sum(1), 0),
        (F.relu, 1),
        (F.sin, 1),
    ],
)
def test_only_what_a_rule_needs_is_kept(f, kept):
    x = Tensor(np.ones(1001, np.float32))
    with GradManager().attach(x) as gm:
        before = tilegrad.get_allocated_memory()
        y = f(x * 2.0).sum()
        assert (tilegrad.get_allocated_memory() - before) // (4 * x.size) == kept
        gm.backward(y)


def test_a_function_keeps_only_what_it_saves():
    class Sines(Function):
        def forward(self, x):
            self.save_for_backward(x := F.sin(x))
            for _ in range(20):
                x = F.sin(x)
            return x

    x = Tensor(np.ones(1001, np.float32))
    with GradManager().attach(x):
        before = tilegrad.get_allocated_memory()
        tilegrad.reset_max_memory_stats()
        Sines()(x)
        assert tilegrad.get_allocated_memory() - before == 4 * x.size
        assert tilegrad.get_max_allocated_memory() - before == 3 * 4 * x.size


def test_relu_keeps_its_output_and_not_its_input():
    x = vector()
    with GradManager().attach(x) as gm:
        hidden = x * 2.0
        y = F.relu(hidden)
        held = [weakref.ref(value._storage) for value in (hidden, y)]
        y = y + 1.0
        del hidden
        assert [storage() is not None for storage in held] == [False, True]
        gm.backward(y)
        assert held[1]() is None


def test_backward_frees_as_it_goes():
    x = y = Tensor(np.ones(1001, np.float32))
    held = []
    with GradManager().attach(x) as gm:
        for _ in range(5):
            y = F.sin(y)
            y.register_hook(lambda _: held.append(tilegrad.get_allocated_memory()))
        gm.backward(y)
    assert np.diff(held[1:]).tolist() == [-4 * x.size] * 3


def test_the_peak_and_its_reset(each_device):
    before = tilegrad.get_allocated_memory()
    Tensor(np.ones(1001, np.float32))
    assert tilegrad.get_max_allocated_memory() >= before + 4004
    tilegrad.reset_max_memory_stats()
    assert tilegrad.get_max_allocated_memory() == tilegrad.get_allocated_memory() == before


def chain(length, slope=False):
    x = y = vector()
    one = Tensor(every(1.0))
    with GradManager().attach(x) as gm:
        for _ in range(length):
            y = y * one
        if slope:
            gm.grad(y, x)
        gm.backward(y)
    return x.grad


def test_a_chain_of_a_hundred_thousand_ops():
    assert_close(chain(2), every(1))  # which also imports numpy.testing
    objects, held = len(gc.get_objects()), tilegrad.get_allocated_memory()
    assert_close(chain(100_000), every(1))
    assert tilegrad.get_allocated_memory() == held
    assert len(gc.get_objects()) - objects < 100


def test_the_work_is_linear_in_the_length():
    def lines_run(length):
        count = 0

        def note(*_):
            nonlocal count
            count += 1
            return note

        before = sys.gettrace()
        sys.settrace(note)
        try:
            chain(length, slope=True)
        finally:
            sys.settrace(before)
        return count

    _, short, middle, long = map(lines_run, (100, 100, 200, 300))
    assert long - middle == middle - short > 0
