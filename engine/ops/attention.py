"""Scaled dot-product attention."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from ...kernels import attention as kernels
from ...kernels.dropout import keeps_weight
from ...kernels.dtypes import FLOATS, bool_, float32
from ...kernels.layout import broadcast_shapes
from ...kernels.plan import Buffer, Plan
from ..dispatch import Call, Gradients, Op, apply, is_recorded
from ..tensor import Tensor
from .arguments import check_floats, check_probability, tensor_argument
from .copies import astype
from .creation import arange
from .dropout import drop, threshold_and_boost
from .join import stack, unstack
from .matmul import allows_tf32
from .pointwise import Pointwise, where
from .random import DrawIntegers, global_rng
from .reduce import sum, sum_to
from .softmax import softmax
from .summaries import all
from .views import broadcast_to, check_broadcasts, expand_dims, flatten, reshape

_NAME = "scaled_dot_product_attention"

_keeps_weight = Pointwise(keeps_weight, "compare")


def _unpacked(qkv: Sequence[Buffer]) -> Sequence[Buffer]:
    if len(qkv) == 3:
        return qkv
    (x,) = qkv
    return [x.view(x.shape[1:], x.strides[1:], i * x.strides[0]) for i in range(3)]


class _Flash(Op):
    causal: bool
    tf32: bool

    def settings(self, scale: Buffer, *dropout: Buffer | None) -> dict[str, Any]:
        return {"scale": scale, "dropout": dropout if dropout[0] else None, "CAUSAL": self.causal}


class Attention(_Flash):
    """Takes the mask, the scale, dropout's three operands, and then q, k and v.

    Those may be stacked in one tensor, whose gradient is then written with no copy.
    """

    def plan(self, plan: Plan, mask: Buffer | None, *inputs: Any) -> tuple[Buffer, Buffer]:
        q, k, v = qkv = _unpacked(inputs[4:])
        check_floats(_NAME, q=q, k=k, v=v)
        mask = mask and mask.broadcast(q.shape[:-1] + k.shape[-2:-1])
        return kernels.plan_attention(plan, qkv, mask, self.tf32, **self.settings(*inputs[:4]))

    def saves(self, wanted: Sequence[bool]) -> Collection[int]:
        return range(len(wanted) + 2)  # every input, and both outputs

    def backward(self, call: Call, dout: Tensor, _: None) -> Gradients:
        if call.wanted[0] or is_recorded(dout, *call.inputs):
            return self._composed_backward(dout, call)
        op = AttentionBackward(self.causal, self.tf32)
        return (*[None] * 5, *apply(op, dout, *call.outputs, *call.inputs))

    def _composed_backward(self, dout: Tensor, call: Call) -> Gradients:
        mask, scale, *dropout = call.inputs[:5]
        packed = len(call.inputs) == 6
        qkv = unstack(call.inputs[5]) if packed else call.inputs[5:]
        q, k, v, dout = (astype(x, float32) for x in (*qkv, dout))
        weights = attention_weights(q, k, mask, self.causal, scale)
        kept = _dropped(weights, *dropout)
        shares = kept * (dout @ v.mT)
        dscores = shares - weights * sum(shares, -1, True)
        grads = [dscores @ k * scale, dscores.mT @ q * scale, kept.mT @ dout]
        dmask = sum_to(dscores, mask.shape) if call.wanted[0] else None
        return (dmask, *[None] * 4, *([stack(grads)] if packed else grads))


class AttentionBackward(_Flash):
    def plan(
        self, plan: Plan, dout: Buffer, out: Buffer, statistics: Buffer, mask: Any, *inputs: Any
    ) -> tuple[Buffer, ...]:
        grads = tuple(kernels.empty_like(plan, x, x.shape) for x in inputs[4:])
        q, k, v = _unpacked(inputs[4:])
        mask = mask and mask.broadcast(q.shape[:-1] + k.shape[-2:-1])
        buffers = (q, k, v, mask, out, dout, *_unpacked(grads))
        settings = self.settings(*inputs[:4])
        kernels.plan_attention_backward(plan, buffers, self.tf32, statistics=statistics, **settings)
        return grads


def attention_weights(
    q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """The whole matrix of weights in float32, from plain ops."""
    scores = astype(astype(q, float32) @ astype(k, float32).mT, float32) * scale
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype == bool_ else scores + mask
    if causal:
        query, key = (arange(n, device=q.device) for n in scores.shape[-2:])
        scores = where(key <= expand_dims(query, 1), scores, -math.inf)
    blind = all(scores == -math.inf, -1, True)
    return where(blind, 0.0, softmax(where(blind, 0.0, scores), -1))


def _dropped(weights: Tensor, words: Tensor | None, threshold: int, boost: float) -> Tensor:
    """The weights under the mask that the kernels make from these words."""
    if words is None:
        return weights
    *batch, queries, keys = weights.shape
    matrix, query, key = (
        reshape(arange(math.prod(shape), device=weights.device), shape)
        for shape in ((*batch, 1, 1), (queries, 1), (keys,))
    )
    return drop(weights, _keeps_weight(words[0], words[1], threshold, matrix, query, key), boost)


def attention(
    qkv: Sequence[Tensor], mask: Tensor | None, dropout_p: float, causal: bool, scale: float | None
) -> Tensor:
    """Attention for q, k and v of one batch shape, or for one tensor that stacks them."""
    check_probability(_NAME, "dropout_p", dropout_p)
    q_shape, _, v_shape = [x.shape for x in qkv] if len(qkv) == 3 else [qkv[0].shape[1:]] * 3
    if mask is not None:
        if mask.dtype != bool_ and mask.dtype not in FLOATS:
            raise TypeError(f"{_NAME}: attn_mask must be bool or float, got {mask.dtype}")
        check_broadcasts(f"{_NAME}: attn_mask", mask.shape, q_shape[:-1] + v_shape[-2:-1])
    scale = max(q_shape[-1], 1) ** -0.5 if scale is None else float(scale)
    words = None
    if dropout_p:
        words = global_rng._draw(DrawIntegers((2,)), 0, 2**31, device=qkv[0].device)
    dropout = (words, *threshold_and_boost(dropout_p))
    if max(q_shape[-1], v_shape[-1]) <= kernels.LARGEST_HEAD:
        return apply(Attention(bool(causal), allows_tf32()), mask, scale, *dropout, *qkv)[0]
    q, k, v = qkv if len(qkv) == 3 else unstack(qkv[0])
    check_floats(_NAME, q=q)
    return astype(_dropped(attention_weights(q, k, mask, causal, scale), *dropout), v.dtype) @ v


def _grouped(qkv: list[Tensor], mask: Tensor | None) -> tuple[list[Tensor], Tensor | None]:
    """Gives the heads of q that share one of k and v an axis, along which those broadcast."""
    q, k, v = qkv
    groups = k.shape[-3] if min(q.ndim, k.ndim, v.ndim) > 2 else 0
    if not groups or v.shape[-3] != groups or q.shape[-3] % groups:
        raise ValueError(
            f"{_NAME}: with enable_gqa, k and v need one number of heads that divides that of q, "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    if mask is not None:
        check_broadcasts(f"{_NAME}: attn_mask", mask.shape[-3:], (*q.shape[-3:-1], k.shape[-2]))
        mask = _in_groups(mask, groups)
    return [_in_groups(x, groups) for x in qkv], mask


def _in_groups(x: Tensor, groups: int) -> Tensor:
    """(..., H, rows, columns) -> (..., groups, H / groups, rows, columns). One head stays one."""
    if x.ndim < 3 or x.shape[-3] == 1:
        return expand_dims(x, -3) if x.ndim > 2 else x
    return reshape(x, (*x.shape[:-3], groups, x.shape[-3] // groups, *x.shape[-2:]))


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(q @ k.mT * scale + mask) @ v: (..., L, E), (..., S, E), (..., S, V) -> (..., L, V).

    `attn_mask` broadcasts to (..., L, S). A bool mask is set where a query may look, and a float
    one is added. With `is_causal`, query i sees keys 0 to i. A query that sees nothing gives
    zeros. `scale` defaults to 1 / sqrt(E).

    With `enable_gqa`, q is (..., H, L, E) and k and v have G heads, each of which serves H / G
    neighbouring heads of q and is not copied for them.

    Memory is linear in L and S, except for heads above 128, for the gradient of a mask and for
    second derivatives, which store the weights.

    >>> q, v = F.zeros((1, 1, 2, 1)), Tensor([[[[2.0], [4.0]]]])
    >>> F.scaled_dot_product_attention(q, q, v, is_causal=True).tolist()
    [[[[2.0], [3.0]]]]
    """
    qkv = [tensor_argument(x, q) for x in (q, k, v)]
    mask = None if attn_mask is None else tensor_argument(attn_mask, qkv[0])
    if enable_gqa:
        qkv, mask = _grouped(qkv, mask)
    q, k, v = qkv
    if min(x.ndim for x in qkv) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"{_NAME}: needs the shapes (..., L, E), (..., S, E) and (..., S, V), "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    batch = broadcast_shapes(_NAME, *(x.shape[:-2] for x in qkv))
    qkv = [x if x.shape[:-2] == batch else broadcast_to(x, batch + x.shape[-2:]) for x in qkv]
    out = attention(qkv, mask, dropout_p, is_causal, scale)
    return flatten(out, -4, -3) if enable_gqa else out
