"""Sorting, and what follows from it. Equal values keep their order, and NaN is the largest."""

from typing import Any

from ...kernels.dtypes import int64
from ...kernels.sort import plan_argsort
from ..dispatch import Op, apply
from ..tensor import Tensor
from .arguments import as_axis, as_count, as_ints, check_integers, tensor_argument
from .gather import gather
from .reduce import mean
from .summaries import any
from .views import expand_dims, squeeze, swapaxes


class Argsort(Op):
    descending: bool

    planner = plan_argsort


def _order(op: str, x: Tensor, descending: bool, axis: int) -> Tensor:
    axis, sorting = as_axis(op, axis, x.ndim), Argsort(bool(descending))
    x = swapaxes(x.detach(), axis, -1)
    if x.dtype != int64:
        return swapaxes(apply(sorting, x), axis, -1)
    # The keys need room above every value. So the low half is sorted first, then the high half.
    low = apply(sorting, x % 2**32)
    return swapaxes(gather(low, -1, apply(sorting, gather(x // 2**32, -1, low))), axis, -1)


def argsort(inp: Tensor, descending: bool = False, axis: int = -1) -> Tensor:
    """The int32 indices that sort an axis. The sort is stable, and NaN is the largest value.

    The result has the input's shape.
    """
    return _order("argsort", tensor_argument(inp), descending, axis)


def sort(inp: Tensor, descending: bool = False, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The values sorted along an axis, and their indices as `argsort` gives them.

    Both have the input's shape.

    >>> [x.tolist() for x in F.sort(Tensor([3.0, 1.0, 2.0]))]
    [[1.0, 2.0, 3.0], [1, 2, 0]]
    """
    inp = tensor_argument(inp)
    order = _order("sort", inp, descending, axis)
    return gather(inp, axis, order), order


def topk(
    inp: Tensor,
    k: int,
    descending: bool = True,
    kth_only: bool = False,
    no_sort: bool = False,
    axis: int = -1,
) -> tuple[Tensor, Tensor]:
    """The k largest values along an axis, or the smallest, and their int32 indices.

    They come in order, even with `no_sort`. With `kth_only`, only the k-th comes, without the axis.

    Along the last axis, (..., n) -> (..., k) and (..., k).
    """
    inp = tensor_argument(inp)
    axis, k = as_axis("topk", axis, inp.ndim), as_count("topk", "k", k, least=int(kth_only))
    if k > inp.shape[axis]:
        raise ValueError(f"topk: k is {k}, but axis {axis} of the shape {inp.shape} is shorter")
    chosen = (*[slice(None)] * axis, slice(k - 1 if kth_only else 0, k))
    order = _order("topk", inp, descending, axis)[chosen]
    values = gather(inp, axis, order)
    return (squeeze(values, axis), squeeze(order, axis)) if kth_only else (values, order)


def topk_accuracy(logits: Tensor, target: Tensor, topk: Any = 1) -> Any:
    """The share of rows of (N, C) whose label in (N,) is among their `topk` largest logits.

    For a sequence of several counts, the result is a list.
    """
    logits, target = tensor_argument(logits, target), tensor_argument(target, logits)
    check_integers("topk_accuracy", "the labels", target)
    if logits.ndim != 2 or target.shape != logits.shape[:1]:
        raise ValueError(
            f"topk_accuracy: needs logits (N, C) and labels (N,), got {logits.shape} and "
            f"{target.shape}"
        )
    asked = as_ints("topk_accuracy", "topk", topk)
    counts = [as_count("topk_accuracy", "topk", k, 1) for k in asked]
    hits = argsort(logits, descending=True) == expand_dims(target, 1)
    shares = [mean(any(hits[:, :k], 1)) for k in counts]
    return shares[0] if len(shares) == 1 else shares
