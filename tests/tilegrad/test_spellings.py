"""PyTorch's spellings give its results, or say what to write. Released calls are unchanged."""

import copy
import pickle
import warnings

import einops
import numpy as np
import pytest
import torch

import tilegrad
import tilegrad.functional as F
from tilegrad import Parameter, Tensor, nn, optim
from tilegrad.autodiff import grad
from tilegrad.data import DataLoader, RandomSampler
from tilegrad.engine.nested import leaves

VALUES = np.random.default_rng(0).normal(size=(2, 5, 7)).astype(np.float32)
LABELS = np.array([0, 3, 6, 3, 1])


class TorchFunctions:
    def __getattr__(self, name):
        return getattr(torch.nn.functional, name, None) or getattr(torch, name)


def both(line):
    """The line's results in tilegrad and in PyTorch."""
    for make, names in ((Tensor, (F, nn)), (torch.tensor, (TorchFunctions(), torch.nn))):
        scope = dict(zip("xy", map(make, VALUES), strict=True), labels=make(LABELS))
        result = eval(
            line, scope | dict(zip(("F", "nn"), names, strict=True), einops=einops, torch=torch)
        )
        yield [np.asarray(y) for y in leaves(result)]


QUICK = """
x.sum(dim=1, keepdim=True), x.mean(dim=0), x.flatten(start_dim=0), F.softmax(x, dim=1)
x.max(dim=1).values, x.min(dim=0, keepdim=True), x.argmax(dim=1), x.var(dim=1), x.std()
x.max(1, keepdim=True)[0], x.min(1, keepdim=True).indices, x.var(1, keepdim=True)
F.binary_cross_entropy(x.sigmoid(), target=y.sigmoid()), F.elu(x, 1.0, False)
x.view(7, -1), x.permute(1, 0).contiguous(), x.unsqueeze(1).squeeze(dim=0)
x[None].transpose(-2, -1), x.t(), x[:1].expand(3, -1)
x.chunk(3, dim=1), x.split(2), F.split(x, [3, 4], dim=1), x.unbind(0), F.cat([x, y], dim=1)
x.masked_fill(y > 0, 2), labels.float(), x.numel(), x.dim(), x.to(torch.float16), F.zeros(2, 3)
F.mse_loss(x, y), nn.MSELoss(reduction="sum")(x, y), nn.CrossEntropyLoss(y[0].abs())(x, labels)
einops.rearrange(x, "a (b c) -> c b a", c=1), einops.repeat(x, "a b -> a c b", c=3)
einops.reduce(x, "a b -> b", "max"), einops.pack([x, y], "a *")[0]
einops.einsum(x, y, "a b, c b -> a c")
"""
FURTHER = """
x.topk(2, dim=0), x.sort(dim=1, descending=True), x.argsort(dim=0)
F.topk(x, 2, largest=False).values, F.std(x, 1, keepdim=True), F.mish(x * 1, inplace=True)
x.exp(), x.abs().sqrt(), x.clamp(min=0), x.pow(2), x.round(), x.norm(p=1, dim=1), x.log_softmax(-1)
x.repeat(2, 1), x.repeat_interleave(2, dim=0), x.flip(0), x.roll(1, dims=1), x.narrow(1, 2, 3)
x.gather(1, labels[:, None]), x.index_select(1, labels), x.cumsum(dim=1)
(x > 0).any(dim=1), x.tril()
x.long(), x.bool(), x.half().type_as(y), x.new_zeros(2, 3), x.clone().cpu(), x.to(labels), x.eq(y)
F.normalize(x, p=1, dim=0), F.cosine_similarity(x, y), F.stack([x, y], dim=2), F.elu(x), F.mish(x)
F.cross_entropy(input=x, target=labels, label_smoothing=0.1), F.smooth_l1_loss(x, y, beta=0.5)
nn.L1Loss()(x, y), nn.HuberLoss(delta=0.5)(x, y), nn.SmoothL1Loss()(x, y), nn.NLLLoss()(x, labels)
nn.KLDivLoss(reduction="batchmean")(x, y.softmax(1)), nn.BCELoss(y.abs())(x.sigmoid(), y.sigmoid())
nn.BCEWithLogitsLoss(pos_weight=y[0].abs())(x, y.sigmoid())
F.binary_cross_entropy_with_logits(x, y)
nn.Softmax(dim=0)(x), nn.ReLU(inplace=True)(x * 1), nn.Dropout(p=0.0)(x)
nn.Flatten(start_dim=0)(x)
nn.ELU(0.5)(x), nn.LogSoftmax(dim=1)(x), nn.ReLU6(True)(x * 9)
F.layer_norm(x, (7,), weight=y[0]), F.clip(x, max=0), F.arange(1, end=4)
nn.LayerNorm(7, elementwise_affine=False)(x)
"""
LINES = [
    *QUICK.strip().splitlines(),
    *(pytest.param(line, marks=pytest.mark.full) for line in FURTHER.strip().splitlines()),
]


