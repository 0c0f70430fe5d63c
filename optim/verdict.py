"""A loss scaler's verdict on a step, on its way to whichever optimizer makes that step.

The two know nothing of each other, so the verdict rides on the parameters, as `.grad` does. It is
a bool on the device, set if the step must be skipped, and lasts until `step` or `clear_grad`.
"""

from collections.abc import Iterable

from ..engine.tensor import Tensor


def give_verdict(tensor: Tensor, skip: Tensor) -> None:
    tensor._skip = skip


def verdict_on(tensor: Tensor) -> Tensor | None:
    skip: Tensor | None = tensor._skip
    return skip


def forget_verdicts(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor._skip = None
