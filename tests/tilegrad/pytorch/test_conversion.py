"""What `from_torch` keeps of a model, and what it says when it cannot."""

import copy
import math
import pickle
import re
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tilegrad
import tilegrad.functional as F
from bench.converted import converted, launches
from bench.torch_models import TWINS
from bench.training import Training
from tilegrad import Tensor, optim
from tilegrad.autodiff import GradManager
from tilegrad.interop.pytorch.aten import TABLE
from tilegrad.jit import trace

from ...devices import ROOT
from .compare import assert_all_close, assert_close, check_outputs, check_training


class Calling(nn.Module):
    def __init__(self, f, **members):
        super().__init__()
        self.f = f
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.f(self, *args, **kwargs)


def with_statistics():
    return nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7), nn.ReLU(inplace=True), nn.Linear(7, 7))


@pytest.fixture
def x():
    return torch.randn(5, 7)


@pytest.fixture
def exports():
    with mock.patch.object(torch.export, "export", wraps=torch.export.export) as export:
        yield export


def test_members_keep_their_names_ties_and_flags(x):
    original = with_statistics()
    original[3].weight = original[0].weight
    original[3].bias.requires_grad = False
    original.register_buffer("scratch", torch.ones(3), persistent=False)
    model = check_training(original, x)
    for members in ("named_parameters", "named_buffers", "named_modules"):
        assert [*dict(getattr(model, members)())] == [*dict(getattr(original, members)())]
    assert [*model.state_dict()] == [*original.state_dict()]
    assert len(model) == 4 and model[3].weight is model[0].weight
    assert [p.requires_grad for p in model.parameters()] == [True] * 4 + [False]
    assert model[1].num_batches_tracked.item() == 3
    assert repr(model).startswith("Sequential(\n  (0): Linear()")


def test_the_original_is_left_alone_until_the_state_is_loaded_back(x, tmp_path):
    original = with_statistics()
    before = copy.deepcopy(original.state_dict())
    model = tilegrad.from_torch(original, x)
    model(x)
    model[0].weight += 1
    model.eval()(x)
    assert original.training and all(
        map(torch.equal, before.values(), original.state_dict().values())
    )
    original.load_state_dict(model.state_dict())
    check_outputs(model, original.eval(), x)
    tilegrad.save(model.state_dict(), tmp_path / "state")
    assert_all_close(tilegrad.load(tmp_path / "state"), original.state_dict(), "the saved value")
    assert b"tilegrad" not in pickle.dumps(model.state_dict())


def test_each_module_follows_its_own_mode(x):
    original = nn.Sequential(with_statistics(), nn.Dropout(0.5))
    model = tilegrad.from_torch(original.eval(), x)
    assert not model.training
    check_outputs(model, original, x)
    model.train()[0][1].eval()
    dropped, whole = model(x).numpy(), original(x).detach().numpy()
    assert 0.2 < (dropped == 0).mean() < 0.8
    np.testing.assert_allclose(dropped[dropped != 0], 2 * whole[dropped != 0], atol=1e-5)
    assert model[0][1].num_batches_tracked.item() == 0


def test_a_class_that_freezes_layers_in_train_still_does(x):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            self[0].weight.requires_grad = False
            self[1].requires_grad_(False)
            return self

    model = tilegrad.from_torch(Frozen(*with_statistics()), x).train()
    assert [module.training for module in model.children()] == [True, False, True, True]
    assert [p.requires_grad for p in model.parameters()] == [False, True, False, False, True, True]


def test_a_class_that_merges_weights_in_eval_keeps_its_results(x):
    class Adapted(nn.Linear):
        def __init__(self):
            super().__init__(7, 7)
            self.change, self.is_merged = nn.Parameter(torch.randn(7, 7)), False

        def train(self, mode=True):
            if mode == self.is_merged:
                self.weight.data += -self.change.data if mode else self.change.data
                self.is_merged = not mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) + (0 if self.is_merged else x @ self.change.T)

    original = Adapted()
    model = tilegrad.from_torch(original, x)
    with pytest.warns(UserWarning, match="only its modes are switched"):
        assert not model.eval().training
    check_outputs(model, original.eval(), x)


@pytest.mark.filterwarnings("error:from_torch")
def test_members_that_forward_finds_in_plain_containers_are_still_members(x):
    original = Calling(
        lambda self, x: x @ self.weights[0] + self.shifts["a"], layer=nn.Linear(7, 7)
    )
    original.register_buffer("shift", torch.randn(7))
    original.weights, original.shifts = [original.layer.weight], {"a": original.shift}
    check_training(original, x, steps=2)


