"""MegEngine's modules: tilegrad's own, but for what the files here give in their place."""

from typing import Any

from ... import Parameter, Tensor, amp, synchronize
from ... import functional as F
from ..mirror import Names
from . import graphs, ranks, tools
from .extra_layers import EXTRA_LAYERS
from .functions import FUNCTIONS, broadcast_to, cross_entropy_with_softmax, function
from .layers import LAYERS, layer
from .loading import TRANSFORMS, DataLoader, Infinite, transform
from .logger import LOGGING
from .module import Module
from .training import GENERATION, Grad, GradManager, Optimizer, generation, optimizer

__all__ = ["GENERATION", "MODULES", "extend_tensors", "generation"]


def extend_tensors() -> None:
    """Ops return plain tensors, so further methods have to go on the class itself."""
    for name, method in {"_broadcast": broadcast_to, "_reset": Tensor.set_value}.items():
        setattr(Tensor, name, method)


def _by_name(*things: Any) -> dict[str, Any]:
    return {x.__name__: x for x in things}


def _each(module: str, parts: str, names: Names) -> dict[str, Names]:
    """MegEngine's programs also import names from the files in which it defines them."""
    return {module: names} | {f"{module}.{part}": names for part in parts.split()}


_PRIVATE = "it is private to MegEngine: use megengine.functional, Tensor and autodiff.Function"
_ADVICE = {
    **dict.fromkeys(("apply", "Elemwise", "TensorWrapper", "builtin", "_imperative_rt"), _PRIVATE),
    "compile": "use megengine.jit.trace(static=True)",
    "create_mm_server": "use megengine.distributed.Server",
    "DTR": "to save memory, use tilegrad.autodiff.checkpoint",
    **dict.fromkeys(("qat", "quantized", "quantization"), "for low precision, use megengine.amp"),
}
_FILES = _by_name(tools.save, tools.load)
_TENSORS = {"Tensor": Tensor, "tensor": Tensor, "Parameter": Parameter, "Buffer": Tensor}
_AUTODIFF = Names("tilegrad.autodiff", {"GradManager": GradManager, "Grad": Grad})
_FUNCTIONAL = Names("tilegrad.functional", FUNCTIONS, function)
_IN_NN = {  # which MegEngine's `functional.nn` has by importing them
    name: getattr(F, name)
    for name in """exp expand_dims log log1p max maximum minimum ones repeat reshape squeeze sum
    topk_accuracy transpose zeros zeros_like""".split()  # noqa: SIM905
}
_GRAPH_TOOLS = Names(own=_by_name(*graphs.TOOLS))
_TOP = {"__version__": "1.13.0", "_full_sync": synchronize} | _by_name(*LOGGING[1:])
_DTR = {"eviction_threshold": 0, "evictee_minimum_size": 2**20, "enable_sqrt_sampling": False}

MODULES = {
    "megengine": Names("tilegrad", _TENSORS | _TOP | _FILES, advice=_ADVICE),
    **_each("megengine.functional", "elemwise math tensor utils", _FUNCTIONAL),
    "megengine.functional.nn": Names("tilegrad.functional.nn", FUNCTIONS | _IN_NN, function),
    "megengine.functional.loss": Names(
        "tilegrad.functional.loss", {"cross_entropy_with_softmax": cross_entropy_with_softmax}
    ),
    **_each(
        "megengine.module",
        "activation adaptive_pooling batchnorm concat conv conv_bn conv_transpose_bn dropout "
        "elemwise embedding identity linear module multiheadattn normalization padding "
        "pixel_shuffle pooling quant_dequant rnn sequential sliding_window",
        Names("tilegrad.nn", _by_name(Module, *LAYERS, *EXTRA_LAYERS), layer),
    ),
    **_each(
        "megengine.optimizer",
        "adadelta adagrad adam adamw clip_grad lr_scheduler multi_step_lr optimizer sgd",
        Names("tilegrad.optim", {"Optimizer": Optimizer}, optimizer),
    ),
    **_each("megengine.autodiff", "grad_manager", _AUTODIFF),
    **_each(
        "megengine.data",
        "collator dataloader sampler",
        Names("tilegrad.data", _by_name(DataLoader, Infinite)),
    ),
    **_each(
        "megengine.data.dataset",
        "meta_dataset vision vision.cifar vision.folder vision.mnist",
        Names("tilegrad.data.dataset"),
    ),
    **_each(
        "megengine.data.transform",
        "meta_transform vision vision.transform",
        Names("tilegrad.data.transform", _by_name(*TRANSFORMS), transform),
    ),
    **_each(
        "megengine.dtr",
        "dtr",
        Names(own=_DTR | {"enable": tools.switch_dtr, "disable": tools.switch_dtr}),
    ),
    **_each("megengine.jit", "tracing", Names("tilegrad.jit", _by_name(graphs.trace))),
    **_each("megengine.amp", "autocast grad_scaler", Names("tilegrad.amp", _by_name(amp.autocast))),
    **_each("megengine.random", "rng", Names("tilegrad.random")),
    **ranks.MODULES,
    "megengine.device": Names("tilegrad"),
    "megengine.serialization": Names(own=_FILES),
    "megengine.tensor": Names(own=_TENSORS),
    "megengine.logger": Names(own=_by_name(*LOGGING)),
    "megengine.hub": Names(own=_by_name(tools.pretrained)),
    "megengine.test": Names(own=_by_name(tools.assertTensorClose)),
    "megengine.utils": Names(),
    "megengine.utils.comp_graph_tools": _GRAPH_TOOLS,
    "megengine.cgtools": _GRAPH_TOOLS,
    "megengine.core": Names(own={"Tensor": Tensor, "Parameter": Parameter, "Buffer": Tensor}),
    "megengine.core.tensor": Names(own={"Tensor": Tensor, "__call__": Tensor}),
    "megengine.core.tensor.tensor": Names(own=_TENSORS),
    "megengine.core.tensor.function": _AUTODIFF,
    "megengine.core.tensor.utils": Names(own=_by_name(tools.isscalar)),
    "megengine.core.tensor.megbrain_graph": Names(own={"load_graph": graphs.load_graph}),
    **_each("megengine.core.autodiff", "grad", _AUTODIFF),
    "megengine.core._trace_option": Names(own=_by_name(tools.set_symbolic_shape)),
    "megengine.core._imperative_rt.imperative": Names(own={"sync": synchronize}),
    "megengine.core._imperative_rt.core2": Names(own={"sync": synchronize}),
}
