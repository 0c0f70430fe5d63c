"""The less common elementwise functions."""

import math

from ...kernels import elementary
from ..tensor import Tensor
from .arguments import check_integers, tensor_argument
from .pointwise import Pointwise, Rule, Value, abs, exp, hypot, rsqrt, safe_div, safe_sub, sigmoid


def _turn(grad: Tensor, x: Value, y: Value) -> Tensor:
    """grad × x / (x² + y²), whose squares would leave the range long before it does."""
    radius = hypot(x, y)
    return safe_div(grad * safe_div(x, radius), radius)


def _float(function: object, **rules: Rule) -> Pointwise:
    return Pointwise(function, "float", **rules)


_acos = _float(elementary.acos, x=lambda grad, x: -grad * rsqrt((1.0 - x) * (1.0 + x)))
_acosh = _float(elementary.acosh, x=lambda grad, x: grad * rsqrt(x - 1.0) * rsqrt(x + 1.0))
_asin = _float(elementary.asin, x=lambda grad, x: grad * rsqrt((1.0 - x) * (1.0 + x)))
_asinh = _float(elementary.asinh, x=lambda grad, x: grad / hypot(x, 1.0))
_atan = _float(elementary.atan, x=lambda grad, x: _turn(grad, 1.0, x))
_atanh = _float(elementary.atanh, x=lambda grad, x: grad / ((1.0 - x) * (1.0 + x)))
_cosh = _float(elementary.cosh, x=lambda grad, x: grad * sinh(x))
_erf = _float(elementary.erf, x=lambda grad, x: grad * exp(-x * x) * (2 / math.sqrt(math.pi)))
_expm1 = _float(elementary.expm1, x=lambda grad, x: grad * exp(x))
_log1p = _float(elementary.log1p, x=lambda grad, x: grad / (x + 1.0))
_sinh = _float(elementary.sinh, x=lambda grad, x: grad * cosh(x))
_tan = _float(elementary.tan, x=lambda grad, out: grad * (out * out + 1.0))
_atan2 = _float(
    elementary.atan2,
    y=lambda grad, y, x: _turn(grad, x, y),
    x=lambda grad, y, x: _turn(-grad, y, x),
)
LOGADDEXP = _float(
    elementary.logaddexp,
    x=lambda grad, x, y: grad * sigmoid(safe_sub(x, y)),
    y=lambda grad, x, y: grad * sigmoid(safe_sub(y, x)),
)
_left_shift = Pointwise(elementary.left_shift)
_right_shift = Pointwise(elementary.right_shift)

bitwise_and = Pointwise(elementary.bitwise_and)
bitwise_or = Pointwise(elementary.bitwise_or)
bitwise_xor = Pointwise(elementary.bitwise_xor)
erf_inverse = _float(elementary.erf_inverse)


def acos(x: Value) -> Tensor:
    """The inverse of `cos`, in radians, in the shape of x."""
    return _acos(x)


def acosh(x: Value) -> Tensor:
    """The inverse of `cosh`, in the shape of x."""
    return _acosh(x)


def asin(x: Value) -> Tensor:
    """The inverse of `sin`, in radians, in the shape of x."""
    return _asin(x)


def asinh(x: Value) -> Tensor:
    """The inverse of `sinh`, in the shape of x."""
    return _asinh(x)


def atan(x: Value) -> Tensor:
    """The inverse of `tan`, in radians, in the shape of x."""
    return _atan(x)


def atanh(x: Value) -> Tensor:
    """The inverse of `tanh`, in the shape of x."""
    return _atanh(x)


def cosh(x: Value) -> Tensor:
    """(exp(x) + exp(-x)) / 2, in the shape of x."""
    return _cosh(x)


def erf(x: Value) -> Tensor:
    """The error function, 2 / sqrt(pi) * ∫ exp(-t ** 2) dt from 0 to x, in the shape of x."""
    return _erf(x)


def expm1(x: Value) -> Tensor:
    """exp(x) - 1, accurate near 0, in the shape of x."""
    return _expm1(x)


def log1p(x: Value) -> Tensor:
    """log(1 + x), accurate near 0, in the shape of x."""
    return _log1p(x)


def sinh(x: Value) -> Tensor:
    """(exp(x) - exp(-x)) / 2, in the shape of x."""
    return _sinh(x)


def tan(x: Value) -> Tensor:
    """The tangent of an angle in radians, in the shape of x."""
    return _tan(x)


def atan2(y: Value, x: Value) -> Tensor:
    """The angle of the point (x, y), from -pi to pi. The shapes broadcast."""
    return _atan2(y, x)


def logaddexp(x: Value, y: Value) -> Tensor:
    """log(exp(x) + exp(y)), without its overflow. The shapes broadcast."""
    return LOGADDEXP(x, y)


def isnan(inp: Tensor) -> Tensor:
    """Where the input is NaN, as bools in its shape."""
    inp = tensor_argument(inp)
    return inp != inp


def isinf(inp: Tensor) -> Tensor:
    """Where the input is infinite, as bools in its shape."""
    return abs(tensor_argument(inp).detach()) == math.inf


def _shift(op: Pointwise, x: Value, y: Value) -> Tensor:
    for operand in (x, y):
        if type(operand) is not int:
            check_integers(op.name, "the operands", tensor_argument(operand))
    return op(x, y)


def left_shift(x: Value, y: Value) -> Tensor:
    """x << y, for integers. A count that is negative or beyond the width gives 0.

    The shapes broadcast.

    >>> F.left_shift(Tensor([1, 2, 3]), 2).tolist()
    [4, 8, 12]
    """
    return _shift(_left_shift, x, y)


def right_shift(x: Value, y: Value) -> Tensor:
    """x >> y, for integers. The sign is kept. The shapes broadcast."""
    return _shift(_right_shift, x, y)
