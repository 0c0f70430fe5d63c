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

import tilegrad
import tilegrad.functional as F
from bench.converted import converted, launches, static_step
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
            return self

    model = tilegrad.from_torch(Frozen(*with_statistics()), x).train()
    assert [module.training for module in model.children()] == [True, False, True, True]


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
        (lambda self, x: x * np.random.rand(), "keeps this one draw"),
    ],
)
def test_what_a_graph_cannot_repeat_is_not_silent(x, forward, message):
    with pytest.warns(UserWarning, match=message):
        tilegrad.from_torch(Calling(forward, calls=0), x)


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
    by_hand, twin = static_step(Training(name, 4)), static_step(converted(name, 4))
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