@pytest.mark.parametrize("line", LINES)
def test_a_spelling_gives_pytorchs_result(line):
    for ours, theirs in zip(*both(line), strict=True):
        assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind)
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("x.sum().backward()", r"with gm:\n.*\n +gm.backward\(loss\)"),
        ("x.size(0)", r"write x.shape\[0\]"),
        ("x.size()", "x.shape for"),
        ("x.requires_grad_()", r"gm.attach\(x\)"),
        ("x.data.mul_(2)", r"x \*= y"),
        ("nn.MultiheadAttention", "nn.MultiHeadAttention"),
        ("nn.TransformerEncoder", "tilegrad.from_torch"),
        ("tilegrad.cat", "write F.cat"),
        ("x.sum(axis=0, dim=1)", "axis or dim, not both"),
    ],
)
def test_where_there_is_none_the_error_shows_what_to_write(line, advice):
    with pytest.raises((AttributeError, TypeError), match=advice):
        eval(line, {"x": Tensor(VALUES[0]), "nn": nn, "tilegrad": tilegrad})


def test_released_calls_mean_what_they_did():
    x = Tensor(VALUES[0])
    assert type(x.size) is int and x.size.bit_length() == 6 and not hasattr(x, "backward")
    assert x.max(1).shape == (5,) and len(F.split(x, 2, axis=1)) == 2
    assert x.var(1).numpy() == pytest.approx(VALUES[0].var(1), 1e-5)
    for f in (np.squeeze, np.any, np.std, np.argmax, np.cumsum, np.round):
        assert isinstance(f(x), np.ndarray | np.generic)
        np.testing.assert_array_equal(f(x), f(VALUES[0]))
    x.requires_grad = x.view = "mine"
    assert x.requires_grad == x.view == "mine"
    assert pickle.loads(pickle.dumps(F.softmax)) is F.softmax is F.nn.softmax
    assert isinstance(nn.Sequential({"float": nn.ReLU()}).float, nn.ReLU)


TRAPS = {
    "F.sort(x, -1)": r"F.sort\(x, axis=-1\)",
    "F.argsort(x, 0)": r"F.argsort\(x, axis=0\)",
    "F.topk(x, 1, 1)": r"F.topk\(x, k, axis=1\)",
    "x.transpose(0, 1)": r"x.swapaxes\(0, 1\)",
    "x.transpose(-2, -1)": r"x.swapaxes\(-2, -1\)",
    "nn.Dropout()": r"Dropout\(0.5\)",
    "nn.GELU('tanh')": 'approximate="tanh"',
    "F.normalize(x)": r"F.normalize\(x, axis=1\)",
    "setattr(nn.ReLU(), 'a', torch.nn.Parameter(torch.ones(1)))": "tilegrad.Parameter",
    "setattr(nn.ReLU(), 'a', [torch.nn.Linear(1, 1)])": "tilegrad.from_torch",
}


