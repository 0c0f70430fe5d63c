"""`check_grads`, which compares gradients with finite differences."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from ..engine.autodiff.manager import GradManager
from ..engine.ops.creation import zeros_like
from ..engine.tensor import Tensor
from ..kernels.dtypes import FLOATS, float32
from .compare import listed

# A function of the float inputs that returns the terms of a sum, on tensors or on float64 arrays.
# Differencing term by term keeps the rounding of the terms that did not move out of the result.
Terms = Callable[[Sequence[Any]], list[Any]]

_MOST_ELEMENTS = 64  # of each input that are differenced one by one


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


def _units(x: np.ndarray) -> np.ndarray:
    """A power of two near each value, by which it can move exactly, or 0 if it is not finite."""
    return np.where(np.isfinite(x), np.ldexp(1.0, np.frexp(np.where(x, x, 1))[1] - 1), 0)


def _probes(x: np.ndarray, grad: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, Any]]:
    """Directions to difference in: single elements, the last among them, and then all at once."""
    if not (finite := np.isfinite(x)).any():
        return
    usual = float(_units(np.sqrt(np.mean(x[finite] ** 2))))
    for i in sorted({x.size - 1, *rng.permutation(x.size)[:_MOST_ELEMENTS]}):
        if finite.flat[i]:
            where = f"at {tuple(map(int, np.unravel_index(i, x.shape)))}"
            yield where, np.eye(1, x.size, i).reshape(x.shape) * np.fmax(usual, _units(x.flat[i]))
    if x.size > 1:  # what is too faint to see in one element adds up in these
        yield "along its own signs", np.sign(np.nan_to_num(grad)) * _units(x)
        yield "along the input", np.sign(np.nan_to_num(x)) * _units(x)
        yield "in a random direction", rng.choice([-1.0, 1.0], x.shape) * _units(x)


def _slopes(move: Callable[[float], list[Any]], here: list[Any], step: float, eps: float) -> Any:
    """The slopes to the left and to the right, and how far rounding may have taken their mean."""
    slopes, squares = [], 0.0
    for h in (-step, step):
        pairs = [(a[a != b], b[a != b]) for a, b in zip(*map(_flat, (move(h), here)), strict=True)]
        slopes.append(sum(np.sum(a - b) for a, b in pairs) / h)
        squares += sum(np.sum(b**2) for _, b in pairs)
    if not squares:  # nothing moved, which may be rounding too
        squares = max(np.abs(b[np.isfinite(b)]).max(initial=0) for b in _flat(here)) ** 2
    return *slopes, 2 * eps * np.sqrt(squares) / step


def _flat(terms: list[Any]) -> list[np.ndarray]:
    return [np.nan_to_num(np.ravel(x), nan=np.inf, posinf=np.inf, neginf=-np.inf) for x in terms]


def _disagreement(found: float, slack: float, slopes: Callable[[float], Any]) -> float | None:
    """The derivative by differences, unless `found` agrees with it.

    A large step errs by curvature and a small one by rounding. So steps shrink until one agrees
    closely, and failing that, the one that is most like its neighbour decides.
    """
    best, previous = (np.inf, np.nan, 0.0), None
    for step in 2.0 ** np.arange(-5, -28, -2):
        left, right, noise = slopes(step)
        mean, gap = (left + right) / 2, abs(right - left)
        if not np.isfinite(mean):
            continue
        if abs(found - mean) <= slack and noise <= slack:
            return None
        if previous:
            # On a kink the gap stays as the step shrinks, and any slope within it is right.
            kink = gap / 2 if gap > previous[1] / 2 else 0.0
            best = min(best, (abs(mean - previous[0]) + noise, mean, kink))
        if noise > 4 * best[0]:
            break
        previous = mean, gap
    error, mean, kink = best
    return None if abs(found - mean) <= slack + 2 * error + kink else float(mean)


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
    outputs = listed(f(*(+x if isinstance(x, Tensor) else x for x in given)))
    floats = [i for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.dtype in FLOATS]
    if not floats:
        raise ValueError("check_grads: the function returned no float tensor")
    rng = np.random.default_rng(0)

    def random_like(x: Tensor) -> Tensor:
        values = rng.uniform(0.5, 1.5, x.shape) * rng.choice([-1, 1], x.shape)
        return Tensor(values, x.dtype, x.device)

    def weighted(function: Any, fixed: list[Any], xs: Sequence[Any]) -> list[Any]:
        own = {i: +x for i, x in zip(places, xs, strict=False)}  # `f` may write to them
        ys = listed(function(*(own.get(i, x) for i, x in enumerate(fixed))))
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

    inner_step = 1e-14 ** (1 / (order + 1.5))

    def check(level: int, i: int, grad: np.ndarray, numeric: Terms) -> None:
        here = numeric(points)
        rounding = 2.0**-52 / inner_step ** (level - 1) if exact else 2.0**-23 * level
        floor = rtol * np.abs(grad[np.isfinite(grad)]).max(initial=0) / 4 if atol is None else atol
        for where, probe in _probes(points[i], grad, rng):

            def move(h: float, probe: Any = probe) -> list[Any]:
                return numeric([x + h * probe if j == i else x for j, x in enumerate(points)])

            found, size = np.sum(grad[probe != 0] * probe[probe != 0]), np.linalg.norm(probe)
            slack = floor * size + rtol * abs(found)
            other = _disagreement(found, slack, partial(_slopes, move, here, eps=rounding))
            if size and other is not None:
                raise AssertionError(
                    f"the gradient of order {level} for {names[i]} is {found / size:.6g} {where}, "
                    f"but differences give {other / size:.6g}"
                )

    for level in range(1, order + 1):
        grads = _gradients(ours, xs)[: len(xs) if level > 1 else len(places)]
        for i, grad in enumerate(grads):
            with np.errstate(all="ignore"):  # a step may leave the function's domain
                check(level, i, _float64(grad), exact or partial(_in_float32, ours, xs))
        directions = [random_like(x) for x in xs]
        ours = partial(_along, ours, directions)
        exact = partial(_differenced, exact, directions, inner_step) if exact else None
