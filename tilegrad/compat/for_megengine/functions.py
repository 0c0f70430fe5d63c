"""The functions whose defaults or arguments differ in MegEngine."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from ... import Tensor
from ... import functional as F
from ...engine.ops.arguments import as_axes, as_choice, as_ints, check_images, tensor_argument
from ..mirror import by_name, defined_in
from .logger import get_logger
from .products import PRODUCTS


def arange(
    start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None, device: Any = None
) -> Tensor:
    """As tilegrad's, but float32 by default."""
    return F.arange(start, stop, step, "float32" if dtype is None else dtype, device)


def softmax(inp: Tensor, axis: int | None = None) -> Tensor:
    """As tilegrad's, but the axis defaults to 0 for one or three dimensions, and otherwise to 1."""
    inp = tensor_argument(inp)
    return F.softmax(inp, int(inp.ndim not in (1, 3)) if axis is None else axis)


def _adaptive(op: str, pool: Callable[..., Tensor], inp: Tensor, oshp: Any) -> Tensor:
    inp = tensor_argument(inp)
    check_images(op, inp)
    asked = list(oshp) if isinstance(oshp, tuple | list) else as_ints(op, "oshp", oshp)
    sides = zip(inp.shape[2:], asked * 2, strict=False)
    pairs = [(n, n if m is None else int(m)) for n, m in sides]
    if len(asked) not in (1, 2) or not all(0 < m <= n for n, m in pairs):
        raise ValueError(f"{op}: cannot pool the shape {inp.shape} to {oshp}")
    return pool(inp, [n - (m - 1) * (n // m) for n, m in pairs], [n // m for n, m in pairs])


def adaptive_avg_pool2d(inp: Tensor, oshp: Any) -> Tensor:
    """Average pooling with the stride `in // out` and the window `in - (out - 1) * stride`."""
    return _adaptive("adaptive_avg_pool2d", F.avg_pool2d, inp, oshp)


def adaptive_max_pool2d(inp: Tensor, oshp: Any) -> Tensor:
    """Max pooling with the stride `in // out` and the window `in - (out - 1) * stride`."""
    return _adaptive("adaptive_max_pool2d", F.max_pool2d, inp, oshp)


def pad(src: Tensor, pad_width: Any, *args: Any, **kwargs: Any) -> Tensor:
    """As tilegrad's, but too few pairs pad the leading axes."""
    rest = [(0, 0)] * (tensor_argument(src).ndim - len(pad_width))
    return F.pad(src, (*pad_width, *rest), *args, **kwargs)


def concat(inps: Iterable[Any], axis: int = 0, device: Any = None) -> Tensor:
    """As tilegrad's, but a scalar or a number counts as a vector of one."""
    pieces = _with_numbers(inps)
    return F.concat([x if x.ndim else x.reshape(1) for x in pieces], axis, device)


def stack(inps: Iterable[Any], axis: int = 0, device: Any = None) -> Tensor:
    """As tilegrad's, but beside vectors of one, a scalar or a number counts as one too."""
    pieces = _with_numbers(inps)
    if any(x.shape == (1,) for x in pieces):
        pieces = [x if x.ndim else x.reshape(1) for x in pieces]
    return F.stack(pieces, axis, device)


def _with_numbers(inps: Iterable[Any]) -> list[Tensor]:
    """Numbers take the dtype of the floats beside them."""
    inps = list(inps)
    like = next((x for x in inps if isinstance(x, Tensor)), None)
    weak = like is not None and like.dtype.kind not in "biu"
    return [
        F.full((), x, like.dtype, like.device)
        if like is not None and weak and type(x) in (int, float)
        else tensor_argument(x, like)
        for x in inps
    ]


def broadcast_to(inp: Tensor, shape: Any) -> Tensor:
    """As tilegrad's, but None keeps the size of an axis."""
    inp = tensor_argument(inp)
    if isinstance(shape, tuple | list):
        added = max(len(shape) - inp.ndim, 0)
        if any(n is None for n in shape[:added]):
            raise ValueError(f"broadcast_to: a new axis of {inp.shape} needs a size, got {shape}")
        shape = [inp.shape[i - added] if n is None else n for i, n in enumerate(shape)]
    return F.broadcast_to(inp, shape)


@functools.cache
def _note_the_default_order() -> None:
    get_logger("megengine").warning(
        "topk with no `descending` gives the smallest values, as up to MegEngine 1.11. "
        "A program for a later version must pass descending=True"
    )


def topk(
    inp: Tensor,
    k: Any,
    descending: bool | None = None,
    kth_only: bool = False,
    no_sort: bool = False,
    axis: int = -1,
) -> tuple[Tensor, Tensor]:
    """The k smallest values unless `descending`. A negative k turns the order round.

    A k beyond the axis gives all of it.
    """
    if descending is None:
        _note_the_default_order()
    inp, (count, *more) = tensor_argument(inp), as_ints("topk", "k", k)
    length = inp.shape[as_axes("topk", axis, inp.ndim)[0]]
    backwards = bool(descending) != (count < 0)
    return F.topk(inp, k if more else min(abs(count), length), backwards, kth_only, no_sort, axis)


def _axis_by_axis(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Over several axes, MegEngine applies `argmax` to the last, then to its own result."""

    @functools.wraps(f)
    def over_axes(inp: Tensor, axis: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(axis, tuple | list):
            return f(inp, axis, *args, **kwargs) if args or axis is not None else f(inp, **kwargs)
        inp = tensor_argument(inp)
        for one in reversed(as_axes(f.__name__, axis, inp.ndim)):
            inp = f(inp, one, *args, **kwargs)
        return inp

    return over_axes


def cvt_color(inp: Tensor, mode: str = "") -> Tensor:
    """As tilegrad's, but to and from packed YUV, MegEngine takes the first channel for blue."""
    others = {"RGB2YUV": "BGR2YUV", "YUV2RGB": "YUV2BGR"}
    others |= {f"YCRCB2{target}": f"YUV2{target}_NV21" for target in ("RGB", "BGR")}
    return F.cvt_color(inp, others.get(str(mode).upper(), mode))


def roi_align(inp: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """As tilegrad's, but in float32 whatever the input's dtype."""
    return F.roi_align(tensor_argument(inp).astype("float32"), *args, **kwargs)


def _warp(warp: Callable[..., Tensor], format: str, inp: Tensor, *settings: Any) -> Tensor:
    if as_choice(warp.__name__, "the format", format, ("nhwc", "nchw")) == "nchw":
        return warp(inp, *settings)
    return warp(F.transpose(inp, (0, 3, 1, 2)), *settings).transpose(0, 2, 3, 1)


def warp_affine(
    inp: Tensor,
    mat: Tensor,
    out_shape: Any,
    border_mode: str = "replicate",
    border_val: float = 0.0,
    format: str = "NHWC",
    interp_mode: str = "linear",
) -> Tensor:
    """As tilegrad's, but the channels come last unless `format` is "NCHW"."""
    return _warp(F.warp_affine, format, inp, mat, out_shape, border_mode, border_val, interp_mode)


def warp_perspective(
    inp: Tensor,
    mat: Tensor,
    out_shape: Any,
    mat_idx: Tensor | None = None,
    border_mode: str = "replicate",
    border_val: float = 0.0,
    format: str = "NCHW",
    interp_mode: str = "linear",
) -> Tensor:
    """As tilegrad's, but the channels come last if `format` is "NHWC"."""
    settings = mat, out_shape, mat_idx, border_mode, border_val, interp_mode
    return _warp(F.warp_perspective, format, inp, *settings)


def cross_entropy_with_softmax(
    pred: Tensor, label: Tensor, axis: int = 1, label_smooth: float = 0
) -> Tensor:
    """The older name of `cross_entropy`."""
    return F.cross_entropy(pred, label, axis, label_smooth=label_smooth)


FUNCTIONS = PRODUCTS | defined_in(__name__) | by_name(*map(_axis_by_axis, (F.argmax, F.argmin)))
