import os
import sys
from unittest import mock

import pytest

import tilegrad.compat
from tilegrad import Tensor


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    """Installs for one test, and leaves no trace for those of other folders."""
    methods = set(vars(Tensor))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    with mock.patch.dict(os.environ):
        tilegrad.compat.install()
        yield
    for name in [x for x in sys.modules if x.partition(".")[0] in ("megengine", "mindspore")]:
        del sys.modules[name]
    for name in set(vars(Tensor)) - methods:
        delattr(Tensor, name)
