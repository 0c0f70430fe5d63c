"""`summary`, a table of a model's layers."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..engine.autodiff.onlooker import Onlooker
from ..engine.autodiff.tape import no_grad
from ..engine.dispatch import Op
from ..engine.mutation import version
from ..engine.nested import leaves, map_leaves
from ..engine.tensor import Tensor
from ..kernels.layout import Ints
from ..nn import Module


@dataclass
class Layer:
    """One call of a module. Its parameters and FLOPs include those of the modules within it."""

    name: str
    kind: str
    depth: int
    parameters: int
    shapes: list[Ints] = field(default_factory=list)  # of its outputs
    flops: int = 0


@dataclass
class Summary:
    """The layers in the order of their calls, with the whole model first."""

    layers: list[Layer]
    parameters: int
    trainable: int
    flops: int

    def __repr__(self) -> str:
        rows = [("layer", "output", "parameters", "FLOPs")]
        for x in self.layers:
            title = "  " * x.depth + (f"{x.name} ({x.kind})" if x.name else x.kind)
            shapes = " ".join(map(str, x.shapes[:2])) + " ..." * (len(x.shapes) > 2)
            rows.append((title, shapes, f"{x.parameters:,}", f"{x.flops:,}"))
        a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [f"{w:<{a}}  {x:<{b}}  {y:>{c}}  {z:>{d}}" for w, x, y, z in rows]
        total = (
            f"{self.parameters:,} parameters, {self.trainable:,} trainable; {self.flops:,} FLOPs"
        )
        return "\n".join([*lines, total])


def _multiply_adds(op: Op, inputs: Sequence[Any], y: Tensor) -> int:
    if op.name in ("Linear", "Matmul"):
        return y.size * inputs[0].shape[-1]
    if op.name in ("Conv", "ConvInputGradient"):  # the second is the transposed convolution
        return (y if op.name == "Conv" else inputs[0]).size * math.prod(inputs[1].shape[1:])
    if op.name == "Attention":  # its last inputs are q, k and v, or one stack of them
        *_, keys, value_width = inputs[-1].shape
        return math.prod(y.shape[:-1]) * keys * (inputs[5].shape[-1] + value_width)
    return 0


class _Counter(Onlooker):
    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        self._open: list[Layer] = []

    def enter(self, name: str, module: Module, inputs: Any) -> None:
        parameters = sum(p.size for p in module.parameters())
        self._open.append(Layer(name, module._kind(), len(self._open), parameters))
        self.layers.append(self._open[-1])

    def leave(self, module: Module, inputs: Any, outputs: Any) -> None:
        self._open.pop().shapes = [y.shape for y in leaves(outputs) if isinstance(y, Tensor)]

    def record(self, op: Op, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        for layer in self._open if outputs else ():
            layer.flops += 2 * _multiply_adds(op, inputs, outputs[0])


def _restore(module: Module, before: dict[str, Any]) -> None:
    for name in ("training", "_hooks"):
        if name in before:
            vars(module)[name] = before[name]
        else:
            vars(module).pop(name, None)
    version.bump()


def summary(model: Module, /, *args: Any, **kwargs: Any) -> Summary:
    """Runs `model(*args, **kwargs)` in evaluation mode, and lists the modules that it calls.

        print(tilegrad.summary(model, x))

    Each of the result's `layers` has a `name`, a `kind`, the `shapes` of its outputs, `parameters`
    and `flops`. The last are those of the forward products, convolutions and attention, at two
    for a multiply-add. The result has the totals `parameters`, `trainable` and `flops`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"summary: needs a Module, got a {type(model).__name__}")
    args, kwargs = map_leaves(
        lambda x: Tensor(x) if hasattr(x, "__dlpack__") and not isinstance(x, Tensor) else x,
        (args, kwargs),
    )
    with ExitStack() as stack, no_grad(), _Counter() as counter:
        for name, module in model.named_modules():
            stack.callback(_restore, module, dict(vars(module)))
            stack.enter_context(module.register_forward_pre_hook(partial(counter.enter, name)))
            stack.enter_context(module.register_forward_hook(counter.leave))
        model.eval()
        model(*args, **kwargs)
    whole = counter.layers[0]
    trainable = sum(p.size for p in model.parameters() if p.requires_grad)
    return Summary(counter.layers, whole.parameters, trainable, whole.flops)
