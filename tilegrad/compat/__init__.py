"""Runs programs written for MegEngine or MindSpore. Nothing outside this package knows of it."""

import os
import sys
from pathlib import Path

from . import for_megengine, for_mindspore
from .mirror import Finder

__all__ = ["install"]

_FINDER = Finder(for_megengine.MODULES | for_mindspore.MODULES)
_WORKERS = str(Path(__file__).parent / "workers")


def install(megengine: str = "1.x") -> None:
    """Makes `import megengine` and `import mindspore` give tilegrad, in child processes too.

    With `megengine="0.x"`, an optimizer always records its parameters, so `opt.backward(loss)`
    needs no scope.
    """
    if megengine not in ("0.x", "1.x"):
        raise ValueError(f'install: megengine must be "0.x" or "1.x", got {megengine!r}')
    for name in ("megengine", "mindspore"):
        if name in sys.modules and getattr(sys.modules[name], "__loader__", None) is not _FINDER:
            raise RuntimeError(f"install: another {name} is already imported: call install first")
    os.environ[for_megengine.GENERATION] = megengine
    for_mindspore.extend_tensors()
    for_megengine.extend_tensors()
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    # A new interpreter has no finder of ours, but it inherits one of these two paths.
    if _WORKERS not in sys.path:
        sys.path.insert(0, _WORKERS)
    inherited = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if _WORKERS not in inherited:
        os.environ["PYTHONPATH"] = os.pathsep.join([_WORKERS, *inherited])


def _resume(name: str) -> None:
    """Installs in a child process, while that imports one of the files in workers/."""
    del sys.modules[name]
    install(for_megengine.generation())
    sys.modules[name] = _FINDER.module(name)
