"""Compares an op's values and gradients with its float64 reference."""

import warnings

import ml_dtypes
import numpy as np
import torch

from tilegrad import Tensor
from tilegrad.autodiff import GradManager
from tilegrad.kernels.dtypes import FLOATS


def is_float(x):
    return x.is_floating_point() if isinstance(x, torch.Tensor) else x.dtype in FLOATS


def to_torch(x):
    """Floats become float64, and integers int64."""
    if not isinstance(x, Tensor):
        return x
    dtype = np.float64 if is_float(x) else bool if x.dtype == bool else np.int64
    return torch.from_numpy(x.numpy().astype(dtype))


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def our_gradients(f, xs, dys):
    xs = [+x for x in xs]
    with GradManager().attach(xs) as gm, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "backward reached no")
        gm.backward([y for y in f(*xs) if is_float(y)], dys)
    return [x.detach() * 0.0 if x.grad is None else x.grad for x in xs]


def torch_gradients(f, xs, dys):
    xs = [x if x.requires_grad else x.clone().requires_grad_() for x in xs]
    ys = [y for y in f(*xs) if is_float(y)]
    total = sum((y * dy).sum() for y, dy in zip(ys, dys, strict=True)) + 0 * xs[0].sum()
    return list(torch.autograd.grad(total, xs, create_graph=True, materialize_grads=True))


def derivative(f, count, gradients):
    """The function of `f`'s inputs and its outputs' gradients that gives its inputs' gradients."""
    return lambda *xs: gradients(f, xs[:count], list(xs[count:]))


def error_bounds(kind, level, reference, xs, expected):
    """For each result: the size of what is rounded, of what is summed, and the sum's length."""
    if kind == "linear":
        sums = reference(*(x.abs().nan_to_num(0, 0, 0) for x in xs))
        lengths = [n.detach().abs().clamp(min=1) for n in reference(*map(torch.ones_like, xs))]
        for y, total, length in zip(expected, sums, lengths, strict=True):
            yield y.abs() + total.abs() / length.sqrt(), total.abs(), length
        return
    largest = max(x.numel() for x in (*xs, *expected))
    for y in (y.double() for y in expected):
        if kind == "pointwise" and level == 0:
            yield y.abs(), y.abs(), 0
            continue
        # Intermediate values are about as large as 1, or as the largest result.
        share = largest / max(y.numel(), 1)
        peak = float(y.detach().nan_to_num(0, 0, 0).abs().max()) if y.numel() else 0
        size = (y.abs() + max(1, peak, share**0.5)) * 2**level
        yield size, size, share if kind == "pointwise" else largest


def assert_close(found, expected, bounds, eps, what):
    assert found.shape == expected.shape, what
    values, exact = found.numpy(), expected.detach().numpy()
    if not is_float(found):
        np.testing.assert_array_equal(values, exact.astype(found.dtype), what)  # integers wrap
        return
    info = ml_dtypes.finfo(found.dtype)
    rounded, summed, length = (np.asarray(torch.as_tensor(x).detach(), float) for x in bounds)
    with np.errstate(all="ignore"):
        tolerance = 2 * max(eps, float(info.eps)) * rounded + 2 * float(info.smallest_subnormal)
        tolerance = tolerance + 2.0**-23 * (2 + np.sqrt(length)) * summed
        nearest, values = exact.astype(found.dtype).astype(float), values.astype(float)
        right = np.isfinite(exact) & (np.abs(values - exact) <= tolerance) | (values == nearest)
    wrong = ~(right | np.isnan(values) & np.isnan(nearest))
    assert not wrong.any(), (
        f"{what}: {wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}: "
        f"{values[wrong][:4]} for {exact[wrong][:4]}, within {(tolerance + 0 * exact)[wrong][:4]}"
    )


def compare(row, arguments, order, gradient_like):
    """Checks the op on these arguments, and then each derivative as an op of its own."""
    *args, keywords = arguments if isinstance(arguments[-1], dict) else (*arguments, {})
    places = [i for i, x in enumerate(args) if isinstance(x, Tensor) and is_float(x)]

    def of_floats(f, args, keywords):
        def call(*xs):
            own = dict(zip(places, xs, strict=True))
            return listed(f(*(own.get(i, x) for i, x in enumerate(args)), **keywords))

        return call

    ours = of_floats(row.function, args, keywords)
    exact_keywords = {name: to_torch(x) for name, x in keywords.items()}
    theirs = of_floats(row.reference, [*map(to_torch, args)], exact_keywords)
    xs = [args[i] for i in places]
    for level in range(order + 1):
        exact_xs = [*map(to_torch, xs)]
        found, expected = ours(*xs), theirs(*exact_xs)
        assert len(found) == len(expected)
        bounds = error_bounds(row.kind, level, theirs, exact_xs, expected) if xs else None
        eps = max((float(ml_dtypes.finfo(x.dtype).eps) for x in xs), default=0) if level else 0
        for i, (y, exact) in enumerate(zip(found, expected, strict=True)):
            bound = (
                next(bounds) if bounds else (exact.double().abs(), exact.double().abs() + 1, 100)
            )
            assert_close(y, exact, bound, eps, f"{row.name}, derivative {level}, result {i}")
        if level:
            assert [y.dtype for y in found] == [x.dtype for x in xs[: len(found)]]
        dys = [gradient_like(y) for y in found if is_float(y) and level < order]
        if not (xs and dys):
            return
        ours = derivative(ours, len(xs), our_gradients)
        theirs = derivative(theirs, len(xs), torch_gradients)
        xs = xs + dys
