"""A static trace skips its body, and still follows all that it says it does."""

import types
import warnings
from collections import UserDict, deque

import numpy as np
import pytest

import tilegrad
import tilegrad.functional as F
from tilegrad import Parameter, Tensor, amp, nn, optim
from tilegrad.autodiff import Function, GradManager
from tilegrad.jit import TraceError, exclude_from_trace, trace

from .modes import compare, each_mode

FACTOR = 2.0


class Rig:
    """A small network with all that trains it."""

    def __init__(self, optimizer=lambda params: optim.SGD(params, 0.1, momentum=0.9)):
        self.model = nn.Sequential(nn.Linear(2, 14), nn.ReLU(), nn.Linear(14, 2))
        self.optimizer = optimizer(self.model.parameters())
        self.gm = GradManager().attach(self.model.parameters())

    def backward(self, x):
        with self.gm:
            loss = F.cross_entropy(self.model(x), (x[:, 0] > 0).astype("int32"))
            self.gm.backward(loss)
        return loss

    def step(self, x):
        loss = self.backward(x)
        self.optimizer.step().clear_grad()
        return loss

    def state(self):
        grads = [p.grad for p in self.model.parameters()]
        return self.model.state_dict(), self.optimizer.state_dict()["state"], grads


def batch(seed):
    return Tensor(np.random.default_rng(seed).normal(size=(64, 2)))


def test_accumulated_gradients(gpu):
    def scenario(traced):
        rig = Rig()
        backward = traced(rig.backward)
        update = traced(lambda: rig.optimizer.step().clear_grad() and None)
        for i in range(16):
            yield backward(batch(i)), rig.state()
            if i % 4 == 3:
                update()

    assert compare(lambda traced: list(scenario(traced)), "static") == 3


@pytest.mark.parametrize("kind", [Tensor, Parameter])
def test_a_moving_average_of_the_weights(kind, gpu):
    def scenario(traced):
        rig = Rig()
        averages = [kind(p) for p in rig.model.parameters()]

        @traced
        def step(x):
            rig.step(x)
            for average, p in zip(averages, rig.model.parameters(), strict=True):
                average *= 0.9
                average += 0.1 * p.detach()

        return [(step(batch(i)), [x.detach() for x in averages]) for i in range(5)]

    assert compare(scenario, "static") == 1


def test_clipping_and_a_schedule(gpu):
    def scenario(traced):
        rig = Rig(lambda params: optim.AdamW(params, 0.1))
        schedule = optim.OneCycleLR(rig.optimizer, 0.1, 12)

        @traced
        def step(x):
            rig.backward(x)
            norm = optim.clip_grad_norm(rig.model.parameters(), 0.3)
            rig.optimizer.step().clear_grad()
            return norm

        return [(step(batch(i)), schedule.step(), rig.state()) for i in range(11)]

    assert compare(scenario, "static") == 1


def test_a_rate_that_an_eager_step_left_on_the_device_is_not_used():
    def scenario(traced):
        rig = Rig()
        step = traced(rig.step)
        for i, (f, lr) in enumerate([(step, 0.1), (step, 0.1), (rig.step, 0.5), (step, 0.1)]):
            rig.optimizer.param_groups[0]["lr"] = lr
            f(batch(i))
        return rig.state()

    assert compare(scenario, "static") == 1


