"""Random numbers. The same seed gives the same numbers."""

import math
import secrets
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ...kernels import scalar
from ...kernels.dtypes import FLOATS, DType, float32, int32, int64
from ...kernels.layout import Ints
from ...kernels.multinomial import plan_multinomial
from ...kernels.plan import Buffer, Plan
from ...kernels.pointwise import Step, plan_chain
from ...kernels.random import plan_draw, plan_integers, plan_permute
from ..conversion import as_dtype, check_fits
from ..device import DeviceLike, get_device
from ..device.base import Device
from ..dispatch import Op, Operand, apply
from ..mutation import is_state, make_state
from ..state import check_keys
from ..tensor import Tensor
from .arguments import as_count, as_integer, as_shape, tensor_argument
from .copies import astype
from .sort import argsort

_LARGEST = float(np.finfo(np.float32).max)


class Draw(Op):
    shape: Ints
    normal: bool

    planner = plan_draw


class DrawIntegers(Op):
    shape: Ints

    planner = plan_integers


class Permute(Op):
    """A stretch of a random order. The seed and the counter fix the whole of that order."""

    size: int

    planner = plan_permute


class Multinomial(Op):
    count: int
    replacement: bool

    outputs = "drawn", "keys"
    planner = plan_multinomial


class Advance(Op):
    """`counter += step` in one launch."""

    writes = (0,)

    def plan(self, plan: Plan, counter: Buffer, step: Buffer) -> tuple[()]:
        plan_chain(plan, [Step(scalar.add, (0, 1), int64, int64)], [counter, step], counter)
        return ()


_ADVANCE = Advance()


def _shape(op: str, size: Any) -> Ints:
    return () if size is None else as_shape(op, size)


