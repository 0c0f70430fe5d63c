"""Where a MegEngine program gets other shapes, defaults and spellings than tilegrad's."""

import copy
import importlib
import pickle

import numpy as np
import pytest

import tilegrad
import tilegrad.compat
from tests.engine.autodiff.values import X, assert_close, every, vector
from tilegrad import Parameter, Tensor, nn

IMAGES = np.random.default_rng(0).normal(size=(2, 4, 5, 5)).astype(np.float32)


@pytest.fixture
def mge():
    return importlib.import_module("megengine")


def test_layers_have_megengines_shapes_and_tilegrads_numbers(mge):
    def network(M):
        return M.Sequential(M.Conv2d(4, 4, 3, groups=2), M.BatchNorm2d(4))

    theirs, ours = network(mge.module), network(nn)
    assert [x.shape for x in theirs.state_dict().values()][1:] == [(2, 2, 2, 3, 3)] + [(4,)] * 4
    assert {key: x.shape for key, x in theirs.state_dict(keep_var=True).items()} == {
        "0.bias": (1, 4, 1, 1),
        "0.weight": (2, 2, 2, 3, 3),
        **{f"1.{name}": (1, 4, 1, 1) for name in ("bias", "running_mean", "running_var", "weight")},
    }
    assert all(isinstance(layer, mge.module.Module) for layer in theirs.modules())
    ours.load_state_dict(theirs.state_dict())
    for net, optim in ((theirs, mge.optimizer), (ours, tilegrad.optim)):
        with mge.autodiff.GradManager().register(net.parameters()) as gm:
            gm.backward(net(Tensor(IMAGES)), IMAGES[:, :, :3, :3])
        optim.SGD(net.parameters(), 0.1).step()
    for key, x in copy.deepcopy(theirs).state_dict(keep_var=True).items():
        assert_close(x, ours.state_dict()[key].reshape(x.shape))
    assert_close(theirs.eval()(Tensor(IMAGES)), ours.eval()(Tensor(IMAGES)).numpy())


def test_parameters_serve_as_a_generator_and_may_be_replaced(mge):
    layer = mge.module.Linear(3, 3)
    layer.bias.requires_grad = False
    parameters = layer.parameters()
    assert next(parameters) is layer.bias and next(parameters) is layer.weight
    assert [p.shape for p in layer.parameters(requires_grad=True)] == [(3, 3)]
    layer.bias = vector()
    assert [name for name, _ in layer.named_buffers()] == ["bias"]


def test_arange_is_float32(mge):
    assert mge.functional.arange(3).dtype == np.float32
    assert mge.functional.arange(3, dtype="int32").dtype == np.int32


@pytest.mark.parametrize(("shape", "axis"), [((3,), 0), ((3, 3), 1), ((3, 3, 1), 0)])
def test_the_default_axis_of_softmax(mge, shape, axis):
    x = np.resize(IMAGES, shape)
    expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    assert_close(mge.functional.softmax(Tensor(x)), expected)
    assert_close(mge.module.Softmax()(Tensor(x)), expected)


def test_adaptive_pooling_has_windows_of_one_size(mge):
    windows = np.lib.stride_tricks.sliding_window_view(IMAGES, (3, 3), (2, 3))[:, :, :, ::2]
    assert_close(mge.module.AdaptiveAvgPool2d((3, 2))(Tensor(IMAGES)), windows.mean((4, 5)))
    assert_close(mge.module.AdaptiveMaxPool2d((3, 2))(Tensor(IMAGES)), windows.max((4, 5)))
    with pytest.raises(ValueError, match="cannot pool the shape"):
        mge.functional.adaptive_avg_pool2d(Tensor(IMAGES), 6)


def test_pad_takes_the_leading_axes(monkeypatch):
    functional = tilegrad.functional
    monkeypatch.setattr(functional, "pad", lambda src, *arguments: arguments, raising=False)
    monkeypatch.setattr(functional, "__all__", [*functional.__all__, "pad"])
    from megengine.module import Pad

    assert Pad([(1, 2)])(Tensor(IMAGES[0])) == (((1, 2), (0, 0), (0, 0)), "constant", 0.0)


def test_older_spellings(mge):
    from megengine.core import tensor
    from megengine.core.autodiff.grad import Grad
    from megengine.core.tensor.function import Function
    from megengine.core.tensor.utils import isscalar

    x, seen = tensor(X), []
    Grad("name").wrt(x, callback=seen.append)(x * x)
    Grad().wrt(x, callback=lambda _, grad: seen.append(grad))(x._broadcast((2, 3)))
    assert_close(seen[0], 2 * X)
    assert_close(seen[1], every(2))
    assert Function is tilegrad.autodiff.Function
    assert isscalar(x[0]) and isscalar(x.shape[0]) and not isscalar(x)
    logits = Tensor([[0.0, 0.0, 0.0]])
    assert_close(mge.functional.cross_entropy_with_softmax(logits, Tensor([1])), np.log(3))


