"""Convolution. It and its two gradients are each other's gradients, so any order follows."""

from collections.abc import Sequence
from typing import Any

from ...kernels.conv import plan_conv, plan_conv_input_gradient, plan_conv_weight_gradient
from ...kernels.layout import Ints
from ...kernels.plan import Buffer, Plan
from ...kernels.window import Pair, Window
from ..dispatch import Call, Gradients, apply
from ..tensor import Tensor
from .arguments import (
    as_choice,
    as_count,
    as_pair,
    check_floats,
    check_images,
    check_shape,
    tensor_argument,
)
from .arrange import pad
from .converting import Gemm, Rounding, checked_rounding, gradient
from .matmul import allows_tf32
from .reduce import Sum
from .views import expand_dims, reshape, squeeze


class Convolution(Gemm):
    window: Window
    groups: int
    tf32: bool

    def output(self, x: Tensor, w: Tensor, dy: Any) -> Tensor:
        return Conv(self.window, self.groups, self.tf32).gradient(x, w, None, of=[dy])

    def input_gradient(self, dy: Tensor, w: Tensor, x: Any) -> Tensor:
        op = ConvInputGradient(self.window, self.groups, self.tf32, x.shape)
        return op.gradient(dy, w, of=[x])

    def weight_gradient(self, x: Tensor, dy: Tensor, w: Any) -> Tensor:
        return ConvWeightGradient(self.window, self.groups, self.tf32).gradient(x, dy, of=[w])


class Conv(Convolution):
    def plan(
        self,
        plan: Plan,
        x: Buffer,
        w: Buffer,
        bias: Buffer | None,
        rounding: Rounding | None = None,
    ) -> Buffer:
        rounding = checked_rounding("conv2d", rounding, inp=x, weight=w, bias=bias)
        check_images("conv2d", x)
        if self.groups < 1 or w.shape[0] % self.groups:
            raise ValueError(
                f"conv2d: {w.shape[0]} filters do not divide into {self.groups} groups"
            )
        if x.shape[1] != w.shape[1] * self.groups:
            raise ValueError(
                f"conv2d: the input {x.shape} has {x.shape[1]} channels, but the weight {w.shape} "
                f"with groups={self.groups} needs {w.shape[1] * self.groups}"
            )
        if min(self.window.positions(*x.shape[2:])) < 1 or min(self.window.size) < 1:
            raise ValueError(f"conv2d: {self.window} does not fit the input {x.shape}")
        check_shape("conv2d", "the bias", bias, w.shape[:1])
        epilogue = rounding.epilogue(bias and bias.view((*bias.shape, 1, 1), (*bias.strides, 0, 0)))
        return plan_conv(plan, x, w, self.window, self.groups, self.tf32, epilogue, rounding.dtype)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        x, w, bias = call.inputs
        return (
            self.input_gradient(dy, w, x) if call.wanted[0] else None,
            self.weight_gradient(x, dy, w) if call.wanted[1] else None,
            gradient(Sum((0, 2, 3), False), dy, of=[bias]) if call.wanted[2] else None,
        )


class ConvInputGradient(Convolution):
    shape: Ints

    def plan(self, plan: Plan, dy: Buffer, w: Buffer, rounding: Rounding | None = None) -> Buffer:
        rounding = checked_rounding("conv_transpose2d", rounding, inp=dy, weight=w)
        settings = self.window, self.groups, self.tf32, rounding.epilogue(), rounding.dtype
        return plan_conv_input_gradient(plan, dy, w, self.shape, *settings)

    def backward(self, call: Call, ddx: Tensor) -> Gradients:
        dy, w = call.inputs
        return (
            self.output(ddx, w, dy) if call.wanted[0] else None,
            self.weight_gradient(ddx, dy, w) if call.wanted[1] else None,
        )


