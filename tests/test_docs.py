"""The code in the manual runs, and its links lead somewhere."""

import re
import runpy

import pytest

from .devices import ROOT

PAGES = ["README.md", "docs/tutorial.md"]
SLOWER = ["autodiff", "devices", "kernels", "modules", "tracing"]


@pytest.mark.parametrize(
    "page", [*PAGES, *(pytest.param(f"docs/{x}.md", marks=pytest.mark.full) for x in SLOWER)]
)
def test_the_code_on_the_page_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text("\n".join(blocks))  # Triton reads a kernel from its file
    names = runpy.run_path(str(tmp_path / "page.py"))
    assert blocks
    assert page != "README.md" or names["loss"].item() < 0.2


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    for page in [ROOT / "README.md", *pages]:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            heads = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in heads], (
                page
            )
    assert all(f"docs/{page.name}" in (ROOT / "README.md").read_text() for page in pages)
