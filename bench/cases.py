"""The cases of the kernel benchmark: the shapes of the reference workloads, and large ones."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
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


def _on_windows(n: int, c: int, side: int) -> Iterator[Case]:
    x, size, depth = (n, c, side, side), _text(n, c, side, side), side // 4
    for name in ("conv3d", "conv_transpose3d"):
        yield Case(
            f"{name} {_text(n, c, depth, side, side)}",
            partial(getattr(F, name), padding=1),
            partial(getattr(T, name), padding=1),
            [(n, c, depth, side, side), (c, c, 3, 3, 3)],
            2 * n * depth * side**2 * 27 * c**2,
        )

    def windows(x: Any) -> Any:
        return x.unfold(2, 3, 1).unfold(3, 3, 1)

    inner = side - 2
    yield Case(
        f"sliding_window {size}",
        lambda x: F.sliding_window(x, 3),
        lambda x: windows(x).contiguous(),
        [x],
    )
    yield Case(
        f"sliding_window_transpose {size}",
        lambda x: F.sliding_window_transpose(x.transpose(0, 5, 1, 2, 3, 4), side, 3),
        lambda x: T.fold(x.permute(0, 5, 3, 4, 1, 2).reshape(n, 9 * c, -1), side, 3),
        [(n, inner, inner, 3, 3, c)],
    )
    yield Case(
        f"local_conv2d {size}",
        F.local_conv2d,
        lambda x, w: torch.einsum("ncijrs,ijcrso->noij", windows(x), w[0]),
        [x, (1, inner, inner, c, 3, 3, 16)],
        2 * n * inner**2 * 9 * c * 16,
    )


def _on_regions(n: int, c: int, side: int, count: int) -> Iterator[Case]:
    """PyTorch's side is torchvision's, in float32, which is all that it takes everywhere."""

    def boxes(concat: Any, drawn: Any) -> Any:
        corners = drawn[:, 1:] * (side / 2 / n - 1) + 1
        return concat([drawn[:, :1] * 1.0, corners[:, :2], corners[:, 2:] + side / 2], 1)

    def theirs(name: str, x: Any, drawn: Any, **options: Any) -> Any:
        ops = import_module("torchvision.ops")
        return getattr(ops, name)(x.float(), boxes(torch.cat, drawn), 7, **options).to(x.dtype)

    for ours, other in (
        (F.roi_align, partial(theirs, "roi_align", sampling_ratio=2, aligned=True)),
        (F.roi_pooling, partial(theirs, "roi_pool")),
    ):
        yield Case(
            f"{ours.__name__} {count} of {_text(n, c, side, side)}",
            lambda x, drawn, ours=ours: ours(x, boxes(F.concat, drawn), 7),
            other,
            [(n, c, side, side)],
            labels=(n, (count, 5)),
        )


def _on_pictures(n: int, side: int) -> Iterator[Case]:
    x = n, 3, side, side
    yield Case(
        f"remap {_text(*x)}",
        lambda x, quarters: F.remap(x, quarters / 4),
        lambda x, quarters: T.grid_sample(
            x.float(), quarters / (2 * side - 2) - 1, padding_mode="border", align_corners=True
        ).to(x.dtype),
        [x],
        labels=(4 * side, (n, side, side, 2)),
    )
    yield Case(
        f"cvt_color {_text(*x)}",
        lambda x: F.cvt_color(x.transpose(0, 2, 3, 1), "RGB2GRAY"),
        lambda x: (x[:, 0] * 0.299 + x[:, 1] * 0.587 + x[:, 2] * 0.114)[..., None],
        [x],
    )


def _ctc(frames: int, n: int, classes: int, length: int) -> Case:
    def ours(x: Any, label: Any) -> Any:
        durations, lengths = (F.full(n, count, "int32") for count in (frames, length))
        return F.ctc_loss(F.softmax(x.astype("float32"), 2), durations, label + 1, lengths)

    return Case(
        f"ctc_loss {_text(frames, n, classes)}",
        ours,
        lambda x, label: T.ctc_loss(
            x.float().log_softmax(2), label + 1, [frames] * n, [length] * n
        ),
        [(frames, n, classes)],
        labels=(classes - 1, (n, length)),
    )


def _matinv(n: int, size: int) -> Case:
    return Case(
        f"matinv {_text(n, size, size)}",
        lambda x: F.matinv(x / size + F.eye(size, dtype=x.dtype)),
        lambda x: torch.linalg.inv_ex(x / size + torch.eye(size, device=x.device))[0].to(x.dtype),
        [(n, size, size)],
        2 * n * size**3,
    )


def special_cases(on_gpu: bool) -> Iterator[Case]:
    """The ops that no reference workload uses."""
    scale = 8 if on_gpu else 1
    yield from (*_on_windows(2 * scale, 64, 32), *_on_regions(2, 32 * scale, 64, 64 * scale))
    yield from (*_on_pictures(4 * scale, 224), _ctc(100, 16 * scale, 64, 20))
    yield from (_matinv(512 * scale, 4), _matinv(scale, 128))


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
    yield from special_cases(on_gpu)
