"""Reductions, scans and sorting."""

from collections.abc import Callable
from typing import Any

from .... import functional as F
from ....engine.ops.reduce import dispersion
from ....engine.tensor import Tensor
from .shapes import convert, narrow
from .table import TABLE, maps


def _axes(x: Tensor, dim: Any) -> Any:
    """An empty list means every axis, and a number has an axis 0."""
    return None if dim in ((), []) or not x.ndim else dim


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def mapped(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
        return reduce(convert(x, dtype), _axes(x, dim), keepdim)

    return mapped


def _with_places(find: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def mapped(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        """Of equal values, the one that is named gets the gradient."""
        places = find(x, dim)
        values = F.indexing_one_hot(x, places, dim, keepdim)
        return values, places.reshape(values.shape)

    return mapped


_SAME_NAME = ("all", "any", "argmax", "argmin", "logsumexp", "mean", "prod", "sum")
TABLE |= {name: _reduction(getattr(F, name)) for name in _SAME_NAME}


def _dispersion(
    op: str,
    x: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    return dispersion(op, x, _axes(x, dim), keepdim, unbiased if correction is None else correction)


@maps("var")
def var(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _dispersion("var", x, *args, **kwargs)


@maps("std")
def std(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _dispersion("std", x, *args, **kwargs)


@maps("var_mean.correction", "var_mean.dim")
def var_mean(x: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance = var(x, dim, *args, **kwargs)
    return variance, F.mean(x, _axes(x, dim)).reshape(variance.shape)


@maps("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim")
def norm(
    x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    return F.norm(convert(x, dtype), 2 if p == "fro" else p, _axes(x, dim), keepdim)


@maps("diff")
def diff(
    x: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    pieces = [y for y in (prepend, x, append) if y is not None]
    x = F.concat(pieces, dim) if len(pieces) > 1 else +x
    for _ in range(min(n, x.shape[dim])):
        earlier, later = (narrow(x, dim, start, x.shape[dim] - 1) for start in (0, 1))
        x = later ^ earlier if x.dtype.kind == "b" else later - earlier
    return x


@maps("cumprod")
def cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """Each round doubles the number of factors that a value holds."""
    x, size = convert(x, dtype), x.shape[dim]
    for reach in (1 << bit for bit in range(max(size - 1, 0).bit_length())):
        later = narrow(x, dim, reach, size - reach) * narrow(x, dim, 0, size - reach)
        x = F.concat([narrow(x, dim, 0, reach), later], dim)
    return x


@maps("median.dim")
def median(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    middle = [narrow(y, dim, (x.shape[dim] - 1) // 2, 1) for y in F.sort(x, axis=dim)]
    return middle if keepdim else [F.squeeze(y, dim) for y in middle]


@maps("std_mean.correction", "std_mean.dim")
def std_mean(x: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return std(x, dim, *args, **kwargs), var_mean(x, dim, *args, **kwargs)[1]


@maps("aminmax")
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return F.min(x, dim, keepdim), F.max(x, dim, keepdim)


@maps("cdist")
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    return F.norm(F.expand_dims(x1, -2) - F.expand_dims(x2, -3), p, -1)


@maps("histc")
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    values = x.detach().flatten()
    low, high = (values.min(), values.max()) if min == max else (min, max)
    places = F.clip(F.floor((values - low) * bins / (high - low)), 0, bins - 1).astype("int32")
    inside = ((values >= low) & (values <= high)).astype("int32")
    return F.index_add(F.zeros(bins, "int32", x.device), 0, places, inside)


@maps("sort")
def sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    return F.sort(x, descending, dim)


@maps("topk")
def topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    return F.topk(x, k, largest, axis=dim)


TABLE |= {
    "amax": _reduction(F.max),
    "amin": _reduction(F.min),
    "argsort": lambda x, dim=-1, descending=False, stable=True: F.argsort(x, descending, dim),
    "cumsum": lambda x, dim, *, dtype=None: F.cumsum(convert(x, dtype), dim),
    "log_softmax": lambda x, dim, dtype=None: F.logsoftmax(convert(x, dtype), dim),
    "_log_softmax": lambda x, dim, half_to_float: F.logsoftmax(x, dim),
    "max.default": F.max,
    "max.dim": _with_places(F.argmax),
    "min.default": F.min,
    "min.dim": _with_places(F.argmin),
    "softmax": lambda x, dim, dtype=None: F.softmax(convert(x, dtype), dim),
    "_softmax": lambda x, dim, half_to_float: F.softmax(x, dim),
    "std.default": lambda x, unbiased=True: std(x, None, unbiased),
    "var.default": lambda x, unbiased=True: var(x, None, unbiased),
}
