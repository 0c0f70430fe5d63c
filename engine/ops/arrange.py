"""Ops that move, repeat or blank elements, and compute nothing with them."""

from typing import Any

import numpy as np

from ...kernels.dtypes import bool_
from ..device import DeviceLike
from ..dispatch import apply
from ..tensor import Axes, Tensor
from .arguments import as_axes, as_axis, as_choice, as_count, as_ints, as_shape, tensor_argument
from .creation import arange, as_number
from .indexing import Paste
from .join import concat, split
from .pointwise import where
from .take import take
from .views import alias, broadcast_to, expand_dims, flatten, reshape
from .warp import BORDERS

# NumPy's modes of padding, with MegEngine's name for "edge".
_PADDINGS = {
    "reflect": BORDERS["reflect_101"],
    "symmetric": BORDERS["reflect"],
    "edge": BORDERS["replicate"],
    "replicate": BORDERS["replicate"],
    "wrap": BORDERS["wrap"],
}


def flip(inp: Tensor, axis: Axes = None) -> Tensor:
    """Reverses these axes, or all. The result is a view, in the input's shape."""
    inp = tensor_argument(inp)
    axes = as_axes("flip", axis, inp.ndim)
    return inp[tuple(slice(None, None, -1 if a in axes else 1) for a in range(inp.ndim))]


def roll(inp: Tensor, shift: Any, axis: Axes = None) -> Tensor:
    """Shifts along each axis, and what falls off comes round. With no axis, as if flattened.

    The result has the input's shape, and along an axis of n, out[(i + shift) % n] = inp[i].
    """
    x = tensor_argument(inp)
    if axis is None:
        return reshape(roll(flatten(x), shift, 0), x.shape)
    shifts, axes = as_ints("roll", "shift", shift), as_ints("roll", "axes", axis)
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    if len(shifts) != len(axes):
        raise ValueError(f"roll: needs one shift, or one for each axis, got {shift} for {axis}")
    for step, a in zip(shifts, axes, strict=True):
        size = x.shape[as_axis("roll", a, x.ndim)]
        x = concat(split(x, [-step % max(size, 1)], a)[::-1], a)
    return alias(x)


