"""Launches that do the work of several: by a ticket, or as bodies that one program runs in turn."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tilegrad.engine.device.cpu import scratch
from tilegrad.engine.device.hints import ATOMICS_HAVE_BARRIERS
from tilegrad.interop import kernels
from tilegrad.testing import KernelFault, checked, triton_cpu


@triton.constexpr_function
def says(how, words):
    return words in how


@triton.jit
def is_last(counter, count, HOW: tl.constexpr):
    if not says(HOW, "no barrier"):
        tl.debug_barrier()
    semantics: tl.constexpr = "relaxed" if says(HOW, "relaxed") else "acq_rel"
    last = tl.atomic_add(counter, 1, sem=semantics) == count - 1
    if last:
        if says(HOW, "exchange"):
            tl.atomic_xchg(counter, 0)
        else:
            tl.store(counter, 0)
    return last


@triton.jit
def add_four(parts, out, HOW: tl.constexpr):
    i = tl.arange(0, 8)
    places = parts + tl.arange(0, 4)[:, None] * 8 + i
    modifier: tl.constexpr = "" if says(HOW, "volatile") else ".cg"
    tile = tl.load(places, cache_modifier=modifier, volatile=says(HOW, "volatile"))
    tl.store(out + i, tl.sum(tile, 0))


@triton.jit
def two_levels(x, parts, sums, counters, out, FIRST: tl.constexpr, SECOND: tl.constexpr):
    """Adds 16 rows by fours. The last program of all then rewrites what the others read."""
    row, i = tl.program_id(0), tl.arange(0, 8)
    tl.store(parts + row * 8 + i, 2 * tl.load(x + row * 8 + i))
    if not is_last(counters + row // 4, 4, FIRST):
        return
    add_four(parts + row // 4 * 32, sums + row // 4 * 8, FIRST)
    if is_last(counters + 4, 4, SECOND):
        add_four(sums, out, SECOND)
        tl.debug_barrier()
        for start in range(0, 128, 32):
            j = start + tl.arange(0, 32)
            tl.store(x + j, tl.load(out + j % 8) - tl.load(parts + j))
            tl.store(parts + j, 0)


def run_two_levels(first, second):
    x, counters = torch.arange(128.0).view(16, 8), torch.zeros(5, dtype=torch.int32)
    expected = 2 * (x.sum(0) - x)
    parts, sums, out = torch.empty(128), torch.empty(32), torch.empty(8)
    two_levels[(16,)](x, parts, sums, counters, out, first, second)
    assert x.equal(expected)
    assert not counters.any()


def test_tickets_in_two_levels(either_lowering):
    run_two_levels("store", "volatile, exchange")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("no barrier", "store", "program 3 reads .* parts .* no tl.debug_barrier"),
        ("store", "no barrier, volatile", "program 15 reads .* sums .* no tl.debug_barrier"),
        ("relaxed, exchange, volatile", "store", "program 3 reads .* parts .* a race"),
        ("store", "relaxed, exchange", "program 15 reads .* sums .* a race"),
    ],
)
def test_a_faulty_ticket_is_caught_at_either_level(first, second, message):
    with triton_cpu(), checked():
        if ATOMICS_HAVE_BARRIERS and "barrier" in message:
            return run_two_levels(first, second)
        with pytest.raises(KernelFault, match=message):
            run_two_levels(first, second)


@triton.jit
def transpose_and_add(source, target, addends, ROWS: tl.constexpr):
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, 64 // ROWS)
    tile = tl.load(source + row * (64 // ROWS) + column)
    for i in tl.static_range(len(addends)):
        tile += addends[i]
    tl.store(target + column * ROWS + row, tile)


@triton.jit
def in_turn(bodies, SKIPPED: tl.constexpr):
    for i in tl.static_range(len(bodies)):
        if i != SKIPPED:
            tl.debug_barrier()
        transpose_and_add(bodies[i][0], bodies[i][1], bodies[i][2], 2 << i)


def run_in_turn(skipped, addends):
    """Each body overwrites what the one before has read, through a parameter of its own."""
    pair, expected = torch.arange(128.0).view(2, 64), np.arange(64.0)
    bodies = tuple((pair[i % 2], pair[1 - i % 2], (0.5,) * addends) for i in range(4))
    in_turn[(1,)](bodies, skipped)
    for i in range(4):
        expected = expected.reshape(2 << i, -1).T + addends / 2
    assert pair[0].tolist() == expected.ravel().tolist()


def test_bodies_in_turn_with_hundreds_of_parameters(either_lowering):
    run_in_turn(0, 70)


def test_a_missing_barrier_between_bodies_is_caught():
    with triton_cpu(), checked(), pytest.raises(KernelFault, match="read_back"):
        run_in_turn(2, 1)


@triton.jit
def side_by_side(bodies):
    for i in tl.static_range(len(bodies)):
        if tl.program_id(0) == i:
            transpose_and_add(bodies[i][0], bodies[i][1], (), 2 << i)


def test_bodies_side_by_side_may_share_what_they_read(either_lowering):
    x = torch.arange(192.0).view(3, 64)
    side_by_side[(2,)](((x[0], x[1]), (x[0], x[2])))
    assert x[1].equal(x[0].view(2, -1).T.flatten())
    assert x[2].equal(x[0].view(4, -1).T.flatten())


def test_a_race_through_two_views_is_caught():
    x = torch.arange(192.0)
    message = r"program 1 reads element 0 of bodies\[1\]\[0\] .* program 0 also writes"
    with triton_cpu(), checked(), pytest.raises(KernelFault, match=message):
        side_by_side[(2,)](((x[:64], x[64:128]), (x[96:160], x[128:])))


def test_a_race_through_a_read_only_view_is_caught(monkeypatch):
    real = kernels.run_watched

    def with_read_only_sources(name, code, grid, cells, arguments):
        arguments = [x._replace(writable=bool(i % 2)) for i, x in enumerate(arguments)]
        real(name, code, grid, cells, arguments)

    monkeypatch.setattr(kernels, "run_watched", with_read_only_sources)
    test_a_race_through_two_views_is_caught()


@triton.jit
def total(x, parts, counter, out):
    row, count, i = tl.program_id(0), tl.num_programs(0), tl.arange(0, 8)
    tl.store(parts + row * 8 + i, tl.load(x + row * 8 + i))
    if is_last(counter, count, "store"):
        sums = tl.zeros((8,), tl.float32)
        for part in range(count):
            sums += tl.load(parts + part * 8 + i, cache_modifier=".cg")
        tl.store(out + i, sums)


def test_the_last_of_many_threads_sees_every_part():
    parts, counter, out = torch.zeros(4096, 8), torch.zeros(1, dtype=torch.int32), torch.zeros(8)
    with triton_cpu():
        for turn in range(200):
            total[(4096,)](torch.full((4096, 8), float(turn)), parts, counter, out)
            assert out.tolist() == [4096 * turn] * 8


@triton.jit
def read_own_store(x, halves):
    i = tl.arange(0, 1024)
    tl.store(x + i, tl.load(halves + i))
    tl.store(halves + i, tl.load(x + i) + 1)


def test_a_lane_that_reads_its_own_store_may_be_another_thread_on_a_gpu():
    x, halves = torch.zeros(1024), torch.zeros(1024, dtype=torch.float16)
    with triton_cpu(), checked():
        ttgir = read_own_store.warmup(x, halves, grid=(1,)).asm["ttgir"]
        with pytest.raises(KernelFault, match="read_back"):
            read_own_store[(1,)](x, halves)
    layouts = dict(re.findall(r"tt\.(load|store) .*ptr<f32>, (#\w+)", ttgir))
    assert layouts["load"] != layouts["store"]


def test_arrays_share_memory_unless_their_lives_overlap():
    lines = [
        *("t->a0 = 0;", "t->a1 = t->a0;"),
        *("for (;;) {", "t->a2 = t->a1;", "t->a3 = t->a2;", "t->a4 = t->a3;", "}"),
    ]
    members, body = scratch.laid_out(lines, {f"a{i}": ("float", 4) for i in range(5)})
    # The loop's next turn reads a1 again, so nothing in the loop may take its place.
    assert body.splitlines()[3:6] == ["t->a0 = t->a1;", "t->a3 = t->a0;", "t->a0 = t->a3;"]
    assert members.count(";") == 3
