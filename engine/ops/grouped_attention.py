"""Attention in which several heads of queries may share one head of keys and values."""

from ..tensor import Tensor
from . import attention
from .arguments import tensor_argument
from .views import check_broadcasts, expand_dims, flatten, reshape

_NAME = "scaled_dot_product_attention"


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
    settings = dropout_p, is_causal, scale
    if not enable_gqa:
        return attention.scaled_dot_product_attention(q, k, v, attn_mask, *settings)
    q, k, v = (tensor_argument(x, q) for x in (q, k, v))
    groups = k.shape[-3] if min(q.ndim, k.ndim, v.ndim) > 2 else 0
    if not groups or v.shape[-3] != groups or q.shape[-3] % groups:
        raise ValueError(
            f"{_NAME}: with enable_gqa, k and v need one number of heads that divides that of q, "
            f"got {q.shape}, {k.shape} and {v.shape}"
        )
    mask = None if attn_mask is None else tensor_argument(attn_mask, q)
    if mask is not None:
        check_broadcasts(f"{_NAME}: attn_mask", mask.shape[-3:], (*q.shape[-3:-1], k.shape[-2]))
        mask = _in_groups(mask, groups)
    q, k, v = (_in_groups(x, groups) for x in (q, k, v))
    return flatten(attention.scaled_dot_product_attention(q, k, v, mask, *settings), -4, -3)
