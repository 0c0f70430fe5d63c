"""The moving average of weights."""

import numpy as np
import pytest

from tilegrad import Parameter, Tensor, optim

from ..engine.jit.modes import compare, each_mode, kernels_of

SHAPES = [(3, 5), (), (700,), (0, 2), (2, 2)]


def drawn(seed):
    return [np.random.default_rng(seed).normal(size=shape) for shape in SHAPES]


@pytest.mark.parametrize("kind", [float, Tensor])
def test_all_averages_move_in_one_launch(kind, checked_cpu):
    weights = [*map(Parameter, drawn(0))]
    averages, decay = [*map(Tensor, weights)], kind(0.9)
    for weight, new in zip(weights, drawn(1), strict=True):
        weight.set_value(new)
    optim.update_ema(averages, weights, decay)
    earlier = averages[0].detach()
    assert kernels_of(optim.update_ema, averages, weights, decay).count("update") == 1
    for average, old, new in zip(averages, drawn(0), drawn(1), strict=True):
        np.testing.assert_allclose(average.numpy(), 0.81 * old + 0.19 * new, atol=1e-6)
    np.testing.assert_allclose(earlier.numpy(), 0.9 * drawn(0)[0] + 0.1 * drawn(1)[0], atol=1e-6)
    del earlier
    assert kernels_of(optim.update_ema, averages, weights, 0.9) == ["update"]


@each_mode
def test_a_trace_follows_the_weights_and_the_decay(mode):
    def scenario(traced):
        weights, decay = [*map(Parameter, drawn(0))], Tensor(0.5)
        averages = [*map(Tensor, weights)]
        move = traced(lambda: optim.update_ema(averages, weights, decay))
        for i in range(4):
            weights[0] += 1.0
            decay.set_value(i / 4)
            move()
        return averages, weights

    assert compare(scenario, mode) == (1 if mode == "static" else 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda a, x: ([a], [x, x], 0.5), "1 averages for 2 tensors"),
        (lambda a, x: ([a, a], [x, x], 0.5), "a tensor of its own"),
        (lambda a, x: (x, x, 0.5), "a tensor of its own"),
        (lambda a, x: (a, x, 1.5), "decay must be from 0 to 1"),
        (lambda a, x: (a, x, x), "decay must be one number"),
        (lambda a, x: (a, x[:1], 0.5), r"shape \(1,\) on .* has an average of shape \(2,\)"),
        (lambda a, x: (Tensor([1, 2]), x, 0.5), "needs a float dtype"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    average = Tensor([1.0, 2.0])
    with pytest.raises((ValueError, TypeError), match=message):
        optim.update_ema(*arguments(average, Tensor([3.0, 4.0])))
    assert average.tolist() == [1, 2]
