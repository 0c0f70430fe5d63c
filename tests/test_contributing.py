"""The steps by which CONTRIBUTING.md adds an op work, in a copy of the checkout."""

import re
import shutil
import subprocess
import sys

import pytest

from .devices import ROOT


@pytest.mark.full
def test_the_new_op_passes_its_row_and_its_example(tmp_path, monkeypatch):
    caches = shutil.ignore_patterns("__pycache__")
    for folder in ("kernels", "engine", "nn", "optim", "tilegrad", "bench", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=caches)
    page = (ROOT / "CONTRIBUTING.md").read_text()
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        with (tmp_path / name).open("a") as file:
            file.write(code)
    monkeypatch.chdir(tmp_path)
    tests = "tests/kernels/test_table.py", "tests/test_docstrings.py"
    command = sys.executable, "-m", "pytest", *tests, "-v", "-k", "diff"
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_row[diff-" in done.stdout and "ops.diff] PASSED" in done.stdout
