"""The `>>>` examples in the source's docstrings run, and print what they show."""

import doctest
import importlib
import os
from pathlib import Path

import numpy as np
import pytest

import tilegrad
import tilegrad.functional as F

from .devices import ROOT

# All that an example may use without importing it. Its own module's names are not a user's.
NAMES = {"np": np, "tilegrad": tilegrad, "F": F} | {
    name: getattr(tilegrad, name) for name in ("Tensor", "Parameter", "nn", "optim")
}


def modules_with_examples():
    for folder, _, files in os.walk(ROOT / "tilegrad", followlinks=True):
        for path in (Path(folder, file) for file in files if file.endswith(".py")):
            if ">>> " in path.read_text():
                parts = path.relative_to(ROOT).with_suffix("").parts
                yield ".".join(parts).removesuffix(".__init__")


def failures(docstrings):
    runner = doctest.DocTestRunner(None, False, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    for docstring in docstrings:
        tilegrad.random.seed(0)
        runner.run(docstring, out=report.append)
    return "".join(report)


@pytest.mark.parametrize("name", sorted(modules_with_examples()))
def test_the_examples_in_a_module(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(name)
    docstrings = doctest.DocTestFinder().find(module, globs=NAMES)
    # doctest does not see a docstring that a decorator has dropped, or given to another module.
    written = sum(
        x.lstrip().startswith(">>> ") for x in Path(module.__file__).read_text().split("\n")
    )
    assert sum(len(x.examples) for x in docstrings) >= written
    if report := failures(docstrings):
        pytest.fail(report, pytrace=False)


def test_each_family_of_ops_has_an_example():
    functions = (x for name in F.__all__ if callable(x := getattr(F, name)))
    families = {x.__module__ for x in functions if ".ops." in x.__module__}
    assert families - set(modules_with_examples()) == set()


def test_an_example_that_shows_a_wrong_result_fails():
    def example(shown):
        text = f">>> F.relu(Tensor([-1.0, 2.0])).tolist()\n{shown}"
        return [doctest.DocTestParser().get_doctest(text, NAMES, "relu", None, None)]

    assert not failures(example([0.0, 2.0]))
    assert "Expected" in failures(example([1.0, 2.0]))
