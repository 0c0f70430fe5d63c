"""`dump` and `load_graph`."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
from numpy.testing import assert_allclose, assert_array_equal

import tilegrad
import tilegrad.functional as F
from tilegrad import Out, Tensor, launch, nn
from tilegrad.engine.container import pack, unpack
from tilegrad.engine.dispatch import Op
from tilegrad.engine.jit.export import table
from tilegrad.engine.ops.pointwise import Pointwise
from tilegrad.jit import TraceError, exclude_from_trace, load_graph, trace

from ..devices import run_python
from ..engine.device import tutorials

SAMPLES = Path(__file__).parent
IMAGES = np.linspace(-2, 2, 2 * 3 * 6 * 6, dtype=np.float32).reshape(2, 3, 6, 6)


def network():
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.AvgPool2d(2, 1), nn.Flatten(), nn.Linear(16, 5, False), nn.BatchNorm1d(5)),
    )
    for x in (*model.buffers(), *(p for p in model.parameters() if p.ndim == 1)):
        nn.init.uniform_(x, 0.5, 1.5)
    model.eval()
    return lambda x: F.softmax(F.clip(model(x[:, ::-1]), -np.inf, 3.0), 1)


def dumped(f, *args, mode=None, **options):
    traced, file = trace(f, capture_as_const=True, **mode or {}), io.BytesIO()
    traced(*args)
    info = traced.dump(file, **options)
    return file.getvalue(), info


def loaded(f, *args, **options):
    return load_graph(io.BytesIO(dumped(f, *args, **options)[0]))


def types(graph):
    return [op.type for op in graph.ops]


@pytest.mark.parametrize("mode", [{}, {"symbolic": True}, {"static": True}], ids=str)
def test_a_sum_is_three_ops(mode):
    data, info = dumped(F.add, Tensor([2]), Tensor([4]), mode=mode)
    assert info == (3, ["arg_0", "arg_1"], ["output_0"])
    assert load_graph(io.BytesIO(data))([5], np.array([6])).tolist() == [11]


def test_what_the_function_reaches_becomes_a_constant():
    factor = Tensor([2])
    f = lambda x: {"a": x * factor.detach(), "b": x}  # noqa: E731
    options = {"arg_names": ["x"], "output_names": ["a", "b"], "optimize_for_inference": False}
    graph = loaded(f, Tensor([3]), **options)
    assert [y.tolist() for y in graph(x=Tensor([7]))] == [[14], [7]]
    assert [x.owner.type for x in graph.outputs[0].owner.inputs] == ["Input", "Constant"]
    with pytest.raises(ValueError, match="output_names must be 2 different strings"):
        loaded(f, Tensor([3]), output_names=["a", "a"])


@pytest.mark.parametrize("kind", [Tensor, tilegrad.Parameter])
@pytest.mark.parametrize("static", [False, True])
def test_weights_are_saved_as_they_are_at_the_dump(kind, static):
    w, file = kind([1.0]), io.BytesIO()
    f = trace(lambda x: x * w.detach() + w, capture_as_const=True, static=static)
    f(Tensor([1.0]))
    w.set_value([3.0])
    f.dump(file)
    assert load_graph(io.BytesIO(file.getvalue()))([1.0]).tolist() == [6]
    for argument in (w, w.detach()):
        f = trace(lambda x: x + w, capture_as_const=True)
        f(argument)
        with pytest.raises(TraceError, match="also a tensor that it names"):
            f.dump(file)


def test_gpt_comes_back_whole():
    model, tokens = tilegrad.models.gpt().eval(), np.arange(16 * 64).reshape(16, 64) % 251
    assert_array_equal(
        loaded(model, tokens)(tokens[::-1]).numpy(), model(Tensor(tokens[::-1])).numpy()
    )


def test_a_network_runs_in_a_fresh_process(tmp_path):
    f = trace(network(), capture_as_const=True)
    expected = f(IMAGES).numpy()
    f.dump(tmp_path / "graph.safetensors", optimize_for_inference=False)
    with safetensors.safe_open(tmp_path / "graph.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["tilegrad.tree"])["graph"] == 1  # with no free batch
    call = f"load_graph({str(tmp_path / 'graph.safetensors')!r})({IMAGES.tolist()})"
    done = run_python("-c", f"from tilegrad.jit import load_graph; print({call}.tolist())")
    assert_array_equal(json.loads(done.stdout), expected, done.stderr)


def test_constants_and_batch_norm_are_folded():
    f = network()
    plain, folded = (loaded(f, IMAGES, optimize_for_inference=x) for x in (False, True))
    assert types(plain).count("normalize") == types(plain).count("rsqrt") == 2
    assert not {"normalize", "rsqrt"} & set(types(folded))
    assert_allclose(folded(-IMAGES).numpy(), f(Tensor(-IMAGES)).numpy(), rtol=1e-5)


def test_io16xc32_stores_halves_between_float32_ends():
    f = network()
    data, _ = dumped(f, IMAGES, enable_io16xc32=True)
    assert {x.dtype.name for x in unpack(data)[1].values()} == {"float16"}
    graph = load_graph(io.BytesIO(data))
    (y,) = graph.outputs
    assert (graph.inputs[0].dtype, y.owner.inputs[0].dtype, y.dtype) == (
        "float32",
        "float16",
        "float32",
    )
    assert_allclose(graph(IMAGES).numpy(), f(Tensor(IMAGES)).numpy(), atol=5e-3)


def test_rewrites_are_saved_too():
    def f(x):
        return F.log(F.exp(x))

    graphs = [loaded(f, Tensor(1.0), mode={"opt_level": n}) for n in (0, 1)]
    assert [*map(types, graphs)] == [["Input", "exp", "log"], ["Input"]]
    assert graphs[1](1e4).item() == 1e4


def test_a_function_may_have_no_argument():
    one = Tensor([1.0])
    assert loaded(lambda: F.broadcast_to(one, Tensor([10, 10])))().tolist() == [[1] * 10] * 10


def test_other_inputs_are_refused():
    graph = loaded(F.neg, Tensor([1, 2]))
    with pytest.raises(ValueError, match=r"saved for arg_0 of shape \(2,\), got \(3,\)"):
        graph([1, 2, 3])
    with pytest.raises(TypeError, match="of dtype int32, got float32"):
        graph([1.5, 2.0])
    with pytest.raises(TypeError, match="takes arg_0, but got 1 in order, y"):
        graph([1, 2], y=3)


def excludes(x):
    with exclude_from_trace():
        return -x


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: launch(tutorials.add, 1, x, x, Out(7), 7, BLOCK=64), "add is a custom op"),
        (lambda x: x * tilegrad.random.normal(), "changes state"),
        (lambda x: x * x[0].item(), "reads a value"),
        (excludes, "excludes a region"),
    ],
)
def test_what_cannot_be_saved_is_named(f, message, tmp_path):
    traced = trace(f, capture_as_const=True)
    traced(F.ones(7))
    with pytest.raises(TraceError, match=message):
        traced.dump(tmp_path / "graph")
    assert not list(tmp_path.iterdir())


def test_dump_needs_the_flag_and_a_call():
    with pytest.raises(TraceError, match="capture_as_const=True"):
        trace(F.neg).dump(io.BytesIO())
    with pytest.raises(TraceError, match="to have been called"):
        trace(F.neg, capture_as_const=True).dump(io.BytesIO())


def edited(change):
    def damage(data):
        tree, arrays = unpack(data)
        change(tree)
        return pack(tree, arrays)

    return damage


NEGATIVE = {
    "op": "Fill",
    "fields": {"shape": [-2, -3], "dtype": {"dtype": "float32"}, "order": None},
    "inputs": [{"number": 0}],
    "outputs": [999],
}
DAMAGE = {
    "truncated": lambda data: data[:-5],
    "truncated, or not a saved graph": lambda data: data[:3],
    "checksum does not match": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "it is damaged": lambda data: data.replace(b"Softmax", b"Softmin"),
    "graph version 3.*upgrade": edited(lambda tree: tree.update(graph=3)),
    "the op os.system": edited(lambda tree: tree["ops"][0].update(op="os.system")),
    "listed wrongly": edited(lambda tree: tree["ops"].pop(0)),
    "reaches outside": edited(lambda tree: tree["inputs"][0].update(shape=[2, 3, 6, 5])),
    "a size cannot be below 0": edited(lambda tree: tree["inputs"][0].update(shape=[-2, 3])),
    "cannot be below 0, and a value has": edited(lambda tree: tree["ops"].insert(0, NEGATIVE)),
    "has speed, which this tilegrad lacks": edited(lambda t: t["ops"][0]["fields"].update(speed=1)),
    "holds no graph": lambda data: pack(["plain", 1], {}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_file_is_refused_before_any_launch(message):
    file = io.BytesIO(DAMAGE[message]((SAMPLES / "graph_v1.safetensors").read_bytes()))
    with tilegrad.profile() as profile, pytest.raises(ValueError, match=f"cannot load .*{message}"):
        load_graph(file)
    assert not profile.launches


def test_a_file_of_version_1_still_runs():
    """It is `network()` as it was saved, and beside it what that gave for `IMAGES`."""
    expected = json.loads((SAMPLES / "graph_v1.json").read_text())
    assert_allclose(
        load_graph(SAMPLES / "graph_v1.safetensors")(IMAGES).numpy(), expected["output"], 1e-5
    )
    with pytest.raises(ValueError, match="it is a saved graph"):
        tilegrad.load(SAMPLES / "graph_v1.safetensors")


def test_every_released_name_and_field_is_still_known():
    rows = {"op": table.OPS, "record": table.RECORDS}
    for key, fields in json.loads((SAMPLES / "graph_v1.json").read_text())["vocabulary"].items():
        kind, name = key.split()
        assert rows[kind][name].fields[: len(fields)] == fields


def subclasses(kind):
    return [x for child in kind.__subclasses__() for x in (child, *subclasses(child))]


def test_every_op_has_a_row_with_its_fields():
    """But for those that write, and so are never saved, and the wrappers of other computations."""
    rows = {row.kind: row for row in (*table.OPS.values(), *table.RECORDS.values())}
    ops = [
        x
        for x in subclasses(Op)
        if x.__module__.startswith(("tilegrad.engine.ops.", "tilegrad.engine.jit."))
        and x.__name__ not in ("Converting", "Pointwise", "UserKernel")
        and x.writes == ()
        and (x.planner or x.plan is not Op.plan)
    ]
    missing = [x.__name__ for x in ops if x not in rows]
    missing += [f"{x.name}/{x.kind}" for x in Pointwise.every if x not in rows]
    assert not missing, "add these to engine/jit/export/table.py, with any record or function"
    for kind, row in rows.items():
        fields = getattr(kind, "__dataclass_fields__", getattr(kind, "_fields", ()))
        assert len(row.fields) == len(fields), f"list {row.name}'s fields in table.py"


def test_renaming_a_class_changes_no_file():
    kind, traced = table.OPS["Softmax"].kind, trace(F.softmax, capture_as_const=True)
    kind.__name__ = "Renamed"
    try:
        traced(F.ones((2, 5)))
        traced.dump(file := io.BytesIO())
    finally:
        kind.__name__ = "Softmax"
    assert [x["op"] for x in unpack(file.getvalue())[0]["ops"]] == ["Softmax"]
