import re

import numpy as np
import pytest

from tests.devices import ROOT, default_device


@pytest.mark.full
def test_the_code_on_the_page_runs():
    page, scope = (ROOT / "docs" / "distributed.md").read_text(), {"__name__": "__main__"}
    data_parallel, pipeline = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    with default_device("cpu"):
        exec(data_parallel, scope)
        np.testing.assert_equal(scope["first"], scope["second"])
        exec(pipeline, scope)
    assert scope["first"].numpy().any()