def test_containers_are_walked_as_in_pytorch(x):
    layers = {"heads": nn.ModuleDict({"a": nn.ReLU()}), "body": nn.ModuleList([nn.ReLU()])}
    model = tilegrad.from_torch(Calling(lambda self, x: x + 1, **layers), x)
    assert list(model.heads) == ["a"] and "a" in model.heads and list(model.body) == [model.body[0]]


def test_other_sizes_need_one_more_capture_unless_they_take_another_branch(exports):
    def forward(self, x):
        y = self.layer(x).view(x.shape[0] * 7) * x.shape[0]
        return y if x.shape[0] < 12 else -y

    original = Calling(forward, layer=nn.Linear(7, 7))
    model, counts = tilegrad.from_torch(original, torch.randn(5, 7)), []
    for size in (5, 3, 7, 11, 13, 15, 9, 1):
        check_outputs(model, original, torch.randn(size, 7))
        counts.append(exports.call_count)
    assert counts == [1, 2, 2, 2, 3, 3, 3, 4]


def test_keywords_and_nested_results(x):
    @dataclass
    class Result:
        best: torch.Tensor
        rest: dict
        absent: None = None

    def forward(self, pair, *, scale=1.0, shift=None):
        y = pair[0] * scale if shift is None else pair[0] + shift
        return Result(y, {"both": (pair[1], 3), "cache": object()})

    model = tilegrad.from_torch(Calling(forward), ([x, x],), {"scale": 2.0})
    for keywords, expected in (
        ({"scale": 2.0}, x * 2),
        ({"scale": 3.0}, x * 3),
        ({"shift": x}, x + x),
    ):
        result = model([Tensor(x), x.numpy()], **keywords)
        assert result.best is result["best"] is result[0]
        assert_close(result.best, expected)
    assert result.rest["both"][1] == 3 and result.rest["cache"] is None
    with pytest.raises(AttributeError, match="no absent: it has best, rest"):
        _ = result.absent
    with pytest.raises(TypeError, match="got a set"):
        model({1})


def test_a_buffer_that_forward_writes_or_replaces_moves_on(x):
    def forward(self, x):
        self.total[1:] += x.detach()[1:]
        self.layer.weight.data.clamp_(-0.2, 0.2)
        self.layer.bias.data = self.layer.bias.data * 0.5
        self.latest = self.latest * 0.5 + x.detach()
        return self.layer(x + self.total + self.latest)

    original = Calling(forward, layer=nn.Linear(7, 7))
    for name in ("total", "latest"):
        original.register_buffer(name, torch.ones(5, 7))
    check_training(original, x)


def test_inner_modules_run_their_hooks_and_can_be_called(x):
    original, seen = with_statistics().eval(), []
    model = tilegrad.from_torch(original, x)
    check_outputs(model[0], original[0], x)
    model[1].register_forward_hook(lambda module, inputs, y: seen.extend([*inputs, y]) or y * 0.0)
    assert_close(model(x), original[3].bias.expand(5, 7))
    assert_close(seen[0], original[0](x))
    assert_close(seen[1], original[:2](x))
    with pytest.raises(AttributeError, match="change the PyTorch module before from_torch"):
        setattr(model, "3", tilegrad.nn.Identity())


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_independent(x, twin):
    original = with_statistics().eval()
    model = tilegrad.from_torch(original, x)
    other = twin(model)
    model[0].weight += 1
    check_outputs(other, original, x)


def test_torch_computes_nothing_once_the_graph_is_captured(x):
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    model, x, calls = tilegrad.from_torch(with_statistics(), x), Tensor(x), []
    with Watch():
        model(x)
    assert set(calls) <= {"empty", "data_ptr"}  # which is how a GPU's memory is had


def test_one_error_lists_what_is_missing_and_a_user_can_add_it(x):
    inner = Calling(lambda self, x: torch.lgamma(x) + torch.special.i0(x))
    original = Calling(lambda self, x: torch.special.i0(self.inner(x)), inner=inner)
    with pytest.raises(NotImplementedError) as error:
        tilegrad.from_torch(original, x)
    assert "  lgamma, in inner (Calling)\n  special_i0, in inner (Calling), Calling" in str(
        error.value
    )
    with mock.patch.dict(TABLE):
        tilegrad.register_torch_op(torch.ops.aten.lgamma)(lambda x: x * 2.0)
        tilegrad.register_torch_op("special_i0")(lambda x: x + 1.0)
        assert_close(tilegrad.from_torch(original, x)(x), 3 * x + 2)


