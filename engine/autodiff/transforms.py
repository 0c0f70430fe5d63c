"""`grad` and `value_and_grad`, which turn a function into its derivative."""

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from ...kernels.dtypes import FLOATS
from ..nested import leaves, map_leaves
from ..ops import alias, zeros_like
from ..ops.arguments import as_ints, tensor_argument
from ..ops.creation import ones_like
from ..tensor import Tensor
from .tape import Tape

Positions = int | Sequence[int]


def _variable(x: Any) -> Tensor:
    """A value of its own, so that the same tensor in a closure or another argument is constant."""
    x = tensor_argument(x)
    if x.dtype not in FLOATS:
        raise TypeError(f"grad: only float arguments have gradients, got {x.dtype}")
    return alias(x)


def _value(result: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"grad: with has_aux=True, f must return (value, aux), got {type(result).__name__}"
        )
    value = result[0] if has_aux else result
    if not isinstance(value, Tensor):
        raise TypeError(
            f"grad: f must return a tensor, or (tensor, aux) with has_aux=True, "
            f"got {type(value).__name__}"
        )
    if value.size != 1 or value.dtype not in FLOATS:
        raise ValueError(
            f"grad: f must return one float, got {value.dtype} of shape {value.shape}: "
            "reduce it with sum() or mean()"
        )
    return value


def value_and_grad(
    f: Callable[..., Any], argnums: Positions = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function returns `(f's result, gradient)`."""
    positions = as_ints("grad", "argnums", argnums)

    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= i < len(args) for i in positions):
            raise ValueError(f"grad: argnums is {argnums}, but f got {len(args)} by position")
        places = [i % len(args) for i in positions]
        variables = {i: map_leaves(_variable, args[i]) for i in places}
        found: dict[int, Tensor] = {}
        with closing(Tape()) as tape:
            for x in leaves(variables):
                tape.watch(x, functools.partial(found.__setitem__, x._key))
            # f may write to its arguments, so it gets other objects than those kept here.
            given = map_leaves(alias, variables)
            result = f(*(given.get(i, x) for i, x in enumerate(args)), **kwargs)
            value = _value(result, has_aux)
            tape.backward([value], [ones_like(value)])
        grads = map_leaves(
            lambda x: alias(found[x._key]) if x._key in found else zeros_like(x),
            tuple(variables[i] for i in places),
        )
        return result, grads if isinstance(argnums, Sequence) else grads[0]

    return differentiated


def grad(
    f: Callable[..., Any], argnums: Positions = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of `f`, which returns one number, at its arguments.

        grad(grad(F.sin))(Tensor(1.0))  # -sin(1)

    `argnums` picks the argument, or several for a tuple of gradients. An argument may be tensors in
    lists, tuples and dicts, and its gradient is nested alike. With `has_aux`, `f` returns
    `(value, aux)` and the new function `(gradient, aux)`.

    >>> tilegrad.autodiff.grad(lambda x: x * x)(Tensor(3.0)).item()
    6.0
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        result, grads = both(*args, **kwargs)
        return (grads, result[1]) if has_aux else grads

    return differentiated
