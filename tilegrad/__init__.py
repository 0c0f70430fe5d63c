"""tilegrad trains small networks on NVIDIA GPUs, with every op a handwritten Triton kernel."""

from importlib.util import find_spec as _find_spec

from . import amp, autodiff, data, distributed, functional, jit, models, nn, optim, random, testing
from . import spellings as _spellings  # noqa: F401
from .checkpoint import load, save
from .debug.anomaly import detect_anomaly
from .debug.summary import summary
from .engine.device import (
    get_allocated_memory,
    get_default_device,
    get_device_count,
    get_max_allocated_memory,
    is_cuda_available,
    reset_max_memory_stats,
    set_default_device,
    synchronize,
)
from .engine.ops.exchange import from_dlpack
from .engine.ops.launch import Out, Strided, launch
from .engine.ops.matmul import set_matmul_precision
from .engine.profiler import profile
from .engine.tensor import Parameter, Tensor
from .interop.pytorch import from_torch, register_torch_op

if _find_spec("einops"):  # it has no way to ask for a backend that it has not already seen
    from .interop import for_einops as _for_einops  # noqa: F401

__version__ = "0.1.0"

tensor = Tensor

__all__ = [
    "Out",
    "Parameter",
    "Strided",
    "Tensor",
    "amp",
    "autodiff",
    "data",
    "detect_anomaly",
    "distributed",
    "from_dlpack",
    "from_torch",
    "functional",
    "get_allocated_memory",
    "get_default_device",
    "get_device_count",
    "get_max_allocated_memory",
    "is_cuda_available",
    "jit",
    "launch",
    "load",
    "models",
    "nn",
    "optim",
    "profile",
    "random",
    "register_torch_op",
    "reset_max_memory_stats",
    "save",
    "set_default_device",
    "set_matmul_precision",
    "summary",
    "synchronize",
    "tensor",
    "testing",
]