def test_a_custom_op_can_be_registered(x):
    @torch.library.custom_op("tilegrad_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    original = Calling(lambda self, x: twice(x))
    with pytest.raises(NotImplementedError, match="tilegrad_tests::twice, in Calling"):
        tilegrad.from_torch(original, x)
    with mock.patch.dict(TABLE):
        tilegrad.register_torch_op(torch.ops.tilegrad_tests.twice.default)(lambda x: x * 2.0)
        check_outputs(tilegrad.from_torch(original, x), original, x)


def test_control_flow_on_data_names_its_line(x, capfd):
    def forward(self, x):
        if x.sum() > 0:
            return x
        return -x

    line = forward.__code__.co_firstlineno + 1
    with pytest.raises(NotImplementedError, match=rf"test_conversion.py:{line}: if x.sum\(\) > 0"):
        tilegrad.from_torch(Calling(forward), x)
    assert capfd.readouterr() == ("", "")


OUTSIDE = nn.Linear(7, 7)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, dy):
        return -dy


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: Reversed.apply(x), "Reversed.backward is not captured"),
        (lambda self, x: setattr(self, "calls", self.calls + 1) or x, "changes Calling.calls"),
        (lambda self, x: setattr(self, "is_ready", True) or x, "changes Calling.is_ready"),
        (lambda self, x: self.past.append(1) or x, "changes Calling.past"),
        (lambda self, x: setattr(self, "memory", x * 2) or x, "changes Calling.memory"),
        (lambda self, x: self.gain.register_hook(torch.neg) and x, "hooks on gradients"),
        (lambda self, x: OUTSIDE(x), "through a closure or a global"),
        (lambda self, x: x * np.random.rand(), "keeps this one draw"),
    ],
)
def test_what_a_graph_cannot_repeat_is_not_silent(x, forward, message):
    original = Calling(forward, calls=0, is_ready=False, past=[], gain=nn.Parameter(torch.ones(7)))
    original.register_buffer("memory", None)
    with pytest.warns(UserWarning, match=message):
        tilegrad.from_torch(original, x)


@pytest.mark.parametrize(
    "hook",
    [
        lambda layer: layer.weight.register_hook(torch.neg),
        lambda layer: layer.register_full_backward_hook(lambda *args: None),
    ],
)
def test_hooks_on_gradients_are_not_lost_in_silence(x, hook):
    hook(original := nn.Linear(7, 7))
    with pytest.warns(UserWarning, match="hooks on gradients"):
        tilegrad.from_torch(original, x)


@pytest.mark.filterwarnings("error:from_torch")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_flow_through_a_checkpoint(x, reentrant):
    def forward(self, x):
        return checkpoint(self.second, self.first(x), use_reentrant=reentrant)

    check_training(Calling(forward, first=nn.Linear(7, 7), second=nn.Linear(7, 7)), x, steps=1)


def test_a_change_that_the_graph_would_not_see_is_refused(x):
    original = nn.Sequential(nn.Linear(7, 7), nn.Dropout(0.0), nn.Linear(7, 7, bias=False))
    original[2].weight = original[0].weight
    model, fresh = tilegrad.from_torch(original, x), tilegrad.Parameter(np.eye(7))
    for part, name, value in ((1, "p", 0.5), (2, "bias", model[0].bias), (0, "bias", None)):
        with pytest.raises(AttributeError, match=f"{name} is a part of a captured graph"):
            setattr(model[part], name, value)
    model[2].weight = fresh
    with pytest.raises(ValueError, match=r"0.weight and 2.weight are tied"):
        model(x)
    model[0].weight = fresh
    assert_close(model(x), x + original[0].bias)


LOWEST = torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    "masked",
    [
        lambda y, mask: y.masked_fill(mask, LOWEST),
        lambda y, mask: y.masked_fill(mask, torch.tensor(LOWEST)),
        lambda y, mask: torch.where(mask, LOWEST, y),
        lambda y, mask: torch.where(mask, torch.full_like(y, LOWEST), y),
    ],
)
def test_a_mask_of_the_lowest_number_stays_finite_under_autocast(x, masked):
    original = Calling(lambda self, x, mask: masked(self.layer(x), mask), layer=nn.Linear(7, 7))
    mask = torch.ones(5, 7, dtype=torch.bool)
    model = tilegrad.from_torch(original, (x, mask))
    with tilegrad.amp.autocast():
        assert (model(x, mask).numpy() == np.finfo(np.float16).min).all()


def test_pytorchs_autocast_changes_no_dtype(x):
    def forward(self, x):
        with torch.autocast("cpu"):
            return self.layer(self.layer(x))

    layer = nn.Linear(7, 7)
    inner = tilegrad.from_torch(Calling(forward, layer=layer), x)
    with torch.autocast("cpu"):
        outer = tilegrad.from_torch(nn.Sequential(layer, layer), x)
    for model in (inner, outer):
        assert_close(model(x), layer(layer(x)))


