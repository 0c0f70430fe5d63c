"""Export to ONNX, and the free batch axis. onnxruntime runs what is written."""

import io

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tilegrad
import tilegrad.functional as F
from tilegrad import Tensor, nn
from tilegrad.engine.jit.export.table import OPS
from tilegrad.engine.nested import leaves
from tilegrad.engine.ops.elementary import bitwise_and, bitwise_or, bitwise_xor
from tilegrad.jit import TraceError, load_graph, trace
from tilegrad.models import WORKLOADS

from .test_saved_graphs import SAMPLES

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
full = pytest.mark.full


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def run_onnx(path, *inputs):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), inputs, strict=True)})


def check(function, make, folder, sizes=(1, 5), tolerance=1e-4, **options):
    """Both kinds of file give what the function does, for batches that it was not traced with."""
    traced = trace(function, capture_as_const=True)
    traced(Tensor(make(2)))
    traced.dump(folder / "f.onnx", **options)
    traced.dump(folder / "f.safetensors", free_batch=True, **options)
    graph = load_graph(folder / "f.safetensors")
    for x in map(make, sizes):
        expected = [y.numpy() for y in leaves(trace(function)(Tensor(x)))]
        for results in (run_onnx(folder / "f.onnx", x), [y.numpy() for y in leaves(graph(x))]):
            for i, (got, y) in enumerate(zip(results, expected, strict=True)):
                assert (got.shape, got.dtype) == (y.shape, y.dtype), i
                assert_allclose(got, y, rtol=0, atol=tolerance, err_msg=f"output {i}")


def samples(workload):
    if workload.tokens:
        return lambda n: np.random.default_rng(n).integers(0, 256, (n, *workload.shape), np.int32)
    return lambda n: normal(n, *workload.shape)


@pytest.mark.parametrize(
    "name", ["xor", *(pytest.param(x, marks=full) for x in ("mlp", "cnn", "resnet", "gpt"))]
)
def test_the_workloads(name, tmp_path):
    model = WORKLOADS[name].network().eval()
    for key, x in model.named_buffers():  # as training leaves them
        x.set_value(0.5 + abs(normal(*x.shape)) if "var" in key else normal(*x.shape) / 4)
    check(model, samples(WORKLOADS[name]), tmp_path)


def following_the_batch(x):
    n = len(x)
    return x.reshape(2 * n, 3)[1:] + F.arange(2 * n - 1)[:, None], x.mean(0) * n, x[-1, ::-1]


def test_sizes_and_numbers_follow_the_batch(tmp_path):
    check(following_the_batch, lambda n: normal(n, 6), tmp_path, sizes=(1, 7))
    graph = load_graph(tmp_path / "f.safetensors")
    assert [x.shape for x in graph.inputs + graph.outputs] == [(None, 6), (None, 3), (6,), (6,)]
    with pytest.raises(ValueError, match=r"saved for arg_0 of shape \(4, 6\).*got \(4, 5\)"):
        graph(normal(4, 5))
    (x,) = onnx.load(tmp_path / "f.onnx").graph.input
    assert [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim] == ["batch", 6]


def test_work_that_only_one_call_does_leaves_the_batch_free(tmp_path):
    def function(x):
        if len(x) == 3:
            x + 1
        return x + 2

    check(function, lambda n: normal(n, 6), tmp_path)


def test_a_file_of_version_2_still_runs():
    x = normal(3, 6)
    results = load_graph(SAMPLES / "graph_v2.safetensors")(x)
    expected = x.reshape(6, 3)[1:] + np.arange(5)[:, None], x.sum(0), x[-1, ::-1]
    for got, y in zip(results, expected, strict=True):
        assert_allclose(got.numpy(), y, atol=1e-5)


def pointwise(x):
    unit, whole, y = F.tanh(x) * 0.9, (x * 9).astype("int32"), x[:, ::-1]
    anywhere = """abs asinh atan ceil cos cosh erf exp expm1 floor gelu hsigmoid hswish logsigmoid
        neg relu relu6 round sigmoid sign silu sin sinh softplus tanh"""
    binary = F.add, F.atan2, F.equal, F.less, F.less_equal, F.logaddexp, F.maximum, F.minimum
    return [
        *(getattr(F, name)(x) for name in anywhere.split()),
        *(f(unit) for f in (F.acos, F.asin, F.atanh, F.log1p, F.tan)),
        *(f(unit + 2) for f in (F.acosh, F.log, F.rsqrt, F.sqrt)),
        *(f(x, y) for f in (*binary, F.mul, F.not_equal, F.sub)),
        *(f(x > 0, y > 0) for f in (F.logical_and, F.logical_or, F.logical_xor)),
        *(F.gelu(x, "tanh"), F.leaky_relu(x), F.round(whole / 2), F.where(x > 0, x > 1, y > 0)),
        *(
            x // 0.7,
            x % 0.7,
            whole // -4,
            whole % 4,
            whole**2,
            F.relu(whole),
        ),
        *(f(whole, 5) for f in (bitwise_and, bitwise_or, bitwise_xor)),
        *(whole.astype("uint8") * 77, x.astype("float16") + 1, x.astype(bool)),
    ]


