"""Tuning. Times are made up here, so that the winners are known."""

import json

import numpy as np
import pytest

import tilegrad
import tilegrad.functional as F
from tilegrad import Parameter, Tensor, optim, random
from tilegrad.amp import autocast
from tilegrad.autodiff import GradManager
from tilegrad.engine.device.report import KernelReport
from tilegrad.engine.jit.tuning import table, tuner
from tilegrad.engine.jit.tuning.trial import Scratch, Trial
from tilegrad.jit import trace
from tilegrad.testing import checked

from ...devices import Planning, default_device, planning_for
from .modes import bits


@pytest.fixture(autouse=True)
def device(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "cache_folder", lambda: tmp_path)
    with default_device(planning_for("cpu")) as device:
        yield device
        device.retarget({})


@pytest.fixture
def timed(monkeypatch):
    """Split-K wins. Lists the candidates that were timed."""
    seen = []

    def seconds(trial):
        seen.append(trial.candidate)
        return 1 / min(trial.candidate.parts, 2)

    monkeypatch.setattr(Trial, "seconds", seconds)
    return seen


def operands():
    rng = np.random.default_rng(0)
    return Tensor(rng.normal(size=(16, 128))), Tensor(rng.normal(size=(128, 16)))


def product(a, b):
    return F.relu(a @ b)


def entries(device):
    return json.loads(table.TableFile(device).path.read_text())


def test_the_winner_is_kept_and_gives_the_same_bits_eager_or_traced(device, timed):
    untuned = trace(product, static=True)
    before = bits(untuned(*operands()))
    tuned = bits(trace(product, static=True, tune=True)(*operands()))
    (entry,) = entries(device).values()
    assert (entry["choice"]["parts"], entry["time over default"]) == (2, 0.5)
    assert tuned != before
    assert tuned == bits(product(*operands())) == bits(untuned(*operands()))

    device.retarget({})  # as in a new process
    assert bits(trace(product)(*operands())) == before
    timed.clear()
    assert bits(trace(product, tune=True)(*operands())) == tuned
    assert not timed


def test_it_changes_no_weight_state_or_random_number(device, monkeypatch):
    monkeypatch.setattr(Trial, "seconds", lambda trial: 1.0)

    def train(tune):
        random.seed(0)
        a, b = operands()
        gm, optimizer = GradManager().attach(w := Parameter(b)), optim.Adam([w], 0.1)

        @trace(static=True, tune=tune)
        def step():
            with gm:
                gm.backward(F.dropout(a @ w, 0.5))
            optimizer.step().clear_grad()

        step(), step(), step()
        return bits([w, optimizer.state_dict()["state"], random.normal(size=(3,))])

    assert train(False) == train(True)
    assert entries(device)


@pytest.mark.parametrize("times", [[0.98], [0.5, 1.3, 0.9]], ids=["slight", "noisy"])
def test_the_default_stays_unless_another_wins_by_more_than_the_noise(device, times, monkeypatch):
    draws = iter(times * 1000)
    monkeypatch.setattr(Trial, "seconds", lambda x: 1 if x.candidate.parts == 1 else next(draws))
    trace(product, tune=True)(*operands())
    assert [list(entry) for entry in entries(device).values()] == [["choice"]]


def test_a_candidate_with_other_results_is_not_timed(device, timed, monkeypatch):
    def wrong_if_split(trial):
        return [y + (trial.candidate.parts - 1) / 100 for y in trial._scratch.results(trial._run)]

    monkeypatch.setattr(Trial, "results", property(wrong_if_split))
    trace(product, tune=True)(*operands())
    assert {x.parts for x in timed} == {1}
    assert len(set(timed)) > 1


@pytest.mark.parametrize(("spill", "shared"), [(8, 0), (0, 1)])
def test_nor_is_one_that_spills_or_does_not_fit(device, timed, monkeypatch, spill, shared):
    report = KernelReport("add_parts", 32, spill, shared, 1.0, False, (), 128)
    monkeypatch.setattr(device, "compile", lambda x: x.kernel.__name__ == report.name and report)
    trace(product, tune=True)(*operands())
    assert {x.parts for x in timed} == {1}


def test_the_longest_goes_first_and_the_budget_ends_the_search(device, monkeypatch):
    clock, order = [0.0], []

    def seconds(trial):
        clock[0] += 1
        order.append(trial._scratch.choice.name)
        return 9.0 if "x128 " in order[-1] else 1e-6

    def two(a, b):
        return a[:, :64] @ b[:64], a @ b

    monkeypatch.setattr(Trial, "seconds", seconds)
    monkeypatch.setattr(tuner, "cores", lambda: 1)
    monkeypatch.setattr(tuner.time, "monotonic", lambda: clock[0])
    for budget, samples in ((5, 12), (5, 0), (6, 12)):  # only a larger budget tries again
        device.retarget({})
        order.clear()
        trace(two, tune=budget)(*operands())
        assert len(order) == samples
        assert all("x128 " in name for name in order[2:])
        assert {x["cut short by a budget of"] for x in entries(device).values()} == {budget}


def test_a_search_that_goes_on_keeps_the_winner_so_far(device, timed):
    trace(product, tune=True)(*operands())
    ((name, entry),) = entries(device).items()
    earlier = entry | {"cut short by a budget of": 1e-10}
    table.TableFile(device).path.write_text(json.dumps({name: earlier}))
    device.retarget({})
    trace(product, tune=1e-9)(*operands())
    assert entries(device) == {name: entry | {"cut short by a budget of": 1e-9}}


