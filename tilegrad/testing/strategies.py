"""Hypothesis strategies for the shapes, layouts and values on which kernels tend to fail."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import ml_dtypes
import numpy as np

from ..engine.conversion import as_dtype
from ..engine.device import DeviceLike
from ..engine.ops.views import broadcast_to
from ..engine.tensor import Tensor
from ..kernels.dtypes import DType, bool_
from ..kernels.layout import Ints

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError("tilegrad.testing's strategies need: pip install hypothesis") from error

LAYOUTS = ("dense", "transposed", "sliced", "reversed", "broadcast", "misaligned")

_PRIMES = (3, 5, 7, 13, 37, 101, 509, 2053)
_EDGES = tuple(2**power + step for power in range(3, 14) for step in (-1, 0, 1))

# Numbers the arrays within one example.
_PLACES = st.shared(st.builds(lambda: count()))

Values = Callable[[np.random.Generator, Ints], Any]


def sizes(least: int = 0, most: int = 130) -> st.SearchStrategy[int]:
    """Sizes of an axis: often the least, 1, a prime, or next to a power of two."""
    kinds = ([n for n in kind if least <= n <= most] for kind in (_PRIMES, _EDGES, (1, least)))
    return st.one_of(*(st.sampled_from(kind) for kind in kinds if kind), st.integers(least, most))


@st.composite
def shapes(
    draw: st.DrawFn, min_dims: int = 0, max_dims: int = 4, min_side: int = 0, max_size: int = 5000
) -> Ints:
    """Shapes of `sizes`, with at most `max_size` elements unless `min_side` demands more."""
    shape, room = [], max_size
    for left in reversed(range(draw(st.integers(min_dims, max_dims)))):
        shape.append(draw(sizes(min_side, max(min_side, room // max(min_side, 2) ** left))))
        room //= max(shape[-1], 1)
    return tuple(draw(st.permutations(shape)))


def _specials(dtype: DType, kind: str) -> list[Any]:
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return [0, 1, limits.min, limits.max]
    if kind == "nonfinite":
        return [np.nan, np.inf, -np.inf]
    info = ml_dtypes.finfo(dtype)
    large, small = float(info.max), float(info.smallest_normal)
    sizes = [0.0, 1.0, np.inf, large, large**0.5, small, small**0.5, small / 4, 100.0]
    return [np.nan, *sizes, *(-x for x in sizes)]


def _values(rng: np.random.Generator, shape: Ints, dtype: DType, kind: str | Values) -> np.ndarray:
    if callable(kind):
        return np.asarray(kind(rng, shape)).astype(dtype)
    if kind not in ("ordinary", "nonfinite", "extreme"):
        raise ValueError(f"arrays: values must be ordinary, nonfinite or extreme, got {kind!r}")
    if dtype == bool_:
        return np.asarray(rng.random(shape) < 0.5)
    low = 0 if dtype.kind == "u" else -9
    data = np.array(rng.integers(low, 10, shape) if dtype.kind in "iu" else rng.normal(size=shape))
    data = data.astype(dtype)
    if kind != "ordinary" and data.size:
        # Few enough non-finite values that most sums stay finite.
        places = rng.integers(0, data.size, 3 if kind == "nonfinite" else data.size)
        data.flat[places] = rng.choice(np.array(_specials(dtype, kind), dtype), len(places))
    return data


def _laid_out(make: Callable[[Ints], Any], shape: Ints, layout: str, order: Sequence[int]) -> Any:
    """A view of a larger or reordered tensor or array. No kernel runs to make it.

    `order` is that of the axes in a transposed one. The other layouts change its first axis.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"arrays: a layout must be one of {', '.join(LAYOUTS)}, got {layout!r}")
    if layout == "misaligned":
        return make((int(np.prod(shape)) + 1,))[1:].reshape(shape)
    if layout == "dense" or not shape:
        return make(shape)
    if layout == "transposed":
        return make(tuple(shape[a] for a in order)).transpose(np.argsort(order).tolist())
    axis = order[0]
    before, after = shape[:axis], shape[axis + 1 :]
    if layout == "broadcast":
        row = make((*before, 1, *after))
        return broadcast_to(row, shape) if isinstance(row, Tensor) else np.broadcast_to(row, shape)
    step = 2 if layout == "sliced" else -1
    whole = make((*before, abs(step) * shape[axis], *after))
    return whole[(*[slice(None)] * axis, slice(None, None, step))]