def test_an_optimizer_records_within_its_scope(mge):
    w = Parameter(X)
    optimizer = mge.optimizer.SGD([w], lr=0.25)
    assert isinstance(optimizer, mge.optimizer.Optimizer)
    with pytest.raises(RuntimeError, match="backward needs a recording"):
        optimizer.backward(w * w)
    for _ in range(2):
        optimizer.zero_grad()
        with optimizer.record():
            optimizer.backward(w * w)
        optimizer.step()
    assert_close(w, X / 4)


def test_in_generation_0_an_optimizer_always_records(mge):
    tilegrad.compat.install(megengine="0.x")
    a, b, held = Parameter(X), Parameter(X), []
    optimizers = [mge.optimizer.SGD([w], lr=0.25) for w in (a, b)]
    for _ in range(3):
        loss = a * a + b * b
        for optimizer in optimizers:
            optimizer.zero_grad()
            (grad,) = optimizer.backward(loss)
            optimizer.step()
        held.append(tilegrad.get_allocated_memory())
    assert grad is b.grad and held[1] == held[2]
    assert_close(a, X / 8)
    assert_close(b, X / 8)


def test_assert_tensor_close(mge):
    close = mge.test.assertTensorClose
    close(Tensor([1e6, 0.0]), [1e6 + 0.5, 1e-7])
    close([np.nan, np.inf], [np.nan, np.inf], allow_special_values=True)
    for a, b in [([1.0], [1.00001]), ([1.0], [[1.0]]), ([np.nan], [np.nan]), ([np.inf], [1.0])]:
        with pytest.raises(AssertionError):
            close(a, b)


def test_a_model_with_pretrained_weights_builds_without_them(mge):
    build = mge.hub.pretrained("weights.pkl")(lambda width: width)
    assert build(width=3) == 3
    with pytest.raises(NotImplementedError, match=r"download weights\.pkl"):
        build(pretrained=True)


def test_modes_that_change_nothing_are_taken(mge):
    layer = mge.module.Conv2d(4, 2, 1, conv_mode="CROSS_CORRELATION", compute_mode="float32")
    x = Tensor(IMAGES)
    y = mge.functional.conv2d(x, layer.weight, layer.bias, compute_mode="default")
    assert_close(y, layer(x).numpy())
    with pytest.raises(ValueError, match="conv_mode must be one of cross_correlation"):
        mge.module.Conv2d(4, 2, 1, conv_mode="convolution")


def test_warp_perspective_takes_a_format(mge):
    shift = Tensor(np.tile([[1.0, 0, 1], [0, 1, 0], [0, 0, 1]], (2, 1, 1)))
    images = Tensor(IMAGES.transpose(0, 2, 3, 1))
    warped = mge.functional.vision.warp_perspective(images, shift, (5, 4), format="NHWC")
    assert_close(warped, images.numpy()[:, :, 1:])


def test_a_module_takes_megengines_further_arguments(mge):
    net = mge.module.Sequential(mge.module.LayerNorm((2, 3)))
    assert isinstance(net[:1], mge.module.Module)
    assert [m.training for m in net.train(False, recursive=False).modules()] == [False, True]
    net.load_state_dict(net.state_dict())
    skipped = net.load_state_dict(lambda key, x: x + 2 if "bias" in key else None, strict=False)
    assert skipped.missing_keys == ["0.weight"]
    assert_close(net[0].bias, np.full((2, 3), 2))


def test_a_preloading_loader_gives_tensors(mge):
    ((batch,),) = mge.data.DataLoader(mge.data.dataset.ArrayDataset(X[:1]), preload=True)
    assert_close(batch, X[None, 0])
    assert isinstance(batch, Tensor)


def test_setting_amp_enabled_switches_autocast(mge):
    x = Tensor([[1.0]])
    for amp in (mge.amp, tilegrad.amp):
        try:
            amp.enabled = True
            assert mge.amp.enabled and tilegrad.amp.enabled and (x @ x).dtype == np.float16
        finally:
            amp.enabled = False
        assert not mge.amp.enabled and (x @ x).dtype == np.float32