def indexing(x):
    pasted, rows = x + 0, F.argsort(x[:, 0, 0])
    pasted[:, 1, ::2] = x[:, 0, :1]
    return [
        *(x.transpose(2, 0, 1), x[:, None, 1, 3:0:-2], F.concat([x, x * 2]), *F.split(x, 2, 2)),
        *(pasted, x[rows], x[:, Tensor([2, -1]), Tensor([0, 3])], F.tile(x, (1, 2, 1))),
        *(F.pad(x, ((0, 0), (1, 2), (2, 0)), m) for m in ("constant", "reflect", "edge", "wrap")),
        *(F.pad(x, ((0, 0), (1, 2), (2, 0)), "symmetric"), F.zeros_like(x), F.cumsum(x, 1)),
        *(x.sum((0, 2)), x.prod(1), x.max(2, True), x.min(), F.argmax(x, 1), F.var(x, 2)),
        *(F.topk(x, 2)[0], F.softmax(x, 1), F.logsoftmax(x, 2), x @ x.mT, F.one_hot(rows % 3, 3)),
        F.scatter_add(x, 1, (x > 0).astype("int32"), x),
    ]


def images():
    layers = [
        nn.Conv2d(4, 6, 3, 2, 2, dilation=2, groups=2),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1),
        nn.GroupNorm(2, 4),
        nn.LayerNorm(7),
        nn.RMSNorm(7),
        nn.AdaptiveAvgPool2d((4, 3)),
    ]
    return lambda x: [
        *(layer(x) for layer in layers),
        *(F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, "average"), F.max_pool2d(x, 3, 2, 1)),
        *(F.interpolate(x, (9, 5), mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        F.batch_norm(x, training=True),
    ]


def sequences():
    lstm, gru = nn.LSTM(4, 3, batch_first=True), nn.GRU(4, 3, batch_first=True)
    attend = F.scaled_dot_product_attention
    return lambda x: [
        *(lstm(x)[0], gru(x)[0], attend(x, x, x, x[..., :3] > 0.5)),
        attend(x[:, :2], x, x, x[:, :2, :3], is_causal=True),
    ]


@full
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: pointwise, (8,)),
        (lambda: indexing, (3, 4)),
        (images, (4, 6, 7)),
        (sequences, (3, 4)),
    ],
    ids=["pointwise", "indexing", "images", "sequences"],
)
def test_the_table_of_ops(make, shape, tmp_path):
    check(make(), lambda n: normal(n, *shape), tmp_path, sizes=(1, 3))


def test_every_rule_is_for_an_op_that_exists():
    from tilegrad.engine.jit.export.onnx import RULES, pointwise

    assert set(RULES) <= set(OPS)
    assert set(pointwise._BY_FUNCTION) == {name.split("/")[0] for name in pointwise.POINTWISE}


@full
def test_a_model_from_pytorch(tmp_path):
    T = torch.nn
    theirs = T.Sequential(
        *(T.Conv2d(3, 4, 3), T.BatchNorm2d(4), T.Hardswish(), T.Upsample(scale_factor=2)),
        *(
            T.AdaptiveAvgPool2d(4),
            T.Flatten(2),
            T.TransformerEncoderLayer(16, 2, 8, batch_first=True),
        ),
        *(T.Dropout(), T.Flatten(), T.Linear(64, 3)),
    ).eval()
    check(
        tilegrad.from_torch(theirs, torch.ones(2, 3, 6, 6)), lambda n: normal(n, 3, 6, 6), tmp_path
    )
    x = normal(4, 3, 6, 6)
    assert_allclose(
        run_onnx(tmp_path / "f.onnx", x)[0], theirs(torch.tensor(x)).detach(), atol=1e-4
    )


@full
def test_float16_weights(tmp_path):
    check(nn.Linear(6, 3), lambda n: normal(n, 6), tmp_path, tolerance=1e-2, enable_io16xc32=True)
    stored = {x.data_type for x in onnx.load(tmp_path / "f.onnx").graph.initializer}
    assert stored == {onnx.TensorProto.FLOAT16}


def test_only_the_named_inputs_have_a_batch(tmp_path):
    f = trace(lambda w, *, x: x + w, capture_as_const=True)
    f(F.ones(2), x=F.ones((2, 2)))
    f.dump(path := tmp_path / "F.ONNX", ["w", "x"], free_batch=["x"], metadata={"unit": "m"})
    assert run_onnx(path, normal(2), normal(5, 2))[0].shape == (5, 2)
    assert onnx.load(path).metadata_props[0].value == "m"
    with pytest.raises(ValueError, match="ONNX is written for other runtimes"):
        load_graph(path)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: x.reshape(4), "fails on a batch of 3"),
        (lambda x: x * (1 / len(x)), "mul gets a value that depends on the batch size"),
        (lambda x: x + Tensor(np.ones((len(x), 2))), "add gets a value"),
        (lambda x: sum(x), "applies other ops"),
    ],
)
def test_a_batch_that_cannot_be_free_is_explained(function, why, tmp_path):
    f, x = trace(function, capture_as_const=True), normal(2, 2)
    y = f(Tensor(x))
    with pytest.raises(TraceError, match=f"{why}.*free_batch=False"):
        f.dump(path := tmp_path / "f.onnx")
    assert not path.exists()
    f.dump(path, free_batch=False)
    assert_allclose(run_onnx(path, x)[0], y.numpy(), atol=1e-6)


def test_an_op_with_no_rule_is_named_before_anything_is_written(tmp_path):
    f = trace(lambda x: F.right_shift(F.left_shift(x, 2), 1), capture_as_const=True)
    f(Tensor([1, 2]))
    (path := tmp_path / "f.onnx").write_text("the last one")
    with pytest.raises(TraceError, match="cannot be exported to ONNX: left_shift, right_shift"):
        f.dump(path)
    assert path.read_text() == "the last one"
    with pytest.raises(ValueError, match="only an ONNX file"):
        f.dump(io.BytesIO(), metadata={"a": "b"})