@pytest.mark.parametrize("line", TRAPS)
def test_a_trap_warns_once_at_the_users_line(line):
    scope = {"x": Tensor(VALUES[0]), "F": F, "nn": nn, "torch": torch}
    with pytest.warns(UserWarning, match=TRAPS[line]) as caught:
        warnings.simplefilter("default")
        exec(compile(f"for _ in range(3): {line}", "mine.py", "exec"), scope)
    assert [warning.filename for warning in caught] == ["mine.py"]


@pytest.mark.filterwarnings("error")
def test_a_trap_keeps_its_result_and_plain_calls_are_quiet():
    x = Tensor(VALUES[0])
    with pytest.warns(UserWarning):
        found = x.transpose(0, 1), F.sort(x, -1)[0], F.normalize(x)
    meant = x.transpose((0, 1)), F.sort(x, True)[0], F.normalize(x, axis=(0, 1))
    np.testing.assert_equal([y.numpy() for y in found], [y.numpy() for y in meant])
    x.transpose(1, 0), F.normalize(x[0]), nn.Dropout(0.0), nn.Dropout(p=0), nn.GELU("first")


def test_lists_and_dicts_of_modules_have_pytorchs_keys():
    def build(nn):
        blocks = nn.ModuleList(nn.Linear(1, 1) for _ in range(11))
        blocks.insert(0, nn.ReLU())
        blocks.append(nn.Sequential(nn.ReLU()).append(nn.Linear(1, 1)))
        del blocks[3]
        return nn.ModuleDict({"h": blocks, "head": nn.Linear(1, 1)})

    ours, theirs = copy.deepcopy(build(nn)), build(torch.nn)
    assert ours.load_state_dict(theirs.state_dict()) == ([], [])
    assert ours.h is ours["h"] and len(ours.h[2:]) == 10 and list(ours) == ["h", "head"]
    assert not ours.eval().h[-1].training
    with pytest.raises(TypeError, match="holds modules, got a function"):
        nn.ModuleList([F.relu])


def test_a_training_loop_in_pytorchs_words():
    from tilegrad.optim.lr_scheduler import ExponentialLR

    model = nn.Linear(7, 7).requires_grad_(False)
    model.gain = nn.Parameter(F.ones(7), requires_grad=True)
    assert [p.requires_grad for p in model.parameters()] == [False, True, False]
    assert not Parameter([1.0], requires_grad=False).requires_grad
    optimizer = optim.Adam(model.parameters())
    for schedule, rates in (
        (optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5), [1e-3, 5e-4, 5e-4]),
        (ExponentialLR(optimizer, 0.5), [5e-4, 2.5e-4, 1.25e-4]),
    ):
        assert [schedule.step() or schedule.get_last_lr()[0] for _ in rates] == rates
    for owner in (optimizer, model):
        model.gain.grad = F.ones(7)
        owner.zero_grad(set_to_none=False)
        assert model.gain.grad.tolist() == [0] * 7
        owner.zero_grad()
        assert model.gain.grad is None
    assert model.to(torch.float16).weight.dtype == "float16"


def test_a_loader_makes_its_own_sampler():
    samples = torch.utils.data.TensorDataset(torch.arange(10))
    assert [x.tolist() for (x,) in DataLoader(samples, batch_size=4)][1:] == [[4, 5, 6, 7], [8, 9]]
    order = np.concatenate(
        [x for (x,) in DataLoader(samples, batch_size=3, shuffle=True, drop_last=True)]
    )
    assert len(set(order)) == 9 and order.tolist() != sorted(order)
    assert list(DataLoader(samples, batch_size=4, collate_fn=len, pin_memory=True)) == [4, 4, 2]
    with pytest.raises(ValueError, match="give batch_size and drop_last to it"):
        DataLoader(samples, RandomSampler(samples), batch_size=2)


def test_gradients_flow_through_einops():
    slope = grad(lambda x: einops.reduce(einops.repeat(x, "a b -> a b 3"), "a b c ->", "sum"))
    np.testing.assert_array_equal(slope(Tensor(VALUES[0])).numpy(), np.full((5, 7), 3))


def test_cuda_takes_a_devices_name_for_a_module_as_for_a_tensor(gpu):
    assert nn.PReLU().cpu().cuda(gpu.name).weight.device is gpu
