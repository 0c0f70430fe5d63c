"""Attention, the norms over a sample, and the recurrent cells."""

import torch
from torch.nn import functional as T

import tilegrad.functional as F
from tilegrad.engine.ops.cells import gru_cell, lstm_cell

from ..row import PLAIN, TWICE, Class, Row

HALF = Class("float16", "transposed", "sm_90")


def heads(d, widths=((7, 5),), lengths=None):
    queries, keys = lengths or (d.odd(80), d.odd(80))
    width, value_width = d.pick(*widths)
    shapes = (queries, width), (keys, width), (keys, value_width)
    return tuple(d.tensor(2, 3, *shape) for shape in shapes)


def masked_heads(d):
    """Some rows of the mask hide every key."""
    q, k, v = heads(d)
    shape = (2, 1, q.shape[2], k.shape[2])
    mask = d.tensor(*shape, dtype="bool", values=lambda rng, n: rng.random(n) < 0.2)
    return q, k, v, mask


def biased_heads(d):
    q, k, v = heads(d, lengths=(5, 9))
    return q, k, v, d.tensor(5, 9)


def attention(q, k, v, attn_mask=None, is_causal=False):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if attn_mask is not None and attn_mask.is_floating_point():
        scores, attn_mask = scores + attn_mask, None
    seen = torch.ones(scores.shape, dtype=torch.bool)
    seen = (seen.tril() if is_causal else seen) & (True if attn_mask is None else attn_mask)
    return scores.masked_fill(~seen, -1e30).softmax(-1) * seen @ v


def attention_row(name, operands, classes, examples=3):
    function = F.scaled_dot_product_attention
    return Row(
        f"attention-{name}", function, attention, operands, "mixing", classes, examples=examples
    )


def samples(d, rows=None, width=None):
    width = width or d.pick(15, 101)
    return d.tensor(rows or d.odd(300), width), d.tensor(width), d.tensor(width), d.eps


def layer_norm(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, weight.shape, True, weight, bias, eps)


def torch_layer_norm(x, weight, bias, eps=1e-5):
    """PyTorch's own fails to differentiate twice."""
    axes = tuple(range(-weight.ndim, 0))
    centered = x - x.mean(axes, True)
    return centered / (centered.square().mean(axes, True) + eps).sqrt() * weight + bias


def norm_row(name, operands, classes, examples):
    return Row(name, layer_norm, torch_layer_norm, operands, "mixing", classes, examples=examples)


def images(d):
    return d.tensor(3, 9, 5, d.pick(3, 5)), d.tensor(9), d.tensor(9)


def group_norm(x, weight, bias, groups):
    unit = torch_layer_norm(x.reshape(len(x), groups, -1), torch.ones(1), 0).reshape(x.shape)
    return unit * weight[:, None, None] + bias[:, None, None]


def gates(count):
    def operands(d):
        rows, width = d.odd(40), d.pick(9, 37)
        return d.tensor(rows, count * width), d.tensor(rows, count * width), d.tensor(rows, width)

    return operands


def lstm(inputs, states, c):
    i, f, g, o = (inputs + states).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def gru(inputs, states, h):
    (ir, iz, new), (hr, hz, old) = inputs.chunk(3, 1), states.chunk(3, 1)
    return torch.lerp((new + (ir + hr).sigmoid() * old).tanh(), h, (iz + hz).sigmoid())


ROWS = [
    attention_row("causal", lambda d: (*heads(d), {"is_causal": True}), (PLAIN,)),
    attention_row("masked", masked_heads, (Class(target="wide"),)),
    attention_row("biased", biased_heads, (PLAIN,), 1),
    attention_row("heads", lambda d: heads(d, ((128, 128), (64, 48))), (HALF,), 2),
    attention_row("huge-heads", lambda d: heads(d, ((131, 5),), (5, 9)), (PLAIN,), 1),
    norm_row("layer_norm", samples, (TWICE,), 3),
    norm_row("layer_norm-long", lambda d: samples(d, 3, 2100 + d.odd()), (PLAIN,), 2),
    norm_row(
        "layer_norm-axes",
        lambda d: (d.tensor(301, 5, 3), d.tensor(5, 3), d.tensor(5, 3)),
        (Class(layout="sliced", target="wide"),),
        1,
    ),
    Row(
        "rms_norm",
        lambda x, weight: F.rms_norm(x, len(weight), weight, 1e-6),
        lambda x, weight: x / (x.square().mean(1, True) + 1e-6).sqrt() * weight,
        lambda d: samples(d, width=15)[:2],
        "mixing",
        examples=2,
    ),
    Row(
        "group_norm",
        lambda x, *affine: F.group_norm(x, 3, True, *affine),
        lambda *operands: group_norm(*operands, 3),
        images,
        "mixing",
        (PLAIN,),
        examples=2,
    ),
    Row(
        "instance_norm",
        lambda x, *affine: F.instance_norm(x, True, *affine),
        lambda x, weight, bias: T.instance_norm(x.contiguous(), weight=weight, bias=bias),
        images,
        "mixing",
        (PLAIN,),
        examples=1,
    ),
    Row("lstm_cell", lstm_cell, lstm, gates(4), "mixing", examples=2),
    Row(
        "lstm_cell-state",  # the memory gets no gradient
        lambda *xs: lstm_cell(*xs)[0],
        lambda *xs: lstm(*xs)[0],
        gates(4),
        "mixing",
        (PLAIN,),
        examples=1,
    ),
    Row("gru_cell", gru_cell, gru, gates(3), "mixing", examples=2),
]
