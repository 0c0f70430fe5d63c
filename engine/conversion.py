"""Turns what users pass, as data or as a dtype, into what tilegrad holds."""

from typing import Any

import numpy as np

from ..kernels.dtypes import FLOATS, TRITON_TYPES, DType, bfloat16, bool_, float32, int32, int64
from .device.base import Device

_SUPPORTED = ", ".join(dtype.name for dtype in TRITON_TYPES)
_PYTHON_TYPES = {float: float32, int: int32, bool: bool_}
_CANONICAL = {dtype: dtype for dtype in TRITON_TYPES}


def as_dtype(dtype: Any) -> DType:
    """A dtype from its name, a NumPy or PyTorch type, or `float`, `int` or `bool`."""
    if isinstance(dtype, type) and dtype in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype]
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        return _CANONICAL[np.dtype(dtype).newbyteorder("=")]
    except (TypeError, KeyError):
        name = getattr(dtype, "__name__", dtype)
        raise TypeError(f"the dtype {name} is not supported: use one of {_SUPPORTED}") from None


def on_host(data: Any) -> np.ndarray:
    """Numbers, lists or any library's array as a NumPy array, in their own dtype."""
    # NumPy alone refuses arrays that are on a GPU, are bfloat16 or require a gradient.
    is_ours = isinstance(getattr(data, "device", None), Device)
    if hasattr(data, "__dlpack__") and not (isinstance(data, np.ndarray) or is_ours):
        from .device import foreign  # it imports torch

        return foreign.to_host(data)
    return np.asarray(data)


def as_array(data: Any, dtype: Any = None) -> np.ndarray:
    """Row-major data in a supported dtype. A value that does not fit raises and never wraps."""
    array = on_host(data)
    if array.dtype.type.__name__.startswith("float8"):  # weights may come so, and float32 is exact
        array = array.astype(np.float32)
    if array.dtype.kind == "O" and all(type(x) is int for x in array.flat):
        raise OverflowError("the data holds an integer that does not fit in 64 bits")
    if array.dtype.kind not in "biuf" and array.dtype != bfloat16:
        raise TypeError(
            f"a tensor holds real numbers or bools, not {array.dtype}: got {data!r:.60}"
        )
    target = _default_dtype(array.dtype) if dtype is None else as_dtype(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(target, order="C", copy=False)
    if array.size and target != bool_ and not np.can_cast(array.dtype, target):
        if target in FLOATS:
            lost = np.isinf(result) & np.isfinite(array)
        else:
            limits = np.iinfo(target)
            exact = np.trunc(array.astype(np.float64)) if array.dtype.kind not in "iu" else array
            lost = ~((exact >= limits.min) & (exact < limits.max + 1))
        if lost.any():
            advice = ': pass dtype="int64"' if dtype is None and target == int32 else ""
            raise OverflowError(f"the value {array[lost].flat[0]} does not fit in {target}{advice}")
    return result


def _default_dtype(dtype: DType) -> DType:
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    if native in TRITON_TYPES and native != int64:
        return native
    return float32 if dtype.kind == "f" else int32


def check_fits(op: str, number: int, dtype: DType) -> None:
    """Raises if a Python integer would wrap in an integer dtype."""
    if dtype not in FLOATS:
        limits = np.iinfo(int32 if dtype == bool_ else dtype)
        if not limits.min <= number <= limits.max:
            raise OverflowError(f"{op}: the value {number} does not fit in {limits.dtype}")


def promote(*dtypes: DType) -> DType:
    """The dtype of a result. Any float outranks any integer, and two kinds of half give float32."""
    floats = {dtype for dtype in dtypes if dtype in FLOATS}
    if floats:
        return floats.pop() if len(floats) == 1 else float32
    return _CANONICAL[np.result_type(*dtypes)]
