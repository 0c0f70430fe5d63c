"""How a function, with all that it refers to, crosses to a new process, and its result back."""

import importlib
import io
import linecache
import marshal
import os
import pkgutil
import sys
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import triton

from ..device import get_default_device
from ..device.base import Device
from ..jit.traced import Traced

_KERNEL_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def _code(marshalled: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = 0, None, lines, code.co_filename
    return code


def _reduced(x: Any) -> Any:
    """How to rebuild what cloudpickle would refuse or spoil, or None for anything else."""
    if isinstance(x, Device) and x is get_default_device():
        return get_default_device, ()
    if isinstance(x, ModuleType) and type(x) is not ModuleType:
        return importlib.import_module, (x.__name__,)
    if isinstance(x, CodeType):
        # Tracebacks and Triton need its source, which a notebook's cell has in no file.
        lines = [] if os.path.exists(x.co_filename) else linecache.getlines(x.co_filename)
        return _code, (marshal.dumps(x), lines)
    if not isinstance(x, Traced | triton.JITFunction):
        return None
    module, name = x.__module__, getattr(x, "__name__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is x:
        return pkgutil.resolve_name, (f"{module}:{name}",)
    # Each of these starts anew, without what it has compiled.
    if isinstance(x, Traced):
        return x.__reduce__()
    return partial(triton.jit, **{key: getattr(x, key) for key in _KERNEL_OPTIONS}), (x.fn,)


def pickled(value: Any) -> bytes:
    """Takes closures too. A tensor on the default device arrives on the reader's default one."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, x: Any) -> Any:
            return _reduced(x) or super().reducer_override(x)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()
