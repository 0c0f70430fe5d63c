"""Compares a kernel's results with a reference's, whichever library holds them."""

from typing import Any

import ml_dtypes
import numpy as np

from ..engine.conversion import on_host


def _tolerance(dtype: np.dtype[Any]) -> float:
    """Wide floats leave room for a long sum. Narrow ones are rounded once, at the end."""
    return {8: 1e-10, 4: 1e-4}.get(dtype.itemsize, 4 * float(ml_dtypes.finfo(dtype).eps))


def host_copies(result: Any) -> list[np.ndarray]:
    """The arrays that a function has returned, alone or in a tuple."""
    if result is None:
        raise TypeError("the function returned None: have it return what the kernel wrote")
    return [
        np.array(on_host(x)) for x in (result if isinstance(result, tuple | list) else [result])
    ]


def assert_agree(got: list[np.ndarray], wanted: list[np.ndarray], tolerance: float | None) -> None:
    """Floats may differ by `tolerance` of their own size plus that of the median size."""
    if (shapes := [x.shape for x in got]) != [y.shape for y in wanted]:
        raise AssertionError(f"the shapes are {shapes}, and should be {[y.shape for y in wanted]}")
    for x, y in zip(got, wanted, strict=True):
        if x.dtype.kind in "iub":
            np.testing.assert_array_equal(x, y)
            continue
        with np.errstate(over="ignore"):
            expected = y.astype(x.dtype).astype(np.float64)  # it may overflow, or be flushed to 0
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        share = _tolerance(x.dtype) if tolerance is None else tolerance
        floor = max(np.median(sizes) if sizes.size else 0, ml_dtypes.finfo(x.dtype).smallest_normal)
        np.testing.assert_allclose(x.astype(np.float64), expected, share, share * float(floor))
