"""Programs that wait for one another run, and one that would wait for ever is refused."""

import signal

import pytest
import torch
import triton
import triton.language as tl

from tilegrad import Out, launch
from tilegrad.testing import KernelFault

pytestmark = pytest.mark.usefixtures("either_lowering")


@triton.jit
def sum_from_the_end(x, ready):
    me = tl.program_id(0)
    total = tl.load(x + me)
    if me < tl.num_programs(0) - 1:
        while tl.atomic_add(ready + me + 1, 0) == 0:
            pass
        total += tl.load(x + me + 1)
    tl.store(x + me, total)
    tl.atomic_xchg(ready + me, 1)


def test_a_program_waits_for_a_later_one():
    x = torch.ones(50)
    sum_from_the_end[(50,)](x, torch.zeros(50, dtype=torch.int32))
    assert x.tolist() == [*range(50, 0, -1)]


@triton.jit
def rotate(x, arrived, rounds, programs):
    i = tl.arange(0, 8)
    for turn in range(rounds):
        source, target = x + turn % 2 * programs * 8, x + (1 - turn % 2) * programs * 8
        row = tl.load(source + (tl.program_id(0) + 1) % programs * 8 + i)
        tl.store(target + tl.program_id(0) * 8 + i, row)
        tl.debug_barrier()
        tl.atomic_add(arrived, 1)
        while tl.load(arrived, volatile=True) < (turn + 1) * programs:
            pass


def test_a_barrier_across_the_grid():
    x = torch.randn(2, 132, 8)
    expected = x[0].roll(-4, 0)
    rotate[(132,)](x, torch.zeros(1, dtype=torch.int32), 4, 132)
    assert x[0].equal(expected)


@triton.jit
def meet(arrived, expected):
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < expected:
        pass


@pytest.mark.parametrize(
    ("programs", "expected", "why"), [(3, 4, "no program is left"), (5000, 5000, "no GPU holds")]
)
def test_a_deadlock_is_refused_at_its_line(programs, expected, why):
    with pytest.raises(KernelFault, match=rf"meet: program \d+ waits .*{why}.*\n.*\n *while tl"):
        meet[(programs,)](torch.zeros(1, dtype=torch.int32), expected)


def test_launch_runs_and_refuses_them_too():
    assert launch(meet, 9, Out((), "int32", 0, "cpu"), 9)[0].item() == 9
    with pytest.raises(KernelFault, match="a deadlock"):
        launch(meet, 9, Out((), "int32", 0, "cpu"), 10)


@triton.jit(do_not_specialize=["first"])
def endless(x, first, POLLING: tl.constexpr):
    n = (tl.program_id(0) >= first).to(tl.int32)
    while (tl.atomic_add(x, 2) + n if POLLING else n) % 2 != 0:
        n += 2
    tl.atomic_add(x, n)


@pytest.mark.parametrize(("first", "polling"), [(0, False), (39, False), (0, True)])
def test_ctrl_c_ends_a_loop_that_never_would(first, polling):
    x = torch.zeros(1, dtype=torch.int32)
    endless[(40,)](x, 47, polling)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
            endless[(40,)](x, first, polling)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    endless[(40,)](x.zero_(), 47, polling)
    assert x.item() == 80 * polling


@triton.jit
def count_to_a_bound(x, ATOMIC: tl.constexpr):
    n = 0
    while n < (tl.atomic_add(x, 0) if ATOMIC else tl.load(x)):
        n += 1
    tl.store(x + 1, n)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_long_loop_that_reads_its_bound_is_no_deadlock(atomic):
    x = torch.tensor([250_000, 0], dtype=torch.int32)
    count_to_a_bound[(1,)](x, atomic)
    assert x[1] == 250_000
