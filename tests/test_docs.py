"""The code in the manual runs, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import tilegrad

from .devices import ROOT, run_python
from .tilegrad.commands import command  # noqa: F401

PAGES = {x.name: x for x in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))}

# These have their tests in test_conversion.py, test_contributing.py and engine/distributed.
APART = ("pytorch.md", "CONTRIBUTING.md", "distributed.md")


def code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def run(page, **given):
    Path("page.py").write_text(code(PAGES[page]))  # Triton reads a kernel from its file
    return runpy.run_path(str(Path("page.py").resolve()), given)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readme_converts_a_model_and_trains_another():
    model, x = torch.nn.Linear(2, 14), torch.ones(64, 2)
    assert run("README.md", tilegrad=tilegrad, torch_model=model, x=x)["loss"].item() < 0.2


def test_the_model_of_one_page_is_trained_and_exported_for_another(command):  # noqa: F811
    x = np.random.default_rng(0).normal(size=(64, 2)).astype("float32")
    y = (x[:, 0] > 0).astype(int)
    np.savez("points.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    Path("net.py").write_text(code(PAGES["training.md"]))
    command("train", "--data", "points.npz", "--model", "net.py:build", "--out", "run")
    command("export", "run", "model.onnx")
    found = run("export.md")
    assert found["probabilities"].shape == (5, len(found["classes"])) == (5, 2)


def test_the_page_that_installs_other_names_runs_in_a_process_of_its_own():
    done = run_python("-c", code(PAGES["compatibility.md"]))
    assert done.returncode == 0, done.stderr


ABOVE = ("README.md", "training.md", "export.md", "compatibility.md")
MARKS = {"kernels.md": pytest.mark.full}  # it times a sweep, and draws examples
OTHERS = [name for name, page in PAGES.items() if code(page) and name not in APART + ABOVE]


@pytest.mark.parametrize("page", [pytest.param(x, marks=MARKS.get(x, ())) for x in OTHERS])
def test_the_code_on_the_page_runs(page):
    run(page)


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES.values():
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            heads = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in heads], (
                page
            )
    readme = PAGES["README.md"].read_text()
    assert all(f"({x.relative_to(ROOT)}" in readme for x in PAGES.values() if x.stem != "README")