class ConvWeightGradient(Convolution):
    def plan(self, plan: Plan, x: Buffer, dy: Buffer, rounding: Rounding | None = None) -> Buffer:
        rounding = rounding or Rounding(x.dtype)
        settings = self.window, self.groups, self.tf32, rounding.dtype, rounding.result()
        return plan_conv_weight_gradient(plan, x, dy, *settings)

    def backward(self, call: Call, ddw: Tensor) -> Gradients:
        x, dy = call.inputs
        return (
            self.input_gradient(dy, ddw, x) if call.wanted[0] else None,
            self.output(x, ddw, dy) if call.wanted[1] else None,
        )


def per_channel(vector: Any, like: Tensor) -> Any:
    """One value a channel as `(C,)`, also from MegEngine's `(1, C, 1, 1)`. None stays None."""
    if vector is None:
        return None
    vector = tensor_argument(vector, like)
    return reshape(vector, -1) if vector.ndim > 1 and vector.size == vector.shape[1] else vector


def with_bias(op: str, y: Tensor, bias: Any) -> Tensor:
    """Adds a value for each channel of (N, O, ...), if there are any."""
    if (bias := per_channel(bias, y)) is None:
        return y
    check_shape(op, "the bias", bias, y.shape[1:2])
    return y + reshape(bias.astype(y.dtype), (len(bias),) + (1,) * (y.ndim - 2))


def ungrouped(op: str, weight: Any, like: Tensor, groups: int, axes: str) -> Tensor:
    """The weight with these axes, also from MegEngine's shape, which starts with the groups."""
    weight, ndim = tensor_argument(weight, like), len(axes.split())
    if weight.ndim == ndim + 1 and weight.shape[0] == groups:
        weight = weight.flatten(0, 1)
    if weight.ndim != ndim:
        raise ValueError(f"{op}: the weight must have the shape ({axes}), got {weight.shape}")
    return weight


def as_window(op: str, size: Ints, stride: Any, padding: Any, dilation: Any) -> Window:
    stride, padding = as_pair(op, "stride", stride), as_pair(op, "padding", padding, least=0)
    return Window((size[-2], size[-1]), stride, padding, as_pair(op, "dilation", dilation))


def padded_after(x: Tensor, counts: Sequence[int]) -> Tensor:
    """With so many zeros after each side of (N, C, ...)."""
    return pad(x, [(0, n) for n in (0, 0, *counts)]) if any(counts) else x


