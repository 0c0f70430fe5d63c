"""Compares a kernel's results with a reference's, whichever library holds them."""

from typing import Any

import ml_dtypes
import numpy as np

from ..engine.conversion import on_host


def _tolerance(dtype: np.dtype[Any]) -> float:
    """Wide floats leave room for a long sum. Narrow ones are rounded once, at the end."""
    if dtype.kind in "iub":
        return 0
    info = ml_dtypes.finfo(dtype)
    ulps = 1 if info.bits == 8 else 4  # four of float8's would let any value pass
    return {64: 1e-10, 32: 1e-4}.get(info.bits, ulps * float(info.eps))


def _host_copy(x: Any) -> np.ndarray:
    name = str(getattr(x, "dtype", ""))
    if name.startswith("torch.float8"):  # which torch does not hand to NumPy
        return on_host(x.float()).astype(name.removeprefix("torch."))
    return np.array(on_host(x))


def listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, tuple | list) else [values]


def host_copies(result: Any) -> list[np.ndarray]:
    """The arrays that a function has returned, alone or in a tuple."""
    if result is None:
        raise TypeError("the function returned None: have it return what the kernel wrote")
    return [*map(_host_copy, listed(result))]


def assert_agree(got: list[np.ndarray], wanted: list[np.ndarray], tolerance: float | None) -> None:
    """Floats may differ by `tolerance` of their own size plus that of the median size."""
    if (shapes := [x.shape for x in got]) != [y.shape for y in wanted]:
        raise AssertionError(f"the shapes are {shapes}, and should be {[y.shape for y in wanted]}")
    for x, y in zip(got, wanted, strict=True):
        if x.dtype.kind in "iub":
            np.testing.assert_array_equal(x, y)
            continue
        wide = np.complex128 if "c" in (x.dtype.kind, y.dtype.kind) else np.float64
        with np.errstate(over="ignore"):  # it may overflow, or be flushed to 0
            expected = (y if wide is np.complex128 else y.astype(x.dtype)).astype(wide)
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        share = max(_tolerance(x.dtype), _tolerance(y.dtype)) if tolerance is None else tolerance
        floor = max(np.median(sizes) if sizes.size else 0, ml_dtypes.finfo(x.dtype).smallest_normal)
        np.testing.assert_allclose(x.astype(wide), expected, share, share * float(floor))