@pytest.mark.parametrize("pays", [True, False])
def test_a_join_is_kept_only_if_it_pays(device, monkeypatch, pays):
    def launches():
        with tilegrad.profile() as profile:
            y = f(*operands())
        return [x.kernel for x in profile.launches], y.numpy()

    def seconds(trial):
        return 2.0 if getattr(trial.candidate, "joined", None) == (not pays) else 1.0

    monkeypatch.setattr(Trial, "seconds", seconds)
    f = trace(lambda a, b: F.softmax(product(a, b)), opt_level=1, tune=True)
    kernels, y = launches()
    assert kernels == (["joined"] if pays else ["matmul", "softmax"])
    assert [x["choice"] for name, x in entries(device).items() if "join" in name] == [
        {"joined": pays}
    ]
    np.testing.assert_allclose(y, F.softmax(product(*operands())).numpy(), 1e-5)


@pytest.mark.parametrize("count", [0, 1])
def test_a_join_is_tried_within_bounds_on_a_mask_that_is_not_the_counted_one(monkeypatch, count):
    def seconds(trial):
        trial._run()
        return 1.0

    def picked(x):
        with GradManager().attach([x]) as gm:
            y = x[x > 0]
            gm.backward(y, y)
        return y, x.grad

    monkeypatch.setattr(Trial, "seconds", seconds)
    x = np.float32(np.arange(90) < count)
    with checked():
        y, gradient = trace(picked, opt_level=1, tune=True)(Tensor(x))
    assert (y.tolist(), gradient.tolist()) == ([1] * count, x.tolist())


def test_a_default_that_stays_costs_no_second_program(monkeypatch, capsys):
    monkeypatch.setattr(Trial, "seconds", lambda trial: 1.0)
    f = trace(product, tune=True)
    f(*operands()), f(*operands()), f.explain()
    assert "recorded 1 time(s)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40].encode(),
        lambda text: b"\xff\x00\xfe",
        lambda text: b"[]",
        lambda text: text.replace('"k": 64', '"k": 7').encode(),
        lambda text: json.dumps(dict.fromkeys(json.loads(text), 3)).encode(),
    ],
)
def test_a_damaged_table_is_tuned_again(device, timed, damage):
    trace(product, tune=True)(*operands())
    path, good = table.TableFile(device).path, entries(device)
    path.write_bytes(damage(path.read_text()))
    device.retarget({})
    timed.clear()
    trace(product, tune=True)(*operands())
    assert timed
    assert entries(device) == good


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_that_an_editor_saved_is_read(device, timed, encoding):
    trace(product, tune=True)(*operands())
    picks, path = device.target.tuned, table.TableFile(device).path
    path.write_text(json.dumps(entries(device), indent=4), encoding, newline="\r\n")
    device.retarget({})
    timed.clear()
    trace(product, tune=True)(*operands())
    assert (device.target.tuned, timed) == (picks, [])


def test_an_interrupted_search_still_runs_the_step(device, monkeypatch):
    def interrupt(trial):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trial, "seconds", interrupt)
    kept = []
    with pytest.raises(KeyboardInterrupt):
        trace(lambda a, b: kept.append(a @ b), tune=True)(*operands())
    assert bits(kept) == bits(F.matmul(*operands()))


def test_a_gpu_times_its_candidates_in_graphs(gpu, monkeypatch):
    captures, capture = [], gpu.capture
    monkeypatch.setattr(gpu, "capture", lambda f: captures.append(f) or capture(f))
    monkeypatch.setattr(gpu, "target", gpu.target)
    monkeypatch.setattr(gpu, "plans", {})
    a, b = (x.to(gpu) for x in operands())
    y = trace(product, static=True, tune=True)(a[:, :16], b[:16])
    assert len(captures) > 1
    assert bits(y) == bits(product(a[:, :16], b[:16]))
    assert ("simulated" in table.table_name(gpu)) != gpu.is_real_gpu


def every_kind_of_product():
    shapes = (2, 16, 9, 7), (24, 16, 3, 3), (5, 70, 20), (40, 20), (40,)
    xs = x, w, q, weight, bias = [random.normal(size=shape) for shape in shapes]
    with GradManager().attach(xs) as gm:
        with autocast():
            y = F.linear(q[:, ::-1], weight, bias)
        attended = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        gm.backward([F.conv2d(x, w, padding=1), y, attended])


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.full)])
def test_the_candidates_agree_and_stay_within_their_memory(step):
    with default_device(Planning("sm_90")) as planning:
        every_kind_of_product()
    choices = [choice for _, launch in planning.launches for choice in launch.choices]
    assert len(choices) == 8
    for choice in choices:
        scratch = Scratch(planning_for("sm_90"), choice)
        default, *others = (Trial(scratch, x, False) for x in choice.candidates[::step])
        with checked():
            assert all(y.any() for y in default.results), choice.name
            assert [x.candidate for x in others if not x.agrees_with(default)] == [], choice.name


@pytest.mark.parametrize("tune", ["yes", -1, float("nan")])
def test_a_bad_budget_is_named(tune):
    with pytest.raises(ValueError, match="tune must be True, False or some seconds"):
        trace(product, tune=tune)
    assert tilegrad.get_default_device().target.tuned == {}
