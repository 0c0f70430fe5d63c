"""MegEngine's modules: tilegrad's own, but for what the files here give in their place."""

from ... import Parameter, Tensor, amp, distributed, get_device_count, synchronize
from ... import functional as F
from ..mirror import Names, by_name
from . import graphs, tools
from .extra_layers import EXTRA_LAYERS
from .functions import FUNCTIONS, broadcast_to, cross_entropy_with_softmax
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


_PRIVATE = "it is private to MegEngine: use megengine.functional, Tensor and autodiff.Function"
_ADVICE = {
    **dict.fromkeys(("apply", "Elemwise", "TensorWrapper", "builtin", "_imperative_rt"), _PRIVATE),
    "compile": "use megengine.jit.trace(static=True)",
    "create_mm_server": "use megengine.distributed.Server",
    "DTR": "to save memory, use tilegrad.autodiff.checkpoint",
    **dict.fromkeys(("qat", "quantized", "quantization"), "for low precision, use megengine.amp"),
}
_FILES = by_name(tools.save, tools.load)
_TENSORS = {"Tensor": Tensor, "tensor": Tensor, "Parameter": Parameter, "Buffer": Tensor}
_AUTODIFF = Names("tilegrad.autodiff", by_name(GradManager, Grad))
_RANKS = {
    "AllreduceCallback": distributed.make_allreduce_cb,
    "Server": tools.Server,
    "get_device_count_by_fork": get_device_count,
    "launcher": distributed.launcher,  # which the module of that name must not hide
}
_IN_NN = {  # which MegEngine's `functional.nn` has by importing them
    name: getattr(F, name)
    for name in """exp expand_dims log log1p max maximum minimum ones repeat reshape squeeze sum
    topk_accuracy transpose zeros zeros_like""".split()  # noqa: SIM905
}
_GRAPH_TOOLS = Names(own=by_name(*graphs.TOOLS))
_TOP = {"__version__": "1.13.0", "_full_sync": synchronize} | by_name(*LOGGING[1:])
_DTR = {"eviction_threshold": 0, "evictee_minimum_size": 2**20, "enable_sqrt_sampling": False}

MODULES = {
    "megengine": Names("tilegrad", _TENSORS | _TOP | _FILES, advice=_ADVICE),
    "megengine.functional": Names("tilegrad.functional", FUNCTIONS, FUNCTIONS.get),
    "megengine.functional.nn": Names("tilegrad.functional.nn", FUNCTIONS | _IN_NN),
    "megengine.functional.loss": Names(
        "tilegrad.functional.loss", by_name(cross_entropy_with_softmax)
    ),
    "megengine.module": Names("tilegrad.nn", by_name(Module, *LAYERS, *EXTRA_LAYERS), layer),
    "megengine.optimizer": Names("tilegrad.optim", by_name(Optimizer), optimizer),
    "megengine.autodiff": _AUTODIFF,
    "megengine.data": Names("tilegrad.data", by_name(DataLoader, Infinite)),
    "megengine.data.dataset": Names("tilegrad.data.dataset"),
    "megengine.data.transform": Names("tilegrad.data.transform", TRANSFORMS, transform),
    "megengine.dtr": Names(own=_DTR | {"enable": tools.switch_dtr, "disable": tools.switch_dtr}),
    "megengine.jit": Names("tilegrad.jit", by_name(graphs.trace)),
    "megengine.amp": Names("tilegrad.amp", by_name(amp.autocast)),
    "megengine.random": Names("tilegrad.random"),
    "megengine.distributed": Names("tilegrad.distributed", _RANKS),
    "megengine.distributed.functional": Names("tilegrad.functional.distributed"),
    "megengine.device": Names("tilegrad"),
    "megengine.serialization": Names(own=_FILES),
    "megengine.tensor": Names(own=_TENSORS),
    "megengine.logger": Names(own=by_name(*LOGGING)),
    "megengine.hub": Names(own=by_name(tools.pretrained)),
    "megengine.test": Names(own=by_name(tools.assertTensorClose)),
    "megengine.utils": Names(),
    "megengine.utils.comp_graph_tools": _GRAPH_TOOLS,
    "megengine.cgtools": _GRAPH_TOOLS,
    "megengine.core": Names(own={"Tensor": Tensor, "Parameter": Parameter, "Buffer": Tensor}),
    "megengine.core.tensor": Names(own={"Tensor": Tensor, "__call__": Tensor}),
    "megengine.core.tensor.tensor": Names(own=_TENSORS),
    "megengine.core.tensor.function": _AUTODIFF,
    "megengine.core.tensor.utils": Names(own=by_name(tools.isscalar)),
    "megengine.core.tensor.megbrain_graph": Names(own={"load_graph": graphs.load_graph}),
    "megengine.core.autodiff": _AUTODIFF,
    "megengine.core._trace_option": Names(own=by_name(tools.set_symbolic_shape)),
    "megengine.core._imperative_rt.imperative": Names(own={"sync": synchronize}),
    "megengine.core._imperative_rt.core2": Names(own={"sync": synchronize}),
}

# MegEngine's programs also import a package's names from the files in which it defines them.
_PARTS = {
    "megengine.functional": "elemwise math tensor utils",
    "megengine.module": """activation adaptive_pooling batchnorm concat conv conv_bn
        conv_transpose_bn dropout elemwise embedding identity linear module multiheadattn
        normalization padding pixel_shuffle pooling quant_dequant rnn sequential sliding_window""",
    "megengine.optimizer": """adadelta adagrad adam adamw clip_grad lr_scheduler multi_step_lr
        optimizer sgd""",
    "megengine.autodiff": "grad_manager",
    "megengine.data": "collator dataloader sampler",
    "megengine.data.dataset": "meta_dataset vision vision.cifar vision.folder vision.mnist",
    "megengine.data.transform": "meta_transform vision vision.transform",
    "megengine.dtr": "dtr",
    "megengine.jit": "tracing",
    "megengine.amp": "autocast grad_scaler",
    "megengine.random": "rng",
    "megengine.distributed": "group helper launcher server util",
    "megengine.core.autodiff": "grad",
}
MODULES |= {f"{name}.{part}": MODULES[name] for name in _PARTS for part in _PARTS[name].split()}
