"""The element types. They are NumPy's dtype objects, so they compare equal to NumPy's."""

from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl

DType = np.dtype[Any]

float32: DType = np.dtype(np.float32)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
int64: DType = np.dtype(np.int64)
int32: DType = np.dtype(np.int32)
int16: DType = np.dtype(np.int16)
int8: DType = np.dtype(np.int8)
uint8: DType = np.dtype(np.uint8)
bool_: DType = np.dtype(np.bool_)

FLOATS = frozenset({float32, float16, bfloat16})

TRITON_TYPES = {
    float32: tl.float32,
    float16: tl.float16,
    bfloat16: tl.bfloat16,
    int64: tl.int64,
    int32: tl.int32,
    int16: tl.int16,
    int8: tl.int8,
    uint8: tl.uint8,
    bool_: tl.int1,
}


def working_dtype(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in, before its result is rounded back."""
    if dtype in FLOATS:
        return float32
    return int64 if dtype == int64 else int32


def total_dtype(dtype: DType) -> DType:
    """That of a sum or a product: bools and small integers widen, and floats stay as they are."""
    return dtype if dtype in FLOATS else working_dtype(dtype)
