"""Launches that work on many dense tensors at once, one program to a block of one of them.

The tensors come as tuple arguments, so a step costs a launch or two however deep the network is.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from .dtypes import DType
from .layout import Ints, Layout
from .plan import Buffer, Plan
from .pointwise import plan_copy
from .target import TILE, cdiv, fit
from .tiles import block

# With Adam's five pointers a parameter, 64 of them stay within CUDA's 4 KiB of arguments.
MOST_PER_LAUNCH = 64


@triton.jit
def select(program: tl.tensor, values: tl.tuple, firsts: tl.tuple) -> tl.tensor:
    """The item for the tensor that this program works on, whose first program is in `firsts`."""
    value = values[0]
    for i in tl.static_range(1, len(values)):
        value = tl.where(program >= firsts[i], values[i], value)
    return value


@triton.jit
def own_block(
    program: tl.tensor, sizes: tl.tuple, firsts: tl.tuple, BLOCK: tl.constexpr
) -> tl.tuple:
    """This program's indices into its tensor, in the order of memory, and that tensor's size.

    Also whether the block is whole. It then needs no mask, and so its loads are wide at any size.
    """
    number, size = program - select(program, firsts, firsts), select(program, sizes, firsts)
    return block(number, BLOCK), size, size - number * BLOCK >= BLOCK


@dataclass(frozen=True)
class Batch:
    """The tensors of one launch: their places among all, and their sizes."""

    places: Ints
    sizes: Ints

    @property
    def block(self) -> int:
        return fit(max(self.sizes), (256, TILE))

    @property
    def programs(self) -> int:
        return sum(cdiv(size, self.block) for size in self.sizes)

    def padded(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Few lengths mean few compiles. No program picks the repeats."""
        room = fit(len(self.places), (2, 8, 16, MOST_PER_LAUNCH))
        return (*values, *list(values[-1:]) * (room - len(values)))[:room]

    def of(self, tensors: Sequence[Buffer]) -> tuple[Buffer, ...]:
        return self.padded([tensors[i] for i in self.places])

    def launch(self, plan: Plan, kernel: Any, *leading: Any, **args: Any) -> None:
        firsts = [0, *itertools.accumulate(cdiv(size, self.block) for size in self.sizes)]
        args |= {"sizes": self.padded(self.sizes), "firsts": self.padded(firsts)}
        plan.launch(kernel, self.programs, *leading, **args, BLOCK=self.block)


def batches(tensors: Sequence[Buffer]) -> Iterator[Batch]:
    """Shares the tensors out among launches, each for one dtype."""
    by_dtype: dict[DType, list[int]] = {}
    for place, x in enumerate(tensors):
        by_dtype.setdefault(x.dtype, []).append(place)
    for alike in by_dtype.values():
        for start in range(0, len(alike), MOST_PER_LAUNCH):
            places = tuple(alike[start : start + MOST_PER_LAUNCH])
            yield Batch(places, tuple(tensors[i].size for i in places))


def plan_like(plan: Plan, x: Buffer, model: Buffer) -> Buffer:
    """`x`, or a copy, that is dense and aligned, with the dtype and axis order of `model`."""
    wanted = Layout.dense(model.shape, model.dtype, model.layout.order)
    if x.layout is wanted:
        return x
    return plan_copy(plan, x, plan.empty(model.shape, model.dtype, model.layout.order))
