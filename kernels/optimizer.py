"""Optimizer updates, for up to 64 parameters in one launch.

An update rule is a function `(p, g, state, settings, step) -> (p, *state)` on float32 blocks.
Its settings and the step count are read from device memory, so a captured graph sees them change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import scalar
from .many import batches, own_block, plan_like, select
from .plan import Buffer, Plan, writes


@triton.jit
def unpack(settings: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The first settings. The compiler drops the load of one that is not used."""
    values: tl.tuple = ()
    for i in tl.static_range(COUNT):
        values = values + (tl.load(settings + i),)
    return values


@triton.jit
def sgd(
    p: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """The state is the velocity, if there is momentum."""
    lr, decay, momentum, nesterov = unpack(settings, 4)
    g += decay * p
    if len(state) == 0:
        return (p - lr * g,)
    else:
        velocity = momentum * state[0] + g
        change = tl.where(nesterov != 0, g + momentum * velocity, velocity)
        return p - lr * change, velocity


@triton.jit
def adam(
    p: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """A rate is 1 - beta, since float32 would lose most of that for a beta of 0.999."""
    lr, decay, decoupled_decay, eps, rate1, rate2 = unpack(settings, 6)
    g += decay * p
    mean = state[0] + rate1 * (g - state[0])
    square = state[1] + rate2 * (g * g - state[1])
    weight1 = -libdevice.expm1(step * libdevice.log1p(-rate1))  # 1 - beta1 ** step
    weight2 = -libdevice.expm1(step * libdevice.log1p(-rate2))
    change = scalar.div(mean, tl.sqrt_rn(square) * scalar.rsqrt(weight2) + eps)
    return p - lr * decoupled_decay * p - scalar.div(lr, weight1) * change, mean, square


@triton.jit
def adagrad(
    p: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """The state is the sum of squares."""
    first_lr, decay, eps, lr_decay = unpack(settings, 4)
    lr = scalar.div(first_lr, 1 + (step - 1) * lr_decay)
    g += decay * p
    squares = state[0] + g * g
    return p - lr * scalar.div(g, tl.sqrt_rn(squares + eps)), squares


@triton.jit
def adadelta(
    p: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """The rate is 1 - rho. The state is the mean squares of the gradients and of the changes."""
    lr, decay, eps, rate = unpack(settings, 4)
    g += decay * p
    square = state[0] + rate * (g * g - state[0])
    change = scalar.div(tl.sqrt_rn(state[1] + eps), tl.sqrt_rn(square + eps)) * g
    return p - lr * change, square, state[1] + rate * (change * change - state[1])


@triton.jit
def rmsprop(
    p: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """The rate is 1 - alpha. The state is the mean square, and then any velocity."""
    _lr, decay, _eps, _momentum, rate = unpack(settings, 5)
    g += decay * p
    square = state[0] + rate * (g * g - state[0])
    return descend(p, g, square, state[1:], settings, (square,))


@triton.jit
def centered_rmsprop(
    p: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """As `rmsprop`, with the mean of g as its second state, and the variance under the root."""
    _lr, decay, _eps, _momentum, rate = unpack(settings, 5)
    g += decay * p
    square, mean = state[0] + rate * (g * g - state[0]), state[1] + rate * (g - state[1])
    return descend(p, g, scalar.relu(square - mean * mean), state[2:], settings, (square, mean))


@triton.jit
def descend(
    p: tl.tensor,
    g: tl.tensor,
    spread: tl.tensor,
    velocity: tl.tuple,
    settings: tl.tensor,
    means: tl.tuple,
) -> tl.tuple:
    """RMSprop's new parameter and state. `velocity` is empty if there is no momentum."""
    lr, _decay, eps, momentum = unpack(settings, 4)
    change = scalar.div(g, tl.sqrt_rn(spread) + eps)
    if len(velocity) == 0:
        return (p - lr * change,) + means
    else:
        change += momentum * velocity[0]
        return (p - lr * change,) + means + (change,)


@triton.jit
def lion(
    p: tl.tensor, g: tl.tensor, state: tl.tuple, settings: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """A rate is 1 - beta. The state is the mean of the gradients."""
    lr, decay, rate1, rate2 = unpack(settings, 4)
    direction = state[0] + rate1 * (g - state[0])
    # The sign of NaN is NaN here, so that a bad gradient shows in the weights.
    sign = tl.where(direction > 0, 1.0, tl.where(direction < 0, -1.0, direction))
    mean = state[0] + rate2 * (g - state[0])
    return p - lr * (sign + decay * p), mean


@triton.jit
def moving_average(
    mean: tl.tensor, g: tl.tensor, state: tl.tuple, rate: tl.tensor, step: tl.tensor
) -> tl.tuple:
    """Moves a mean, which stands in the parameter's place. The rate comes by value or address."""
    if rate.dtype.is_ptr():
        rate = tl.load(rate)
    return (mean + rate * (g - mean),)


@triton.jit
def goes_ahead(skip: tl.tensor) -> tl.tensor:
    """Whether the step is to be made. `skip` points to a loss scaler's `found_inf`, or is None."""
    if skip is None:
        return tl.full((), 1, tl.int1)
    else:
        return tl.load(skip) == 0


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


@writes("tensors")
@triton.jit
def update(
    program: tl.tensor,
    gradients: tl.tuple,
    tensors: tl.tuple,
    steps: tl.tuple,
    sizes: tl.tuple,
    firsts: tl.tuple,
    settings: tl.tensor,
    skip: tl.tensor,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per block of one parameter, taken in the order of its memory."""
    index, size, is_whole = own_block(program, sizes, firsts, BLOCK)
    step = tl.load(select(program, steps, firsts)) if len(steps) > 0 else 0.0
    places: tl.tuple = (select(program, gradients, firsts) + index,)
    for i in tl.static_range(len(tensors)):
        places = places + (select(program, tensors[i], firsts) + index,)
    if goes_ahead(skip):
        if is_whole:
            update_block(places, None, settings, step, RULE)
        else:
            update_block(places, index < size, settings, step, RULE)


@writes("steps")
@triton.jit
def count_step(program: tl.tensor, steps: tl.tuple, firsts: tl.tuple, skip: tl.tensor) -> None:
    """One program per step count. It is a launch of its own, as `update` reads them all over."""
    step = select(program, steps, firsts)
    tl.store(step, tl.load(step) + goes_ahead(skip).to(tl.float32))


@dataclass(frozen=True)
class Updated:
    """A dense parameter, its gradient, its state (with its strides) and its count of steps."""

    parameter: Buffer
    gradient: Buffer
    state: tuple[Buffer, ...]
    step: Buffer | None


def plan_update(
    plan: Plan, rule: Any, settings: Buffer, skip: Buffer | None, members: Sequence[Updated]
) -> None:
    """Updates the parameters and their state in place, unless the bool in `skip` is set."""
    for batch in batches([member.parameter for member in members]):
        chosen = [members[i] for i in batch.places]
        steps = batch.padded([member.step for member in chosen if member.step])
        if steps:
            firsts = tuple(range(len(steps)))
            plan.launch(count_step, len(chosen), warps=1, steps=steps, firsts=firsts, skip=skip)
        rows = [(m.parameter, *m.state) for m in chosen]
        grads = batch.padded([plan_like(plan, m.gradient, m.parameter) for m in chosen])
        tensors = tuple(batch.padded(column) for column in zip(*rows, strict=True))
        batch.launch(plan, update, grads, tensors, steps, settings=settings, skip=skip, RULE=rule)
