"""On the CPU a tile may be read where it lies in memory, and must still behave as a copy."""

import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_array_equal

from tilegrad import Out, Tensor, launch

from ...devices import default_device


@pytest.fixture(autouse=True)
def cpu():
    with default_device("cpu"):
        yield


def small_integers(*shape):
    """Their sums of products are exact, in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


@triton.jit
def move_rows(x, out, by):
    place = tl.arange(0, 8)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + 256 + place, 0.0)
    tl.store(out + place, tl.load(x + place))
    tl.debug_barrier()
    tl.store(out + by + place, tl.load(out + place) + 1)


@pytest.mark.parametrize("by", [0, 5, 32, 255, 256])
def test_a_store_over_the_rows_that_it_reads(by):
    x = small_integers(256)
    expected = np.concatenate([x, np.zeros(256)])
    expected[by : by + 256] = x + 1
    assert_array_equal(launch(move_rows, 1, Tensor(x), Out(512), by)[0].numpy(), expected)


@triton.jit
def in_bands(x, rows, columns, first, OTHER: tl.constexpr):
    """A 64 x 64 tile whose rows are runs of 16, which lie 32 apart."""
    row, column = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    moved = first * 16 + column
    place = 128 + row * 256 + moved // 16 * 32 + moved % 16
    return tl.load(x + place, (row < rows) & (column < columns), other=OTHER)


@triton.jit(do_not_specialize=["rows", "columns", "first"])
def product(a, b, out, rows, columns, first, TURNED: tl.constexpr, OTHER: tl.constexpr):
    left, right = in_bands(a, rows, columns, first, OTHER), in_bands(b, 64, 64, first, 0.0)
    if TURNED:
        left, right = tl.trans(left), tl.trans(right)
    place = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + place, tl.dot(left, right, input_precision="ieee"))


def check_product(a, b, rows, columns, first, turned, other):
    moved = first * 16 + np.arange(64)
    place = 128 + np.trunc(moved / 16).astype(int) * 32 + np.fmod(moved, 16)
    left, right = np.full((64, 64), other), b[:, place]
    left[:rows, :columns] = a[:rows, place[:columns]]
    arguments = Tensor(a), Tensor(b), Out((64, 64)), rows, columns, first
    (out,) = launch(product, 1, *arguments, TURNED=turned, OTHER=other)
    with np.errstate(invalid="ignore"):
        assert_array_equal(out.numpy(), left.T @ right.T if turned else left @ right)


@pytest.mark.parametrize(("turned", "other"), [(False, 2.0), (True, 0.0)])
@pytest.mark.parametrize("first", [0, -2])  # C rounds a negative quotient up, which breaks the runs
@pytest.mark.parametrize(("rows", "columns"), [(64, 64), (37, 32), (64, 21), (0, 0)])
def test_factors_in_bands(rows, columns, first, turned, other):
    a = small_integers(128, 256)
    check_product(a[:64], a[64:], rows, columns, first, turned, other)


def test_masked_zeros_times_an_infinity_are_nan():
    a, b = small_integers(2, 64, 256)
    b[3, 130] = np.inf
    check_product(a, b, 64, 32, 0, True, 0.0)


@triton.jit
def quotients(x, out):
    place = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    first = tl.div_rn(1.0, tl.load(x + place))
    tl.store(out + place, tl.div_rn(tl.div_rn(first, tl.trans(first)), first))


def test_a_division_that_reads_the_one_before_it_at_other_places():
    x = 2 ** small_integers(16, 16)
    assert_array_equal(launch(quotients, 1, Tensor(x), Out((16, 16)))[0].numpy(), x.T)


@triton.jit
def count_in_memory(x, identity, end):
    place = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(x + place, 0.0)
    reached = 0.0
    while reached < end:
        tl.debug_barrier()
        y = tl.dot(tl.load(x + place), tl.load(identity + place), input_precision="ieee") + 1
        tl.store(x + place, y)
        reached = tl.max(y)


def test_a_loop_whose_factor_keeps_changing_is_no_deadlock():
    turns = 250_000  # more than MOST_IDLE_TURNS of turns.c
    (x,) = launch(count_in_memory, 1, Out((16, 16)), Tensor(np.eye(16, dtype="float32")), turns)
    assert_array_equal(x.numpy(), np.full((16, 16), turns))
