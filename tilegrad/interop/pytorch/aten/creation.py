"""Tensors made from nothing, or from chance."""

from collections.abc import Callable
from typing import Any

from .... import functional as F
from ....engine.conversion import as_dtype
from ....engine.device.base import Device
from ....engine.ops.random import Draw, DrawIntegers, Permute, global_rng
from ....engine.tensor import Tensor
from ....kernels.layout import Ints
from .arithmetic import saturated
from .table import TABLE, maps


def _uniform(shape: Ints, dtype: Any, device: Device, low: float = 0, high: float = 1) -> Tensor:
    return global_rng._uniform(low, high, tuple(shape), as_dtype(dtype), device).astype(dtype)


def _normal(shape: Ints, device: Device, mean: float = 0, std: float = 1) -> Tensor:
    return global_rng._draw(Draw(tuple(shape), True), float(mean), float(std), device=device)


def _family(name: str, make: Callable[[Ints, Any, Device], Tensor]) -> None:
    """Enters `name`, `name_like` and `new_name`."""
    TABLE[name] = lambda size, *, device, dtype=None: make(size, dtype or "float32", device)
    TABLE[f"{name}_like"] = lambda x, *, dtype=None: make(x.shape, dtype or x.dtype, x.device)
    TABLE[f"new_{name}"] = lambda x, size, *, dtype=None: make(size, dtype or x.dtype, x.device)


_family("empty", F.zeros)
_family("zeros", F.zeros)
_family("ones", F.ones)
_family("rand", _uniform)
_family("randn", lambda shape, dtype, device: _normal(shape, device).astype(dtype))
TABLE |= {
    "eye": lambda n, m=None, *, device, dtype=None: F.eye(n, m, dtype or "float32", device),
    "full": lambda size, value, *, device, dtype=None: F.full(size, value, dtype, device),
    "multinomial": global_rng.multinomial,
    "normal_functional": lambda x, mean=0, std=1: _normal(x.shape, x.device, mean, std),
    "randperm": lambda n, *, device, dtype=None: global_rng._draw(Permute(n), 0, n, device=device),
    "uniform": lambda x, low=0, high=1: _uniform(x.shape, x.dtype, x.device, low, high),
    "zero": F.zeros_like,
}


@maps("arange")
def arange(
    start: Any, end: Any = None, step: Any = 1, *, device: Device, dtype: Any = None
) -> Tensor:
    return F.arange(start, end, step, dtype, device)


@maps("new_full")
def new_full(x: Tensor, size: Ints, fill_value: Any, *, dtype: Any = None) -> Tensor:
    dtype = as_dtype(dtype or x.dtype)
    return F.full(size, saturated(fill_value, dtype), dtype, x.device)


@maps("fill", "full_like")
def full_like(x: Tensor, value: Any, *, dtype: Any = None) -> Tensor:
    return new_full(x, x.shape, value, dtype=dtype)


@maps("scalar_tensor")
def scalar_tensor(value: float, *, device: Device, dtype: Any = None) -> Tensor:
    return F.full((), value, dtype or "float32", device)


@maps("linspace")
def linspace(start: float, end: float, steps: int, *, device: Device, dtype: Any = None) -> Tensor:
    return F.linspace(start, end, steps, dtype or "float32", device)


@maps("copy")
def copy(x: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    if isinstance(src, Tensor) and src.ndim > x.ndim:
        src = src.reshape(src.shape[src.ndim - x.ndim :])
    return full_like(x, src)


@maps("bernoulli")
def bernoulli(x: Tensor, p: Any = None) -> Tensor:
    return (_uniform(x.shape, "float32", x.device) < (x if p is None else p)).astype(x.dtype)


@maps("randint")
def randint(*arguments: Any, device: Device, dtype: Any = None) -> Tensor:
    *lows, high, size = arguments
    low = lows[0] if lows else 0
    return global_rng._draw(DrawIntegers(tuple(size)), low, high - low, device=device)
