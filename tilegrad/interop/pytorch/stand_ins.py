"""What stands in for parts of PyTorch while it describes a model.

Some of those parts read values that they do not need, or cut a fused op into pieces.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as T
from torch.utils.checkpoint import CheckpointFunction

_multihead_attention = torch.nn.MultiheadAttention.forward


def _additive(mask: Any, dtype: Any) -> Any:
    return torch.where(mask, -math.inf, 0.0).to(dtype) if mask.dtype == torch.bool else mask


def _attention(
    self: Any,
    query: Any,
    key: Any,
    value: Any,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Any, Any]:
    """`nn.MultiheadAttention` as one fused op between views. Unused weights are dropped later."""
    masks = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
    rate = self.dropout if self.training else 0.0
    is_plain = self.in_proj_weight is not None and self.bias_k is None and not self.add_zero_attn
    if not is_plain or query.ndim != 3 or (need_weights and rate):
        return _multihead_attention(self, query, key, value, *masks)
    weights = _multihead_attention(self, query, key, value, *masks)[1] if need_weights else None
    if query is key is value:
        qkv = T.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
    else:
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        qkv = map(T.linear, (query, key, value), self.in_proj_weight.chunk(3), biases)
    order = (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
    q, k, v = (x.unflatten(2, (self.num_heads, -1)).permute(order) for x in qkv)
    causal, terms = is_causal and not need_weights and key_padding_mask is None, []
    if attn_mask is not None and not causal:
        mask = attn_mask if attn_mask.ndim == 2 else attn_mask.unflatten(0, (-1, self.num_heads))
        terms.append(_additive(mask, q.dtype))
    if key_padding_mask is not None:
        terms.append(_additive(key_padding_mask, q.dtype)[:, None, None])
    mask = sum(terms[1:], terms[0]) if terms else None
    heads = T.scaled_dot_product_attention(q, k, v, mask, rate, causal)
    merged = heads.permute([order.index(axis) for axis in range(4)]).flatten(2)
    return T.linear(merged, self.out_proj.weight, self.out_proj.bias), weights


class _NeverBelowZero(torch.overrides.TorchFunctionMode):
    """Answers `torch.rand(()) < 0`, by which a model that drops no layers decides to drop none."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compared = getattr(func, "__name__", "") in ("lt", "__lt__") and args[0] is self._latest
        if compared and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        result = func(*args, **(kwargs or {}))
        if func is torch.rand and not result.ndim:
            self._latest = result
        return result


class _DataAsDetach(torch.overrides.TorchFunctionMode):
    """The tracer loses track of `x.data`, and not of `x.detach()`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:
            return args[0].detach()
        if func == torch.Tensor.data.__set__ and args[0].shape == args[1].shape:
            args[0].detach().copy_(args[1].detach())
            return None
        return func(*args, **(kwargs or {}))


@contextmanager
def standing_in() -> Iterator[None]:
    """For a call of a model's `forward`."""
    patches = (
        (torch.nn.MultiheadAttention, "forward", _attention),
        (torch.backends.mha, "get_fastpath_enabled", lambda: False),
        # It compares a mask's values with a causal one's, only to choose a faster way.
        (torch.nn.modules.transformer, "_detect_is_causal_mask", _trust_the_hint),
        (torch.distributions.Distribution, "_validate_args", False),
        # The graph still shows a region of autocast, and keeps the dtypes from outside it.
        (torch, "set_autocast_enabled", lambda *args: None),
        # It runs a part under no_grad, and again in a backward that the graph does not hold.
        (CheckpointFunction, "apply", lambda part, preserve_rng_state, *args: part(*args)),
    )
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.enter_context(_NeverBelowZero())
        stack.enter_context(_DataAsDetach())
        yield


def _trust_the_hint(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    return bool(is_causal)
