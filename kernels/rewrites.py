"""Scalar functions that only a trace's rewrites use."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import scalar


@triton.jit
def log_of_sum_of_exps(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    gap = tl.where(x == y, 0.0, -tl.abs(x - y))  # equal infinities have no difference
    return scalar.maximum(x, y) + libdevice.log1p(libdevice.exp(gap))
