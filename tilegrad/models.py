"""The reference workloads, which the command line, the tests and the benchmarks share.

Each network takes the shape of one sample and the number of classes, and returns logits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from . import functional as F
from . import nn, optim, random
from .engine.tensor import Parameter, Tensor

__all__ = ["WORKLOADS", "Workload", "cnn", "gpt", "mlp", "resnet", "tabular", "xor"]

Shape = tuple[int, ...]


def _perceptron(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def xor(shape: Shape = (2,), classes: int = 2) -> nn.Module:
    """Linear layers with two hidden ones of width 14."""
    return _perceptron(math.prod(shape), 14, 14, classes)


def mlp(shape: Shape = (784,), classes: int = 10) -> nn.Module:
    """Linear layers with hidden ones of widths 256, 128 and 100."""
    return _perceptron(math.prod(shape), 256, 128, 100, classes)


class Tabular(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear, self.deep = nn.Linear(inputs, outputs), _perceptron(inputs, 128, 128, outputs)
        # More inputs give more ways to fit noise, and a squared error is steeper than a log loss.
        self._strength = (3.0 if outputs == 1 else 1.4) * math.sqrt(min(inputs, 30))

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.flatten(1)) + self.deep(x)

    def penalty(self) -> Tensor:
        deep = sum(F.square(p).sum() for p in self.deep.parameters() if p.ndim == 2)
        return 0.5 * F.square(self.linear.weight).sum() + self._strength * deep


def tabular(shape: Shape, classes: int) -> Tabular:
    """A linear layer beside two hidden ones of width 128. One class means a value to predict.

    Add its `penalty()`, divided by the number of training samples, to the loss. That holds the
    hidden layers back far more, so the model stays linear until the data shows that it is not.
    """
    return Tabular(math.prod(shape), classes)


def _check_images(model: str, shape: Shape, least: int) -> None:
    if len(shape) != 3 or min(shape[1:]) < least:
        needs = f"images of at least {least}x{least} pixels, as (channels, height, width)"
        raise ValueError(f"{model} needs {needs}, but a sample has the shape {shape}")


def _conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


def cnn(shape: Shape = (1, 28, 28), classes: int = 10) -> nn.Module:
    """Two rounds of convolution, batch norm, ReLU and max pooling, then two linear layers."""
    _check_images("cnn", shape, 4)
    channels, height, width = shape
    return nn.Sequential(
        nn.Sequential(*_conv_norm(channels, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Sequential(*_conv_norm(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        _perceptron(64 * (height // 4) * (width // 4), 128, classes),
    )


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *_conv_norm(inputs, outputs, 3, stride), nn.ReLU(), *_conv_norm(outputs, outputs, 3)
        )
        self.shortcut = nn.Sequential(
            *(_conv_norm(inputs, outputs, 1, stride) if stride > 1 else [])
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


class _ResNet(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        widths = [16] * 4 + [32] * 3 + [64] * 3
        self.stem = nn.Sequential(*_conv_norm(channels, 16, 3), nn.ReLU())
        self.blocks = nn.Sequential(*(_Residual(*pair) for pair in pairwise(widths)))
        self.head = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


def resnet(shape: Shape = (3, 32, 32), classes: int = 10) -> nn.Module:
    """ResNet-20, with 1x1 convolutions on the shortcuts that change the width."""
    _check_images("resnet", shape, 1)
    return _ResNet(shape[0], classes)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiHeadAttention(width, heads)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        x = x + self.attention(normed, normed, normed, is_causal=True)[0]
        return x + self.mlp(x)


class _GPT(nn.Module):
    def __init__(self, context: int, tokens: int, width: int = 128) -> None:
        super().__init__()
        self.tokens = nn.Embedding(tokens, width)
        self.positions = Parameter(random.normal(size=(context, width)))
        self.blocks = nn.Sequential(*(_Block(width, heads=4) for _ in range(4)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, tokens)

    def forward(self, tokens: Tensor) -> Tensor:
        context = len(self.positions)
        if tokens.ndim != 2 or tokens.shape[1] > context:
            raise ValueError(f"gpt needs tokens as (N, L) with L <= {context}, got {tokens.shape}")
        length = tokens.shape[1]
        x = self.tokens(tokens) + (self.positions[:length] if length < context else self.positions)
        return self.head(self.norm(self.blocks(x)))


def gpt(shape: Shape = (64,), classes: int = 256) -> nn.Module:
    """A causal transformer: tokens (N, L) -> the logits of each next token, (N, L, classes).

    `shape` holds the longest L. The loss is `F.cross_entropy(logits, labels, axis=-1)`.
    """
    return _GPT(shape[0], classes)


@dataclass(frozen=True)
class Workload:
    """A network with the data shape, batch size and optimizer that it is measured with."""

    network: Callable[..., nn.Module]
    shape: Shape
    classes: int
    batch_size: int
    optimizer: Callable[..., optim.Optimizer]  # called with the parameters and `lr`
    lr: float
    tokens: bool = False  # whether a sample is class numbers, with a label for each


_MOMENTUM_SGD = partial(optim.SGD, momentum=0.9)

WORKLOADS = {
    "xor": Workload(xor, (2,), 2, 64, _MOMENTUM_SGD, 0.05),
    "mlp": Workload(mlp, (784,), 10, 256, optim.AdamW, 0.003),
    "cnn": Workload(cnn, (1, 28, 28), 10, 128, _MOMENTUM_SGD, 0.03),
    "resnet": Workload(resnet, (3, 32, 32), 10, 128, _MOMENTUM_SGD, 0.1),
    "gpt": Workload(gpt, (64,), 256, 32, optim.AdamW, 0.003, tokens=True),
}
