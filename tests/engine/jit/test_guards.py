"""A static trace is right or says so, and its guards cost little."""

import dataclasses
import importlib.util
import itertools
import math
import random
import types
import warnings

import numpy as np
import pytest

import tilegrad.functional as F
from tilegrad import Parameter, Tensor, nn, optim
from tilegrad.autodiff import Function
from tilegrad.jit import TraceError, trace

from .modes import compare, each_mode
from .test_interrupts import interrupted
from .test_static import Rig, batch

INSTALLED = """
SETTINGS, UNUSED = {"gain": 2.0}, {"calls": 0}

class Scaler:
    bias = 0.0

    def __call__(self, x):
        return scale(x) + self.bias

def scale(x):
    return x * SETTINGS["gain"] if x.ndim < 9 else never(x)

def never(x):
    return x * UNUSED["calls"]
"""


def test_guards_follow_installed_code_as_far_as_it_runs(tmp_path):
    (file := tmp_path / "site-packages" / "installed.py").parent.mkdir()
    file.write_text(INSTALLED)
    spec = importlib.util.spec_from_file_location("installed", file)

    def scenario(traced):
        spec.loader.exec_module(installed := importlib.util.module_from_spec(spec))
        scaler = installed.Scaler()
        f = traced(lambda x: scaler(x))
        for gain, bias in [(2.0, 0.0), (2.0, 0.0), (5.0, 0.0), (5.0, 1.0), (5.0, 1.0)]:
            installed.SETTINGS["gain"], scaler.bias = gain, bias
            installed.UNUSED["calls"] += 1
            yield f(Tensor(1.0))

    assert compare(lambda traced: list(scenario(traced)), "static") == 3


