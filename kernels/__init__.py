"""Triton kernels, one family a file, each above its planner. Nothing here touches a device."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

# This package is `tilegrad.kernels`. With a checkout on the path it would also hide the unrelated
# `kernels` that transformers imports, so under that name it makes way.
if __name__ == "kernels":
    _checkout = Path(__file__).resolve().parent.parent
    _spec = PathFinder.find_spec(__name__, [x for x in sys.path if Path(x).resolve() != _checkout])
    if _spec and _spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules[__name__])
