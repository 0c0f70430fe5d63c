"""Random numbers. The seeds are fixed, so a statistical bound that holds once always does."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilegrad import Parameter, Tensor, random


def assert_even(counts):
    """Pearson's statistic is within four of its deviations of its mean."""
    counts = np.asarray(counts).ravel()
    statistic, freedom = ((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1
    assert abs(statistic - freedom) < 4 * math.sqrt(2 * freedom)


def draws(rng):
    made = rng.uniform(size=5), rng.normal(size=5), rng.randint(99, (5,)), rng.permutation(20)
    return [x.tolist() for x in made]


def test_uniform_is_even():
    x = random.uniform(-2, 6, 40_000).numpy()
    assert -2 <= x.min() < x.max() <= 6
    assert_even(np.histogram2d(x[::2], x[1::2], 16)[0])


def test_normal_is_normal():
    x = random.normal(3, 2, (200, 200)).numpy().ravel()
    assert_even(np.histogram([math.erf((value - 3) / 2 / math.sqrt(2)) for value in x], 100)[0])


@pytest.mark.parametrize(("low", "high"), [(-3, 47), (-(2**31), 2**31), (0, 1_500_000_000)])
def test_randint_is_even(low, high):
    x = random.randint(low, high, 40_000).numpy()
    assert x.dtype == np.int32
    assert low <= int(x.min()) < int(x.max()) < high
    assert_even(np.histogram(x.astype(np.int64), 50, (low, high))[0])
    assert_even(np.bincount(x % 50))


def test_randint_takes_pytorchs_forms():
    for x in (random.randint(1, (2, 3)), random.randint(1, size=(2, 3))):
        assert x.tolist() == [[0, 0, 0]] * 2
    assert random.randint(4, 5).tolist() == 4


@given(st.integers(0, 3000))
def test_a_permutation_holds_each_number_once(each_device, n):
    assert sorted(random.permutation(n).tolist()) == list(range(n))


@pytest.mark.parametrize("n", [3, 4, 5])
def test_all_orders_are_equally_likely(n):
    seen = Counter(tuple(random.permutation(n).tolist()) for _ in range(3000))
    assert_even([seen[order] for order in itertools.permutations(range(n))])


def test_a_long_permutation_forgets_places_and_neighbours():
    x = random.permutation(40_000, "float32").numpy()
    assert x.dtype == np.float32
    assert_even(np.histogram2d(x, np.arange(len(x)), 32)[0])
    assert_even(np.histogram2d(x[::2], x[1::2], 32)[0])


def test_a_seed_fixes_the_stream():
    random.seed(5)
    first, second = draws(random), draws(random)
    assert first == draws(random.RNG(5)) == draws(random.RNG(5 + 2**64))
    for other in (second, draws(random.RNG(6)), draws(random.RNG(5 + 2**32)), draws(random.RNG())):
        assert all(a != b for a, b in zip(first, other, strict=True))


def test_a_state_resumes_the_stream():
    draws(random)
    state, expected, fresh = random.get_state(), draws(random), random.RNG()
    for rng in (random, fresh):
        rng.set_state(state)
        assert rng.get_state() == state
        assert draws(rng) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.uniform(1, 0), "low must not be above high"),
        (lambda: random.normal(std=-1), "std cannot be negative"),
        (lambda: random.normal(size=-1), "normal: a size cannot be negative"),
        (lambda: random.randint(3, 3), "low must be below high"),
        (lambda: random.randint(0.5, 3), "low must be an integer"),
        (lambda: random.randint(2**31 + 1), "does not fit in int32"),
        (lambda: random.permutation(-1), "n must be from 0"),
        (lambda: random.permutation(300, "uint8"), "299 does not fit in uint8"),
        (lambda: random.shuffle([1, 2]), "needs a tensor"),
        (lambda: random.seed(1.5), "the seed must be an integer"),
        (lambda: random.set_state({"seed": 1}), "it lacks draws"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError, OverflowError, KeyError), match=message):
        call()


def test_shuffle_moves_whole_rows_in_place():
    rows = np.arange(60.0).reshape(20, 3)
    for x in (Tensor(rows), Parameter(rows)):
        before = x.detach()
        random.shuffle(x)
        assert sorted(x.tolist()) == before.tolist() == rows.tolist() != x.tolist()


def test_every_device_draws_the_same_numbers(each_device):
    here, cpu = draws(random.RNG(3)), draws(random.RNG(3, "cpu"))
    for ours, theirs in zip(here, cpu, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