class WithVocabulary(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.vocabulary = {str(i): i for i in range(words)}
        self.history = list(range(words))

    def forward(self, x):
        return x * self.vocabulary["1"] + len(self.vocabulary)


def values_compared(f):
    return len(f._ran.guards.direct._values)


def test_data_that_the_step_never_reads_is_not_guarded():
    small, large = (trace(WithVocabulary(words), static=True) for words in (2, 50_000))
    assert [f(Tensor(1.0)).item() for f in (small, large)] == [3, 50_001]
    assert values_compared(small) == values_compared(large)
    large.__wrapped__.vocabulary["1"] = 7
    assert large(Tensor(1.0)).item() == 50_007
    large.__wrapped__.vocabulary["new"] = 0
    assert large(Tensor(1.0)).item() == 50_008


@dataclasses.dataclass
class Gain:
    k: float = 2.0

    def __float__(self):
        return self.k

    def __enter__(self):
        return self.k

    def __exit__(self, *exception): ...


class Base(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gains = [gain]

    def forward(self, x):
        return x * self.gains[0].k


class Derived(Base):
    def forward(self, x):
        return super().forward(x)


class Scaled(Function):
    def __init__(self, gain):
        self.gain = gain

    def forward(self, x):
        return x * self.gain.k


def through_with(gain):
    def f(x):
        with gain as k:
            return x * k

    return f


def through_a_constructor(gain):
    class Made:
        def __init__(self):
            self.factor = gain.k

    return lambda x: x * Made().factor


def times(x, k):
    return x * k


# Each takes an object whose `k` no code of the body's own names, and gives `x * k`.
UNNAMED = {
    "super": Derived,
    "a Function's setting": Scaled,
    "with": through_with,
    "a constructor": through_a_constructor,
    "an operator": lambda gain: lambda x: x * float(gain),
    "vars": lambda gain: lambda x: times(x, **vars(gain)),
    "asdict": lambda gain: lambda x: times(x, **dataclasses.asdict(gain)),
    "a computed name": lambda gain: lambda x: x * getattr(gain, "K".lower()),
}


@pytest.mark.parametrize("route", UNNAMED)
def test_what_no_name_leads_to_is_guarded(route):
    def scenario(traced):
        f = traced(UNNAMED[route](gain := Gain()))
        return [f(Tensor(1.0)) for gain.k in (2.0, 2.0, 3.0, 3.0)]

    assert compare(scenario, "static") == 2


class Private(nn.Module):
    _k = 2.0

    def forward(self, x):
        return x * self._k


def test_attributes_of_classes_and_tensors_and_absent_ones_are_guarded(monkeypatch):
    layer, weight, settings = Private(), Parameter(1.0), types.SimpleNamespace()
    weight.k = 2.0
    f = trace(lambda x: layer(x) * weight.k * getattr(settings, "k", 2.0), static=True)
    assert f(Tensor(1.0)).item() == f(Tensor(1.0)).item() == 8
    for owner, name, product in [(Private, "_k", 12), (weight, "k", 18), (settings, "k", 27)]:
        monkeypatch.setattr(owner, name, 3.0, raising=False)
        assert f(Tensor(1.0)).item() == product


def test_an_argument_that_late_code_also_names_is_told_from_it():
    first = Tensor(2.0)

    class Times:
        def __call__(self, x):
            return x * first

    f = trace(Times(), static=True)
    assert [f(x).item() for x in (first, Tensor(3.0))] == [4, 6]


def test_a_tokenizer_that_the_step_never_calls_is_not_guarded():
    class Tokenizer:
        table = dict.fromkeys(range(1000))

        def __call__(self, word):
            return self.table[word]

    (layer := Private()).tokenizer = Tokenizer()
    assert (f := trace(layer, static=True))(Tensor(1.0)).item() == 2
    assert values_compared(f) < 10


def test_a_method_that_does_not_run_is_not_guarded():
    class Counting(Gain):
        def log(self):
            self.logged += 1

    def scenario(traced):
        (gain := Counting()).logged = 0
        f = traced(lambda x: x * float(gain))
        return [(f(Tensor(1.0)), gain.log()) for _ in range(3)]

    assert compare(scenario, "static") == 1


@pytest.mark.parametrize("route", ["the schedule", "the groups"])
def test_a_rate_that_the_body_reads_is_the_present_one(route):
    def scenario(traced):
        optimizer = optim.Optimizer([Parameter(1.0)], {"lr": 1.0})
        schedule, groups = optim.StepLR(optimizer, 1, 0.5), optimizer.param_groups
        reads = {
            "the schedule": lambda x: x * schedule.get_last_lr()[0],
            "the groups": lambda x, _=optimizer: x * groups[0]["lr"] * _.param_groups[0]["lr"],
        }
        f = traced(reads[route])
        return [(f(Tensor(1.0)), schedule.step()) for _ in range(4)]

    compare(scenario, "static")


def test_a_schedule_takes_over_from_a_rate_that_is_a_tensor():
    def scenario(traced):
        rig = Rig(lambda params: optim.SGD(params, Tensor(0.125)))
        step, schedule = traced(rig.step), optim.StepLR(rig.optimizer, 1, 0.5)
        return [(step(batch(i)), schedule.step(), rig.state()) for i in range(3)]

    assert compare(scenario, "static") == 1


def test_a_replay_does_no_more_for_a_deeper_model():
    def cost(depth):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.ReLU()) for _ in range(depth)))
        f, x = trace(model, static=True), batch(0)
        calls = [interrupted(0, f, x) for _ in range(5)]
        return calls[-1], values_compared(f)

    assert cost(1) == cost(6)


RULES = {
    "a product": (lambda lr, grad: grad * lr, 2),
    "a formula": (lambda lr, grad: (1 - lr / 3) ** 2 * grad, 2),
    "a branch": (lambda lr, grad: grad * (lr if lr > 0.05 else -lr), 3),
    "a function": (lambda lr, grad: grad * math.sqrt(lr), 6),
}


@pytest.mark.parametrize("name", RULES)
def test_a_users_optimizer_follows_its_schedule(name):
    rule, recordings = RULES[name]

    class Own(optim.Optimizer):
        def _updates(self, group):
            for p in group["params"]:
                p -= rule(group["lr"], p.grad)

    def scenario(traced):
        rig = Rig(lambda params: Own(params, {"lr": 0.1}))
        step, schedule = traced(rig.step), optim.CosineAnnealingLR(rig.optimizer, 7)
        return [(step(batch(i)), schedule.step(), rig.state()) for i in range(6)]

    assert compare(scenario, "static") == recordings


