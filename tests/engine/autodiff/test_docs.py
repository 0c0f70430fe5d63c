import re

import pytest

from tests.devices import ROOT


@pytest.mark.full
@pytest.mark.parametrize("page", ["autodiff.md", "modules.md"])
def test_the_code_on_the_page_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