def padding_pairs(op: str, padding: Any, sides: Ints, *window: Ints) -> list[Pair]:
    """(before, after) for each side, given the window's size, stride and dilation."""
    if isinstance(padding, tuple) and len(padding) == len(sides) == 3:
        return [(n, n) for n in padding]
    if not isinstance(padding, str):
        return [(n, n) for n in as_pair(op, "padding", padding, least=0)[: len(sides)]]
    if as_choice(op, "padding", padding, ("same", "valid")) == "valid":
        return [(0, 0)] * len(sides)
    totals = (
        max(0, gap * (size - 1) - (n - 1) % step)
        for n, size, step, gap in zip(sides, *window, strict=True)
    )
    return [(total // 2, total - total // 2) for total in totals]


def with_named_padding(op: str, x: Tensor, padding: str, *window: Ints) -> tuple[Tensor, Any]:
    """The kernels pad both ends alike, so an odd row or column is added to the input."""
    pairs = padding_pairs(op, padding, x.shape[2:], *window)
    return padded_after(x, [after - before for before, after in pairs]), [n for n, _ in pairs]


def check_input(op: str, x: Tensor, weight: Tensor, groups: int, channels: int, sides: str) -> None:
    if x.ndim != weight.ndim or x.shape[1] != channels:
        raise ValueError(
            f"{op}: the weight {weight.shape} with groups={groups} needs an input of shape "
            f"(N, {channels}, {sides}), got {x.shape}"
        )


def transposed_sides(op: str, blamed: Any, x: Tensor, extra: Ints, *window: Ints) -> list[int]:
    """The output's, given its padding and the window's size, stride, padding and dilation."""
    if any(n >= max(step, gap) for n, _, step, _, gap in zip(extra, *window, strict=True)):
        raise ValueError(f"{op}: output_padding {extra} must be below the stride or the dilation")
    sides = [
        (n - 1) * step - 2 * margin + gap * (size - 1) + more + 1
        for n, more, size, step, margin, gap in zip(x.shape[2:], extra, *window, strict=True)
    ]
    if min(*sides, *x.shape[2:], *window[0]) < 1:
        raise ValueError(f"{op}: {blamed} leaves nothing of the input {x.shape}")
    return sides


def conv2d(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates (N, C, H, W) with (O, C / groups, kh, kw) -> (N, O, H', W').

    `stride`, `padding` and `dilation` are each an integer or (height, width). The bias is (O,).
    `padding` may be "valid", or "same", which gives ceil(H / stride) rows.
    A grouped weight may also have MegEngine's shape, (groups, O / groups, C / groups, kh, kw).

    H' is `(H + 2 * padding - dilation * (kh - 1) - 1) // stride + 1`. With one group,
    `out[n, o, i, j] = sum(sliding_window(inp)[n, :, i, j] * weight[o]) + bias[o]`.

    >>> F.conv2d(Tensor([[[[1.0, 2.0, 3.0]]]]), Tensor([[[[1.0, 10.0]]]])).tolist()
    [[[[21.0, 32.0]]]]
    """
    inp = tensor_argument(inp, weight)
    weight = ungrouped("conv2d", weight, inp, groups, "O, C, kh, kw")
    if isinstance(padding, str):
        check_images("conv2d", inp)
        size, stride, _, dilation = as_window("conv2d", weight.shape, stride, 0, dilation)
        inp, padding = with_named_padding("conv2d", inp, padding, size, stride, dilation)
    window = as_window("conv2d", weight.shape, stride, padding, dilation)
    return apply(Conv(window, groups, allows_tf32()), inp, weight, per_channel(bias, inp))


def conv1d(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates (N, C, L) with (O, C / groups, k) -> (N, O, L'). See `conv2d`."""
    inp = tensor_argument(inp, weight)
    weight = ungrouped("conv1d", weight, inp, groups, "O, C, k")
    check_floats("conv1d", inp=inp)
    check_input("conv1d", inp, weight, groups, weight.shape[1] * groups, "L")
    stride = 1, as_count("conv1d", "stride", stride, least=1)
    dilation = 1, as_count("conv1d", "dilation", dilation, least=1)
    padding = padding if isinstance(padding, str) else (0, as_count("conv1d", "padding", padding))
    inp, weight = expand_dims(inp, 2), expand_dims(weight, 2)
    return squeeze(conv2d(inp, weight, bias, stride, padding, dilation, groups), 2)


def conv_transpose2d(
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv2d`: (N, C, H, W) with (C, O / groups, kh, kw) -> (N, O, H', W').

    H' is (H - 1) * stride - 2 * padding + dilation * (kh - 1) + output_padding + 1.
    """
    op, x = "conv_transpose2d", tensor_argument(inp, weight)
    weight = ungrouped(op, weight, x, groups, "C, O, kh, kw")
    check_images(op, x)
    if groups < 1 or x.shape[1] != len(weight) or len(weight) % groups:
        raise ValueError(
            f"{op}: the input {x.shape} does not fit the weight {weight.shape} with groups={groups}"
        )
    window = as_window(op, weight.shape, stride, padding, dilation)
    extra = as_pair(op, "output_padding", output_padding, least=0)
    sides = transposed_sides(op, window, x, extra, *window)
    shape = (len(x), weight.shape[1] * groups, *sides)
    # An output padding of a whole stride makes room for windows that the input lacks.
    x = padded_after(x, [more // step for more, step in zip(extra, window.stride, strict=True)])
    y = apply(ConvInputGradient(window, groups, allows_tf32(), shape), x, weight)
    return with_bias(op, y, bias)
