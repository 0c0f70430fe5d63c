"""Activations."""

from collections.abc import Callable
from typing import Any

from ...kernels import activation
from ...kernels.dtypes import FLOATS, float32
from ..dispatch import is_recorded
from ..tensor import Tensor
from .arguments import as_choice, tensor_argument
from .copies import astype
from .elementary import erf
from .pointwise import Pointwise, Value, clip, exp, sigmoid, where
from .views import reshape


def _held(x: Tensor) -> Tensor:
    return clip(astype(x, float32), -activation.SATURATED.value, activation.SATURATED.value)


def _with_fused_backward(forward: Any, backward: Any, slope: Callable[..., Tensor]) -> Pointwise:
    """`slope` is the derivative in plain ops, for a gradient that is itself differentiated."""
    fused = Pointwise(backward, "float")

    def rule(grad: Tensor, x: Tensor) -> Tensor:
        return grad * slope(_held(x)) if is_recorded(grad, x) else fused(x, grad)

    return Pointwise(forward, "float", x=rule)


def _gelu_slope(x: Tensor) -> Tensor:
    return erf(x * 0.5**0.5) * 0.5 + 0.5 + x * exp(x * x * -0.5) * activation.PEAK_DENSITY.value


def _gelu_tanh_slope(x: Tensor) -> Tensor:
    linear, cubic = activation.LINEAR.value, x * x * activation.CUBIC.value
    inner = x * (cubic + linear)
    # 1 - sigmoid(inner) would cancel to zero while its derivative still counts.
    return sigmoid(inner) * (sigmoid(-inner) * x * (cubic * 3.0 + linear) + 1.0)


def _prelu_gradient(grad: Tensor, x: Tensor, slope: Value) -> Tensor:
    if is_recorded(grad, slope):
        return where(x > 0, grad, grad * slope)
    return _prelu_backward(x.detach(), slope, grad)


def _between(x: Tensor, low: float, high: float, value: Tensor) -> Tensor:
    return where((x > low) & (x < high), value, 0.0)


_GELUS = {
    "none": _with_fused_backward(activation.gelu, activation.gelu_backward, _gelu_slope),
    "tanh": _with_fused_backward(
        activation.gelu_tanh, activation.gelu_tanh_backward, _gelu_tanh_slope
    ),
}
_silu = _with_fused_backward(
    activation.silu, activation.silu_backward, lambda x: sigmoid(x) * (x * sigmoid(-x) + 1.0)
)
_prelu = Pointwise(
    activation.prelu, "float", x=_prelu_gradient, slope=lambda grad, x: where(x > 0, 0.0, grad * x)
)
_prelu_backward = Pointwise(activation.prelu_backward, "float")
_relu6 = Pointwise(activation.relu6, x=lambda grad, out: _between(out, 0, 6, grad))
_hsigmoid = Pointwise(activation.hsigmoid, "float", x=lambda grad, x: _between(x, -3, 3, grad / 6))
_hswish = Pointwise(
    activation.hswish,
    "float",
    x=lambda grad, x: grad * hsigmoid(x) + _between(x, -3, 3, grad * (x / 6)),
)
_softplus = Pointwise(activation.softplus, "float", x=lambda grad, x: grad * sigmoid(x))
_logsigmoid = Pointwise(activation.logsigmoid, "float", x=lambda grad, x: grad * sigmoid(-x))


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """x Φ(x), where Φ is the normal distribution. `approximate="tanh"` is GPT-2's form.

    The result has the shape of x.

    >>> F.gelu(Tensor([-1.0, 0.0, 1.0])).numpy().round(3)
    array([-0.159, 0. , 0.841], dtype=float32)
    """
    return _GELUS[as_choice("gelu", "approximate", approximate, _GELUS)](x)


def silu(x: Tensor) -> Tensor:
    """x sigmoid(x), in the shape of x."""
    return _silu(x)


def leaky_relu(inp: Tensor, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, and x * negative_slope elsewhere, in the input's shape."""
    return _prelu(inp, float(negative_slope))


def prelu(x: Tensor, y: Tensor) -> Tensor:
    """x where it is positive, and x * y elsewhere.

    `y` is (C,), a slope for each channel of (N, C, ...), or has a shape that broadcasts.
    """
    x, y = tensor_argument(x, y), tensor_argument(y, x)
    if y.size == 1:
        y = reshape(y, ())
    elif x.ndim > 1 and y.shape in ((x.shape[1],), (1, x.shape[1], 1, 1)):
        y = reshape(y, (-1,) + (1,) * (x.ndim - 2))
    elif y.ndim == 1 and x.ndim > 1:
        raise ValueError(f"prelu: the input {x.shape} needs 1 or {x.shape[1]} slopes, got {y.size}")
    return _prelu(x, astype(y, x.dtype) if x.dtype in FLOATS else y)


def relu6(x: Tensor) -> Tensor:
    """min(max(x, 0), 6), in the shape of x."""
    return _relu6(x)


def hsigmoid(x: Tensor) -> Tensor:
    """relu6(x + 3) / 6, in the shape of x."""
    return _hsigmoid(x)


def hswish(x: Tensor) -> Tensor:
    """x * relu6(x + 3) / 6, in the shape of x."""
    return _hswish(x)


def softplus(inp: Tensor) -> Tensor:
    """log(1 + exp(x)), without its overflow, in the input's shape."""
    return _softplus(inp)


def logsigmoid(inp: Tensor) -> Tensor:
    """log(sigmoid(x)), without its underflow, in the input's shape."""
    return _logsigmoid(inp)
