"""Samplers."""

from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilegrad import random
from tilegrad.data import Infinite, MapSampler, RandomSampler, ReplacementSampler, SequentialSampler


def flat(sampler):
    return [index for batch in sampler for index in batch]


def test_a_sequential_sampler_keeps_the_order():
    assert list(SequentialSampler(range(5), 2)) == [[0, 1], [2, 3], [4]]
    assert list(SequentialSampler(range(5), 2, True, [4, 0, 2])) == [[4, 0]]


@given(st.integers(0, 30), st.integers(1, 8), st.integers(1, 4), st.booleans())
def test_ranks_share_each_pass_equally(size, batch, world, drop_last):
    ranks = [RandomSampler(range(size), batch, drop_last, None, world, r) for r in range(world)]
    for _ in range(2):
        shares = [list(sampler) for sampler in ranks]
        assert {len(share) for share in shares} == {len(ranks[0])}
        seen = [index for share in shares for index in flat(share)]
        assert len(seen) - len(set(seen)) < world
        if drop_last:
            assert all(len(indices) == batch for share in shares for indices in share)
        else:
            assert set(seen) == set(range(size))


def test_the_order_follows_the_seed_and_the_pass():
    def passes(**options):
        sampler = RandomSampler(range(20), 3, **options)
        return flat(sampler), flat(sampler)

    first, second = passes(seed=1)
    assert first != second
    assert passes(seed=1) == (first, second) != passes(seed=2)
    unseeded = passes()
    assert unseeded != passes()
    random.seed(0)
    assert unseeded == passes()


def test_weights_set_the_odds():
    counts = Counter(flat(ReplacementSampler("abc", 7, num_samples=4000, weights=[3, 0, 1])))
    assert (counts.total(), counts[1]) == (4000, 0)
    assert counts[0] == pytest.approx(3000, abs=110)  # four deviations


def test_infinite_makes_one_pass_after_another():
    twin = RandomSampler(range(9), 4, seed=1)
    assert list(islice(Infinite(RandomSampler(range(9), 4, seed=1)), 6)) == [*twin, *twin]


def test_a_sampler_of_ones_own():
    class Backwards(MapSampler):
        def sample(self):
            return range(len(self.dataset))[::-1]

    assert list(Backwards("abc", 2)) == [[2, 1], [0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RandomSampler("abc", 0), "batch_size must be an integer of at least 1, got 0"),
        (lambda: RandomSampler("abc", 2.0), "batch_size must be an integer"),
        (lambda: RandomSampler("abc", world_size=2), "needs a rank below 2, got None"),
        (lambda: RandomSampler("abc", world_size=2, rank=2), "needs a rank below"),
        (lambda: RandomSampler("abc", indices=[3]), "no sample 3 among 3"),
        (lambda: RandomSampler("abc", indices=[True]), "must be a list of integers"),
        (lambda: ReplacementSampler("abc", weights=[1]), "3 samples need as many weights"),
        (lambda: ReplacementSampler("ab", weights=[2, -1]), "not negative"),
        (lambda: next(iter(Infinite(RandomSampler("abc", 4, True)))), "gives no batch"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()