def repeat(inp: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    """Repeats each element along an axis, as in NumPy. With no axis, of the flattened tensor.

    `repeats` is one count, or a list with a count for each element.

    For one count and axis 0, (A, B) -> (A * repeats, B).
    """
    x = tensor_argument(inp)
    x, axis = (flatten(x), 0) if axis is None else (x, as_axis("repeat", axis, x.ndim))
    counts = [as_count("repeat", "a count", n) for n in as_ints("repeat", "repeats", repeats)]
    if len(counts) == 1:
        shape = (*x.shape[: axis + 1], counts[0], *x.shape[axis + 1 :])
        return flatten(broadcast_to(expand_dims(x, axis + 1), shape), axis, axis + 1)
    if len(counts) != x.shape[axis]:
        raise ValueError(f"repeat: {len(counts)} counts do not fit axis {axis} of {x.shape}")
    return x[(*[slice(None)] * axis, [i for i, count in enumerate(counts) for _ in range(count)])]


def tile(inp: Tensor, reps: Any) -> Tensor:
    """Lays copies of the whole tensor side by side, `reps[i]` along axis i, as in NumPy.

    For two counts, (A, B) -> (A * reps[0], B * reps[1]).
    """
    x, counts = tensor_argument(inp), as_shape("tile", reps)
    ndim = max(x.ndim, len(counts))
    counts, shape = ((1,) * (ndim - len(sizes)) + sizes for sizes in (counts, x.shape))
    pairs = list(zip(counts, shape, strict=True))
    x = reshape(x, [size for n in shape for size in (1, n)])
    x = broadcast_to(x, [size for pair in pairs for size in pair])
    return reshape(x, [count * n for count, n in pairs])


def pad(src: Tensor, pad_width: Any, mode: str = "constant", constant_value: float = 0.0) -> Tensor:
    """Pads each axis by its pair (before, after), as in NumPy.

    `mode` is "constant", "reflect", "symmetric", "wrap", or "edge", also called "replicate".

    An axis of n becomes one of before + n + after.

    >>> F.pad(Tensor([1.0, 2.0, 3.0]), [(2, 0)]).tolist()
    [0.0, 0.0, 1.0, 2.0, 3.0]
    """
    x, mode = tensor_argument(src), as_choice("pad", "the mode", mode, ("constant", *_PADDINGS))
    listed = pad_width if np.iterable(pad_width) else [pad_width]
    pairs = [as_ints("pad", "pad_width", pair) for pair in listed]
    if len(pairs) != x.ndim or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise ValueError(
            f"pad: the shape {x.shape} needs {x.ndim} pairs (before, after) of at least 0, "
            f"got {pad_width}"
        )
    if mode == "constant":
        picks = tuple(range(pair[0], pair[0] + n) for pair, n in zip(pairs, x.shape, strict=True))
        shape = tuple(n + sum(pair) for pair, n in zip(pairs, x.shape, strict=True))
        return apply(Paste(picks, shape, x.dtype), as_number("pad", constant_value, x.dtype), x)
    for axis, ((before, after), size) in enumerate(zip(pairs, x.shape, strict=True)):
        if before or after:
            if not size:
                raise ValueError(f"pad: the mode {mode} cannot extend the empty axis of {x.shape}")
            rows = _PADDINGS[mode](arange(-before, size + after, device=x.device), size)
            x = take(x.swapaxes(0, axis), rows).swapaxes(0, axis)
    return alias(x)


def pixel_shuffle(inp: Tensor, upscale_factor: int) -> Tensor:
    """Moves channels into pixels: (..., C * r * r, H, W) -> (..., C, H * r, W * r)."""
    x, r = tensor_argument(inp), as_count("pixel_shuffle", "upscale_factor", upscale_factor, 1)
    if x.ndim < 3 or x.shape[-3] % r**2:
        raise ValueError(f"pixel_shuffle: needs the shape (..., C * {r * r}, H, W), got {x.shape}")
    *batch, channels, height, width = x.shape
    x = reshape(x, (*batch, channels // r**2, r, r, height, width))
    x = x.transpose(*range(len(batch) + 1), -2, -4, -1, -3)
    return reshape(x, (*batch, channels // r**2, height * r, width * r))


def meshgrid(*inputs: Tensor, indexing: str = "xy") -> list[Tensor]:
    """Views of k vectors on the grid that they span. "xy" swaps the first two axes of "ij".

    With "ij", (A,) and (B,) -> (A, B) and (A, B).
    """
    vectors, axes = [tensor_argument(x) for x in inputs], list(range(len(inputs)))
    if any(x.ndim > 1 for x in vectors):
        raise ValueError(f"meshgrid: needs vectors, got the shapes {[x.shape for x in vectors]}")
    if as_choice("meshgrid", "indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].size for axis in axes]
    return [
        broadcast_to(reshape(x, [x.size] + [1] * (len(axes) - axis - 1)), shape)
        for x, axis in zip(vectors, axes, strict=True)
    ]


def _diagonals(rows: int, columns: int, device: DeviceLike) -> Tensor:
    """For each place of a matrix, how far above the main diagonal it is."""
    return arange(columns, device=device) - expand_dims(arange(rows, device=device), 1)


def _blanked(keep: Tensor, x: Tensor) -> Tensor:
    return where(keep, x, False if x.dtype == bool_ else 0)


def _matrices(op: str, inp: Tensor) -> tuple[Tensor, Tensor]:
    x = tensor_argument(inp)
    if x.ndim < 2:
        raise ValueError(f"{op}: needs the shape (..., M, N), got {x.shape}")
    return x, _diagonals(x.shape[-2], x.shape[-1], x.device)


def tril(inp: Tensor, diagonal: int = 0) -> Tensor:
    """Zeroes what lies above a diagonal of each matrix of (..., M, N)."""
    x, diagonals = _matrices("tril", inp)
    return _blanked(diagonals <= diagonal, x)


def triu(inp: Tensor, diagonal: int = 0) -> Tensor:
    """Zeroes what lies below a diagonal of each matrix of (..., M, N)."""
    x, diagonals = _matrices("triu", inp)
    return _blanked(diagonals >= diagonal, x)


def eye(N: Any, M: int | None = None, dtype: Any = "float32", device: DeviceLike = None) -> Tensor:
    """An (N, M) matrix with ones on its diagonal. M defaults to N."""
    shape = as_shape("eye", N if M is None else (N, M))
    return (_diagonals(shape[0], shape[-1], device) == 0).astype(dtype)


def diag(inp: Tensor, k: int = 0) -> Tensor:
    """The k-th diagonal above the main one of a matrix, or the matrix with a vector there.

    For k = 0, (M, N) -> (min(M, N),), and (N,) -> (N, N).
    """
    x = tensor_argument(inp)
    if x.ndim == 1:
        size = len(x) + abs(k)
        by_column = pad(x, [(max(k, 0), max(-k, 0))])
        return _blanked(_diagonals(size, size, x.device) == k, by_column)
    if x.ndim != 2:
        raise ValueError(f"diag: needs a vector or a matrix, got the shape {x.shape}")
    rows, columns = x.shape
    first, count = max(k, -k * columns), max(0, min(rows - max(-k, 0), columns - max(k, 0)))
    return flatten(x)[first :: columns + 1][:count]
