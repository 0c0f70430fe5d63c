"""`check_grads`, which compares gradients with finite differences."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from ..engine.autodiff.manager import GradManager
from ..engine.ops.creation import zeros_like
from ..engine.tensor import Tensor
from ..kernels.dtypes import FLOATS, float32

# A function of the float inputs that returns the terms of a sum, on tensors or on float64 arrays.
# Differencing term by term keeps the rounding of the terms that did not move out of the result.
Terms = Callable[[Sequence[Any]], list[Any]]

_MOST_ELEMENTS = 64  # of each input that are differenced one by one


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _float64(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.float64)


def _gradients(terms: Terms, xs: Sequence[Tensor]) -> list[Tensor]:
    xs = [+x for x in xs]  # new objects, whose `.grad` is ours to set
    with GradManager().attach(xs) as gm, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "backward reached no")
        gm.backward(terms(xs))
    return [zeros_like(x) if x.grad is None else x.grad for x in xs]


def _along(terms: Terms, directions: list[Tensor], xs: Sequence[Tensor]) -> list[Tensor]:
    """The derivative in a direction, as a function that can be differentiated again."""
    return [g * u for g, u in zip(_gradients(terms, xs), directions, strict=True)]


def _differenced(terms: Terms, directions: list[Tensor], step: float, xs: Any) -> list[Any]:
    ahead, behind = (
        terms([x + h * _float64(u) for x, u in zip(xs, directions, strict=True)])
        for h in (step, -step)
    )
    return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


def _in_float32(terms: Terms, like: Sequence[Tensor], xs: Sequence[Any]) -> list[Any]:
    tensors = [Tensor(x, float32, y.device) for x, y in zip(xs, like, strict=True)]
    return [_float64(term) for term in terms(tensors)]


def _probes(shape: tuple[int, ...], rng: np.random.Generator) -> list[tuple[str, np.ndarray]]:
    """Directions to difference in: single elements, the last among them, and all at once."""
    size = int(np.prod(shape))
    picked = sorted({size - 1, *rng.permutation(size)[:_MOST_ELEMENTS]}) if size else []
    probes = [
        (f"at {tuple(map(int, np.unravel_index(i, shape)))}", np.eye(1, size, i).reshape(shape))
        for i in picked
    ]
    if size > _MOST_ELEMENTS:
        probes.append(("in a random direction", rng.choice([-1.0, 1.0], shape)))
    return probes


def _slopes(
    terms: Terms, xs: list[np.ndarray], here: list[Any], i: int, probe: np.ndarray, step: float
) -> list[float]:
    """The slopes to the left and to the right. Even at a kink the derivative lies between them."""
    step *= 2 ** np.ceil(np.log2(max(1.0, np.abs(xs[i] * probe).max())))
    return [
        sum(np.sum(a - b) for a, b in zip(terms(moved), here, strict=True)) / h
        for h in (-step, step)
        for moved in [[x + h * probe if j == i else x for j, x in enumerate(xs)]]
    ]


def check_grads(
    f: Callable[..., Any],
    *inputs: Any,
    order: int = 1,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raises `AssertionError` unless the gradients of `f(*inputs)` are right, up to this order.

    `f` returns a tensor or several. Float tensors and arrays among the inputs are differentiated.
    `reference` is the same function in NumPy, which is differenced in float64. With none, `f` is
    itself differenced in float32, which is less sharp. The tolerances default to what the dtypes
    allow, with `atol` scaled by the largest gradient.

        check_grads(F.tanh, Tensor([0.5, -1.0]), order=2, reference=np.tanh)
    """
    given = [Tensor(x) if isinstance(x, np.ndarray) else x for x in inputs]
    places = [i for i, x in enumerate(given) if isinstance(x, Tensor) and x.dtype in FLOATS]
    if not places or order < 1:
        raise ValueError("check_grads: needs a float tensor among the inputs, and an order from 1")
    outputs = _listed(f(*(+x if isinstance(x, Tensor) else x for x in given)))
    floats = [i for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.dtype in FLOATS]
    if not floats:
        raise ValueError("check_grads: the function returned no float tensor")
    rng = np.random.default_rng(0)

    def random_like(x: Tensor) -> Tensor:
        return Tensor(
            rng.uniform(0.5, 1.5, x.shape) * rng.choice([-1, 1], x.shape), x.dtype, x.device
        )

    def weighted(function: Any, fixed: list[Any], xs: Sequence[Any]) -> list[Any]:
        own = {i: +x for i, x in zip(places, xs, strict=False)}  # `f` may write to them
        ys = _listed(function(*(own.get(i, x) for i, x in enumerate(fixed))))
        return [ys[i] * weight for i, weight in zip(floats, xs[len(places) :], strict=True)]

    # The outputs' gradients count as inputs, since a second derivative goes through them too.
    xs = [given[i] for i in places] + [random_like(outputs[i]) for i in floats]
    names = [f"input {i}" for i in places] + [f"the gradient of output {i}" for i in floats]
    on_host = [x.numpy() if isinstance(x, Tensor) else x for x in given]
    ours: Terms = partial(weighted, f, given)
    exact: Terms | None = partial(weighted, reference, on_host) if reference else None
    eps = max(float(ml_dtypes.finfo(x.dtype).eps) for x in xs)
    rtol = max(8 * eps, 1e-4 if reference else 2e-3) if rtol is None else rtol
    points = [_float64(x) for x in xs]

    for level in range(1, order + 1):
        step = 1e-14 ** (1 / (order + 1.5)) if exact else 2.0**-9
        numeric = exact or partial(_in_float32, ours, xs)
        here = numeric(points)
        # What float32 loses of the terms that move, divided by the step.
        noise = 0 if exact else max(np.abs(x).max(initial=0) for x in here) * 2.0**-22 / step
        grads = [_float64(grad) for grad in _gradients(ours, xs)]
        for i in range(len(xs) if level > 1 else len(places)):
            for where, probe in _probes(xs[i].shape, rng):
                low, high = sorted(_slopes(numeric, points, here, i, probe, step))
                found, spread = np.sum(grads[i] * probe), np.sqrt(np.abs(probe).sum())
                floor = (
                    rtol * max(np.abs(grads[i]).max(), 1e-3) / 4 + noise if atol is None else atol
                )
                slack = floor * spread + rtol * abs(low + high) / 2
                if not (np.isfinite(slack) and low - slack <= found <= high + slack):
                    raise AssertionError(
                        f"the gradient of order {level} for {names[i]} is {found:.6g} {where}, "
                        f"but differences give {(low + high) / 2:.6g}"
                    )
        directions = [random_like(x) for x in xs]
        ours = partial(_along, ours, directions)
        exact = partial(_differenced, exact, directions, step) if exact else None
