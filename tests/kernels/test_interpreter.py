"""Triton's interpreter gives a second opinion on the lowering to C."""

import numpy as np

from ..devices import default_device, run_python
from . import interpreted


def test_each_family_agrees_with_the_interpreter(tmp_path):
    # It cannot share a process with the compiler.
    done = run_python(interpreted.__file__, tmp_path / "results.npz", TRITON_INTERPRET=1)
    assert done.returncode == 0, done.stderr
    with np.load(tmp_path / "results.npz") as theirs, default_device("cpu"):
        for family in interpreted.FAMILIES:
            ours = interpreted.results(family)
            np.testing.assert_allclose(ours, theirs[family], 1e-5, 1e-5, err_msg=family)
