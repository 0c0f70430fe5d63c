"""tilegrad's layers, with MegEngine's shapes, arguments and methods."""

import functools
import inspect
from typing import Any, ClassVar

from ... import Tensor, nn
from ...nn import batch_norm
from . import resets
from .functions import adaptive_avg_pool2d, adaptive_max_pool2d, pad, softmax
from .module import Module
from .products import BOTH_MODES, PRODUCTS, without_modes

# Where the modes stand among a layer's arguments.
_MODES = {
    "Conv1d": (8, BOTH_MODES),
    "Conv2d": (8, BOTH_MODES),
    "Conv3d": (8, ("conv_mode",)),
    "ConvTranspose2d": (9, BOTH_MODES),
    "Linear": (3, ("compute_mode",)),
}
_PADDING_MODES = "zeros", "reflect", "replicate", "circular"


def _arguments(kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """MegEngine's order of arguments, as tilegrad's, which is taken too."""
    if kind == "RNN" and len(args) > 3 and not isinstance(args[3], str):
        args = *args[:3], kwargs.pop("nonlinearity", "tanh"), *args[3:]
    if count := {"RNN": 8, "LSTM": 7}.get(kind):
        if kwargs.pop("proj_size", 0) or any(args[count:]):
            raise NotImplementedError(f"{kind}: a proj_size above 0 is not supported by tilegrad")
        args = args[:count]
    place, names = _MODES.get(kind, (0, ()))
    is_ours = len(args) > place and isinstance(args[place], str) and args[place] in _PADDING_MODES
    return without_modes(kind, place, () if is_ours else names, args, kwargs)


def _reshape_tensors(kind: str, layer: Any) -> None:
    for name, x in layer.named_parameters(recursive=False) + layer.named_buffers(recursive=False):
        if kind.startswith("Conv") and name == "bias":
            shape = 1, -1, *(1 for _ in layer.kernel_size)
        elif kind.startswith("Conv") and layer.groups > 1:
            shape = layer.groups, -1, *x.shape[1:]
        elif "BatchNorm" in kind or (kind == "PReLU" and x.shape != (1,)):
            shape = 1, -1, 1, 1
        else:
            continue
        setattr(layer, name, type(x)(x.reshape(shape)))


class _BatchNorm(batch_norm._BatchNorm, Module):
    """The base of the batch norms, which programs test for and build on."""

    _saves_flat = True
    _shapes: ClassVar = nn.SyncBatchNorm._shapes

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _reshape_tensors("BatchNorm", self)

    def _check_input_ndim(self, inp: Tensor) -> None:
        """For a subclass to fill in."""

    def forward(self, x: Tensor) -> Tensor:
        self._check_input_ndim(x)
        return super().forward(x)

    def reset_running_stats(self) -> None:
        if self.running_mean is not None and self.running_var is not None:
            nn.init.zeros_(self.running_mean)
            nn.init.ones_(self.running_var)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        resets.norm(self)


class _Product:
    """What programs use of a linear layer when they subclass it. It goes before tilegrad's."""

    compute_mode = "default"
    weight: Tensor
    bias: Tensor | None

    def calc_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return PRODUCTS["linear"](x, weight, bias)

    def _calc_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The older name, which `forward` passes through, so that a subclass may replace either."""
        return self.calc_linear(x, weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._calc_linear(x, self.weight, self.bias)


class _ConvNd:
    """The same for a convolution. Programs also test for it."""

    conv_mode, compute_mode = "cross_correlation", "default"

    def calc_conv(self: Any, inp: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._convolve(PRODUCTS[self._function.__name__], inp, weight, bias)

    def forward(self: Any, x: Tensor) -> Tensor:
        return self.calc_conv(x, self.weight, self.bias)


class _Transposed(_ConvNd):
    calc_conv_transpose2d = _ConvNd.calc_conv

    def forward(self: Any, x: Tensor) -> Tensor:
        return self.calc_conv_transpose2d(x, self.weight, self.bias)


class _Table:
    @property
    def freeze(self: Any) -> bool:
        """Programs set it, to train an embedding that was frozen at first."""
        return not self.weight.requires_grad

    @freeze.setter
    def freeze(self: Any, freeze: bool) -> None:
        self.weight.requires_grad = not freeze


_BEFORE: dict[str, type] = {
    **dict.fromkeys(("Conv1d", "Conv2d", "Conv3d", "ConvTranspose3d"), _ConvNd),
    "ConvTranspose2d": _Transposed,
    "Embedding": _Table,
    "Linear": _Product,
}


@functools.cache
def layer(name: str, base: Any) -> Any:
    """`base` under MegEngine's name for it, by which pickle finds it again."""
    if not (isinstance(base, type) and issubclass(base, nn.Module)):
        return base

    @functools.wraps(base.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        args, kwargs = _arguments(name, args, kwargs)
        base.__init__(self, *args, **kwargs)
        _reshape_tensors(name, self)
        if reset and type(self).reset_parameters is not reset:  # a subclass's way to start
            given = inspect.signature(base.__init__).bind(self, *args, **kwargs).arguments
            if given.get("initial_weight") is None:
                self.reset_parameters()

    reset = resets.reset_of(base)
    first = (_BEFORE[name],) if name in _BEFORE else ()
    last = _BatchNorm if issubclass(base, batch_norm._BatchNorm) else Module
    members = {"__module__": "megengine.module", "__doc__": base.__doc__, "__init__": __init__}
    added = {"reset_parameters": reset} if reset else {}
    return type(name, (*first, base, last), members | added | {"_saves_flat": "Norm" in name})


class Softmax(nn.Softmax, Module):
    """`softmax` as a layer."""

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x, self.axis)


class Pad(Module):
    """`pad` as a layer."""

    def __init__(self, pad_width: Any, mode: str = "constant", constant_val: float = 0.0) -> None:
        self.pad_width, self.mode, self.constant_val = pad_width, mode, constant_val

    def forward(self, x: Tensor) -> Tensor:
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


LAYERS = Softmax, Pad, AdaptiveAvgPool2d, AdaptiveMaxPool2d, _BatchNorm, _ConvNd