def test_a_region_without_autocast_stays_in_float32(x):
    def forward(self, x):
        y = self.layer(x)
        with torch.autocast("cpu", enabled=False):
            exact, mixed = self.layer(x), self.layer(y.float())
        return exact, mixed, self.layer(x)

    original = Calling(forward, layer=nn.Linear(7, 7))
    model = tilegrad.from_torch(original, x)
    with tilegrad.amp.autocast():
        found = model(x)
    assert [y.dtype for y in found] == ["float32", "float32", "float16"]
    assert_close(found[0], original.layer(x))


def test_bad_arguments_are_named(x):
    with pytest.raises(TypeError, match=r"needs a torch.nn.Module, got a Linear"):
        tilegrad.from_torch(tilegrad.nn.Linear(7, 7), x)
    with pytest.raises(TypeError, match="forward returns a Normal"):
        normal = Calling(lambda self, x: torch.distributions.Normal(x, 1, validate_args=False))
        tilegrad.from_torch(normal, x)
    with pytest.raises(NotImplementedError, match="make it a buffer"):
        tilegrad.from_torch(Calling(lambda self, x: self.sum.add_(x), sum=torch.zeros(5, 7)), x)


def test_a_static_step_on_a_gpu_follows_the_eager_one(x, gpu):
    original, labels, results = with_statistics(), np.arange(5), []
    for wrap in (lambda f: f, trace(static=True)):
        model = tilegrad.from_torch(original, x)
        gm, optimizer = GradManager().attach(model.parameters()), optim.SGD(model.parameters(), 0.1)

        def step(x, labels, model=model, gm=gm, optimizer=optimizer):
            with gm:
                gm.backward(F.cross_entropy(model(x), labels))
            optimizer.step().clear_grad()

        step = wrap(step)
        for training in (True, True, True, False, False):
            model.train(training)
            step(Tensor(x), Tensor(labels))
        results.append(model.state_dict())
    np.testing.assert_equal(*results)
    assert results[1]["1.num_batches_tracked"] == 3


@pytest.mark.parametrize(
    "name",
    [x if x in ("xor", "cnn", "gpt") else pytest.param(x, marks=pytest.mark.full) for x in TWINS],
)
def test_a_workload_launches_no_more_than_its_handwritten_twin(name):
    by_hand, twin = (make(name, 4).on_one_batch(static=True) for make in (Training, converted))
    assert twin().item() == pytest.approx(by_hand().item(), 1e-5)
    assert launches(twin) <= launches(by_hand)


def ops_launched(model, x):
    with tilegrad.profile() as profile:
        model(x)
    return [launch.op for launch in profile.launches]


def test_written_out_formulas_and_constant_masks_become_fused_ops():
    def forward(self, x):
        x = self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).float()
        x = 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return nn.functional.scaled_dot_product_attention(
            x, x, x, torch.ones(7, 7).tril(self.ahead) > 0
        )

    x = torch.randn(3, 4, 7, 8)
    for ahead in (0, 1):
        model = check_training(
            Calling(forward, weight=nn.Parameter(torch.randn(8)), ahead=ahead), x, steps=1
        )
        assert ops_launched(model, x) == ["LayerNorm", "gelu_tanh", "Attention"]


def test_repeated_keys_and_values_are_not_copied():
    def forward(self, q):
        shared = q[:, :2, None].expand(3, 2, 2, 7, 8).reshape(3, 4, 7, 8)
        return nn.functional.scaled_dot_product_attention(q, shared, shared)

    original, q = Calling(forward), torch.randn(3, 4, 7, 8)
    model = tilegrad.from_torch(original, q)
    check_outputs(model, original, q)
    assert ops_launched(model, q) == ["Attention"]


def by_hand(kind):
    if kind is nn.LSTM:
        layer = tilegrad.nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True)
        return nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True), layer, 1
    return nn.MultiheadAttention(32, 4, batch_first=True), tilegrad.nn.MultiHeadAttention(32, 4), 3


@pytest.mark.parametrize("kind", [nn.LSTM, nn.MultiheadAttention])
def test_a_layer_launches_no_more_than_our_own(kind):
    (theirs, ours, inputs), x = by_hand(kind), Tensor(np.ones((3, 7, 32)))
    original = Calling(lambda self, x: self.layer(*[x] * inputs)[0], layer=theirs)
    model, counts = tilegrad.from_torch(original, x), []
    for module, f in ((model, model), (ours, lambda x: ours(*[x] * inputs)[0])):
        gm = GradManager().attach(module.parameters())

        def step(x, gm=gm, f=f):
            with gm:
                gm.backward(f(x).sum())

        counts.append(launches(partial(trace(step, static=True), x)))
    assert counts[0] <= counts[1]


def test_the_code_in_the_manual_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL)
    with mock.patch.dict(TABLE):
        exec("\n".join(blocks), {"__name__": "page"})
        original = Calling(lambda self, x: x.logcumsumexp(1))
        check_outputs(tilegrad.from_torch(original, torch.ones(5, 7)), original, torch.randn(5, 7))
