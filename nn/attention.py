"""Multi-head attention."""

import math
from typing import Any

from ..engine.ops.arguments import as_count, check_probability, tensor_argument
from ..engine.ops.attention import attention, attention_weights
from ..engine.ops.copies import astype
from ..engine.ops.creation import arange, zeros
from ..engine.ops.dropout import dropout
from ..engine.ops.join import concat, split, unstack
from ..engine.ops.matmul import linear
from ..engine.ops.pointwise import where
from ..engine.ops.views import broadcast_to
from ..engine.tensor import Parameter, Tensor
from ..kernels.dtypes import FLOATS, bool_
from ..kernels.layout import Ints
from .init import xavier_normal_, xavier_uniform_
from .linear import Linear
from .module import Module


def _parameter(initialise: Any, *shape: int) -> Parameter:
    parameter = Parameter(zeros(shape))
    initialise(parameter)
    return parameter


def _additive(name: str, mask: Any, like: Tensor, views: dict[Ints, Ints]) -> Tensor:
    """A mask as a term of the scores. `views` has the shapes it may have, and how each is seen."""
    mask = tensor_argument(mask, like)
    if mask.shape not in views:
        shapes = " or ".join(map(str, views))
        raise ValueError(f"MultiHeadAttention: {name} must be {shapes}, got {mask.shape}")
    if mask.dtype != bool_ and mask.dtype not in FLOATS:
        raise TypeError(f"MultiHeadAttention: {name} must be bool or float, got {mask.dtype}")
    mask = mask.reshape(views[mask.shape])
    return where(mask, -math.inf, 0.0) if mask.dtype == bool_ else mask


class MultiHeadAttention(Module):
    """Attention with learnt projections. The batch comes first, and the parameters are PyTorch's.

    Each head is softmax(Q @ K.T / sqrt(head_dim)) @ V. For the shapes, see `forward`.

        out, _ = layer(x, x, x, is_causal=True)

    `attn_dropout` applies to the weights and `out_dropout` to the output. `add_bias_kv` appends a
    learnt key and value, and `add_zero_attn` one of zeros.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        attn_dropout: float = 0.0,
        out_dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        embed_dim = as_count("MultiHeadAttention", "embed_dim", embed_dim, least=1)
        num_heads = as_count("MultiHeadAttention", "num_heads", num_heads, least=1)
        if embed_dim % num_heads:
            raise ValueError(
                f"MultiHeadAttention: a width of {embed_dim} does not divide into {num_heads} heads"
            )
        check_probability("MultiHeadAttention", "attn_dropout", attn_dropout)
        check_probability("MultiHeadAttention", "out_dropout", out_dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.attn_dropout, self.out_dropout = attn_dropout, out_dropout
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.add_zero_attn = add_zero_attn
        self.in_proj_weight: Parameter | None = None
        if self.kdim == self.vdim == embed_dim:
            self.in_proj_weight = _parameter(xavier_uniform_, 3 * embed_dim, embed_dim)
        else:
            self.q_proj_weight = _parameter(xavier_uniform_, embed_dim, embed_dim)
            self.k_proj_weight = _parameter(xavier_uniform_, embed_dim, self.kdim)
            self.v_proj_weight = _parameter(xavier_uniform_, embed_dim, self.vdim)
        self.in_proj_bias = Parameter(zeros(3 * embed_dim)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        self.bias_k, self.bias_v = (
            _parameter(xavier_normal_, 1, 1, embed_dim) if add_bias_kv else None for _ in range(2)
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        need_weights: bool = False,
        average_attn_weights: bool = False,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """(N, L, embed_dim), (N, S, kdim), (N, S, vdim) -> (N, L, embed_dim) and the weights.

        `key_padding_mask` is (N, S), and `attn_mask` (L, S) or (N * num_heads, L, S). A bool mask
        is set where a query may not look, and a float one is added. The weights are None without
        `need_weights`, and else (N, num_heads, L, S), or (N, L, S) if averaged.
        """
        self._check_shapes(query, key, value)
        added = (self.bias_k is not None) + self.add_zero_attn
        if query is key is value and self.in_proj_weight is not None and not added:
            packed = linear(query, self.in_proj_weight, self.in_proj_bias)
            heads = packed.reshape(*query.shape[:2], 3, self.num_heads, self.head_dim)
            qkv = [heads.transpose(2, 0, 3, 1, 4)]
        else:
            qkv = self._project(query, key, value)

        mask = self._mask(query, key, key_padding_mask, attn_mask, is_causal and added > 0)
        if mask is not None and added:  # every query sees the added keys
            mask = concat([mask, zeros((*mask.shape[:-1], added), mask.dtype, mask.device)], -1)
        causal, rate = is_causal and not added, self.attn_dropout if self.training else 0.0
        weights = None
        if need_weights:
            q, k, v = qkv if len(qkv) == 3 else unstack(qkv[0])
            weights = attention_weights(q, k, mask, causal, self.head_dim**-0.5)
            weights = astype(dropout(weights, rate), v.dtype)
            out, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
        else:
            out = attention(qkv, mask, rate, causal, None)
        out = self.out_proj(out.swapaxes(1, 2).reshape(query.shape))
        return dropout(out, self.out_dropout, self.training), weights

    def _check_shapes(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        widths = (self.embed_dim,), (self.kdim,), (self.vdim,)
        if (
            (query.shape[2:], key.shape[2:], value.shape[2:]) != widths
            or key.shape[:2] != value.shape[:2]
            or len(query) != len(key)
        ):
            raise ValueError(
                f"MultiHeadAttention: needs (N, L, {self.embed_dim}), (N, S, {self.kdim}) and "
                f"(N, S, {self.vdim}), got {query.shape}, {key.shape} and {value.shape}"
            )

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        """Q, K and V, each as (N, num_heads, length, head_dim)."""
        if self.in_proj_weight is None:
            weights: list[Any] = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        else:
            weights = split(self.in_proj_weight, 3)
        biases: list[Any] = [None] * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        qkv = list(map(linear, inputs, weights, biases))
        for i, learnt in ((1, self.bias_k), (2, self.bias_v)):
            x, shape = qkv[i], (len(qkv[i]), 1, self.embed_dim)
            added = [] if learnt is None else [broadcast_to(astype(learnt, x.dtype), shape)]
            added += [zeros(shape, x.dtype, x.device)] if self.add_zero_attn else []
            qkv[i] = concat([x, *added], 1) if added else x
        return [x.reshape(*x.shape[:2], self.num_heads, self.head_dim).swapaxes(1, 2) for x in qkv]

    def _mask(
        self, query: Tensor, key: Tensor, padding: Any, pairs: Any, causal: bool
    ) -> Tensor | None:
        (count, queries, _), keys, heads = query.shape, key.shape[1], self.num_heads
        views: dict[Ints, Ints] = {(queries, keys): (queries, keys)}
        views[count * heads, queries, keys] = count, heads, queries, keys
        terms = [] if pairs is None else [_additive("attn_mask", pairs, query, views)]
        if causal:
            row, column = (arange(n, device=query.device) for n in (queries, keys))
            terms.append(where(column > row[:, None], -math.inf, 0.0))
        if padding is not None:
            views = {(count, keys): (count, 1, 1, keys)}
            terms.append(_additive("key_padding_mask", padding, query, views))
        return sum(terms[1:], terms[0]) if terms else None

    def _settings(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}"
