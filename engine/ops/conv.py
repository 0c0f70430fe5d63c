"""Convolution. It and its two gradients are each other's gradients, so any order follows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...kernels.conv import plan_conv, plan_conv_input_gradient, plan_conv_weight_gradient
from ...kernels.layout import Ints
from ...kernels.plan import Buffer, Plan
from ...kernels.window import Window
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Tensor
from .arguments import as_pair, check_floats, check_images, tensor_argument
from .matmul import allows_tf32, bias_epilogue, other_factors
from .reduce import sum
from .views import reshape


@dataclass(frozen=True)
class Convolution(Op):
    window: Window
    groups: int
    tf32: bool

    def saves(self, wanted: Sequence[bool]) -> Collection[int]:
        return other_factors(wanted)

    def output(self, x: Tensor, w: Tensor) -> Tensor:
        return apply(Conv(self.window, self.groups, self.tf32), x, w, None)

    def input_gradient(self, dy: Tensor, w: Tensor, shape: Ints) -> Tensor:
        return apply(ConvInputGradient(self.window, self.groups, self.tf32, shape), dy, w)

    def weight_gradient(self, x: Tensor, dy: Tensor) -> Tensor:
        return apply(ConvWeightGradient(self.window, self.groups, self.tf32), x, dy)


class Conv(Convolution):
    def plan(self, plan: Plan, x: Buffer, w: Buffer, bias: Buffer | None) -> Buffer:
        check_floats("conv2d", inp=x, weight=w, bias=bias)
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
        if bias and bias.shape != w.shape[:1]:
            raise ValueError(
                f"conv2d: the bias must have the shape {w.shape[:1]}, got {bias.shape}"
            )
        epilogue = bias_epilogue(bias and bias.view((*bias.shape, 1, 1), (*bias.strides, 0, 0)))
        return plan_conv(plan, x, w, self.window, self.groups, self.tf32, epilogue)

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        x, w, _ = call.inputs
        return (
            self.input_gradient(dy, w, x.shape) if call.wanted[0] else None,
            self.weight_gradient(x, dy) if call.wanted[1] else None,
            sum(dy, (0, 2, 3)) if call.wanted[2] else None,
        )


@dataclass(frozen=True)
class ConvInputGradient(Convolution):
    shape: Ints

    def plan(self, plan: Plan, dy: Buffer, w: Buffer) -> Buffer:
        return plan_conv_input_gradient(
            plan, dy, w, self.shape, self.window, self.groups, self.tf32
        )

    def backward(self, call: Call, ddx: Tensor) -> Gradients:
        dy, w = call.inputs
        return (
            self.output(ddx, w) if call.wanted[0] else None,
            self.weight_gradient(ddx, dy) if call.wanted[1] else None,
        )


class ConvWeightGradient(Convolution):
    def plan(self, plan: Plan, x: Buffer, dy: Buffer) -> Buffer:
        return plan_conv_weight_gradient(plan, x, dy, self.window, self.groups, self.tf32)

    def backward(self, call: Call, ddw: Tensor) -> Gradients:
        x, dy = call.inputs
        return (
            self.input_gradient(dy, ddw, x.shape) if call.wanted[0] else None,
            self.output(x, ddw) if call.wanted[1] else None,
        )


def per_channel(vector: Any, like: Tensor) -> Any:
    """One value a channel as `(C,)`, also from MegEngine's `(1, C, 1, 1)`. None stays None."""
    if vector is None:
        return None
    vector = tensor_argument(vector, like)
    return reshape(vector, -1) if vector.ndim > 1 and vector.size == vector.shape[1] else vector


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
    A grouped weight may also have MegEngine's shape, (groups, O / groups, C / groups, kh, kw).
    """
    inp, weight = tensor_argument(inp, weight), tensor_argument(weight, inp)
    if weight.ndim == 5 and weight.shape[0] == groups:
        weight = weight.flatten(0, 1)
    if weight.ndim != 4:
        raise ValueError(
            f"conv2d: the weight must have the shape (O, C, kh, kw), got {weight.shape}"
        )
    window = Window(
        (weight.shape[2], weight.shape[3]),
        as_pair("conv2d", "stride", stride),
        as_pair("conv2d", "padding", padding, least=0),
        as_pair("conv2d", "dilation", dilation),
    )
    return apply(Conv(window, groups, allows_tf32()), inp, weight, per_channel(bias, inp))
