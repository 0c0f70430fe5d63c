"""Sliding windows. Cutting patches and adding them back are each other's gradients."""

from typing import Any

from ...kernels.dtypes import bool_
from ...kernels.patches import plan_fold, plan_unfold
from ...kernels.window import Pair, Window
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Tensor
from .arguments import as_pair, check_axes, check_images, tensor_argument
from .conv import as_window, with_bias
from .matmul import matmul


class Unfold(Op):
    window: Window

    planner = plan_unfold

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (apply(Fold(self.window, call.inputs[0].shape[2:]), dy),)


class Fold(Op):
    window: Window
    size: Pair

    planner = plan_fold

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        return (apply(Unfold(self.window), dy),)


def _window(op: str, image: Any, size: Any, padding: Any, stride: Any, dilation: Any) -> Window:
    window = as_window(op, as_pair(op, "kernel_size", size), stride, padding, dilation)
    if min(window.positions(*image)) < 1:
        raise ValueError(f"{op}: {window} does not fit an image of {tuple(image)}")
    return window


def sliding_window(
    inp: Tensor, kernel_size: Any, padding: Any = 0, stride: Any = 1, dilation: Any = 1
) -> Tensor:
    """The patch at each position of a window: (N, C, H, W) -> (N, C, H', W', kh, kw).

    `out[n, c, i, j, r, s] = inp[n, c, i * stride + r * dilation - padding, ...]`, and the padding
    is zeros. Each setting is an integer or (height, width).

    >>> F.sliding_window(Tensor([[[[1, 2, 3]]]]), (1, 2))[0, 0, 0].tolist()
    [[[1, 2]], [[2, 3]]]
    """
    x = tensor_argument(inp)
    check_images("sliding_window", x)
    window = _window("sliding_window", x.shape[2:], kernel_size, padding, stride, dilation)
    return apply(Unfold(window), x)


def sliding_window_transpose(
    inp: Tensor,
    output_size: Any,
    kernel_size: Any,
    padding: Any = 0,
    stride: Any = 1,
    dilation: Any = 1,
) -> Tensor:
    """Adds patches into their places: (N, C, H', W', kh, kw) -> (N, C, *output_size).

    `out[n, c, i * stride + r * dilation - padding, ...] += inp[n, c, i, j, r, s]`.

    >>> patches = Tensor([[1, 2], [10, 20]]).reshape(1, 1, 1, 2, 1, 2)
    >>> F.sliding_window_transpose(patches, (1, 3), (1, 2)).tolist()
    [[[[1, 12, 20]]]]
    """
    op, x = "sliding_window_transpose", tensor_argument(inp)
    size = as_pair(op, "output_size", output_size)
    window = _window(op, size, kernel_size, padding, stride, dilation)
    if x.shape[2:] != (needed := (*window.positions(*size), *window.size)):
        listed = ", ".join(map(str, needed))
        raise ValueError(f"{op}: an output of {size} needs (N, C, {listed}), got {x.shape}")
    if x.dtype == bool_:
        raise TypeError(f"{op}: cannot add bools: convert with x.astype(dtype)")
    return apply(Fold(window, size), x)


def local_conv2d(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
) -> Tensor:
    """`conv2d` with filters of its own at each position: (N, C, H, W) -> (N, O, H', W').

    The weight is (groups, H', W', C / groups, kh, kw, O / groups), and the bias (O,). With one
    group, `out[n, o, i, j] = sum(sliding_window(inp)[n, :, i, j] * weight[0, i, j, ..., o])`.

    >>> weight = Tensor([10.0, 100.0]).reshape(1, 1, 2, 1, 1, 1, 1)
    >>> F.local_conv2d(Tensor([[[[1.0, 2.0]]]]), weight).tolist()
    [[[[10.0, 200.0]]]]
    """
    op, x, weight = "local_conv2d", tensor_argument(inp, weight), tensor_argument(weight, inp)
    check_images(op, x)
    check_axes(op, "the weight", weight, "groups, H', W', C, kh, kw, O")
    groups, down, across, channels, rows, columns, filters = weight.shape
    window = _window(op, x.shape[2:], (rows, columns), padding, stride, dilation)
    positions = window.positions(*x.shape[2:])
    if (x.shape[1], positions) != (groups * channels, (down, across)):
        raise ValueError(
            f"{op}: the input {x.shape} has {x.shape[1]} channels and {positions} positions, but "
            f"the weight {weight.shape} is for {groups * channels} and {(down, across)}"
        )
    # Each weight is used once a sample, so it is they that bound the time, and not the patches.
    patches = apply(Unfold(window), x).reshape(len(x), groups, channels, *positions, rows, columns)
    y = matmul(patches.transpose(1, 3, 4, 0, 2, 5, 6).flatten(4), weight.flatten(3, 5))
    y = y.transpose(3, 0, 4, 1, 2).reshape(len(x), groups * filters, *positions)
    return with_bias(op, y, bias)
