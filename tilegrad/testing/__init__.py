"""Tools for testing kernels and gradients, which tilegrad's own tests use too.

The strategies need Hypothesis, and import it when they are first used.
"""

from typing import TYPE_CHECKING, Any

from ..engine.device.base import KernelFault
from ..engine.device.cpu.checks import checked
from ..engine.device.cpu.watch import waived
from .dropin import triton_cpu
from .gradients import check_grads
from .sweeps import Sweep, sweep
from .timer import benchmark

if TYPE_CHECKING:
    from .properties import check_kernel
    from .strategies import LAYOUTS, arrays, shapes, sizes, torch_arrays

__all__ = [
    "LAYOUTS",
    "KernelFault",
    "Sweep",
    "arrays",
    "benchmark",
    "check_grads",
    "check_kernel",
    "checked",
    "shapes",
    "sizes",
    "sweep",
    "torch_arrays",
    "triton_cpu",
    "waived",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import strategies  # which says how to install Hypothesis

    if name == "check_kernel":
        from .properties import check_kernel

        return check_kernel
    return getattr(strategies, name)
