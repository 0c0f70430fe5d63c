"""Optimizer updates, for up to 64 parameters in one launch.

An update rule is a function `(p, g, state, settings, step) -> (p, *state)` on float32 blocks.
Its settings and the step count are read from device memory, so a captured graph sees them change.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import scalar
from .plan import Buffer, Plan
from .pointwise import plan_copy
from .target import TILE, cdiv, fit
from .tiles import block, program

# With Adam's five pointers a parameter, 64 of them stay within CUDA's 4 KiB of arguments.
MOST_PER_LAUNCH = 64


@triton.jit
def sgd(
    p: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """Settings: learning rate, weight decay, momentum, and 1 for Nesterov's form."""
    g += tl.load(settings + 1) * p
    if len(state) == 0:
        return (p - tl.load(settings) * g,)
    else:
        momentum = tl.load(settings + 2)
        velocity = momentum * state[0] + g
        change = tl.where(tl.load(settings + 3) != 0, g + momentum * velocity, velocity)
        return p - tl.load(settings) * change, velocity


@triton.jit
def adam(
    p: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """Settings: learning rate, coupled and decoupled weight decay, eps, 1 - beta1, 1 - beta2.

    The betas come as distances from 1, since float32 would lose most of 0.999's.
    """
    lr, eps = tl.load(settings), tl.load(settings + 3)
    rate1, rate2 = tl.load(settings + 4), tl.load(settings + 5)
    g += tl.load(settings + 1) * p
    mean = state[0] + rate1 * (g - state[0])
    square = state[1] + rate2 * (g * g - state[1])
    weight1 = -libdevice.expm1(step * libdevice.log1p(-rate1))  # 1 - beta1 ** step
    weight2 = -libdevice.expm1(step * libdevice.log1p(-rate2))
    change = scalar.div(mean, tl.sqrt_rn(square) * scalar.rsqrt(weight2) + eps)
    return p - lr * tl.load(settings + 2) * p - scalar.div(lr, weight1) * change, mean, square


@triton.jit
def mine(values: tl.tuple, firsts: tl.tuple) -> tl.tensor:
    """The item for the parameter that this program works on, whose first program is in `firsts`."""
    value = values[0]
    for i in tl.static_range(1, len(values)):
        value = tl.where(tl.program_id(0) >= firsts[i], values[i], value)
    return value


@triton.jit
def update_block(
    places: tl.tuple, inside: tl.tensor, settings: tl.tensor, step: tl.tensor, RULE: tl.constexpr
) -> None:
    """`places` point into the gradient, the parameter and its state."""
    old: tl.tuple = ()
    for i in tl.static_range(len(places)):
        if inside is None:
            old = old + (tl.load(places[i]).to(tl.float32),)
        else:
            old = old + (tl.load(places[i], inside, other=0).to(tl.float32),)
    new = RULE(old[1], old[0], old[2:], settings, step)
    for i in tl.static_range(len(new)):
        tl.store(places[i + 1], new[i], inside)


@triton.jit
def update(
    tensors: tl.tuple,
    steps: tl.tuple,
    sizes: tl.tuple,
    firsts: tl.tuple,
    settings: tl.tensor,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of one parameter, taken in the order of its memory."""
    size, number = mine(sizes, firsts), program(sizes[0]) - mine(firsts, firsts)
    step = tl.load(mine(steps, firsts)) if len(steps) > 0 else 0.0
    index = block(number, BLOCK)
    places: tl.tuple = ()
    for i in tl.static_range(len(tensors)):
        places = places + (mine(tensors[i], firsts) + index,)
    if size - number * BLOCK >= BLOCK:  # with no mask, loads are wide whatever the size
        update_block(places, None, settings, step, RULE)
    else:
        update_block(places, index < size, settings, step, RULE)


@triton.jit
def count_step(steps: tl.tuple, firsts: tl.tuple) -> None:
    """One program per step count. It is a launch of its own, as `update` reads them all over."""
    step = mine(steps, firsts)
    tl.store(step, tl.load(step) + 1)


@dataclass(frozen=True)
class Updated:
    """A dense parameter, its gradient, its state (with its strides) and its count of steps."""

    parameter: Buffer
    gradient: Buffer
    state: tuple[Buffer, ...]
    step: Buffer | None


def plan_update(plan: Plan, rule: Any, settings: Buffer, members: Sequence[Updated]) -> None:
    """Updates the parameters and their state in place."""
    by_dtype: dict[Any, list[Updated]] = {}
    for member in members:
        by_dtype.setdefault(member.parameter.dtype, []).append(member)
    for alike in by_dtype.values():
        for start in range(0, len(alike), MOST_PER_LAUNCH):
            _plan_launch(plan, rule, settings, alike[start : start + MOST_PER_LAUNCH])


def _gradient_like_parameter(plan: Plan, member: Updated) -> Buffer:
    p, g = member.parameter, member.gradient
    if (g.strides, g.dtype, g.layout.aligned) == (p.strides, p.dtype, True):
        return g
    return plan_copy(plan, g, plan.empty(p.shape, p.dtype, p.layout.order))


def _plan_launch(plan: Plan, rule: Any, settings: Buffer, members: list[Updated]) -> None:
    count = len(members)
    room = fit(count, (2, 8, 16, MOST_PER_LAUNCH))

    def padded(values: list[Any]) -> tuple[Any, ...]:
        """Few lengths mean few compiles. No program picks the repeats."""
        return (*values, *values[-1:] * (room - len(values)))[:room]

    steps = padded([member.step for member in members if member.step])
    if steps:
        plan.launch(count_step, count, warps=1, steps=steps, firsts=tuple(range(room)))
    sizes = [member.parameter.size for member in members]
    firsts = [0, *itertools.accumulate(cdiv(size, TILE) for size in sizes)]
    rows = [(_gradient_like_parameter(plan, m), m.parameter, *m.state) for m in members]
    plan.launch(
        update,
        firsts[-1],
        tensors=tuple(padded([*column]) for column in zip(*rows, strict=True)),
        steps=steps,
        sizes=padded(sizes),
        firsts=padded(firsts),
        settings=settings,
        RULE=rule,
        BLOCK=TILE,
    )
