import pickle
import subprocess
import sys
import types
from pathlib import Path

import pytest

import tilegrad
import tilegrad.compat

ROOT = Path(tilegrad.__file__).parent.parent


def test_names_are_tilegrads_own():
    import megengine
    import megengine.functional.nn
    from megengine.functional.elemwise import exp
    from megengine.module.init import zeros_
    from megengine.tensor import Parameter

    assert megengine.tensor is megengine.Tensor is tilegrad.Tensor
    assert (exp, zeros_) == (tilegrad.functional.exp, tilegrad.nn.init.zeros_)
    assert Parameter is tilegrad.Parameter
    assert megengine.functional.nn.softmax is megengine.functional.softmax
    assert megengine.device.get_default_device is tilegrad.get_default_device
    assert set(tilegrad.nn.__all__) <= set(megengine.module.__all__) <= set(dir(megengine.module))


def test_a_name_that_tilegrad_gains_is_there_too(monkeypatch):
    module = types.ModuleType("tilegrad.jit")
    module.__all__, module.gained, module.internal = ["gained"], len, len
    monkeypatch.setitem(sys.modules, module.__name__, module)
    from megengine import jit

    assert jit.gained is len
    with pytest.raises(NotImplementedError):
        jit.internal([])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("M.Conv4d(1, 1, 1)", r"megengine\.module\.Conv4d is not .* megengine\.module\.Conv\dd"),
        ("class Mine(M.Conv4d): pass\nMine()", "Conv4d is not supported"),
        ("megengine.graph.compile()", r"graph\.compile is not .*trace\(static=True\)"),
        ("from megengine.module.qat import Linear\nLinear(1, 1)", "use megengine.amp"),
        ("from megengine.core.ops.builtin import Elemwise as E\nE(E.Mode.ADD)", "private"),
        ("with megengine.config(): pass", r"megengine\.config is not supported"),
        ("if megengine.config.flag: pass", r"config\.flag is not supported"),
        ("M.qqq.qqq()", r"dir\(megengine\.module\) lists"),
        ("import mindspore.nn\nmindspore.nn.Dence(1, 1)", r"it has is mindspore\.nn\.Dense"),
    ],
)
def test_a_missing_name_imports_and_raises_when_used(code, message):
    import megengine
    import megengine.module as M

    assert not isinstance(M.ReLU(), M.Conv4d)
    with pytest.raises(NotImplementedError, match=message):
        exec(code, {"M": M, "megengine": megengine})


def test_install_checks_its_argument_and_refuses_to_hide_the_real_thing(monkeypatch):
    with pytest.raises(ValueError, match=r'"0\.x" or "1\.x", got 1'):
        tilegrad.compat.install(1)
    monkeypatch.setitem(sys.modules, "mindspore", types.ModuleType("mindspore"))
    with pytest.raises(RuntimeError, match="another mindspore is already imported"):
        tilegrad.compat.install()


def test_a_child_process_has_it_too():
    tilegrad.compat.install("0.x")
    import megengine.module as M

    code = (
        "import pickle, sys, mindspore.nn, megengine.module as M\n"
        "from tilegrad.compat.for_megengine import generation\n"
        "layer = pickle.load(sys.stdin.buffer)\n"
        "print(type(layer) is M.ReLU, mindspore.nn.Cell.training, generation())"
    )
    child = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(M.ReLU()), cwd=ROOT, capture_output=True
    )
    assert child.stdout.split() == [b"True", b"False", b"0.x"], child.stderr.decode()


def test_nothing_else_knows_of_it():
    layers = [ROOT / layer for layer in ("kernels", "engine", "nn", "optim")]
    sources = [path for layer in layers for path in layer.rglob("*.py")]
    assert sources and not [path for path in sources if ".compat" in path.read_text()]
