"""MegEngine's modules: tilegrad's own, but for what is here."""

import functools
import importlib
import inspect
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import numpy as np

from .. import Parameter, Tensor, autodiff, data, nn, optim, synchronize
from .. import functional as F
from ..engine.nested import map_leaves
from ..engine.ops.arguments import as_choice, as_ints, check_images, tensor_argument
from . import graphs, ranks
from .mirror import Names

GENERATION = "TILEGRAD_MEGENGINE"  # kept in the environment, where child processes find it


def generation() -> str:
    return os.environ.get(GENERATION, "1.x")


def extend_tensors() -> None:
    """Ops return plain tensors, so further methods have to go on the class itself."""
    for name, method in {"_broadcast": F.broadcast_to, "_reset": Tensor.set_value}.items():
        setattr(Tensor, name, method)


# Functions


def arange(
    start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None, device: Any = None
) -> Tensor:
    """As tilegrad's, but float32 by default."""
    return F.arange(start, stop, step, "float32" if dtype is None else dtype, device)


def softmax(inp: Tensor, axis: int | None = None) -> Tensor:
    """As tilegrad's, but the axis defaults to 0 for one or three dimensions, and otherwise to 1."""
    inp = tensor_argument(inp)
    return F.softmax(inp, int(inp.ndim not in (1, 3)) if axis is None else axis)


