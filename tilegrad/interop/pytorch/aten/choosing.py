"""Reading and writing by indices and masks."""

import math
from typing import Any

from .... import functional as F
from ....engine.ops.indexing import with_item
from ....engine.ops.take import nonzero as set_rows
from ....engine.tensor import Tensor, layout_of
from .shapes import along, broadcast_tensors, movedim
from .table import TABLE, FirstOnly, maps


def places_of(x: Tensor) -> Tensor:
    """Each element's number, in the shape of `x`."""
    return F.arange(x.size, device=x.device).reshape(x.shape)


def _key(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@maps("index", "_unsafe_index")
def index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    return x[_key(indices)]


@maps("index_put", "_unsafe_index_put")
def index_put(
    x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    if not accumulate:
        return with_item(x, _key(indices), values)
    places = places_of(x)[_key(indices)]
    terms = F.broadcast_to(values, places.shape).flatten()
    return F.index_add(x.flatten(), 0, places.flatten(), terms).reshape(x.shape)


@maps("embedding")
def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if scale_grad_by_freq:
        raise NotImplementedError("embedding: scale_grad_by_freq is not supported")
    return F.embedding(indices, weight, None if padding_idx < 0 else padding_idx)


@maps("embedding_bag")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> FirstOnly:
    """The modes are sum, mean and maximum."""
    rows = embedding(weight, indices, -1, scale_grad_by_freq)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    places = F.arange(len(indices), device=weight.device)
    ends = F.pad(offsets[1:], [(0, 1)], "constant", len(indices))
    inside = (places >= offsets[:, None]) & (places < ends[:, None])
    inside = inside[:-1] if include_last_offset else inside
    inside = inside if padding_idx is None else inside & (indices != padding_idx)
    counts = inside.sum(1, True)
    if mode == 2:
        largest = F.where(inside[..., None], rows, -math.inf).max(1)
        return FirstOnly(F.where(counts > 0, largest, 0.0))
    sums = inside.astype(rows.dtype) @ rows
    return FirstOnly(sums / F.maximum(counts, 1) if mode else sums)


@maps("scatter_reduce")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    counts = F.scatter_add(F.zeros(x.shape, "int32", x.device), dim, index, 1)
    if reduce in ("sum", "mean"):
        sums = F.scatter_add(x if include_self else F.where(counts > 0, 0, x), dim, index, src)
        counts = F.maximum(counts + int(include_self), 1)
        return (
            sums if reduce == "sum" else sums / counts if layout_of(x).is_float else sums // counts
        )
    if reduce == "prod":
        raise NotImplementedError('scatter_reduce: reduce="prod" is not supported')
    # Of the values for one place the last wins, so they come sorted.
    values, order = F.sort(src[tuple(map(slice, index.shape))], reduce == "amin", dim)
    y = F.scatter(x, dim, F.gather(index, dim, order), values)
    return (F.minimum if reduce == "amin" else F.maximum)(x, y) if include_self else y


@maps("searchsorted")
def searchsorted(
    edges: Tensor, x: Any, *, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Tensor:
    x = x[..., None] if isinstance(x, Tensor) else x
    edges = edges if edges.ndim == 1 else edges[..., None, :]
    return (edges <= x if right or side == "right" else edges < x).sum(-1)


@maps("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = broadcast_tensors([x, mask])
    places = F.cumsum(mask.flatten(), 0).reshape(x.shape) - 1
    return F.where(mask, source.flatten()[F.maximum(places, 0)], x) if source.size else +x


@maps("one_hot")
def one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    return F.one_hot(x, x.max().item() + 1 if num_classes < 0 else num_classes)


@maps("nonzero")
def nonzero(x: Tensor) -> Tensor:
    rows, columns = set_rows(x != 0)[0], []
    for size in reversed(x.shape):
        columns.append(rows % size)
        rows = rows // size
    return F.stack(columns[::-1], 1)


@maps("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = broadcast_tensors([x, mask])
    return x[mask]


@maps("unfold")
def unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    starts = F.arange(0, x.shape[dimension] - size + 1, step, device=x.device)
    windows = x[along(x, dimension, starts[:, None] + F.arange(size, device=x.device))]
    return movedim(windows, dimension % x.ndim + 1, -1)


@maps("diagonal")
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = movedim(x, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    steps = F.arange(min(x.shape[-2:]), device=x.device)
    return x[..., steps, steps]


TABLE |= {
    "gather": lambda x, dim, index, sparse_grad=False: F.gather(x, dim, index),
    "index_add": lambda x, dim, index, source, alpha=1: F.index_add(x, dim, index, source, alpha),
    "index_copy": lambda x, dim, index, source: with_item(x, along(x, dim, index), source),
    "index_fill": lambda x, dim, index, value: with_item(x, along(x, dim, index), value),
    "index_select": lambda x, dim, index: x[along(x, dim, index.flatten())],
    "item": Tensor.item,
    "_local_scalar_dense": Tensor.item,
    "scatter": lambda x, dim, index, src: F.scatter(x, dim, index, src),
    "scatter_add": lambda x, dim, index, src: F.scatter_add(x, dim, index, src),
    "where.default": lambda mask: [+column for column in nonzero(mask).T],
}
