"""The collectives. Every rank of the group calls the same ones, in the same order.

Gradients are those of the sum of all the ranks' losses.
"""

from collections.abc import Callable, Iterable
from typing import Any

from ...kernels.dtypes import FLOATS, working_dtype
from ..autodiff.tape import no_grad
from ..device import DeviceLike, get_device
from ..ops import reduce
from ..ops.arguments import as_axis, tensor_argument, tensor_list
from ..ops.copies import as_tensor, assign, astype
from ..ops.views import flatten, reshape, transpose
from ..tensor import Tensor
from .exchange import Exchange
from .groups import WORLD, Group, get_rank, members


def _to_all(
    op: str, pattern: str, x: Tensor, group: Group | None, sent: Tensor | None = None, **axes: int
) -> Any:
    """Runs a pattern to which every rank gives `x`, or `sent`, which is made from it."""
    settings = "".join(f", {name}={axis}" for name, axis in axes.items())
    call = f"{op}({x.dtype} {x.shape}{settings})"
    return Exchange(op, call, pattern, members(op, group), x.device)(x if sent is None else sent)


def _from_first(op: str, inp: Any, group: Group | None, prepare: Callable[..., Tensor]) -> Tensor:
    """Runs a pattern in which only the first rank's input counts."""
    ranks = members(op, group)
    x = prepare(tensor_argument(inp)) if get_rank() == ranks[0] else None
    like = inp if x is None else x
    return Exchange(op, op, op, ranks, like.device if isinstance(like, Tensor) else get_device())(x)


def _moved(y: Any, device: DeviceLike) -> Any:
    return as_tensor(y, y.dtype, get_device(device)) if device and y is not None else y


def _summable(x: Tensor) -> Tensor:
    return x if x.dtype in FLOATS else astype(x, working_dtype(x.dtype))


def _split(op: str, x: Tensor, axis: int, group: Group | None) -> Tensor:
    """Equal parts of an axis, one for each rank, along a new first axis."""
    axis, size = as_axis(op, axis, x.ndim), len(members(op, group))
    if x.shape[axis] % size:
        raise ValueError(f"{op}: axis {axis} of {x.shape} does not split evenly among {size} ranks")
    parts = reshape(x, (*x.shape[:axis], size, x.shape[axis] // size, *x.shape[axis + 1 :]))
    return transpose(parts, (axis, *range(axis), *range(axis + 1, parts.ndim)))


def _joined(parts: Tensor, axis: int) -> Tensor:
    """The entries along the first axis, end to end along their `axis`. Numbers make a vector."""
    if parts.ndim == 1:
        return parts
    order = (*range(1, axis + 1), 0, *range(axis + 1, parts.ndim))
    return flatten(transpose(parts, order), axis, axis + 1)


def all_reduce_sum(inp: Tensor, group: Group | None = WORLD, device: DeviceLike = None) -> Tensor:
    """The elementwise sum of the ranks' inputs, on every rank."""
    x = tensor_argument(inp)
    return _moved(_to_all("all_reduce_sum", "all_reduce", x, group, _summable(x)), device)


def all_reduce_max(inp: Tensor, group: Group | None = WORLD, device: DeviceLike = None) -> Tensor:
    """The elementwise maximum, on every rank. NaN passes through, and ties share the gradient."""
    # The backends' own maximum may drop NaN.
    stacked = _to_all("all_reduce_max", "all_gather", tensor_argument(inp), group)
    return _moved(reduce.max(stacked, 0), device)


def all_reduce_min(inp: Tensor, group: Group | None = WORLD, device: DeviceLike = None) -> Tensor:
    """The elementwise minimum, on every rank. NaN passes through, and ties share the gradient."""
    stacked = _to_all("all_reduce_min", "all_gather", tensor_argument(inp), group)
    return _moved(reduce.min(stacked, 0), device)


def reduce_sum(
    inp: Tensor, group: Group | None = WORLD, device: DeviceLike = None
) -> Tensor | None:
    """The elementwise sum on the group's first rank, and None on the others."""
    x = tensor_argument(inp)
    return _moved(_to_all("reduce_sum", "reduce", x, group, _summable(x)), device)


def broadcast(inp: Tensor | None, group: Group | None = WORLD, device: DeviceLike = None) -> Tensor:
    """The input of the group's first rank, on every rank. The others may pass None."""
    return _moved(_from_first("broadcast", inp, group, lambda x: x), device)


def all_gather(
    inp: Tensor, group: Group | None = WORLD, device: DeviceLike = None, axis: int = 0
) -> Tensor:
    """The ranks' inputs, which have one shape, concatenated along `axis`, on every rank."""
    x = tensor_argument(inp)
    axis = as_axis("all_gather", axis, x.ndim or 1)
    return _moved(_joined(_to_all("all_gather", "all_gather", x, group, axis=axis), axis), device)


def gather(
    inp: Tensor, group: Group | None = WORLD, device: DeviceLike = None, axis: int = 0
) -> Tensor | None:
    """As `all_gather` on the group's first rank, and None on the others."""
    x = tensor_argument(inp)
    axis = as_axis("gather", axis, x.ndim or 1)
    parts = _to_all("gather", "gather", x, group, axis=axis)
    return None if parts is None else _moved(_joined(parts, axis), device)


def scatter(
    inp: Tensor | None, group: Group | None = WORLD, device: DeviceLike = None, axis: int = 0
) -> Tensor:
    """Splits the first rank's input evenly along `axis`, a part to each. Others may pass None."""
    y = _from_first("scatter", inp, group, lambda x: _split("scatter", x, axis, group))
    return _moved(y, device)


def reduce_scatter_sum(
    inp: Tensor, group: Group | None = WORLD, device: DeviceLike = None, axis: int = 0
) -> Tensor:
    """Splits the sum of the inputs evenly along `axis`, a part to each rank."""
    op, x = "reduce_scatter_sum", tensor_argument(inp)
    parts = _split(op, _summable(x), axis, group)
    return _moved(_to_all(op, "reduce_scatter", x, group, parts, axis=axis % x.ndim), device)


def all_to_all(
    inp: Tensor,
    group: Group | None = WORLD,
    device: DeviceLike = None,
    split_axis: int = 0,
    concat_axis: int = 0,
) -> Tensor:
    """Each rank deals its input out along `split_axis`, and joins its hand along `concat_axis`."""
    op, x = "all_to_all", tensor_argument(inp)
    parts, concat_axis = _split(op, x, split_axis, group), as_axis(op, concat_axis, x.ndim)
    hand = _to_all(op, op, x, group, parts, split_axis=split_axis % x.ndim)
    return _moved(_joined(hand, concat_axis), device)


def bcast_list_(inps: Iterable[Tensor], group: Group | None = WORLD) -> None:
    """Overwrites these tensors with those of the group's first rank.

    bcast_list_(model.parameters() + model.buffers())
    """
    op = "bcast_list_"
    tensors, ranks = tensor_list(op, inps), members(op, group)
    is_first = get_rank() == ranks[0]
    with no_grad():
        for place, x in enumerate(tensors):
            call = f"{op}(tensor {place} of {len(tensors)}: {x.dtype} {x.shape})"
            value = Exchange(op, call, "broadcast", ranks, x.device)(x if is_first else None)
            if not is_first:
                assign(x, value)
