"""Initialisers. Each overwrites a tensor and keeps its shape and dtype."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, cast

from ..engine.autocast import autocast
from ..engine.dispatch import apply
from ..engine.mutation import warn_if_lost
from ..engine.ops.creation import full_like
from ..engine.ops.elementary import erf_inverse, log1p
from ..engine.ops.matmul import Matmul
from ..engine.ops.pointwise import clip, log
from ..engine.ops.random import global_rng, held_within
from ..engine.tensor import Tensor

__all__ = [
    "calculate_correct_fan",
    "calculate_fan_in_and_fan_out",
    "calculate_gain",
    "fill_",
    "msra_normal_",
    "msra_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_P = ParamSpec("_P")
_LINEAR = ("linear", "sigmoid", *(f"conv{t}{n}d" for t in ("", "_transpose") for n in (1, 2, 3)))
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2)}


def _in_place(fill: Callable[_P, None]) -> Callable[_P, None]:
    """`zeros_(x[0])` would fill a value of its own, which `set_value` cannot tell from here."""

    @wraps(fill)
    def checked(tensor: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(tensor, Tensor):
            warn_if_lost(tensor, whole=False)
        fill(tensor, *args, **kwargs)

    return cast(Callable[_P, None], checked)


@_in_place
def fill_(tensor: Tensor, val: float) -> None:
    """Sets every element to `val`.

    >>> nn.init.fill_(weight := Parameter(np.zeros(3)), 0.5)
    >>> weight.tolist()
    [0.5, 0.5, 0.5]
    """
    tensor.set_value(full_like(tensor, val))


@_in_place
def zeros_(tensor: Tensor) -> None:
    """Sets every element to 0."""
    fill_(tensor, 0)


@_in_place
def ones_(tensor: Tensor) -> None:
    """Sets every element to 1."""
    fill_(tensor, 1)


@_in_place
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> None:
    """Draws evenly from a up to but not including b, whatever the dtype rounds to."""
    if not a <= b:
        raise ValueError(f"uniform_: a must not be above b, got {a} and {b}")
    tensor.set_value(global_rng._uniform(a, b, tensor.shape, tensor.dtype))


@_in_place
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> None:
    """Draws from a normal distribution."""
    tensor.set_value(global_rng.normal(mean, std, tensor.shape))


def _hazard(x: Any) -> Any:
    """The normal density over the tail beyond x, by Laplace's continued fraction, for x from 3."""
    fraction = x
    for depth in range(8, 0, -1):
        fraction = x + depth / fraction
    return fraction


def _normal_tail(start: float, width: float, shape: tuple[int, ...]) -> Tensor:
    """How far draws from a stretch of the tail lie past its start. There erf has rounded to 1."""

    def drop(t: Any, hazard: Any, log: Any) -> Any:
        """-log of the share of the tail that lies beyond start + t."""
        return t * (t * 0.5 + start) + log(hazard / _hazard(start))

    mass = -math.expm1(-drop(width, _hazard(start + width), math.log))
    wanted = -log1p(-global_rng.uniform(0, mass, shape))
    t = wanted / start
    for _ in range(4):  # Newton's method
        hazard = _hazard(t + start)
        t = t - (drop(t, hazard, log) - wanted) / hazard
    return t


@_in_place
def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> None:
    """Draws from the part of a normal distribution that lies from the value a to the value b."""
    if not (std > 0 and a <= b):
        raise ValueError(f"trunc_normal_: needs std > 0 and a <= b, got {std}, {a} and {b}")
    if (start := max(a - mean, mean - b) / std) >= 3:
        past = _normal_tail(start, (b - a) / std, tensor.shape) * float(std)
        values = past + float(a) if a > mean else float(b) - past
    else:
        scale = std * math.sqrt(2)
        low, high = (math.erf((end - mean) / scale) for end in (a, b))
        values = erf_inverse(global_rng.uniform(low, high, tensor.shape)) * scale + mean
    tensor.set_value(clip(values, *held_within(a, b, tensor.dtype)))


@autocast(False)
@_in_place
def orthogonal_(tensor: Tensor, gain: float = 1.0) -> None:
    """Draws orthonormal rows, or columns if those are fewer, times `gain`.

    The axes after the first count as one.
    """
    if tensor.ndim < 2:
        raise ValueError(f"orthogonal_: needs two dimensions or more, got the shape {tensor.shape}")
    rows, columns = len(tensor), math.prod(tensor.shape[1:])
    few, many = sorted((rows, columns))
    # Newton and Schulz's iteration takes every singular value below sqrt(3) to 1.
    x, product = global_rng.normal(0, 1 / (few**0.5 + many**0.5 + 6), (few, many)), Matmul(False)
    for _ in range(100 if few else 0):
        step = (x - apply(product, apply(product, x, x.T), x)) * 0.5
        x += step
        if float((step * step).sum()) < 1e-8 and float((x * x).sum()) > few - 0.5:
            break
    tensor.set_value((x if rows <= columns else x.T).reshape(tensor.shape) * float(gain))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor by which weights make up for an activation. `param` is a leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(
            f"calculate_gain: {nonlinearity!r} is not one of leaky_relu, {', '.join(_GAINS)}"
        )
    return _GAINS[nonlinearity]


def calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """The inputs that one output sums, and the outputs that one input feeds, for (out, in, ...)."""
    shape = tensor.shape[1:] if tensor.ndim == 5 else tensor.shape  # MegEngine's grouped weight
    if len(shape) < 2:
        raise ValueError(f"a fan needs a weight of two dimensions or more, got the shape {shape}")
    taps = math.prod(shape[2:])
    return shape[1] * taps, shape[0] * taps


def calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    """The fan that `mode` names: "fan_in" or "fan_out"."""
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f'the mode must be "fan_in" or "fan_out", got {mode!r}')
    return calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(calculate_fan_in_and_fan_out(tensor)), 1))


def _msra_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, a) / math.sqrt(max(calculate_correct_fan(tensor, mode), 1))


def _uniform_with_std(tensor: Tensor, std: float) -> None:
    uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)


@_in_place
def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> None:
    """Uniform, with the deviation gain * sqrt(2 / (fan_in + fan_out))."""
    _uniform_with_std(tensor, _xavier_std(tensor, gain))


@_in_place
def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> None:
    """Normal, with the deviation gain * sqrt(2 / (fan_in + fan_out))."""
    normal_(tensor, 0.0, _xavier_std(tensor, gain))


@_in_place
def msra_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> None:
    """Uniform, with the deviation gain / sqrt(fan). `a` is the leaky ReLU's slope."""
    _uniform_with_std(tensor, _msra_std(tensor, a, mode, nonlinearity))


@_in_place
def msra_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> None:
    """Normal, with the deviation gain / sqrt(fan). `a` is the leaky ReLU's slope."""
    normal_(tensor, 0.0, _msra_std(tensor, a, mode, nonlinearity))