def _orders(shape: Ints) -> st.SearchStrategy[list[int]]:
    return st.permutations(range(len(shape))[::-1])


def _one_of(options: Any) -> st.SearchStrategy[Any]:
    if isinstance(options, st.SearchStrategy):
        return options
    return st.sampled_from(options) if isinstance(options, list | tuple) else st.just(options)


def _drawn(
    draw: st.DrawFn, shape: Any, dtypes: Any, values: Any, to_dtype: Callable[[Any], DType]
) -> tuple[Ints, Callable[[Ints], np.ndarray]]:
    """A shape, and a source of values of one dtype and kind."""
    shape = shapes() if shape is None else shape
    drawn = draw(shape) if isinstance(shape, st.SearchStrategy) else tuple(shape)
    dtype, kind = to_dtype(draw(_one_of(dtypes))), draw(_one_of(values))
    # Hypothesis likes to repeat a seed, and equal operands would hide a swap of them.
    place = next(draw(_PLACES))
    rng = np.random.default_rng([draw(st.integers(0, 2**16)), place, *drawn])
    return drawn, lambda whole: _values(rng, whole, dtype, kind)


@st.composite
def arrays(
    draw: st.DrawFn,
    shape: Sequence[int] | st.SearchStrategy[Ints] | None = None,
    dtypes: Any = "float32",
    layouts: Any = LAYOUTS,
    values: Any = "ordinary",
    device: DeviceLike = None,
) -> Tensor:
    """Tensors, as views in any of `LAYOUTS`. `shape` is a shape, or a strategy like `shapes()`.

    `dtypes`, `layouts` and `values` are each one choice, a list of them or a strategy. Values are
    "ordinary" (normal floats, small integers), "nonfinite" (with a few NaNs and infinities),
    "extreme" (many huge, tiny, zero and non-finite ones), or a function `(rng, shape) -> array`.

        @given(arrays(shapes(min_dims=1), dtypes=["float32", "float16"]))
        def test_relu_is_never_negative(x):
            assert (F.relu(x).numpy() >= 0).all()
    """
    drawn, fill = _drawn(draw, shape, dtypes, values, as_dtype)

    def make(whole: Ints) -> Tensor:
        return Tensor(data := fill(whole), data.dtype, device)

    return _laid_out(make, drawn, draw(_one_of(layouts)), draw(_orders(drawn)))


@st.composite
def torch_arrays(
    draw: st.DrawFn,
    shape: Sequence[int] | st.SearchStrategy[Ints] | None = None,
    dtypes: Any = "float32",
    layouts: Any = tuple(x for x in LAYOUTS if x != "reversed"),
    values: Any = "ordinary",
    device: Any = None,
) -> Any:
    """`arrays` as torch tensors, in any of torch's real dtypes. torch has no reversed views.

    They are on "cuda" if there is a GPU or `triton_cpu` is open, unless `device` says otherwise.
    """
    from ..interop.values import as_torch  # it imports torch

    drawn, fill = _drawn(draw, shape, dtypes, values, _from_torch)
    if (layout := draw(_one_of(layouts))) == "reversed":
        raise ValueError("torch_arrays: torch has no negative strides, so no view is reversed")
    wholes: list[np.ndarray] = []

    def make(whole: Ints) -> np.ndarray:
        wholes.append(np.asarray(fill(whole), order="C"))
        return wholes[0]

    view = _laid_out(make, drawn, layout, draw(_orders(drawn)))
    return as_torch(wholes[0], view, device)


def _from_torch(dtype: Any) -> DType:
    named = str(dtype).startswith("torch.")
    return np.dtype(str(dtype).removeprefix("torch.") if named else dtype)
