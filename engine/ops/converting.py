"""Products in mixed precision, which convert as they load and store, and so need no casts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...kernels import scalar
from ...kernels.dtypes import FLOATS, DType
from ...kernels.plan import Buffer, Plan
from ...kernels.pointwise import Epilogue, Step
from ..dispatch import Call, Gradients, Op, apply, observers
from ..tensor import Tensor
from .arguments import check_floats


@dataclass(frozen=True)
class Rounding:
    """A product's operands and results are rounded to `dtype`, whatever they are stored as."""

    dtype: DType
    stored: tuple[DType, ...] = ()  # for the results, if not `dtype`

    def result(self, number: int = 0) -> DType:
        return self.stored[number] if self.stored else self.dtype

    def epilogue(self, bias: Buffer | None = None) -> Epilogue:
        dtype, steps = self.dtype, []
        if bias and bias.dtype != dtype:
            steps.append(Step(scalar.identity, (1,), bias.dtype, dtype))
        if bias:
            steps.append(Step(scalar.add, (0, 1 + len(steps)), dtype, dtype))
        if self.result() != dtype:
            last = 1 + len(steps) if bias else 0
            steps.append(Step(scalar.identity, (last,), dtype, self.result()))
        return Epilogue(tuple(steps), (bias,) if bias else ())


def checked_rounding(op: str, rounding: Rounding | None, **operands: Buffer | None) -> Rounding:
    """The one given, or else that of the one float dtype which the operands must then have."""
    dtypes = [x.dtype for x in operands.values() if x]
    if not (rounding and FLOATS.issuperset(dtypes)):
        check_floats(op, **operands)
    return rounding or Rounding(dtypes[0])


class Gemm(Op):
    """A matmul or a convolution. Its `plan` also takes a `rounding`."""

    def saves(self, wanted: Sequence[bool]) -> Collection[int]:
        """The gradient of each factor needs the other."""
        return [1 - i for i in (0, 1) if wanted[i]]

    def gradient(self, *inputs: Tensor | None, of: Sequence[Any]) -> Any:
        return gradient(self, *inputs, of=of)


def gradient(op: Op, *inputs: Tensor | None, of: Sequence[Any]) -> Any:
    """`apply` in a product's gradient rule. The results have the dtypes of the inputs in `of`."""
    if observers.autocast is None:
        return apply(op, *inputs)
    rounding = Rounding(observers.autocast.low, tuple(x.dtype for x in of))
    return apply(Converting(op, rounding), *inputs)


class Converting(Op):
    """Has the results of `op` between casts."""

    op: Op  # a `Gemm`, or the sum that is a bias's gradient
    rounding: Rounding

    @property
    def name(self) -> str:
        return self.op.name

    def plan(self, plan: Plan, /, *inputs: Any) -> Any:
        return self.op.plan(plan, *inputs, rounding=self.rounding)  # type: ignore[call-arg]

    def saves(self, wanted: Sequence[bool]) -> Collection[int]:
        return self.op.saves(wanted)

    def backward(self, call: Call, /, *grads: Any) -> Gradients:
        return self.op.backward(call, *grads)