def _adaptive(op: str, pool: Callable[..., Tensor], inp: Tensor, oshp: Any) -> Tensor:
    inp = tensor_argument(inp)
    check_images(op, inp)
    asked = list(oshp) if isinstance(oshp, tuple | list) else as_ints(op, "oshp", oshp)
    pairs = [
        (n, n if m is None else int(m)) for n, m in zip(inp.shape[2:], asked * 2, strict=False)
    ]
    if len(asked) not in (1, 2) or not all(0 < m <= n for n, m in pairs):
        raise ValueError(f"{op}: cannot pool the shape {inp.shape} to {oshp}")
    return pool(inp, [n - (m - 1) * (n // m) for n, m in pairs], [n // m for n, m in pairs])


def adaptive_avg_pool2d(inp: Tensor, oshp: Any) -> Tensor:
    """Average pooling with the stride `in // out` and the window `in - (out - 1) * stride`."""
    return _adaptive("adaptive_avg_pool2d", F.avg_pool2d, inp, oshp)


def adaptive_max_pool2d(inp: Tensor, oshp: Any) -> Tensor:
    """Max pooling with the stride `in // out` and the window `in - (out - 1) * stride`."""
    return _adaptive("adaptive_max_pool2d", F.max_pool2d, inp, oshp)


def _padding_leading_axes(pad: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(pad)
    def padded(src: Tensor, pad_width: Any, *args: Any, **kwargs: Any) -> Tensor:
        rest = [(0, 0)] * (tensor_argument(src).ndim - len(pad_width))
        return pad(src, (*pad_width, *rest), *args, **kwargs)

    return padded


def _warp(warp: Callable[..., Tensor], format: str, inp: Tensor, *settings: Any) -> Tensor:
    if as_choice(warp.__name__, "the format", format, ("nhwc", "nchw")) == "nchw":
        return warp(inp, *settings)
    return warp(F.transpose(inp, (0, 3, 1, 2)), *settings).transpose(0, 2, 3, 1)


def warp_affine(
    inp: Tensor,
    mat: Tensor,
    out_shape: Any,
    border_mode: str = "replicate",
    border_val: float = 0.0,
    format: str = "NHWC",
    interp_mode: str = "linear",
) -> Tensor:
    """As tilegrad's, but the channels come last unless `format` is "NCHW"."""
    return _warp(F.warp_affine, format, inp, mat, out_shape, border_mode, border_val, interp_mode)


def warp_perspective(
    inp: Tensor,
    mat: Tensor,
    out_shape: Any,
    mat_idx: Tensor | None = None,
    border_mode: str = "replicate",
    border_val: float = 0.0,
    format: str = "NCHW",
    interp_mode: str = "linear",
) -> Tensor:
    """As tilegrad's, but the channels come last if `format` is "NHWC"."""
    settings = mat, out_shape, mat_idx, border_mode, border_val, interp_mode
    return _warp(F.warp_perspective, format, inp, *settings)


def cross_entropy_with_softmax(
    pred: Tensor, label: Tensor, axis: int = 1, label_smooth: float = 0
) -> Tensor:
    """The older name of `cross_entropy`."""
    return F.cross_entropy(pred, label, axis, label_smooth=label_smooth)


_FUNCTIONS = {
    f.__name__: f
    for f in (
        arange,
        softmax,
        adaptive_avg_pool2d,
        adaptive_max_pool2d,
        warp_affine,
        warp_perspective,
        cross_entropy_with_softmax,
    )
}


def _without_modes(op: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Drops the modes that ask for what tilegrad always does: to correlate, and sum in float32."""
    modes = {"conv_mode": ("cross_correlation",), "compute_mode": ("default", "float32")}
    for name in modes.keys() & kwargs.keys():
        as_choice(op, name, kwargs[name], modes[name])
    return {name: value for name, value in kwargs.items() if name not in modes}


def _taking_modes(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(f)
    def with_modes(*args: Any, **kwargs: Any) -> Tensor:
        return f(*args, **_without_modes(f.__name__, kwargs))

    return with_modes


_FUNCTIONS |= {
    f.__name__: _taking_modes(f)
    for f in (F.conv1d, F.conv2d, F.conv_transpose2d, F.linear, F.matmul)
}


def _function(name: str, value: Any) -> Any:
    return _padding_leading_axes(value) if name == "pad" else _FUNCTIONS.get(name, value)


# Modules


class _Members(list[Any]):
    """A list that also takes `next`, as MegEngine's generators do."""

    @functools.cached_property
    def _remaining(self) -> Iterator[Any]:
        return iter(self.copy())

    def __next__(self) -> Any:
        return next(self._remaining)


class Module(nn.Module):
    """tilegrad's, but a plain tensor may take a parameter's place, as meta-learning needs."""

    _saves_flat = False  # a norm's tensors have one axis in the state, whatever their shape

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def parameters(self, recursive: bool = True, requires_grad: bool | None = None) -> list[Any]:
        found = super().parameters(recursive)
        return _Members(p for p in found if requires_grad in (None, p.requires_grad))

    def named_parameters(self, prefix: str | None = None, recursive: bool = True) -> list[Any]:
        return _Members(super().named_parameters(prefix, recursive))

    def train(self, mode: bool = True, recursive: bool = True) -> Self:
        self.training = mode
        return super().train(mode) if recursive else self

    def load_state_dict(self, state_dict: Any, strict: bool = True) -> Any:
        """Also takes a function of a key and its tensor, which gives the value or None."""
        if callable(state_dict) and not isinstance(state_dict, nn.Module):
            state_dict = {key: state_dict(key, x) for key, x in self._state().items()}
        return super().load_state_dict(state_dict, strict)

    def state_dict(self, keep_var: bool = False) -> dict[str, Any]:
        state = super().state_dict(keep_var)
        for key, _, owner in () if keep_var else self._walk():
            if key in state and getattr(owner, "_saves_flat", False):
                state[key] = state[key].reshape(-1)
        return state


def _shape_in_megengine(kind: str, layer: Any, name: str, shape: tuple[int, ...]) -> Any:
    if kind.startswith("Conv") and name == "bias":
        return (1, -1, 1) if kind == "Conv1d" else (1, -1, 1, 1)
    if kind.startswith("Conv") and layer.groups > 1:
        return layer.groups, -1, *shape[1:]
    if "BatchNorm" in kind or (kind == "PReLU" and shape != (1,)):
        return 1, -1, 1, 1
    return None


def _subclass(base: type, mixin: type, module: str, **members: Any) -> type:
    """`base` under MegEngine's name for it, by which pickle finds it again."""
    members |= {"__module__": module, "__doc__": base.__doc__}
    return type(base.__name__, (base, mixin), members)


@functools.cache
def _layer(name: str, base: Any) -> Any:
    if not (isinstance(base, type) and issubclass(base, nn.Module)):
        return base

    @functools.wraps(base.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **_without_modes(name, kwargs))
        for key, x in self.named_parameters(recursive=False) + self.named_buffers(recursive=False):
            if shape := _shape_in_megengine(name, self, key, x.shape):
                setattr(self, key, type(x)(x.reshape(shape)))

    return _subclass(
        base, Module, "megengine.module", __init__=__init__, _saves_flat="Norm" in name
    )


class Softmax(nn.Softmax, Module):
    """`softmax` as a layer."""

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x, self.axis)


class Pad(Module):
    """`pad` as a layer."""

    def __init__(self, pad_width: Any, mode: str = "constant", constant_val: float = 0.0) -> None:
        self.pad_width, self.mode, self.constant_val = pad_width, mode, constant_val

    def forward(self, x: Tensor) -> Tensor:
        pad = importlib.import_module("megengine.functional").pad
        return pad(x, self.pad_width, self.mode, self.constant_val)


class _AdaptivePool(Module):
    def __init__(self, oshp: Any, name: str | None = None) -> None:
        super().__init__(name)
        self.oshp = oshp


class AdaptiveAvgPool2d(_AdaptivePool):
    """`adaptive_avg_pool2d` as a layer."""

    def forward(self, x: Tensor) -> Tensor:
        return adaptive_avg_pool2d(x, self.oshp)


class AdaptiveMaxPool2d(_AdaptivePool):
    """`adaptive_max_pool2d` as a layer."""

    def forward(self, x: Tensor) -> Tensor:
        return adaptive_max_pool2d(x, self.oshp)


# Gradients and optimizers


class GradManager(autodiff.GradManager):
    """tilegrad's, with `register` as the older name of `attach`."""

    register = autodiff.GradManager.attach


class Grad(autodiff.Grad):
    """tilegrad's, but a callback may also take the gradient alone."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()

    def wrt(self, *xs: Tensor, callback: Any = None) -> Self:
        if callback is not None and len(inspect.signature(callback).parameters) == 1:
            return super().wrt(*xs, callback=lambda _, grad: callback(grad))
        return super().wrt(*xs, callback=callback)


class Optimizer(optim.Optimizer):
    """tilegrad's, which also records and differentiates, as it did before there were managers."""

    _always_records = False

    @functools.cached_property
    def _manager(self) -> GradManager:
        return GradManager()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if generation() == "0.x" and not self._always_records:
            self._always_records = True
            self._keep_recording()
        if self._always_records:
            self._manager.attach(self._parameters())

    def _keep_recording(self) -> None:
        self._manager.release()
        self._manager.record()
        assert self._manager._tape
        self._manager._tape.standing = True

    def record(self) -> AbstractContextManager[Any]:
        """Records what is computed from the parameters, until `backward`."""
        if self._always_records:
            return nullcontext()
        return self._manager.attach(self._parameters()).record()

    def backward(self, loss: Tensor) -> list[Tensor | None]:
        """Adds the gradients of `loss` to the parameters', and returns those."""
        try:
            with autodiff.no_grad():  # or optimizers that always record would keep it all
                self._manager.backward(loss)
        finally:
            if self._always_records:
                self._keep_recording()
        return [p.grad for p in self._parameters()]

    def zero_grad(self) -> None:
        """Sets the gradients that there are to zero."""
        for p in self._parameters():
            p.grad = None if p.grad is None else F.zeros_like(p.grad)


@functools.cache
def _optimizer(name: str, base: Any) -> Any:
    is_optimizer = isinstance(base, type) and issubclass(base, optim.Optimizer)
    return _subclass(base, Optimizer, "megengine.optimizer") if is_optimizer else base


# Odds and ends


class DataLoader(data.DataLoader):
    """tilegrad's. With `preload`, the arrays of a batch come as tensors."""

    def __init__(self, *args: Any, preload: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.preload = preload

    def __iter__(self) -> Iterator[Any]:
        def uploaded(x: Any) -> Any:
            return Tensor(x) if isinstance(x, np.ndarray) else x

        batches = super().__iter__()
        return (map_leaves(uploaded, batch) for batch in batches) if self.preload else batches


def assertTensorClose(
    v0: Any, v1: Any, *, max_err: float = 1e-6, allow_special_values: bool = False, name: Any = None
) -> None:
    """Raises unless the shapes are equal and |v0 - v1| <= max_err * max(1, min(|v0|, |v1|))."""
    a, b = np.asarray(v0, np.float64), np.asarray(v1, np.float64)
    label = f"{name}: " if name else ""
    if a.shape != b.shape:
        raise AssertionError(f"{label}the shapes differ: {a.shape} and {b.shape}")
    with np.errstate(invalid="ignore"):
        close = abs(a - b) <= max_err * np.maximum(1, np.minimum(abs(a), abs(b)))
    if allow_special_values:
        close = close | (a == b) | (np.isnan(a) & np.isnan(b))
    if not close.all():
        raise AssertionError(f"{label}{a[~close][0]} is not within {max_err} of {b[~close][0]}")


def isscalar(x: Any) -> bool:
    """Whether `x` is a number or a tensor of shape ()."""
    return not x.ndim if isinstance(x, Tensor) else np.isscalar(x)


def set_symbolic_shape(option: bool) -> bool:
    """Has no effect: a shape is always a tuple of integers, and a trace follows its changes."""
    return False


def pretrained(url: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a function that builds a model. Nothing is ever downloaded."""

    def decorate(build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def built(pretrained: bool = False, **kwargs: Any) -> Any:
            if pretrained:
                raise NotImplementedError(
                    f"pretrained=True is not supported by tilegrad: download {url}, and pass "
                    "megengine.load(path) to load_state_dict"
                )
            return build(**kwargs)

        return built

    return decorate


def _each(module: str, parts: str, names: Names) -> dict[str, Names]:
    """MegEngine's programs also import names from the files in which it defines them."""
    return {module: names} | {f"{module}.{part}": names for part in parts.split()}


_PRIVATE = "it is private to MegEngine: use megengine.functional, Tensor and autodiff.Function"
_ADVICE = {
    **dict.fromkeys(("apply", "Elemwise", "TensorWrapper", "builtin", "_imperative_rt"), _PRIVATE),
    "compile": "use megengine.jit.trace(static=True)",
    "create_mm_server": "use megengine.distributed.Server",
    "dtr": "to save memory, use tilegrad.autodiff.checkpoint",
    **dict.fromkeys(("qat", "quantized", "quantization"), "for low precision, use megengine.amp"),
}
_LAYERS = (Module, Softmax, Pad, AdaptiveAvgPool2d, AdaptiveMaxPool2d)
_TENSORS = {"Tensor": Tensor, "tensor": Tensor, "Parameter": Parameter, "Buffer": Tensor}
_AUTODIFF = Names("tilegrad.autodiff", {"GradManager": GradManager, "Grad": Grad})
_FUNCTIONAL = Names("tilegrad.functional", _FUNCTIONS, _function)
_TOP = {"__version__": "1.13.0", "_full_sync": synchronize, "get_logger": logging.getLogger}

MODULES = {
    "megengine": Names("tilegrad", _TENSORS | _TOP, advice=_ADVICE),
    **_each("megengine.functional", "elemwise math tensor utils", _FUNCTIONAL),
    "megengine.functional.nn": Names("tilegrad.functional.nn", _FUNCTIONS, _function),
    "megengine.functional.loss": Names(
        "tilegrad.functional.loss", {"cross_entropy_with_softmax": cross_entropy_with_softmax}
    ),
    **_each(
        "megengine.module",
        "activation adaptive_pooling batchnorm conv dropout embedding identity linear module "
        "normalization padding pooling rnn sequential",
        Names("tilegrad.nn", {layer.__name__: layer for layer in _LAYERS}, _layer),
    ),
    **_each(
        "megengine.optimizer",
        "adadelta adagrad adam adamw clip_grad lr_scheduler multi_step_lr optimizer sgd",
        Names("tilegrad.optim", {"Optimizer": Optimizer}, _optimizer),
    ),
    **_each("megengine.autodiff", "grad_manager", _AUTODIFF),
    **_each(
        "megengine.data",
        "collator dataloader sampler",
        Names("tilegrad.data", {"DataLoader": DataLoader}),
    ),
    **_each("megengine.jit", "tracing", Names("tilegrad.jit")),
    **ranks.MODULES,
    "megengine.device": Names("tilegrad"),
    "megengine.serialization": Names("tilegrad"),
    "megengine.tensor": Names(own=_TENSORS),
    "megengine.logger": Names(own={"get_logger": logging.getLogger}),
    "megengine.hub": Names(own={"pretrained": pretrained}),
    "megengine.test": Names(own={"assertTensorClose": assertTensorClose}),
    "megengine.utils": Names(),
    "megengine.utils.comp_graph_tools": Names(own={f.__name__: f for f in graphs.TOOLS}),
    "megengine.core": Names(own={"Tensor": Tensor, "Parameter": Parameter, "Buffer": Tensor}),
    "megengine.core.tensor": Names(own={"Tensor": Tensor, "__call__": Tensor}),
    "megengine.core.tensor.tensor": Names(own=_TENSORS),
    "megengine.core.tensor.function": _AUTODIFF,
    "megengine.core.tensor.utils": Names(own={"isscalar": isscalar}),
    "megengine.core.tensor.megbrain_graph": Names(own={"load_graph": graphs.load_graph}),
    **_each("megengine.core.autodiff", "grad", _AUTODIFF),
    "megengine.core._trace_option": Names(own={"set_symbolic_shape": set_symbolic_shape}),
    "megengine.core._imperative_rt.imperative": Names(own={"sync": synchronize}),
    "megengine.core._imperative_rt.core2": Names(own={"sync": synchronize}),
}
