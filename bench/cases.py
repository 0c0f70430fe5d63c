"""The cases of the kernel benchmark: the shapes of the reference workloads, and large ones."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional as T

import tilegrad.functional as F

Shape = tuple[int, ...]


class Case(NamedTuple):
    """Two functions of float operands of these shapes, then of integers below `labels[0]`."""

    name: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    shapes: list[Shape]
    flops: float = 0  # of the forward pass, for an op that arithmetic bounds
    labels: tuple[int, Shape] | None = None
    backward_flops: float = 2  # as a multiple of the forward pass's


def _text(*sizes: int) -> str:
    return "x".join(map(str, sizes))


def _linear(m: int, k: int, n: int) -> Case:
    return Case(
        f"linear {_text(m, k, n)}", F.linear, T.linear, [(m, k), (n, k), (n,)], 2 * m * k * n
    )


def _conv(n: int, c: int, side: int, filters: int, stride: int = 1, groups: int = 1) -> Case:
    options: dict[str, Any] = {"stride": stride, "padding": 1, "groups": groups}
    weight = (filters, c // groups, 3, 3)
    return Case(
        f"{'depthwise' if groups > 1 else 'conv'} {_text(n, c, side, side)}>{filters}/{stride}",
        lambda x, w: F.conv2d(x, w, **options),
        lambda x, w: T.conv2d(x, w, **options),
        [(n, c, side, side), weight],
        2 * n * (side // stride) ** 2 * math.prod(weight),
    )


def _attention(batch: int, heads: int, length: int, size: int) -> Case:
    return Case(
        f"attention {_text(batch, heads, length, size)}",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda q, k, v: T.scaled_dot_product_attention(q, k, v, is_causal=True),
        [(batch, heads, length, size)] * 3,
        2 * batch * heads * length**2 * size,
        backward_flops=2.5,
    )


def _on_rows(rows: int, width: int) -> Iterator[Case]:
    x, row, size = (rows, width), (width,), _text(rows, width)
    yield Case(f"add {size}", F.add, torch.add, [x, row])
    yield Case(f"gelu {size}", F.gelu, T.gelu, [x])
    yield Case(f"transpose {size}", lambda x: x.T.reshape(-1), lambda x: x.T.reshape(-1), [x])
    yield Case(f"sum {size}", lambda x: x.sum(0), lambda x: x.sum(0), [x])
    yield Case(f"softmax {size}", lambda x: F.softmax(x, 1), lambda x: x.softmax(1), [x])
    yield Case(
        f"cross_entropy {size}", F.cross_entropy, T.cross_entropy, [x], labels=(width, (rows,))
    )
    yield Case(
        f"layer_norm {size}",
        lambda x, w, b: F.layer_norm(x, row, True, w, b),
        lambda x, w, b: T.layer_norm(x, row, w, b),
        [x, row, row],
    )
    yield Case(f"cumsum {size}", lambda x: F.cumsum(x, 1), lambda x: x.cumsum(1), [x])
    yield Case(
        f"embedding {size}",
        lambda w, i: F.embedding(i, w),
        lambda w, i: T.embedding(i, w),
        [(256, width)],
        labels=(256, (rows,)),
    )


def _on_images(*x: int) -> Iterator[Case]:
    yield Case(
        f"batch_norm {_text(*x)}",
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        lambda x, w, b: T.batch_norm(x, None, None, w, b, training=True),
        [x, x[1:2], x[1:2]],
    )
    yield Case(
        f"max_pool {_text(*x)}", lambda x: F.max_pool2d(x, 2), lambda x: T.max_pool2d(x, 2), [x]
    )


def cases(on_gpu: bool, quick: bool) -> Iterator[Case]:
    yield _linear(64, 14, 14)
    if quick:
        yield from (_conv(2, 16, 8, 16), *_on_rows(64, 16))
        return
    large = 4096 if on_gpu else 1024
    square = (large, large)
    yield Case(
        f"matmul {_text(large, large, large)}", F.matmul, torch.matmul, [square] * 2, 2 * large**3
    )
    yield from (_linear(256, 784, 256), _linear(2048, 128, 512))
    yield from (_conv(128, 1, 28, 32), _conv(128, 32, 14, 64), _conv(128, 16, 32, 16))
    yield from (_conv(128, 32, 16, 64, stride=2), _conv(large // 64, 128, 28, 128))
    yield _conv(large // 64, 128, 28, 128, groups=128)
    yield from (_attention(32, 4, 64, 32), _attention(large // 1024, 8, large // 2, 64))
    yield from (*_on_rows(2048, 256), *_on_rows(4 * large, large))
    yield from (*_on_images(128, 32, 28, 28), *_on_images(large // 16, 128, 32, 32))
