"""The reference workloads in PyTorch, with the same keys."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn


def perceptron(*widths: int) -> Any:
    layers = [x for pair in pairwise(widths) for x in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> tuple[Any, Any]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def cnn() -> Any:
    stages = [(*conv_norm(*pair, 3), nn.ReLU(), nn.MaxPool2d(2)) for pair in [(1, 32), (32, 64)]]
    return nn.Sequential(*(nn.Sequential(*x) for x in stages), perceptron(3136, 128, 10))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        first, second = conv_norm(inputs, outputs, 3, stride), conv_norm(outputs, outputs, 3)
        self.body = nn.Sequential(*first, nn.ReLU(), *second)
        self.shortcut = nn.Sequential(*conv_norm(inputs, outputs, 1, 2) if stride == 2 else ())

    def forward(self, x: Any) -> Any:
        return torch.relu(self.body(x) + self.shortcut(x))


class ResNet20(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(*conv_norm(3, 16, 3), nn.ReLU())
        widths = 16, 16, 16, 16, 32, 32, 32, 64, 64, 64
        self.blocks = nn.Sequential(*(Block(*pair) for pair in pairwise(widths)))
        self.head = nn.Linear(64, 10)

    def forward(self, x: Any) -> Any:
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class GptBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(128)
        self.attention = nn.MultiheadAttention(128, 4, batch_first=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)
        )

    def forward(self, x: Any) -> Any:
        # The module's own forward would go through a sequence-first copy and a dense mask.
        weights = self.attention
        packed = nn.functional.linear(self.norm(x), weights.in_proj_weight, weights.in_proj_bias)
        q, k, v = (part.unflatten(2, (4, 32)).transpose(1, 2) for part in packed.split(128, 2))
        heads = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + weights.out_proj(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, 128), nn.Parameter(torch.zeros(64, 128))
        self.blocks = nn.Sequential(*(GptBlock() for _ in range(4)))
        self.norm, self.head = nn.LayerNorm(128), nn.Linear(128, 256)

    def forward(self, tokens: Any) -> Any:
        return self.head(self.norm(self.blocks(self.tokens(tokens.long()) + self.positions)))


momentum_sgd = partial(torch.optim.SGD, momentum=0.9)

TWINS: dict[str, tuple[Any, Any]] = {
    "xor": (lambda: perceptron(2, 14, 14, 2), momentum_sgd),
    "mlp": (lambda: perceptron(784, 256, 128, 100, 10), torch.optim.AdamW),
    "cnn": (cnn, momentum_sgd),
    "resnet": (ResNet20, momentum_sgd),
    "gpt": (Gpt, torch.optim.AdamW),
}
