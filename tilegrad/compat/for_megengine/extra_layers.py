"""The layers that only MegEngine has. Most are there to be quantized as one."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from ... import Parameter, Tensor, nn
from ... import functional as F
from ...engine.ops.arguments import as_choice, as_pair
from ...kernels.window import Window
from ...nn.conv import check_groups
from ..mirror import defined_in
from . import resets
from .functions import concat
from .layers import layer
from .module import Module
from .products import PRODUCTS, without_modes

Conv2d, ConvTranspose2d, Linear, BatchNorm2d = (
    layer(x.__name__, x) for x in (nn.Conv2d, nn.ConvTranspose2d, nn.Linear, nn.BatchNorm2d)
)
_NORM_SETTINGS = "eps", "momentum", "affine", "track_running_stats"


def _with_relu(name: str, base: Any) -> type:
    def forward(self: Any, x: Tensor) -> Tensor:
        return F.relu(base.forward(self, x))

    members = {"__module__": "megengine.module", "__doc__": f"`{base.__name__}`, and then ReLU."}
    return type(name, (base,), members | {"forward": forward})


def _norm(channels: int, settings: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Takes its keywords out of `kwargs`."""
    named = {name: kwargs.pop(name) for name in _NORM_SETTINGS if name in kwargs}
    return BatchNorm2d(channels, *settings, **named)


class ConvBn2d(Module):
    """`conv` and then `bn`. The norm's four settings come before `padding_mode`."""

    def __init__(self, in_channels: int, out_channels: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(kwargs.get("name"))
        self.bn = _norm(out_channels, args[8:12], kwargs)
        self.conv = Conv2d(in_channels, out_channels, *args[:8], *args[12:], **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class ConvTransposeBn2d(Module):
    """`conv_transpose2d` and then `bn`, whose four settings come last."""

    def __init__(self, in_channels: int, out_channels: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(kwargs.get("name"))
        self.bn = _norm(out_channels, args[9:], kwargs)
        self.conv_transpose2d = ConvTranspose2d(in_channels, out_channels, *args[:9], **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv_transpose2d(x))


class LocalConv2d(Module):
    """`local_conv2d` as a layer with no bias, for images of one size."""

    bias = None
    reset_parameters = resets.convolution

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_height: int,
        input_width: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        conv_mode: str = "cross_correlation",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        op = "LocalConv2d"
        without_modes(op, 0, (), (), {"conv_mode": conv_mode})
        check_groups(op, in_channels, out_channels, groups)
        window = self.kernel_size, self.stride, self.padding, self.dilation = Window(
            as_pair(op, "kernel_size", kernel_size),
            as_pair(op, "stride", stride),
            as_pair(op, "padding", padding, least=0),
            as_pair(op, "dilation", dilation),
        )
        if min(positions := window.positions(input_height, input_width)) < 1:
            raise ValueError(f"{op}: {window} does not fit an image of {input_height, input_width}")
        shape = groups, *positions, in_channels // groups, *window.size, out_channels // groups
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.input_height, self.input_width = input_height, input_width
        self.weight = Parameter(F.zeros(shape))
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        window = self.stride, self.padding, self.dilation
        return PRODUCTS["local_conv2d"](x, self.weight, None, *window)


def _as_layer(name: str, f: Callable[..., Tensor]) -> type:
    """A layer that is made with the settings of `f`, and called with its input."""

    def __init__(self: Any, *args: Any, name: str | None = None, **kwargs: Any) -> None:
        Module.__init__(self, name)
        call = inspect.signature(f).bind(None, *args, **kwargs)
        call.apply_defaults()
        vars(self).update({key: call.arguments[key] for key in settings})

    def forward(self: Any, x: Tensor) -> Tensor:
        return f(x, *(getattr(self, key) for key in settings))

    settings = list(inspect.signature(f).parameters)[1:]
    members = {"__module__": "megengine.module", "__doc__": f"`{f.__name__}` as a layer."}
    return type(name, (Module,), members | {"__init__": __init__, "forward": forward})


_SAME_NAMES = """abs acos acosh add asin asinh atan2 atanh ceil clip cos cosh erf exp expm1 floor
floor_div gelu hsigmoid isinf isnan log log1p logsigmoid mod mul pow prelu relu relu6 round sigmoid
sign silu sin sinh softplus sqrt square sub tan tanh"""
_OTHER_NAMES = """and:logical_and eq:equal h_swish:hswish leq:less_equal log_sum_exp:logaddexp
lt:less max:maximum min:minimum negate:neg neq:not_equal not:logical_not or:logical_or
shl:left_shift shr:right_shift true_div:div xor:logical_xor"""
_METHODS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(F, name) for name in _SAME_NAMES.split()},
    **{theirs: getattr(F, ours) for theirs, ours in (x.split(":") for x in _OTHER_NAMES.split())},
    "cond_leq_mov": lambda x, y, z: F.where(x <= y, z, 0),
    "cond_lt_mov": lambda x, y, z: F.where(x < y, z, 0),
    "fast_tanh": lambda x: x * (27 + x * x) / (27 + 9 * x * x),
    "fuse_add_h_swish": lambda x, y: F.hswish(x + y),
    "fuse_add_relu": lambda x, y: F.relu(x + y),
    "fuse_add_sigmoid": lambda x, y: F.sigmoid(x + y),
    "fuse_add_tanh": lambda x, y: F.tanh(x + y),
    "fuse_mul_add3": lambda x, y, z: x * y + z,
    "fuse_mul_add4": lambda x, y, z, w: x * y + z * w,
    "switch_gt0": lambda x, y: F.where(x > 0, y, 0),
}


class Elemwise(Module):
    """An elementwise function by its name in any letter case, such as "add" or "FUSE_ADD_RELU"."""

    def __init__(self, method: str, name: str | None = None) -> None:
        super().__init__(name)
        as_choice("Elemwise", "the method", method, _METHODS)
        self.method = method

    def forward(self, *inps: Tensor) -> Tensor:
        return _METHODS[self.method.lower()](*inps)


class Concat(Module):
    """`concat` as a layer."""

    def forward(self, inps: Iterable[Tensor], axis: int = 0) -> Tensor:
        return concat(inps, axis)


class QuantStub(nn.Identity, Module):
    """Marks where quantization would start. A float model passes its input through."""


class DequantStub(nn.Identity, Module):
    """Marks where quantization would end."""


EXTRA_LAYERS = (
    *defined_in(__name__).values(),
    _with_relu("ConvRelu2d", Conv2d),
    _with_relu("ConvBnRelu2d", ConvBn2d),
    _with_relu("ConvTransposeRelu2d", ConvTranspose2d),
    _with_relu("ConvTransposeBnRelu2d", ConvTransposeBn2d),
    _with_relu("LinearRelu", Linear),
    _as_layer("SlidingWindow", F.sliding_window),
    _as_layer("SlidingWindowTranspose", F.sliding_window_transpose),
)