def test_a_rate_that_must_be_a_plain_number_is_named_as_the_reason(capsys):
    optimizer = Rig().optimizer
    f = trace(lambda x: x * math.sqrt(optimizer.param_groups[0]["lr"]), static=True)
    with pytest.warns(UserWarning, match=r"\['lr'\] changed from 8.0 to 9.0"):
        for lr in range(1, 10):
            optimizer.param_groups[0]["lr"] = float(lr)
            assert f(Tensor(1.0)).item() == pytest.approx(lr**0.5)
    f.explain()
    assert "needs it as a plain number" in capsys.readouterr().out


def test_check_runs_the_body_every_nth_call_and_changes_no_bit():
    def scenario(traced):
        rig = Rig()
        step = traced(rig.step)
        return [step(batch(i)) for i in range(9)], rig.state()

    assert compare(scenario, "checked") == 4


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, n: x * float(n), r"mul\(3.0\) as op 1 in place of mul\(1.0\)"),
        (lambda x, n: -x if n == 1 else x + x, r"add\(\) as op 1"),
        (lambda x, n: x + Tensor(float(n)), "data from the host"),
        (lambda x, n: (-x, str(n)), "its result"),
    ],
)
def test_check_finds_what_the_guards_cannot_see(body, message):
    clock = itertools.count(1, 2)
    f = trace(lambda x: body(x, next(clock)), static=True, check=3)
    f(Tensor(1.0)), f(Tensor(1.0))
    with pytest.raises(TraceError, match=message):
        f(Tensor(1.0))


@pytest.mark.parametrize("options", [{"check": 2}, {"static": True, "check": -1}])
def test_a_check_that_means_nothing_is_refused(options):
    with pytest.raises(ValueError, match="check"):
        trace(F.neg, **options)


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw", [lambda: np.random.rand(), lambda: random.random(), lambda: GENERATOR.random()]
)
def test_a_draw_on_the_host_warns(draw):
    with pytest.warns(UserWarning, match="every replay will use these same ones"):
        trace(lambda x: x * draw(), static=True)(Tensor(1.0))
    with warnings.catch_warnings(action="error"):
        trace(lambda x: x * draw())(Tensor(1.0))


@pytest.mark.filterwarnings("ignore:.*has been recorded 8 times")
def test_forty_lengths_do_not_evict_each_other():
    def scenario(traced):
        f = traced(lambda x: x * 2)
        return [f(Tensor(np.ones(length))) for length in [*range(1, 41)] * 2]

    assert compare(scenario, "static") == 40


@each_mode
def test_one_tensor_returned_twice_is_one_object(mode):
    def scenario(traced):
        f = traced(lambda x: (y := -x, y, y.detach(), x))
        results = [(*f(x := Tensor(1.0)), x) for _ in range(4)]
        return [(a is b, a is c, d is x) for a, b, c, d, x in results]

    compare(scenario, mode)


def test_without_host_is_static():
    assert compare(lambda traced: [*map(traced(F.neg), map(batch, range(3)))], "without_host") == 1


def test_a_symbolic_trace_may_read_the_size_of_a_result():
    def select(boxes, scores):
        return F.vision.nms(boxes, scores, 0.5, max_output=2), F.cond_take(scores > 0.5, scores)

    boxes = Tensor([[0.0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6], [8, 8, 9, 9]])
    scores = [Tensor([0.9, 0.8, 0.1, 0.2]), Tensor([0.1, 0.6, 0.7, 0.8])]
    compare(lambda traced: [*map(traced(select), [boxes] * 2, scores)], "symbolic")
    with pytest.raises(TraceError, match="read the size of their result"):
        trace(select, static=True)(boxes, scores[0])


def test_another_tensor_as_the_rate_is_followed():
    def scenario(traced):
        rig = Rig()
        step = traced(rig.step)
        for i, lr in enumerate([0.1, Tensor(0.2), Tensor(0.3), 0.4, 0.0]):
            rig.optimizer.param_groups[0]["lr"] = lr
            yield step(batch(i)), step(batch(i)), rig.state()

    assert compare(lambda traced: list(scenario(traced)), "static") == 3
