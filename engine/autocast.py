"""`autocast`, which picks the precision of each op."""

import copy
from contextlib import ContextDecorator
from dataclasses import dataclass
from typing import Any, Self

from ..kernels.dtypes import FLOATS, DType
from .conversion import as_dtype
from .dispatch import Op, Operand, observers
from .ops.converting import Converting, Gemm, Rounding
from .ops.copies import astype
from .ops.launch import UserKernel
from .tensor import Tensor

# Ops by `Op.name`, after PyTorch's lists for CUDA. Every `Gemm` is in low precision too. Any other
# op takes its inputs as they come.
LOW_PRECISION = frozenset({"Attention", "GruCell", "LstmCell"})
HIGH_PRECISION = frozenset(
    {"CrossEntropy", "Cumsum", "LayerNorm", "Prod", "Softmax", "Sum", "pow", "rsqrt", "softplus"}
    | {"acos", "asin", "cosh", "exp", "expm1", "log", "log1p", "sinh", "tan"}
)


@dataclass(frozen=True)
class Policy:
    """What `apply` consults. A product converts for itself, and other ops get casts before them."""

    low: DType
    high: DType

    def cast(self, op: Op, inputs: tuple[Operand, ...]) -> tuple[Op, tuple[Operand, ...]]:
        if isinstance(op, Gemm):
            return Converting(op, Rounding(self.low)), inputs
        # A user's kernel may have any name.
        name = None if isinstance(op, Converting | UserKernel) else op.name
        if name == "mul" and inputs[0] is inputs[1]:  # as x ** 2 and square_loss are computed
            name = "pow"
        if name not in LOW_PRECISION and name not in HIGH_PRECISION:
            return op, inputs
        dtype = self.low if name in LOW_PRECISION else self.high
        others = FLOATS - {dtype}
        return op, tuple(
            astype(x, dtype) if isinstance(x, Tensor) and x.dtype in others else x for x in inputs
        )


class autocast(ContextDecorator):
    """Runs matmul and convolution in low precision, and what needs the range in high precision.

        with gm, autocast():
            loss = F.cross_entropy(model(x), labels)
            scaler.backward(gm, loss)

    It is a context manager or a decorator, and holds for its own thread. Weights and their
    gradients keep their dtype. `autocast(False)` turns it off for a region.

    >>> with tilegrad.amp.autocast():
    ...     print(F.matmul(F.ones((5, 7)), F.ones((7, 3))).dtype)
    float16
    """

    def __init__(
        self,
        enabled: bool = True,
        low_prec_dtype: Any = "float16",
        high_prec_dtype: Any = "float32",
    ) -> None:
        if callable(enabled) or isinstance(enabled, str):
            raise TypeError(
                f"autocast: enabled must be True or False, got {enabled!r}: "
                'write autocast(), or autocast(low_prec_dtype="bfloat16")'
            )
        low, high = as_dtype(low_prec_dtype), as_dtype(high_prec_dtype)
        if not FLOATS.issuperset((low, high)):
            raise TypeError(f"autocast: needs float dtypes, got {low} and {high}")
        self._policy = Policy(low, high) if enabled else None
        self._outer: tuple[Any, ...] = ()

    def _recreate_cm(self) -> Self:
        return copy.copy(self)  # threads may be inside one decorated function at once

    def __enter__(self) -> None:
        self._outer += (observers.autocast,)
        observers.autocast = self._policy

    def __exit__(self, *exception: object) -> None:
        observers.autocast, self._outer = self._outer[-1], self._outer[:-1]
