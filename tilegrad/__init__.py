"""tilegrad trains small networks on NVIDIA GPUs, with every op a handwritten Triton kernel."""

from importlib.util import find_spec as _find_spec

from . import amp, autodiff, data, distributed, functional, jit, models, nn, optim, random, testing
from .checkpoint import load as load
from .checkpoint import save as save
from .debug.anomaly import detect_anomaly as detect_anomaly
from .debug.summary import summary as summary
from .engine.device import get_allocated_memory as get_allocated_memory
from .engine.device import get_default_device as get_default_device
from .engine.device import get_device_count as get_device_count
from .engine.device import get_max_allocated_memory as get_max_allocated_memory
from .engine.device import is_cuda_available as is_cuda_available
from .engine.device import reset_max_memory_stats as reset_max_memory_stats
from .engine.device import set_default_device as set_default_device
from .engine.device import synchronize as synchronize
from .engine.exports import publish as _publish
from .engine.ops.exchange import from_dlpack as from_dlpack
from .engine.ops.launch import Out as Out
from .engine.ops.launch import Strided as Strided
from .engine.ops.launch import launch as launch
from .engine.ops.matmul import set_matmul_precision as set_matmul_precision
from .engine.profiler import profile as profile
from .engine.tensor import Parameter as Parameter
from .engine.tensor import Tensor as Tensor
from .interop.pytorch import from_torch as from_torch
from .interop.pytorch import register_torch_op as register_torch_op

__version__ = "0.1.0"

tensor = Tensor

_publish(
    globals(), amp, autodiff, data, distributed, functional, jit, models, nn, optim, random, testing
)

# PyTorch's spellings come afterwards, and so stay out of `__all__`.
from . import spellings as _spellings  # noqa: E402, F401

if _find_spec("einops"):  # it has no way to ask for a backend that it has not already seen
    from .interop import for_einops as _for_einops  # noqa: F401
