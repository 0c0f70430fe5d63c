"""Views, copies, and ops that join or repeat."""

from itertools import accumulate
from typing import Any

from .... import functional as F
from ....engine.ops.arguments import as_axis, as_count
from ....engine.ops.join import unstack
from ....engine.ops.views import alias
from ....engine.tensor import Tensor
from ....kernels.dtypes import int32, int64
from ....kernels.layout import Ints, broadcast_shapes
from .table import TABLE, maps

# Our tensors are values and our kernels take strides, so these need no copy.
maps("alias", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "positive")(alias)
maps("reshape", "view.default", "_unsafe_view")(F.reshape)


@maps("to.dtype", "to.dtype_layout", "_to_copy", "prims::convert_element_type")
def convert(x: Tensor, dtype: Any = None, non_blocking: bool = False, copy: bool = False) -> Tensor:
    """PyTorch's int64 comes here as int32, which is no reason to narrow what is int64."""
    return alias(x) if dtype is None or (x.dtype, dtype) == (int64, int32) else x.astype(dtype)


@maps("to.device")
def _move(x: Tensor, _: None, dtype: Any, non_blocking: bool = False, copy: bool = False) -> Tensor:
    return convert(x, dtype)


@maps("view_as", "reshape_as")
def view_as(x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


@maps("transpose", "swapaxes", "swapdims")
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    return F.swapaxes(x, dim0, dim1)


@maps("movedim", "moveaxis")
def movedim(x: Tensor, source: Any, destination: Any) -> Tensor:
    old, new = (
        [as_axis("movedim", a, x.ndim) for a in ([axes] if isinstance(axes, int) else axes)]
        for axes in (source, destination)
    )
    order = [axis for axis in range(x.ndim) if axis not in old]
    for place, axis in sorted(zip(new, old, strict=True)):
        order.insert(place, axis)
    return F.transpose(x, order)


@maps("squeeze")
def squeeze(x: Tensor, dim: Any = None) -> Tensor:
    """An axis that is longer than 1 stays."""
    if dim is None or not x.ndim:
        return F.squeeze(x)
    axes = [as_axis("squeeze", a, x.ndim) for a in ([dim] if isinstance(dim, int) else dim)]
    return F.squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


@maps("unflatten")
def unflatten(x: Tensor, dim: int, sizes: Ints) -> Tensor:
    axis = as_axis("unflatten", dim, x.ndim)
    return x.reshape((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@maps("expand", "broadcast_to")
def expand(x: Tensor, size: Ints, *, implicit: bool = False) -> Tensor:
    """A size of -1 is kept."""
    added = len(size) - x.ndim
    shape = [x.shape[i - added] if n == -1 and i >= added else n for i, n in enumerate(size)]
    return F.broadcast_to(x, shape)


@maps("broadcast_tensors")
def broadcast_tensors(tensors: list[Tensor]) -> list[Tensor]:
    shape = broadcast_shapes("broadcast_tensors", *(x.shape for x in tensors))
    return [F.broadcast_to(x, shape) for x in tensors]


@maps("prims::broadcast_in_dim")
def _broadcast_in_dim(x: Tensor, shape: Ints, axes: Ints) -> Tensor:
    return F.broadcast_to(F.expand_dims(x, [a for a in range(len(shape)) if a not in axes]), shape)


def along(x: Tensor, dim: int, entry: Any) -> tuple[Any, ...]:
    """The index that has `entry` at an axis."""
    return *[slice(None)] * as_axis("indexing", dim, x.ndim), entry


@maps("select")
def select(x: Tensor, dim: int, index: int) -> Tensor:
    return x[along(x, dim, index)]


@maps("slice")
def part(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    picked = slice(start, end, step)
    is_whole = len(range(x.shape[dim])[picked]) == x.shape[dim]  # its gradient then needs no copy
    return alias(x) if is_whole else x[along(x, dim, picked)]


@maps("narrow")
def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    size = x.shape[as_axis("narrow", dim, x.ndim)]
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise ValueError(f"narrow: {length} values from {start} on do not fit a size of {size}")
    return part(x, dim, first, first + length)


@maps("split", "split_with_sizes", "unsafe_split")
def split(x: Tensor, split_size: Any, dim: int = 0) -> list[Tensor]:
    """Into parts of one size, or of each size in a list."""
    size = x.shape[as_axis("split", dim, x.ndim)]
    if not isinstance(split_size, list | tuple):
        step = as_count("split", "the size", split_size, least=min(size, 1))
        return F.split(x, range(step, size, step or 1), dim)
    if sum(split_size) != size:
        raise ValueError(f"split: the sizes {split_size} do not add up to {size}")
    return F.split(x, list(accumulate(split_size[:-1])), dim)


@maps("chunk", "unsafe_chunk")
def chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    size = x.shape[as_axis("chunk", dim, x.ndim)]
    return split(x, -(-size // as_count("chunk", "chunks", chunks, least=1)), dim)


@maps("cat", "concat", "concatenate")
def cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """An empty vector goes with any shape."""
    pieces = [x for x in tensors if x.shape != (0,)] or tensors
    return alias(pieces[0]) if len(pieces) == 1 else F.concat(pieces, dim)


@maps("repeat_interleave")
def repeat_interleave(
    x: Tensor, repeats: Any, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    return F.repeat(x, repeats, dim)


@maps("pad")
def pad(x: Tensor, pad: Ints, mode: str = "constant", value: float | None = None) -> Tensor:
    """The widths come in one list, last axis first. A negative one cuts."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs

    def cut(x: Tensor) -> Tensor:
        for axis, (before, after) in enumerate(pairs):
            x = part(x, axis, max(-before, 0), after if after < 0 else None)
        return x

    widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if all(n <= 0 for n in pad):
        return cut(x)
    if mode == "circular":  # which wraps what is left, where the others see all
        return F.pad(cut(x), widths, "wrap")
    return cut(F.pad(x, widths, mode, value or 0))


@maps("constant_pad_nd")
def _constant_pad(x: Tensor, widths: Ints, value: float = 0) -> Tensor:
    return pad(x, widths, "constant", value)


TABLE |= {
    "detach": Tensor.detach,
    "expand_as": lambda x, other: F.broadcast_to(x, other.shape),
    "flatten": F.flatten,
    "flip": F.flip,
    "mT": lambda x: x.mT,
    "meshgrid": lambda tensors, indexing="ij": F.meshgrid(*tensors, indexing=indexing),
    "numpy_T": lambda x: x.T,
    "permute": F.transpose,
    "pixel_shuffle": F.pixel_shuffle,
    "repeat": F.tile,
    "roll": lambda x, shifts, dims=(): F.roll(x, shifts, None if dims in ((), []) else dims),
    "stack": lambda tensors, dim=0: F.stack(tensors, dim),
    "sym_numel": lambda x: x.size,
    "sym_size": lambda x, dim: x.shape[dim],
    "t": lambda x: x.T,
    "tensor_split": lambda x, sections, dim=0: F.split(x, sections, dim),
    "tile": F.tile,
    "tril": F.tril,
    "triu": F.triu,
    "type_as": lambda x, other: convert(x, other.dtype),
    "unbind": lambda x, dim=0: unstack(x, dim),
    "unsqueeze": lambda x, dim: F.expand_dims(x, dim),
}
