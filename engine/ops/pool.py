"""Pooling. Given where the maxima were, it is linear, and unpooling is its transpose."""

from typing import Any

from ...kernels import pool
from ...kernels.layout import Ints
from ...kernels.window import Window
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Tensor
from .arguments import as_pair, check_floats, check_images, tensor_argument

_AVERAGES = {"average_count_exclude_padding": pool.AVERAGE, "average": pool.AVERAGE_WITH_PADDING}


class MaxPool(Op):
    window: Window

    outputs = "maxima", "winners"
    saved = ("winners",)
    planner = pool.plan_max_pool

    def backward(self, call: Call, dy: Tensor, _: None) -> Gradients:
        return (apply(Unpool(self.window, pool.PICK, call.inputs[0].shape), dy, call.outputs[1]),)


class Pool(Op):
    window: Window
    mode: Any

    saved = ("winners",)
    planner = pool.plan_pool

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        x, winners = call.inputs
        return (apply(Unpool(self.window, self.mode, x.shape), dy, winners),)


class Unpool(Op):
    window: Window
    mode: Any
    shape: Ints

    saved = ("winners",)
    planner = pool.plan_unpool

    def backward(self, call: Call, ddx: Tensor) -> Gradients:
        return (apply(Pool(self.window, self.mode), ddx, call.inputs[1]),)


def _window(op: str, x: Tensor, kernel_size: Any, stride: Any, padding: Any) -> Window:
    check_floats(op, inp=x)
    check_images(op, x)
    size = as_pair(op, "kernel_size", kernel_size)
    stride = size if stride is None else as_pair(op, "stride", stride)
    window = Window(size, stride, as_pair(op, "padding", padding, least=0))
    if window.padding[0] >= size[0] or window.padding[1] >= size[1]:
        raise ValueError(f"{op}: the padding {padding} must be less than the window {size}")
    if min(window.positions(*x.shape[2:])) < 1 or 0 in x.shape[2:]:
        raise ValueError(f"{op}: a window of {size} does not fit the input {x.shape}")
    return window


def max_pool2d(inp: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0) -> Tensor:
    """The maximum of each window of (N, C, H, W). The stride defaults to the window's size.

    NaN passes through, and the first of equal maxima gets the gradient.

    The result is (N, C, H', W'), where H' is `(H + 2 * padding - kh) // stride + 1`.

    >>> F.max_pool2d(Tensor([[[[1.0, 3.0, 5.0, 4.0]]]]), (1, 2)).tolist()
    [[[[3.0, 5.0]]]]
    """
    inp = tensor_argument(inp)
    return apply(MaxPool(_window("max_pool2d", inp, kernel_size, stride, padding)), inp)[0]


def avg_pool2d(
    inp: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    mode: str = "average_count_exclude_padding",
) -> Tensor:
    """The mean of each window of (N, C, H, W). `mode="average"` counts the padding as zeros.

    The stride's default and the result's shape are as in `max_pool2d`.
    """
    if mode.lower() not in _AVERAGES:
        raise ValueError(f"avg_pool2d: the mode must be {' or '.join(_AVERAGES)}, got {mode!r}")
    inp = tensor_argument(inp)
    window = _window("avg_pool2d", inp, kernel_size, stride, padding)
    return apply(Pool(window, _AVERAGES[mode.lower()]), inp, None)