def test_amp_enabled_takes_the_precision_that_is_set(mge):
    x = Tensor([[1.0]])
    try:
        mge.amp.low_prec_dtype = "bfloat16"
        assert not mge.amp.enabled and mge.amp.high_prec_dtype == "float32"
        mge.amp.enabled = True
        assert (x @ x).dtype.name == mge.amp.low_prec_dtype == "bfloat16"
    finally:
        mge.amp.enabled, mge.amp.low_prec_dtype = False, "float16"


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Linear", (3, 3)),
        ("Conv2d", (4, 4, 3)),
        ("LocalConv2d", (1, 1, 3, 3, 3)),
        ("Embedding", (3, 3, 0)),
        ("LayerNorm", (3,)),
        ("RNNCell", (3, 3)),
    ],
)
def test_reset_parameters_starts_a_layer_as_it_first_did(mge, name, args):
    class Threes(getattr(mge.module, name)):
        def reset_parameters(self):
            for x in self.parameters():
                x.set_value(np.full(x.shape, 3, np.float32))

    layer, fresh = Threes(*args), getattr(mge.module, name)(*args)
    assert all((x == 3).all() for x in layer.state_dict().values())
    type(fresh).reset_parameters(layer)
    for x, first in zip(layer.state_dict().values(), fresh.state_dict().values(), strict=True):
        fixed = np.isin(first, (0, 1))
        assert (x != 3).all() and (x[fixed] == first[fixed]).all()


def test_a_subclass_replaces_the_product_of_its_layer(mge):
    M = mge.module
    for layer, method in [
        (M.Linear, "calc_linear"),
        (M.Linear, "_calc_linear"),
        (M.ConvTranspose2d, "calc_conv_transpose2d"),
    ]:
        assert type("Own", (layer,), {method: lambda *_: "own"})(3, 3, 1)(None) == "own"
    assert isinstance(M.Conv2d(4, 4, 3), importlib.import_module("megengine.module.conv")._ConvNd)


def test_a_transforms_hook_that_would_never_run_is_refused(mge):
    class Flip(mge.data.transform.RandomHorizontalFlip):
        def _apply_keypoints(self, keypoints):
            return keypoints[::-1]

    with pytest.raises(NotImplementedError, match=r"Flip\._apply_keypoints .* VisionTransform"):
        Flip()
    assert pickle.loads(pickle.dumps(mge.data.transform.RandomHorizontalFlip(1.0))).prob == 1


def test_the_state_of_modules_and_optimizers(mge):
    layer = mge.module.BatchNorm1d(3)
    assert [f"a.{key}" for key, _ in layer.named_tensors()] == [*layer.state_dict(prefix="a.")]
    assert len(layer.tensors()) == 4
    optimizer = mge.optimizer.SGD(layer.parameters(), 0.1, momentum=0.9)
    for x in layer.parameters():
        x.grad = mge.functional.ones_like(x)
    state = optimizer.step().state_dict(keep_var=True)
    assert isinstance(state["state"][0]["momentum_buffer"], Tensor)
    optimizer.load_state_dict(state)


def test_dump_takes_the_options_that_change_no_result(mge, tmp_path):
    @mge.jit.trace(symbolic=True, record_only=True)
    def double(x):
        return x + x

    double(vector())
    double.dump(tmp_path / "graph", keep_var_name=2, enable_fuse_conv_bias_nonlinearity=True)
    assert (mge.cgtools.load_and_inference(tmp_path / "graph", [X])[0] == X + X).all()
    with pytest.raises(NotImplementedError, match="append"):
        double.dump(tmp_path / "graph", append=True)


@pytest.mark.parametrize(
    "path",
    [
        "amp.autocast.autocast",
        "amp.grad_scaler.GradScaler",
        "data.dataset.meta_dataset.Dataset",
        "data.dataset.vision.mnist.MNIST",
        "functional.nn.topk_accuracy",
        "random.rng.RNG",
    ],
)
def test_names_are_also_where_megengine_defines_them(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(f"megengine.{module}"), name)  # or it raises


def test_an_embedding_trains_once_it_is_no_longer_frozen(mge):
    layer = mge.module.Embedding.from_pretrained(np.eye(3, dtype=np.float32))
    gm = mge.autodiff.GradManager().attach(layer.parameters())
    assert layer.freeze
    layer.freeze = False
    with gm:
        gm.backward(layer.weight, layer.weight.detach())
    assert_close(layer.weight.grad, np.eye(3))


@pytest.mark.parametrize("name", ["RNN", "LSTM"])
def test_a_recurrent_layer_takes_a_proj_size_of_zero(mge, name):
    layer = getattr(mge.module, name)
    assert layer(3, 3, 1, True, False, 0, True, 0).bidirectional and layer(3, 3, proj_size=0).bias
    with pytest.raises(NotImplementedError, match="proj_size"):
        layer(3, 3, proj_size=2)