def held_within(low: float, high: float, dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of a float dtype from low to high, or else the nearest."""
    if dtype not in FLOATS:
        dtype = float32
    with np.errstate(over="ignore"):
        least, greatest, up, down = np.array([low, high, math.inf, -math.inf]).astype(dtype)
        first = float(np.nextafter(least, up) if float(least) < low else least)
        last = float(np.nextafter(greatest, down) if float(greatest) > high else greatest)
    return (first, last) if first <= last else (float(least), float(least))


def as_seed(seed: int) -> int:
    """Any integer, wrapped into int64."""
    return (as_integer("seed", "the seed", seed) + 2**63) % 2**64 - 2**63


class RNG:
    """A stream of random numbers, apart from the global one. With no seed, the system gives one."""

    def __init__(self, seed: int | None = None, device: DeviceLike = None) -> None:
        self._device = device
        # A seed and a count of draws on each device, where a captured graph can see them change.
        self._states: dict[Device, tuple[Tensor, Tensor]] = {}
        self.seed(secrets.randbits(63) if seed is None else seed)

    def seed(self, seed: int) -> None:
        """Starts the stream again from this seed."""
        self.set_state({"seed": seed, "draws": {}})

    def get_state(self) -> dict[str, Any]:
        """The seed and the counts of draws, as plain values that `tilegrad.save` takes."""
        counts = {device.name: counter.item() for device, (_, counter) in self._states.items()}
        return {"seed": self._seed, "draws": dict(sorted((self._draws | counts).items()))}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes back to where the stream was at `get_state`."""
        check_keys("a random stream's", state, "seed", "draws")
        self._seed, self._draws = as_seed(state["seed"]), dict(state["draws"])
        for device, (key, counter) in self._states.items():
            key.set_value(self._seed)
            counter.set_value(self._draws.get(device.name, 0))

    def _host_seed(self) -> int:
        """A new seed for a sampler or a loader. Drawing it needs no device."""
        count = self._draws["host"] = self._draws.get("host", 0) + 1
        return int(np.random.default_rng([self._seed % 2**64, count]).integers(2**63))

    def _draw(self, op: Op, *inputs: Operand, device: DeviceLike = None) -> Any:
        """Applies an op to the seed, the counter and these inputs, and moves the stream on."""
        device = get_device(device or self._device)
        if device not in self._states:
            count = self._draws.get(device.name, 0)
            self._states[device] = Tensor(self._seed, int64, device), Tensor(count, int64, device)
            for state in self._states[device]:
                make_state(state)
        key, counter = self._states[device]
        values = apply(op, key, counter, *inputs)
        if is_state(counter):
            apply(_ADVANCE, counter, 1)
        else:  # a checkpoint has rewound it, and a write in place would make new state
            counter += 1
        return values

    def uniform(self, low: float = 0, high: float = 1, size: Any = None) -> Tensor:
        """float32 values spread evenly over [low, high), in the shape `size`."""
        if not low <= high:
            raise ValueError(f"uniform: low must not be above high, got {low} and {high}")
        return self._uniform(low, high, _shape("uniform", size))

    def _uniform(
        self,
        low: float,
        high: float,
        shape: Ints,
        dtype: DType = float32,
        device: DeviceLike = None,
    ) -> Tensor:
        """In float32, but within what `dtype` holds of the range, so that no cast leaves it."""
        low, high = float(low), float(high)
        if _LARGEST < high - low <= 2 * _LARGEST:
            return self._uniform(low / 2, high / 2, shape, dtype, device) * 2.0
        bounds = held_within(low, math.nextafter(high, low), dtype)
        return self._draw(Draw(shape, False), low, high - low, *bounds, device=device)

    def normal(self, mean: float = 0, std: float = 1, size: Any = None) -> Tensor:
        """float32 values from a normal distribution, in the shape `size`."""
        if not std >= 0:
            raise ValueError(f"normal: std cannot be negative, got {std}")
        return self._draw(Draw(_shape("normal", size), True), float(mean), float(std))

    def randint(self, low: int = 0, high: Any = None, size: Any = None) -> Tensor:
        """int32 values from `low` up to but not including `high`, in the shape `size`.

        As in PyTorch, `randint(10, (2, 3))` and `randint(10, size=(2, 3))` start from 0.
        """
        if size is None and isinstance(high, tuple | list):
            high, size = None, high
        low, high = (0, low) if high is None else (low, high)
        low, high = as_integer("randint", "low", low), as_integer("randint", "high", high)
        if low >= high:
            raise ValueError(f"randint: low must be below high, got {low} and {high}")
        for end in (low, high - 1):
            check_fits("randint", end, int32)
        return self._draw(DrawIntegers(_shape("randint", size)), low, high - low)

    def permutation(self, n: int | Tensor, dtype: Any = "int32") -> Tensor:
        """0 to n - 1 in a random order. Given a tensor, its rows in a random order.

        >>> sorted(tilegrad.random.permutation(5).tolist())
        [0, 1, 2, 3, 4]
        """
        if isinstance(n, Tensor) and n.ndim:
            return n[self._draw(Permute(len(n)), 0, len(n), device=n.device)]
        length = as_integer("permutation", "n", n)
        if not 0 <= length < 2**31:
            raise ValueError(f"permutation: n must be from 0 to 2**31 - 1, got {length}")
        dtype = as_dtype(dtype)
        check_fits("permutation", max(length - 1, 0), dtype)
        if dtype in FLOATS and length - 1 > 2 ** (ml_dtypes.finfo(dtype).nmant + 1):
            raise OverflowError(f"permutation: {dtype} does not hold every number below {length}")
        return astype(self._draw(Permute(length), 0, length), dtype)

    def multinomial(self, inp: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
        """int32 indices, drawn in proportion to weights: (C,) or (N, C) -> (..., num_samples).

        A row with a negative or non-finite weight, or with too few positive ones, raises
        `IndexError` at the next read of a value.
        """
        weights = tensor_argument(inp).detach()
        count = as_count("multinomial", "num_samples", num_samples, least=1)
        needed = 1 if replacement else count
        if weights.ndim not in (1, 2) or weights.shape[-1] < needed:
            raise ValueError(
                f"multinomial: needs weights as (C,) or (N, C) with C >= {needed}, "
                f"got {weights.shape}"
            )
        op = Multinomial(count, replacement=needed < count)
        drawn, keys = self._draw(op, weights, device=weights.device)
        return drawn if drawn.shape[-1] == count else argsort(keys, True)[..., :count]

    def shuffle(self, inp: Tensor) -> None:
        """Puts the rows of a tensor in a random order, in place."""
        if not isinstance(inp, Tensor) or not inp.ndim:
            raise TypeError(f"shuffle: needs a tensor with at least one axis, got {inp!r:.60}")
        inp.set_value(self.permutation(inp))


global_rng = RNG()
