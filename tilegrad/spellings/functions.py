"""PyTorch's names and keywords in `F`. Most are entries of the table that `from_torch` uses."""

import functools
import inspect
from typing import Any, NamedTuple

from .. import functional as F
from .. import random
from ..engine.ops.loss import smooth_l1_loss
from ..engine.tensor import Tensor
from ..interop.pytorch.aten import TABLE
from .tools import Function, add_names, by_keyword, sizes, with_keywords, wrap_function

# These are also methods of a tensor.
_FROM_ATEN = """
    addcdiv addcmul addmm amax amin baddbmm bmm chunk clamp clamp_max clamp_min diagonal eq ge gt
    index_select isfinite le lerp log10 log2 log_softmax lt masked_fill masked_select mm movedim
    nan_to_num narrow ne outer reciprocal repeat_interleave select trunc unbind unflatten
    unsqueeze
"""
SHARED: dict[str, Function] = {name: TABLE[name] for name in _FROM_ATEN.split()}
_ACTIVATIONS = ("celu", "elu", "glu", "hardsigmoid", "hardswish", "hardtanh", "mish", "selu")


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def _extremes(name: str) -> Function:
    return lambda *args, **kwargs: Extremes(*TABLE[name](*args, **kwargs))


# Where PyTorch's function gives another result than ours, with the keywords that ask for it.
OTHERWISE: dict[str, tuple[Any, ...]] = {
    "max": (_extremes("max.dim"), "dim", "keepdim"),
    "min": (_extremes("min.dim"), "dim", "keepdim"),
    "sort": (_extremes("sort"), "dim", "stable"),
    "topk": (_extremes("topk"), "dim", "largest", "sorted"),
    "split": (TABLE["split"], "dim"),
    "squeeze": (TABLE["squeeze"], "dim"),
    "std": (TABLE["std"], "dim", "keepdim", "unbiased", "correction"),
    "var": (TABLE["var"], "dim", "keepdim", "unbiased", "correction"),
}


def _of_probabilities(
    input: Tensor, target: Tensor, weight: Any = None, *, reduction: str = "mean"
) -> Tensor:
    """PyTorch's `binary_cross_entropy`. Ours takes logits."""
    return F.binary_cross_entropy(input, target, False, reduction, weight)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    *,
    reduction: str = "mean",
    pos_weight: Any = None,
) -> Tensor:
    return F.binary_cross_entropy(input, target, True, reduction, weight, pos_weight)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    x1, x2 = TABLE["broadcast_tensors"]([x1, x2])
    return F.sum(F.normalize(x1, 2, dim, eps) * F.normalize(x2, 2, dim, eps), dim)


def activation(name: str) -> Function:
    """A last True or False is `inplace`, and not the next argument of ATen's."""
    return lambda *args, inplace=False, **kwargs: TABLE[name](
        *(x for x in args if not isinstance(x, bool)), **kwargs
    )


def _size_by_size(make: Function) -> Function:
    """`zeros(2, 3)`. No dtype is a number."""

    @functools.wraps(make)
    def spelled(*args: Any, **kwargs: Any) -> Tensor:
        is_theirs = len(args) > 1 and isinstance(args[1], int)
        return make(args, **kwargs) if is_theirs else make(*args, **kwargs)

    return spelled


def _affine_by_default(norm: Function) -> Function:
    """`layer_norm(x, shape, weight=w)`."""

    @functools.wraps(norm)
    def spelled(*args: Any, **kwargs: Any) -> Tensor:
        return norm(*args, **({"affine": True} if len(args) == 2 else {}) | kwargs)

    return spelled


def install() -> None:
    for name in vars(F)["__all__"]:
        if inspect.isfunction(getattr(F, name)) and name != "repeat":  # PyTorch's is our `tile`
            wrap_function(name, with_keywords)
    for name, theirs in OTHERWISE.items():
        wrap_function(name, lambda ours, theirs=theirs: by_keyword(ours, *theirs))  # type: ignore[misc]
    wrap_function("binary_cross_entropy", lambda f: by_keyword(f, _of_probabilities, "target"))
    wrap_function("zeros", _size_by_size)
    wrap_function("ones", _size_by_size)
    wrap_function("layer_norm", _affine_by_default)
    wrap_function("group_norm", _affine_by_default)
    names = {
        **SHARED,
        **{name: activation(name) for name in _ACTIVATIONS},
        "binary_cross_entropy_with_logits": binary_cross_entropy_with_logits,
        "cat": F.concat,
        "cosine_similarity": cosine_similarity,
        "mse_loss": F.square_loss,
        "permute": F.transpose,
        "rand": lambda *size: random.uniform(size=sizes(size)),
        "rand_like": TABLE["rand_like"],
        "randn": lambda *size: random.normal(size=sizes(size)),
        "randn_like": TABLE["randn_like"],
        "smooth_l1_loss": smooth_l1_loss,
    }
    advice = {
        "multinomial": "write tilegrad.random.multinomial(weights, count)",
        "nonzero": "for flat indices, write F.cond_take(x != 0, x)[1]",
        "randint": "write tilegrad.random.randint(low, high, size)",
        "randperm": "write tilegrad.random.permutation(n)",
    }
    add_names(F, names, advice.get)
