"""3-D convolution, as one 2-D convolution in which the taps along the depth are channels.

Only the depth is unfolded, so the copy is kd times the input and not kd × kh × kw times.
"""

from typing import Any

from ...kernels.layout import Ints
from ...kernels.window import Window
from ..dispatch import apply
from ..tensor import Tensor
from . import conv
from .arguments import as_ints, tensor_argument
from .patches import Fold, Unfold


def as_triple(op: str, what: str, value: Any, least: int = 1) -> Ints:
    """(depth, height, width) from one integer or three."""
    values = as_ints(op, what, value)
    if len(values) not in (1, 3) or min(values) < least:
        raise ValueError(
            f"{op}: {what} must be one or three integers of at least {least}, got {value}"
        )
    return values * (3 // len(values))


def _check_input(op: str, x: Tensor, weight: Tensor, groups: int, channels: int) -> None:
    if groups < 1 or len(weight) % groups:
        raise ValueError(f"{op}: the weight {weight.shape} does not divide into {groups} groups")
    conv.check_input(op, x, weight, groups, channels, "D, H, W")


def _along_depth(size: int, stride: int, padding: int, dilation: int) -> Window:
    """A window over images whose rows are the layers, and whose columns are (h, w, group)."""
    return Window((size, 1), (stride, 1), (padding, 0), (dilation, 1))


def conv3d(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates (N, C, D, H, W) with (O, C / groups, kd, kh, kw) -> (N, O, D', H', W').

    D' is `(D + 2 * padding - dilation * (kd - 1) - 1) // stride + 1`. The settings are those of
    `conv2d`, each as an integer or (depth, height, width).

    >>> F.conv3d(F.ones((1, 1, 3, 2, 2)), F.ones((1, 1, 2, 2, 2))).tolist()
    [[[[[8.0]], [[8.0]]]]]
    """
    op, x = "conv3d", tensor_argument(inp, weight)
    weight = conv.ungrouped(op, weight, x, groups, "O, C, kd, kh, kw")
    filters, channels, *size = weight.shape
    _check_input(op, x, weight, groups, channels * groups)
    stride, dilation = as_triple(op, "stride", stride), as_triple(op, "dilation", dilation)
    if isinstance(padding, str):
        x, padding = conv.with_named_padding(op, x, padding, tuple(size), stride, dilation)
    padding = as_triple(op, "padding", padding, least=0)
    sides = zip(x.shape[2:], size, padding, dilation, strict=True)
    if any(not k or n + 2 * margin <= gap * (k - 1) for n, k, margin, gap in sides):
        raise ValueError(f"{op}: the weight {weight.shape} does not fit the input {x.shape}")

    count, _, depth, height, width = x.shape
    layers = x.transpose(0, 2, 3, 4, 1).reshape(count, depth, height * width * groups, channels)
    window = _along_depth(size[0], stride[0], padding[0], dilation[0])
    taps = apply(Unfold(window), layers.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 4, 5, 1)
    depth = taps.shape[1]
    images = taps.reshape(count * depth, height, width, groups * size[0] * channels)
    flat = weight.transpose(0, 3, 4, 2, 1).flatten(3).transpose(0, 3, 1, 2)
    settings = stride[1:], padding[1:], dilation[1:], groups
    y = conv.conv2d(images.transpose(0, 3, 1, 2), flat, bias, *settings)
    return y.reshape(count, depth, filters, *y.shape[2:]).swapaxes(1, 2)


def conv_transpose3d(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv3d`: (N, C, D, H, W) with (C, O / groups, kd, kh, kw).

    It gives (N, O, D', H', W'), where D' is
    `(D - 1) * stride - 2 * padding + dilation * (kd - 1) + output_padding + 1`.

    >>> F.conv_transpose3d(F.ones((1, 1, 2, 1, 1)), F.ones((1, 1, 2, 1, 1))).flatten().tolist()
    [1.0, 2.0, 1.0]
    """
    op, x = "conv_transpose3d", tensor_argument(inp, weight)
    weight = conv.ungrouped(op, weight, x, groups, "C, O, kd, kh, kw")
    channels, filters, *size = weight.shape
    _check_input(op, x, weight, groups, channels)
    stride, dilation = as_triple(op, "stride", stride), as_triple(op, "dilation", dilation)
    padding = as_triple(op, "padding", padding, least=0)
    extra = as_triple(op, "output_padding", output_padding, least=0)
    blamed = f"the weight {weight.shape}"
    sides = conv.transposed_sides(op, blamed, x, extra, tuple(size), stride, padding, dilation)

    # An output padding of a whole stride makes room for windows that the input lacks.
    x = conv.padded_after(x, [extra[0] // stride[0], 0, 0])
    count, depth, (height, width) = len(x), x.shape[2], sides[1:]
    flat = weight.transpose(0, 3, 4, 2, 1).flatten(3).transpose(0, 3, 1, 2)
    settings = stride[1:], padding[1:], extra[1:], dilation[1:], groups
    images = conv.conv_transpose2d(x.swapaxes(1, 2).flatten(0, 1), flat, None, *settings)
    columns = height * width * groups
    taps = images.transpose(0, 2, 3, 1).reshape(count, depth, columns, size[0], 1, filters)
    window = _along_depth(size[0], stride[0], padding[0], dilation[0])
    y = apply(Fold(window, (sides[0], columns)), taps.transpose(0, 5, 1, 2, 3, 4))
    y = y.transpose(0, 2, 3, 1).reshape(count, *sides, groups * filters)
    return conv.with_bias(op, y.transpose(0, 4, 1, 2, 3), bias)
