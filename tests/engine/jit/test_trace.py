"""What `trace` does in every mode."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tilegrad
import tilegrad.functional as F
from tilegrad import Out, Parameter, Tensor, launch, nn, optim
from tilegrad.autodiff import Function, GradManager, checkpoint
from tilegrad.engine.nested import leaves
from tilegrad.jit import TraceError, exclude_from_trace, trace
from tilegrad.testing import KernelFault, checked

from ..device import tutorials
from .modes import MODES, compare, each_mode, kernels_of


def vector(seed=0, size=7):
    return Tensor(np.random.default_rng(seed).normal(size=size))


@each_mode
def test_results_follow_the_inputs_and_stay_valid(mode, each_device):
    def scenario(traced):
        f = traced(lambda x: F.clip(-x, -0.5, 1.0) * x)
        return [f(vector(i)) for i in range(5)]

    assert compare(scenario, mode) == (1 if mode == "static" else 5)


@each_mode
def test_arguments_and_results_may_be_nested_arrays_and_numbers(mode):
    @trace(**MODES[mode])
    def f(pair, *, by):
        return {"sum": pair[0] + pair[1] * by, "rest": [pair[0].shape[0] == 0, 2.5, None, pair[1]]}

    for by in (2, 2, 3):
        y = Tensor([by, 1.0])
        result = f([np.array([1.0, 2.0]), y], by=by)
        assert result["sum"].tolist() == [1 + by * by, 2 + by]
        assert [x.item() for x in result["rest"][:2]] == [False, 2.5]
        assert result["rest"][2] is None
        assert result["rest"][3] is y


@each_mode
def test_another_shape_is_no_error(mode):
    f = trace(lambda x: F.broadcast_to(x.reshape(x.shape[0], 1, -1), (3, 2, 5)), **MODES[mode])
    for shape in [(3, 1, 1), (1, 5, 1), (3, 5), (3, 1, 1)]:
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        assert (f(x).numpy() == np.broadcast_to(x.reshape(len(x), 1, -1), (3, 2, 5))).all()


def test_a_shape_may_be_made_of_tensors():
    assert trace(F.broadcast_to)(vector(), (Tensor([2]), Tensor([7]))).shape == (2, 7)
    constant = trace(lambda x: F.broadcast_to(x, Tensor([2, 7])), symbolic=True)
    assert constant(vector()).shape.numpy().tolist() == [2, 7]


def test_values_may_be_read_and_branched_on():
    def scenario(traced):
        seen = []

        @traced
        def f(x):
            x = -x
            seen.append(x.numpy())
            return x * 2 if x[0] > 0 else -x

        return [f(vector(i)) for i in range(6)], seen

    compare(scenario, "default")


@pytest.mark.parametrize("mode", ["symbolic", "static"])
def test_reading_a_value_raises_where_it_cannot_be_repeated(mode):
    with pytest.raises(TraceError, match=f"cannot be read in a trace with {mode}=True"):
        trace(lambda x: (-x).numpy(), **MODES[mode])(vector())


@pytest.mark.parametrize("mode", ["default", "symbolic"])
def test_an_excluded_region_runs_eagerly(mode):
    def scenario(traced):
        @traced
        def f(x):
            x = -x
            with exclude_from_trace():
                x = -x if x[0].item() > 0 else x
            return -x

        return [f(vector(i)) for i in range(6)]

    compare(scenario, mode)


@each_mode
def test_an_exception_leaves_the_eager_state_and_spoils_nothing(mode):
    def scenario(traced):
        total, results = Parameter(vector()), []

        @traced
        def f(x, fails):
            total[...] = total + x
            if fails:
                raise KeyError("on purpose")
            return total * 2

        for i in range(6):
            if i in (0, 3):
                with pytest.raises(KeyError, match="on purpose"):
                    f(vector(i), True)
            results += [f(vector(i), False), total.detach()]
        return results

    compare(scenario, mode)


@each_mode
def test_a_traced_function_inside_another_is_inlined(mode):
    inner = trace(lambda x: x * x, static=True)
    outer = trace(lambda x: -inner(x), **MODES[mode])
    assert kernels_of(outer, vector()) == kernels_of(outer, vector()) == ["pointwise"]
    outer.enabled = inner.enabled = False
    assert kernels_of(outer, vector().numpy()) == ["pointwise"] * 2


@each_mode
def test_under_an_outside_manager_it_runs_eagerly(mode):
    f, x = trace(lambda x: -(x * x), **MODES[mode]), vector()
    f(x)
    with GradManager().attach(x) as gm:
        gm.backward(f(x))
    assert x.grad.tolist() == (x * -2).tolist()


@each_mode
def test_a_method_can_be_traced(mode):
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @trace(**MODES[mode])
        def apply(self, x):
            return x * self.factor

    x, first, second = Tensor(1.0), Scaler(2.0), Scaler(3.0)
    assert [s.apply(x).item() for s in (first, second, first)] == [2, 3, 2]
    first.factor = 5.0
    assert first.apply(x).item() == 5


class Doubled(Function):
    def forward(self, x):
        self.x = x
        return launch(tutorials.add, 1, x, x, Out(x.shape), x.size, BLOCK=64)[0]

    def backward(self, dy):
        return dy * self.x


@each_mode
def test_functions_kernels_hooks_and_checkpoints(mode, each_device):
    def scenario(traced):
        w, layer, doubled = Parameter(vector()), nn.Tanh(), Doubled()
        layer.register_backward_hook(lambda module, dxs, dys: (dxs[0] * 3,))
        gm = GradManager().attach(w)

        @traced
        def step(x):
            with gm:
                noisy = checkpoint(lambda v: v * tilegrad.random.normal(size=7), w * x)
                gm.backward(y := layer(doubled(noisy)))
            return y

        return [(step(vector(i)), w.grad) for i in range(6)]

    assert compare(scenario, mode) <= (3 if mode == "static" else 6)


@each_mode
def test_each_call_draws_new_numbers(mode, each_device):
    def scenario(traced):
        f = traced(lambda: tilegrad.random.uniform(size=7) - tilegrad.random.uniform(size=7))
        results = [f().numpy() for _ in range(5)]
        assert len(np.unique(results)) == 35
        tilegrad.random.seed(0)
        assert (f().numpy() == results[0]).all()
        return results

    compare(scenario, mode)


@each_mode
def test_no_snapshot_sees_a_write(mode, each_device):
    def scenario(traced):
        w, results = Parameter(vector()), []

        @traced
        def f(x):
            before = w[::-1]
            w[...] = w[::-1] + x
            return before, w.detach(), before * w

        for i in range(5):
            results += [w.detach(), f(w.detach() if i % 2 else vector(i))]
        return results

    compare(scenario, mode)


@each_mode
def test_a_bad_label_is_still_reported(mode, each_device):
    f = trace(F.cross_entropy, **MODES[mode])
    logits = Tensor(np.zeros((2, 4)))
    assert [f(logits, Tensor([0, 3])).item() for _ in range(3)] == [pytest.approx(np.log(4))] * 3
    with pytest.raises(IndexError, match="cross_entropy"):
        f(logits, Tensor([0, 4])).item()


def test_unused_numbers_and_a_workspace_leave_the_fault_flag_alone():
    @trace
    def f(x, labels):
        loss = F.cross_entropy(x @ x.T, labels)
        loss * 100.0 + 1.0
        return loss

    x = F.ones((8, 4096))  # long enough for the product to be split
    assert f(x, Tensor(np.arange(8))).item() == pytest.approx(np.log(8), 1e-3)
    with pytest.raises(IndexError, match="label"):
        f(x, Tensor(np.arange(8) + 3)).item()


def test_a_retry_while_the_failure_is_still_held(monkeypatch, capsys):
    f = trace(lambda x, labels: F.cross_entropy(-x, labels))
    x, good, bad = F.ones((8, 8)), Tensor(np.arange(8)), Tensor(np.arange(8) + 3)

    def fail(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as held:
        patch.setattr(x.device, "load", fail)
        f(x, good)
    with pytest.raises(IndexError, match="label"):
        f(x, bad).item()
    del held
    assert f(x, good).item() == pytest.approx(np.log(8))
    f.explain()
    assert "recorded 1 time(s)" in capsys.readouterr().out


@pytest.mark.parametrize("decorate", [lambda f: f, trace], ids=["eager", "traced"])
def test_another_thread_cannot_use_a_pending_tensor(decorate):
    inner, total = decorate(lambda pending, x: -x * pending), Parameter(vector())

    @trace
    def outer(x):
        total.set_value(x)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(inner, -x, x).result()

    with pytest.raises(RuntimeError, match="another thread"):
        outer(vector(1))
    assert total.tolist() == vector(1).tolist()


def test_checked_mode_sees_into_a_trace():
    f = trace(
        lambda x: launch(tutorials.add, 1, x, x, Out(7), 6, BLOCK=64)[0][:6].sum(), static=True
    )
    f(x := vector().to("cpu"))
    with checked(), pytest.raises(KernelFault, match="left unwritten"):
        f(x)


def test_numbers_and_the_offset_of_a_batch_are_data(capsys, each_device):
    data = vector(size=400)
    f = trace(lambda i: data[4 * i : 4 * i + 7] * float(i))
    for i in range(40):
        assert f(i).tolist() == (data.numpy()[4 * i : 4 * i + 7] * np.float32(i)).tolist()
    f.explain()
    assert "recorded 1 time(s)" in capsys.readouterr().out


@each_mode
@pytest.mark.filterwarnings("ignore:.*has been recorded 8 times")
def test_the_caches_are_bounded_and_free_their_memory(mode, gpu, monkeypatch):
    monkeypatch.setattr("tilegrad.engine.jit.traced._MOST_BYTES", 32 << 20)
    gc.collect()
    start = tilegrad.get_allocated_memory()
    f = trace(lambda x: (x[::-1] * x).sum(), **MODES[mode])
    held = []
    for size in range(129, 329, 2):
        for _ in range(3):
            f(vector(size=size))
        held.append(tilegrad.get_allocated_memory() - start)
    assert held[-1] < 1.2 * 32 * 4 * 329
    del f
    assert tilegrad.get_allocated_memory() == start


@each_mode
def test_threads_share_a_function(mode):
    f = trace(lambda x: (x[::-1] * x).sum() * x, **MODES[mode])
    inputs = [vector(i, 301) for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(f, inputs))
    f.enabled = False
    assert [y.tolist() for y in results] == [f(x).tolist() for x in inputs]


@each_mode
def test_it_can_be_profiled_and_explained(mode, capsys):
    f = trace(lambda x: (-x * x).sum(), profiling=True, **MODES[mode])
    for _ in range(3):
        f(vector())
        launches = f.get_profile()["profiler"]
        assert [(x["kernel"], x["op"]) for x in launches] == [
            ("pointwise", "neg+mul"),
            ("reduce", "Sum"),
        ]
        assert all(x["seconds"] > 0 for x in launches)
    f.explain()
    printed = capsys.readouterr().out
    assert all(x in printed for x in ("2 launches", "neg+mul", "arena: 28 bytes", "first call"))
    with pytest.raises(TraceError, match="profiling=True"):
        trace(F.neg).get_profile()


def test_a_chips_plan_is_explained(gpu, capsys):
    f = trace(lambda x: ((x @ x).max(), x.sum()))
    f(F.ones((64, 64)))
    f.explain()
    _, header, product, *_, moved, chain, _, _ = capsys.readouterr().out.splitlines()
    row = dict(zip(header.split(), product.split()[1:], strict=True))
    assert 16 < int(row.pop("registers")) < 255
    assert row["tile"].count("×") == 2
    assert (row["kernel"], row["bytes"], row["op"]) == ("matmul", "32,768", "Matmul")
    assert (moved, chain) == ("moved: 65,544 bytes", "longest chain of dependent launches: 2")


@pytest.mark.parametrize("static", [False, True])
def test_torch_tensors_are_taken_as_arrays_are(static):
    f = trace(lambda x, more: x * more["by"], static=static)
    for value in (1.0, 2.0, 3.0):
        y = f(torch.full((2,), value, requires_grad=True), {"by": torch.tensor([1, 2])})
        assert (type(y), y.tolist()) == (Tensor, [value, 2 * value])


@each_mode
def test_a_converted_model_trains(mode):
    def scenario(traced):
        layer = nn.Linear(7, 7).astype("float16")
        gm, sgd = GradManager().attach(layer.parameters()), optim.SGD(layer.parameters(), 0.1)

        @traced
        def step(x):
            with gm:
                gm.backward(layer(x))
            sgd.step().clear_grad()

        for _ in range(3):
            step(vector().astype("float16"))
        return layer.weight

    compare(scenario, mode)


def test_a_call_of_many_segments_compiles_once(capsys):
    f = trace(lambda x: [(-x[:size]).numpy() for size in range(3, 99, 2)])
    for _ in range(3):
        f(vector(size=99))
    f.explain()
    assert "recorded 1 time(s)" in capsys.readouterr().out


def test_a_module_with_a_traced_method_can_be_copied():
    layer = nn.Linear(7, 7)
    layer.fast = trace(layer.forward, static=True)
    before = layer.fast(vector()).tolist()
    twin = copy.deepcopy(layer)
    nn.init.zeros_(layer.weight)
    assert twin.fast(vector()).tolist() == before != layer.fast(vector()).tolist()


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"key": x}])
def test_a_nesting_past_the_limit_is_refused_by_it(static, wrap):
    def nested(x, depth):
        for _ in range(depth):
            x = wrap(x)
        return x

    identity, x = trace(lambda x: x, static=static), vector()
    for _ in range(3):
        assert leaves(identity(nested(x, 300)))[0].tolist() == x.tolist()
    for depth in (301, 3000):
        with pytest.raises(ValueError, match="the limit is 300"):
            identity(nested(x, depth))
        with pytest.raises(ValueError, match="the limit is 300"):
            trace(nested, static=static)(x, depth)
