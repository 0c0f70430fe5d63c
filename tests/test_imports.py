"""The layers import one way, and torch stays where it belongs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from tilegrad import Tensor

ROOT = Path(__file__).parent.parent
RANKS = {"kernels": 0, "engine": 1, "nn": 2, "optim": 2, "tilegrad": 3}
SOURCES = sorted(
    path.relative_to(ROOT)
    for layer in RANKS
    for path in (ROOT / layer).rglob("*.py")
    if path.resolve().is_relative_to((ROOT / layer).resolve())
)


def imports(source, *, for_types=True):
    """The absolute name of all that a file imports."""
    package = ["tilegrad", *source.parts[source.parts[0] == "tilegrad" : -1]]
    tree = ast.parse((ROOT / source).read_text())
    if not for_types:
        tree.body = [x for x in tree.body if not ast.unparse(x).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            for alias in node.names:
                yield ".".join([*base, *filter(None, [node.module]), alias.name])


def test_a_layer_imports_only_lower_ones():
    assert len(SOURCES) > 50
    for source in SOURCES:
        layer = source.parts[0]
        for name in imports(source):
            if name.startswith("tilegrad."):
                other = name.split(".")[1] if name.split(".")[1] in RANKS else "tilegrad"
                assert other == layer or RANKS[other] < RANKS[layer], f"{source} imports {name}"


@pytest.mark.parametrize("file", ["tensor.py", "mutation.py", "dispatch.py"])
def test_the_core_knows_no_op_tape_or_tracer(file):
    later = tuple(f"tilegrad.engine.{name}" for name in ("ops", "autodiff", "jit"))
    assert not [x for x in imports(Path("engine", file), for_types=False) if x.startswith(later)]


# The private names of a Tensor that each part of the engine may read. The core may write them too.
CORE = {Path("engine/tensor.py"), Path("engine/mutation.py")}
MAY_READ = {
    "engine/dispatch.py": {"_storage", "_offset", "_layout"},
    "engine/autodiff/": {"_key", "_layout", "_snapshot", "_hooks"},
    "engine/jit/": {"_storage", "_offset", "_layout", "_born", "_pinned"},
}


def test_only_the_core_touches_a_tensors_private_fields():
    private = {x for x in vars(Tensor) if x[0] == "_" and x[1] != "_"} - {"_attributes"} | {"_grad"}
    assert {"_storage", "_pinned", "_key"} <= private
    for source in set(SOURCES) - CORE:
        allowed = next((x for part, x in MAY_READ.items() if str(source).startswith(part)), ())
        for node in ast.walk(ast.parse((ROOT / source).read_text())):
            is_private = isinstance(node, ast.Attribute) and node.attr in private
            # Modules and the simulated tensors have fields of some of these names too.
            if is_private and ast.unparse(node.value) not in ("self", "other", "part"):
                is_read = isinstance(node.ctx, ast.Load)
                assert is_read and node.attr in allowed, f"{source}:{node.lineno}"


def test_one_module_counts_references():
    counting = {x for x in SOURCES if "getrefcount" in (ROOT / x).read_text()}
    assert counting == {Path("engine/mutation.py")}


def test_only_devices_transport_and_interop_import_torch():
    users = {s.parts[:2] for s in SOURCES if any(x.split(".")[0] == "torch" for x in imports(s))}
    assert users <= {("engine", "device"), ("engine", "distributed"), ("tilegrad", "interop")}


def test_importing_starts_no_device():
    code = "import sys, tilegrad; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
