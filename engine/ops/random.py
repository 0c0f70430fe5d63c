"""Random numbers. The same seed gives the same numbers."""

import operator
import secrets
from dataclasses import dataclass
from typing import Any

from ...kernels.dtypes import int64
from ...kernels.layout import Ints
from ...kernels.plan import Buffer, Plan
from ...kernels.random import plan_draw
from ..device import DeviceLike, get_device
from ..device.base import Device
from ..dispatch import Op, apply
from ..tensor import Tensor
from .arguments import as_shape


@dataclass(frozen=True)
class Draw(Op):
    shape: Ints
    normal: bool

    def plan(
        self, plan: Plan, seed: Buffer, counter: Buffer, shift: Buffer, scale: Buffer
    ) -> Buffer:
        return plan_draw(plan, seed, counter, shift, scale, self.shape, self.normal)


class RNG:
    """A stream of random numbers, apart from the global one. With no seed, the system gives one."""

    def __init__(self, seed: int | None = None, device: DeviceLike = None) -> None:
        self._device = device
        # A seed and a count of draws on each device, where a captured graph can see them change.
        self._states: dict[Device, tuple[Tensor, Tensor]] = {}
        self.seed(secrets.randbits(63) if seed is None else seed)

    def seed(self, seed: int) -> None:
        """Starts the stream again from this seed."""
        self._seed = (operator.index(seed) + 2**63) % 2**64 - 2**63
        for key, counter in self._states.values():
            key.set_value(self._seed)
            counter.set_value(0)

    def _draw(
        self, size: Any, normal: bool, shift: float, scale: float, device: DeviceLike
    ) -> Tensor:
        device = get_device(device or self._device)
        if device not in self._states:
            self._states[device] = Tensor(self._seed, int64, device), Tensor(0, int64, device)
            for state in self._states[device]:
                state._claim()
        key, counter = self._states[device]
        shape = () if size is None else as_shape("random", size)
        values = apply(Draw(shape, normal), key, counter, float(shift), float(scale))
        counter += 1
        return values

    def uniform(self, low: float = 0, high: float = 1, size: Any = None) -> Tensor:
        """float32 values spread evenly from `low` to `high`, in the shape `size`."""
        if not low <= high:
            raise ValueError(f"uniform: low must not be above high, got {low} and {high}")
        return self._draw(size, False, low, high - low, None)

    def normal(self, mean: float = 0, std: float = 1, size: Any = None) -> Tensor:
        """float32 values from a normal distribution, in the shape `size`."""
        if not std >= 0:
            raise ValueError(f"normal: std cannot be negative, got {std}")
        return self._draw(size, True, mean, std, None)


global_rng = RNG()