class SignSGD(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    def _updates(self, group):
        for p in group["params"]:
            if p not in self._state:
                self._add_state(p, "mean")
            mean = self._state[p]["mean"]
            mean += (p.grad - mean) * 0.5
            p -= group["lr"] * F.sign(mean)


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_users_own_optimizer(scheduled):
    def scenario(traced):
        rig = Rig(SignSGD)
        step = traced(rig.step)
        for i in range(12):
            rig.optimizer.param_groups[0]["lr"] *= 0.9 if scheduled else 1
            step(batch(i))
        return rig.state()

    with warnings.catch_warnings(action="error"):
        assert compare(scenario, "static") == (3 if scheduled else 2)


@pytest.mark.parametrize("steps_inside", [True, False])
def test_a_scaler_skips_a_step(steps_inside):
    def scenario(traced):
        rig, scaler, results = Rig(), amp.GradScaler(growth_interval=2), []

        @traced
        def step(x):
            with rig.gm:
                scaler.backward(rig.gm, rig.model(x).sum())
            if steps_inside:
                rig.optimizer.step().clear_grad()

        for i in range(8):
            before = rig.model[0].weight.numpy()
            step(batch(i) * (np.inf if i == 5 else 1.0))
            rig.optimizer.step().clear_grad()
            assert (rig.model[0].weight.numpy() == before).all() == (i == 5)
            results += [rig.state(), scaler.scale_factor]
        return results

    assert compare(scenario, "static") == 2


def test_a_scaler_accumulates_over_calls():
    def scenario(traced):
        rig, scaler = Rig(), amp.GradScaler()

        @traced
        def backward(x):
            with rig.gm:
                scaler.backward(rig.gm, rig.model(x).sum(), unscale_grad=False)

        for i in range(18):
            backward(batch(i))
            if i % 3 == 2:
                scaler.unscale(rig.model.parameters()).update()
                rig.optimizer.step().clear_grad()
        return rig.state()

    assert compare(scenario, "static") <= 4  # the first two cycles, and no later one


def test_a_gradient_penalty_attaches_its_argument():
    def scenario(traced):
        rig = Rig()

        @traced
        def step(x):
            with rig.gm:
                rig.gm.attach(x)
                rig.gm.backward((rig.gm.grad(F.tanh(rig.model(x)), x) ** 2).sum())
            rig.optimizer.step().clear_grad()

        return [(step(x := batch(i)), x.grad, rig.state()) for i in range(4)]

    assert compare(scenario, "static") == 1


def double(module, inputs, output):
    return output * 2


CHANGES = {
    "loaded weights": (lambda r: r.model.load_state_dict(Rig().model.state_dict()), 0),
    "a loaded optimizer": (lambda r: r.optimizer.load_state_dict(Rig().optimizer.state_dict()), 0),
    "a hook": (lambda r: r.model[1].register_forward_hook(double), 1),
    "a tensor's hook": (lambda r: r.model[0].bias.register_hook(lambda grad: -grad), 1),
    "a callback": (lambda r: r.gm.attach(r.model[0].bias, lambda x, grad: -grad), 1),
    "a layer": (lambda r: r.model.__setitem__(1, nn.Tanh()), 1),
    "the mode": (lambda r: r.model.eval(), 1),
    "requires_grad": (lambda r: setattr(r.model[0].weight, "requires_grad", False), 1),
    "a gradient": (lambda r: setattr(r.model[0].bias, "grad", F.ones(14)), 1),
    "momentum": (lambda r: r.optimizer.param_groups[0].update(momentum=0.5, nesterov=True), 0),
    "no momentum": (lambda r: r.optimizer.param_groups[0].update(momentum=0), 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_followed(change):
    make, recordings = CHANGES[change]

    def scenario(traced):
        rig = Rig()
        step = traced(rig.step)
        return [(i == 2 and make(rig) and None, step(batch(i)), rig.state())[1:] for i in range(5)]

    assert compare(scenario, "static") == 1 + recordings


def test_a_removed_hook_is_gone():
    layer = nn.ReLU()
    handle, f = layer.register_forward_hook(double), trace(layer, static=True)
    assert [f(Tensor(1.0)).item() for _ in range(2)] == [2, 2]
    handle.remove()
    assert f(Tensor(1.0)).item() == 1


def test_numbers_in_reach_are_guarded(monkeypatch, capsys):
    local, options, table = 1.0, types.SimpleNamespace(a=1.0, unused=0), {"b": 1.0}

    def helper(x):
        return x * FACTOR

    f = trace(lambda x, by=1.0: helper(x) * (local * options.a * table["b"] * by), static=True)

    def check(expected, reason, **kwargs):
        assert [f(Tensor(1.0), **kwargs).item() for _ in range(2)] == [expected] * 2
        f.explain()
        assert reason in capsys.readouterr().out

    check(2, "the first call")
    options.unused = 1
    check(2, "the first call")
    local = 3.0
    check(6, "local changed from 1.0 to 3.0")
    options.a = 5.0
    check(30, "options.a changed")
    table["b"] = 7.0
    check(210, "table['b'] changed")
    monkeypatch.setitem(globals(), "FACTOR", 1.0)
    check(105, "FACTOR changed")
    check(210, "the arguments' shapes or values changed", by=2.0)


class Scaling(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x):
        return x * self.config.k


def scaled_by(x, config):
    return x * config.k


def in_a_function(config):
    class Scale(Function):
        def forward(self, x):
            return x * config.k

    return lambda x: Scale()(x)


def set_k(config):
    config.k = 3.0


def set_first(container):
    container[0] = 3.0


def namespace():
    return types.SimpleNamespace(k=2.0)


def rate_three(optimizer):
    optimizer.param_groups[0]["lr"] = 3.0


# Each makes an object, a function that gives 2 by way of it, and a change that makes that 3.
ROUTES = {
    "a helper": (namespace, lambda c: lambda x: scaled_by(x, c), set_k),
    "a module": (namespace, Scaling, set_k),
    "a Function": (namespace, in_a_function, set_k),
    "an array": (lambda: np.array([2.0]), lambda c: lambda x: x * float(c[0]), set_first),
    "a deque": (lambda: deque([2.0]), lambda c: lambda x: x * c[0], set_first),
    "a mapping": (lambda: UserDict({0: 2.0}), lambda c: lambda x: x * c[0], set_first),
    "a set": (lambda: {1, 2}, lambda c: lambda x: x * len(c), lambda c: c.add(3)),
    "a rate": (
        lambda: optim.SGD([Parameter(1.0)], 2.0),
        lambda c: lambda x: x * c.param_groups[0]["lr"],
        rate_three,
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_number_is_guarded_however_it_is_reached(route):
    make, function, change = ROUTES[route]
    f = trace(function(thing := make()), static=True)
    assert [f(Tensor(1.0)).item() for _ in range(2)] == [2, 2]
    change(thing)
    assert f(Tensor(1.0)).item() == 3


def test_a_global_that_only_shares_a_methods_name_is_not_guarded(monkeypatch):
    def scenario(traced):
        rig = Rig()
        f = traced(lambda x: rig.step(x))
        return [(monkeypatch.setitem(globals(), "step", i), f(batch(i))) for i in range(4)]

    assert compare(scenario, "static") == 1


def test_a_hook_added_to_an_attached_tensor_is_followed():
    def scenario(traced):
        x = Tensor(1.0)
        gm = GradManager().attach(x)

        @traced
        def f():
            with gm:
                gm.backward(x * 2)

        return [(i == 3 and x.register_hook(F.neg) and None, f(), x.grad)[2] for i in range(6)]

    compare(scenario, "static")


def test_what_a_replay_could_not_repeat_runs_the_body():
    def scenario(traced):
        state, held = types.SimpleNamespace(), [Tensor(0.0)]
        boxes = traced(lambda x: types.SimpleNamespace(y=x * 2))

        @traced
        def stores(x):
            state.stored = x * 2

        @traced
        def accumulates(into, x):
            into[0] = into[0] + x

        for x in map(Tensor, [1.0, 2.0, 3.0]):
            yield boxes(x).y, stores(x), accumulates(held, x), state.stored, held[0]

    compare(lambda traced: list(scenario(traced)), "static")


def test_one_tensor_may_come_as_two_arguments_later():
    def scenario(traced):
        @traced
        def f(x, y):
            x += 1.0
            return x + y

        return [f(Tensor(1.0), Tensor(1.0)) for _ in range(2)], f(x := Tensor(1.0), x)

    compare(scenario, "static")


def test_autocast_and_precision_are_guarded(capsys):
    f, x = trace(F.matmul, static=True), batch(0)
    assert f(x.T, x).dtype == np.float32
    with amp.autocast():
        assert f(x.T, x).dtype == np.float16
    tilegrad.set_matmul_precision("tf32")
    try:
        f(x.T, x)
    finally:
        tilegrad.set_matmul_precision("float32")
    f.explain()
    assert "recorded 3 time(s)" in capsys.readouterr().out


@each_mode
def test_tensors_that_share_memory_today_may_not_tomorrow(mode):
    def scenario(traced):
        a = batch(0)
        b, c = a.detach(), batch(1)
        f = traced(lambda x, y: (x - y * 2) * (a.detach() - b * 3) + c)
        results = [f(c, c), f(c, c), f(a, b), f(batch(2), batch(3))]
        b.set_value(batch(4))
        return results, f(batch(5), batch(6)), f(c, c)

    compare(scenario, mode)


def test_what_the_body_keeps_in_python_is_never_skipped():
    def scenario(traced):
        kept = []
        f = traced(lambda x: kept.append(-x))
        return [f(batch(i)) for i in range(4)], kept

    assert compare(scenario, "static") == 4


def test_it_warns_after_eight_recordings():
    f = trace(lambda x, by: x * by, static=True)
    with warnings.catch_warnings(action="error"):
        for by in range(8):
            f(Tensor(1.0), by)
    with pytest.warns(UserWarning, match="recorded 8 times.* because the arguments") as caught:
        f(Tensor(1.0), 8)
    assert caught[0].filename == __file__


def test_a_body_that_cannot_be_repeated_raises():
    count, rig = 0, Rig()
    schedule = optim.CosineAnnealingLR(rig.optimizer, 10)

    def counts():
        nonlocal count
        count += 1

    def excludes():
        with exclude_from_trace():
            pass

    for body, message in [
        (counts, "count changed from 0 to 1 in the body"),
        (excludes, "cannot exclude a region"),
        (lambda: schedule.step(), "cannot step a schedule"),
        (lambda: rig.optimizer.param_groups[0].update(lr=9.0), r"\['lr'\] changed from 0.1 to 9.0"),
    ]:
        with pytest.raises(TraceError, match=message):
            trace(body, static=True)()
