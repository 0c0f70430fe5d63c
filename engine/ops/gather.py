"""Ops that choose by integers: embeddings, gather, scatter and one-hot codes.

As in indexing, a negative index counts from the end, and one out of range raises `IndexError` at
the next read of a value.
"""

from typing import Any

from ...kernels.dtypes import bool_, int32
from ..dispatch import apply
from ..tensor import Tensor
from .arguments import as_axis, as_count, as_ints, check_axes, check_integers, tensor_argument
from .copies import as_tensor, astype
from .creation import arange, full
from .pointwise import clip, where
from .summaries import norm
from .take import RowNumbers, ScatterAdd, nonzero, put, take
from .views import broadcast_to, expand_dims, reshape, squeeze, swapaxes


def positions(length: int, axis: int, like: Tensor) -> Tensor:
    """0 to length - 1 along one axis, to broadcast against `like`."""
    return reshape(arange(length, device=like.device), (length,) + (1,) * (like.ndim - axis - 1))


def as_padding_row(op: str, padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    (row,) = as_ints(op, "padding_idx", padding_idx)
    if not -rows <= row < rows:
        raise ValueError(f"{op}: padding_idx {padding_idx} is not one of the table's {rows} rows")
    return row % rows


def embedding(
    inp: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float | None = None,
) -> Tensor:
    """The rows of a (V, D) table that integers name: (...) -> (..., D).

    The row `padding_idx` gets no gradient. A vector whose `norm_type` norm is above `max_norm` is
    scaled down to it; the table itself is not changed.
    """
    inp, weight = tensor_argument(inp, weight), tensor_argument(weight, inp)
    check_integers("embedding", "the indices", inp)
    check_axes("embedding", "the weight", weight, "V, D")
    if max_norm is not None and not max_norm > 0:
        raise ValueError(f"embedding: max_norm must be above 0, got {max_norm}")
    padding = as_padding_row("embedding", padding_idx, len(weight))
    rows = apply(RowNumbers(weight.shape[:1], "embedding"), inp)
    vectors = take(weight, rows)
    if padding is not None:
        vectors = where(expand_dims(rows == padding, -1), vectors.detach(), vectors)
    if max_norm is not None:
        excess = clip(norm(vectors.detach(), norm_type, -1, True) / max_norm, 1.0)
        vectors = astype(vectors / excess, weight.dtype)
    return vectors


def _element_numbers(op: str, x: Tensor, axis: int, index: Tensor, blamed: str = "") -> Tensor:
    check_integers(op, "the index", index)
    axis = as_axis(op, axis, x.ndim)
    if index.ndim != x.ndim or any(n > x.shape[a] for a, n in enumerate(index.shape) if a != axis):
        raise ValueError(
            f"{op}: an index of shape {index.shape} does not fit the input {x.shape}: it needs as "
            f"many axes, and may be longer only along axis {axis}"
        )
    indices = [index if a == axis else positions(n, a, x) for a, n in enumerate(index.shape)]
    return apply(RowNumbers(x.shape, blamed or op), *indices)


def gather(inp: Tensor, axis: int, index: Tensor) -> Tensor:
    """Picks along an axis, in the shape of `index`. For axis 1, out[i, j] = inp[i, index[i, j]].

    >>> F.gather(Tensor([[1.0, 2.0, 3.0]]), 1, Tensor([[2, 0, 0]])).tolist()
    [[3.0, 1.0, 1.0]]
    """
    inp, index = tensor_argument(inp, index), tensor_argument(index, inp)
    return take(inp, _element_numbers("gather", inp, axis, index), inp.ndim)


def _scattered(op: str, inp: Tensor, index: Tensor, source: Any) -> Tensor:
    """A value for each element of `index`, in the dtype of `inp`."""
    if isinstance(source, int | float):
        source = full(index.shape, source, inp.dtype, inp.device)
    source = as_tensor(source, inp.dtype, inp.device)
    source = source if source.ndim else broadcast_to(source, index.shape)
    if source.ndim != index.ndim or any(map(int.__lt__, source.shape, index.shape)):
        raise ValueError(
            f"{op}: the source {source.shape} must be at least as large as the index {index.shape}"
        )
    return source if source.shape == index.shape else source[tuple(map(slice, index.shape))]


def scatter(inp: Tensor, axis: int, index: Tensor, source: Any) -> Tensor:
    """A copy of `inp` with values put in. For axis 1, out[i, index[i, j]] = source[i, j].

    `source` is a number, or at least as large as `index`. Of values for one place, the last wins.
    """
    inp, index = tensor_argument(inp, index), tensor_argument(index, inp)
    numbers = _element_numbers("scatter", inp, axis, index)
    return put(inp, numbers, _scattered("scatter", inp, index, source), inp.ndim)


def scatter_add(inp: Tensor, axis: int, index: Tensor, source: Any) -> Tensor:
    """A copy of `inp` with values added. For axis 1, out[i, index[i, j]] += source[i, j].

    The arguments are those of `scatter`. Values for one place are added in a fixed order.
    """
    inp, index = tensor_argument(inp, index), tensor_argument(index, inp)
    numbers = _element_numbers("scatter_add", inp, axis, index, blamed="scatter")
    source = _scattered("scatter_add", inp, index, source)
    return inp + apply(ScatterAdd(inp.shape), source, numbers)


def index_add(inp: Tensor, axis: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    """A copy of `inp` with slices added. For axis 0, out[index[i]] += alpha * source[i].

    `index` is a vector, and `source` has its length along `axis` and else the shape of `inp`.
    """
    inp, index = tensor_argument(inp, index), tensor_argument(index, inp)
    check_integers("index_add", "the index", index)
    axis, source = as_axis("index_add", axis, inp.ndim), as_tensor(source, inp.dtype, inp.device)
    shape = (*inp.shape[:axis], index.size, *inp.shape[axis + 1 :])
    if index.ndim > 1 or source.shape != shape:
        raise ValueError(
            f"index_add: the input {inp.shape} needs a vector of indices and a source of shape "
            f"{shape}, got {index.shape} and {source.shape}"
        )
    size = (inp.shape[axis],)
    rows = apply(RowNumbers(size, "indexing"), reshape(index, index.size))
    slices = swapaxes(source if alpha == 1 else source * alpha, 0, axis)
    return inp + swapaxes(apply(ScatterAdd(size), slices, rows), 0, axis)


def indexing_one_hot(src: Tensor, index: Tensor, axis: int = 1, keepdims: bool = False) -> Tensor:
    """Picks one value along an axis. `index` has the shape of `src` without that axis."""
    src, index = tensor_argument(src, index), tensor_argument(index, src)
    check_integers("indexing_one_hot", "the index", index)
    axis = as_axis("indexing_one_hot", axis, src.ndim)
    if index.shape != (shape := src.shape[:axis] + src.shape[axis + 1 :]):
        raise ValueError(
            f"indexing_one_hot: the input {src.shape} needs an index of shape {shape}, "
            f"got {index.shape}"
        )
    numbers = _element_numbers("indexing_one_hot", src, axis, expand_dims(index, axis))
    picked = take(src, numbers, src.ndim)
    return picked if keepdims else squeeze(picked, axis)


def one_hot(inp: Tensor, num_classes: int) -> Tensor:
    """int32 rows with a 1 at each label: (...) -> (..., num_classes)."""
    inp = tensor_argument(inp)
    check_integers("one_hot", "the labels", inp)
    classes = as_count("one_hot", "num_classes", num_classes, least=1)
    columns = arange(classes, device=inp.device)  # first, since it refuses too many
    labels = expand_dims(apply(RowNumbers((classes,), "one_hot"), inp), -1)
    return astype(labels == columns, int32)


def cond_take(mask: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The values where a bool mask of the same shape is set, and their flat indices.

    Both are vectors, whose length is read from the device.

    >>> [x.tolist() for x in F.cond_take(Tensor([True, False, True]), Tensor([4.0, 5.0, 6.0]))]
    [[4.0, 6.0], [0, 2]]
    """
    mask, x = tensor_argument(mask, x), tensor_argument(x, mask)
    if mask.dtype != bool_:
        raise TypeError(f"cond_take: the mask must be bool, got {mask.dtype}")
    if mask.shape != x.shape:
        raise ValueError(f"cond_take: the mask must have the shape {x.shape}, got {mask.shape}")
    rows, places = nonzero(mask)
    return take(x, rows, x.ndim, places), rows
