"""Reductions that are made of others: norms, `logsumexp`, `any` and `all`."""

import math

from ...kernels.dtypes import FLOATS, bool_, float32
from ...kernels.layout import Ints
from ..conversion import promote
from ..dispatch import observers
from ..tensor import Axes, Tensor
from .arguments import as_axes, tensor_argument
from .copies import astype
from .pointwise import abs, clip, exp, log, safe_div, safe_sub, where
from .reduce import max, min, root_mean_square, sum, with_axes
from .views import squeeze

_HEADROOM = 2.0**-12


def _truth(x: Tensor) -> Tensor:
    return x if x.dtype == bool_ else x != 0


def any(inp: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some value is not zero, as bools. Shapes are as in `sum`."""
    inp, axes = with_axes("any", inp, axis)
    return max(_truth(inp), axes, keepdims) if inp.size else sum(inp, axes, keepdims) != 0


def all(inp: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no value is zero, as bools. Shapes are as in `sum`."""
    inp, axes = with_axes("all", inp, axis)
    return min(_truth(inp), axes, keepdims) if inp.size else sum(inp, axes, keepdims) == 0


def like_input(result: Tensor, *inputs: Tensor) -> Tensor:
    """A float32 result in the dtype of float inputs. Autocast keeps such results in float32."""
    dtype = promote(*(x.dtype for x in inputs))
    return astype(result, dtype) if dtype in FLOATS and observers.autocast is None else result


def logsumexp(inp: Tensor, axis: Axes, keepdims: bool = False) -> Tensor:
    """log(Σ exp(x)), without its overflow. Shapes are as in `sum`."""
    inp = tensor_argument(inp)
    x, axes = astype(inp, float32), as_axes("logsumexp", axis, inp.ndim)
    peak = (max if x.size else sum)(x.detach(), axes, True)
    result = log(sum(exp(safe_sub(x, peak)), axes, True)) + peak
    return like_input(result if keepdims else squeeze(result, axes), inp)


def _norm(x: Tensor, ord: float | None, axes: Ints, keepdims: bool) -> Tensor:
    ord = 2.0 if ord is None else float(ord)
    if ord == 0:
        return sum(astype(x != 0, float32), axes, keepdims)
    if ord == 1 or math.isinf(ord):
        return (sum if ord == 1 or not x.size else max if ord > 0 else min)(abs(x), axes, keepdims)
    if ord == 2:
        return root_mean_square(x, axes, keepdims, 1)
    # In units of the value that counts most, no power leaves the range.
    sizes = abs(x)
    unit = (sum if not x.size else max if ord > 0 else min)(sizes.detach(), axes, True)
    unit = where((unit == 0) | (unit == math.inf), 1.0, unit)
    sizes = sizes / unit
    if ord < 1:  # such a power has no finite slope at 0
        nonzero = where(sizes == 0, 1.0, sizes)
        powers = where(sizes == 0, 0.0 if ord > 0 else math.inf, nonzero**ord)
    else:
        powers = sizes**ord
    total = sum(powers, axes, True)
    safe = where(total == 0, 1.0, total)  # nor has a root
    result = where(total == 0, 0.0, safe ** (1 / ord) * unit)
    return result if keepdims else squeeze(result, axes)


def norm(
    inp: Tensor, ord: float | None = None, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    """(Σ |x| ** ord) ** (1 / ord), over all elements by default. Its gradient at 0 is 0.

    `ord` defaults to 2. 0 counts what is not zero, and ±inf give the largest and smallest |x|.

    Axes and shapes are as in `sum`.

    >>> F.norm(Tensor([2.0, 3.0, 6.0])).item()
    7.0
    """
    inp, axes = with_axes("norm", inp, axis)
    return like_input(_norm(astype(inp, float32), ord, axes, keepdims), inp)


def normalize(
    inp: Tensor, ord: float | None = None, axis: Axes = None, eps: float = 1e-12
) -> Tensor:
    """x / max(norm(x, ord, axis), eps), in the shape of x."""
    inp = tensor_argument(inp)
    x, axes = astype(inp, float32), as_axes("normalize", axis, inp.ndim)
    if ord != 0:  # the norm of the largest numbers would not fit
        x, eps = x * _HEADROOM, eps * _HEADROOM
    return like_input(safe_div(x, clip(_norm(x, ord, axes, True), float(eps))), inp)
