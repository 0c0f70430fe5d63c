"""PyTorch's spellings for modules, optimizers, data, and the top of the package."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from .. import autodiff, data, nn, optim, random
from .. import functional as F
from ..engine.conversion import as_dtype
from ..engine.tensor import Parameter, Tensor
from ..optim.optimizer import set_found_inf
from .functions import activation
from .methods import cuda, with_dtypes
from .tools import Function, add_methods, add_names, with_keywords

_CONVERT = "build the model in PyTorch, and write tilegrad.from_torch(model, (x,))"
_TRANSFORMER_PARTS = "", "Decoder", "DecoderLayer", "Encoder", "EncoderLayer"
_LAYER_ADVICE = {
    "MultiheadAttention": "write nn.MultiHeadAttention, which has the batch first",
    "InstanceNorm2d": "write nn.InstanceNorm(channels, affine=False)",
    "ParameterDict": "write a plain dict, whose parameters a module finds",
    "ParameterList": "write a plain list, whose parameters a module finds",
    **dict.fromkeys(("ConvTranspose1d", "Dropout2d", "MaxPool1d", "AvgPool1d"), _CONVERT),
    **{f"Transformer{part}": _CONVERT for part in _TRANSFORMER_PARTS},
}
_ACTIVATIONS = {
    "ELU": "elu",
    "Hardsigmoid": "hardsigmoid",
    "Hardswish": "hardswish",
    "LogSoftmax": "log_softmax",
    "Mish": "mish",
    "ReLU6": "relu6",
    "Softplus": "softplus",
}


def _wrap_init(kind: Any, wrap: Callable[[Function], Function]) -> None:
    """An inherited one is looked up at each call, since a subclass may have other bases between."""

    @functools.wraps(kind.__init__)
    def inherited(self: Any, *args: Any, **kwargs: Any) -> None:
        super(kind, self).__init__(*args, **kwargs)

    kind.__init__ = wrap(vars(kind).get("__init__", inherited))


def _never_in_place(init: Function) -> Function:
    """`inplace` changes no result."""

    @functools.wraps(init)
    def spelled(*args: Any, inplace: bool = False, **kwargs: Any) -> None:
        init(*args, **kwargs)

    return spelled


class _Activation(nn.Module):
    """Passes its arguments on to the entry of the ATen table that a subclass names."""

    _entry: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self._args, self._kwargs = args, kwargs

    def forward(self, x: Tensor) -> Tensor:
        return activation(self._entry)(x, *self._args, **self._kwargs)


def _with_default_rate(init: Function) -> Function:
    @functools.wraps(init)
    def spelled(self: Any, params: Any, lr: float = 1e-3, *args: Any, **kwargs: Any) -> None:
        init(self, params, lr, *args, **kwargs)

    return spelled


def _with_collate_fn(init: Function) -> Function:
    """`pin_memory` changes no result."""

    @functools.wraps(init)
    def spelled(
        *args: Any, collate_fn: Any = None, pin_memory: bool = False, **kwargs: Any
    ) -> None:
        collator = {"collator": SimpleNamespace(apply=collate_fn)} if collate_fn else {}
        init(*args, **kwargs, **collator)

    return spelled


def _clear_grads(parameters: list[Parameter], set_to_none: bool) -> None:
    for p in parameters:
        p.grad = None if set_to_none or p.grad is None else F.zeros_like(p.grad)


def _zero_grad(optimizer: optim.Optimizer, set_to_none: bool = True) -> None:
    parameters = optimizer._parameters()
    _clear_grads(parameters, set_to_none)
    set_found_inf(parameters, None)


def _set_requires_grad(module: nn.Module, requires_grad: bool = True) -> nn.Module:
    for p in module.parameters():
        p.requires_grad = requires_grad
    return module


def _top_advice(name: str) -> str | None:
    if name in vars(F):
        return f"write F.{name}, after import tilegrad.functional as F"
    return f"write tilegrad.random.{name}" if name in random.__all__ else None


def _install_modules() -> None:
    renamed = (nn.Dropout, nn.Flatten, nn.LayerNorm, nn.Softmax)
    for layer in (*renamed, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d):
        _wrap_init(layer, with_keywords)
    for kind in (nn.Dropout, nn.LeakyReLU, nn.ReLU, nn.SiLU):
        _wrap_init(kind, _never_in_place)
    nn.Module.to = with_dtypes(nn.Module.to)  # type: ignore[method-assign]
    methods: dict[str, Function] = {
        "add_module": setattr,
        "bfloat16": lambda module: module.astype("bfloat16"),
        "cpu": lambda module: module.to("cpu"),
        "cuda": cuda,
        "float": lambda module: module.astype("float32"),
        "half": lambda module: module.astype("float16"),
        "register_parameter": setattr,
        "requires_grad_": _set_requires_grad,
        "zero_grad": lambda self, set_to_none=True: _clear_grads(self.parameters(), set_to_none),
    }
    add_methods(nn.Module, **methods)
    add_methods(nn.Sequential, append=nn.Sequential._append)
    add_methods(nn.Sequential, add_module=lambda layers, name, layer: layers._append(layer, name))
    utils = SimpleNamespace(
        clip_grad_norm_=lambda ps, max_norm, norm_type=2.0: optim.clip_grad_norm(
            ps, max_norm, norm_type
        ),
        clip_grad_value_=lambda ps, clip_value: optim.clip_grad_value(ps, -clip_value, clip_value),
    )
    layers = {
        name: type(name, (_Activation,), {"_entry": entry, "__module__": nn.__name__})
        for name, entry in _ACTIVATIONS.items()
    }
    others = {"Parameter": Parameter, "functional": F, "utils": utils}
    add_names(nn, layers | others, _LAYER_ADVICE.get)
    vars(nn.init).update(
        constant_=nn.init.fill_,
        kaiming_normal_=nn.init.msra_normal_,
        kaiming_uniform_=nn.init.msra_uniform_,
    )


def install() -> None:
    _install_modules()
    for kind in (optim.Adam, optim.AdamW, optim.SGD):
        _wrap_init(kind, _with_default_rate)
    _wrap_init(optim.MultiStepLR, with_keywords)
    add_methods(optim.Optimizer, zero_grad=_zero_grad)
    add_methods(optim.LRScheduler, get_last_lr=lambda schedule: schedule.get_lr())
    vars(optim)["lr_scheduler"] = sys.modules[f"{optim.__name__}.lr_scheduler"] = optim.schedules
    _wrap_init(data.DataLoader, _with_collate_fn)
    vars(data).update(Dataset=data.dataset.Dataset, TensorDataset=data.dataset.ArrayDataset)
    dtypes = ("bfloat16", "float16", "float32", "int32", "int64", "uint8")
    names = {
        **{name: as_dtype(name) for name in dtypes},
        "as_tensor": Tensor,
        "from_numpy": Tensor,
        "long": as_dtype("int64"),
        "manual_seed": random.seed,
        "no_grad": autodiff.no_grad,
    }
    add_names(sys.modules[__name__.partition(".")[0]], names, _top_advice)
