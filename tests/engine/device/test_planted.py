"""Bugs in kernels that run on torch tensors: each is caught at its line, and its mending passes.

A kernel has its bug if `BUG` is set. The line to blame ends with "here".
"""

import inspect

import pytest
import torch
import triton
import triton.language as tl

from tilegrad import Out, Tensor, launch
from tilegrad.engine.device.hints import ATOMICS_HAVE_BARRIERS
from tilegrad.testing import KernelFault, checked, triton_cpu, waived


@pytest.fixture(autouse=True)
def checking():
    with triton_cpu(), checked():
        yield


# Each kernel gets x, which is 1 to 32, a zeroed `out` of that size, and n = 20.


@triton.jit
def assume(x, out, n, BUG: tl.constexpr):
    tl.assume(n % (4 + 4 * BUG) == 0)  # here
    tl.store(out, n)


@triton.jit
def multiple_of_a_parameter(x, out, n, BUG: tl.constexpr):
    tl.store(out, tl.multiple_of(n, 4 + 4 * BUG))  # here


@triton.jit
def multiple_of_a_pointer(x, out, n, BUG: tl.constexpr):
    row = x + n + BUG + tl.arange(0, 8)
    row = tl.multiple_of(row, 16)  # here
    tl.store(out, tl.min(tl.load(row)) - 1)


@triton.jit
def max_contiguous(x, out, n, BUG: tl.constexpr):
    i = tl.arange(0, 32) % n
    i = tl.max_contiguous(tl.multiple_of(i, 4), 4 + 4 * BUG)  # here
    tl.store(out, tl.max(tl.load(x + i)))


@triton.jit
def max_constancy(x, out, n, BUG: tl.constexpr):
    i = tl.max_constancy(tl.arange(0, 32) // n, 4 + 4 * BUG)  # here
    tl.store(out, n * tl.max(i))


@triton.jit
def assertion(x, out, n, BUG: tl.constexpr):
    i = tl.arange(0, 32)
    tl.device_assert(tl.load(x + i) <= n, "too large", mask=i < n + BUG)  # here
    tl.store(out, n + n * 2**30)  # which wraps, and may


@triton.jit
def gather(x, out, n, BUG: tl.constexpr):
    i = tl.arange(0, 32)
    picked = tl.gather(tl.load(x + i), i + n - 1, 0)  # here
    tl.store(out + i, picked, i < 13 + BUG)


@triton.jit
def divide_and_mask(x, out, n, BUG: tl.constexpr):
    i = tl.arange(0, 32)
    quotient = n // tl.load(x + i, i < n, other=0)  # here
    tl.store(out + i, quotient * 1.0, i < n + BUG)


@triton.jit
def divide_and_select(x, out, n, BUG: tl.constexpr):
    i = tl.arange(0, 32)
    rest = i % (i - n)  # here
    sound = i != n + BUG
    small = (sound & (rest < 99)) | ((i == n + BUG) | (rest > 99))
    tl.store(out, tl.min(tl.where(sound, rest + n, 99) * small))


@triton.jit
def divide_in_a_loop(x, out, n, BUG: tl.constexpr):
    i, total = tl.arange(0, 4), tl.zeros((4, 8), tl.int32)
    for step in range(n):
        if step % 10 == 3:
            total += 30 // (3 - i)[:, None]  # here
    tl.store(out + i, tl.max(total, 1), i < 3 + BUG)


@triton.jit
def divide_scalars(x, out, n, BUG: tl.constexpr):
    share = 7 // (n - 20)  # here
    k = 0
    while k < n:
        share, k = share + 1, k + 1
    tl.store(out, tl.where(k > 20 - BUG, share, n))


@triton.jit
def divide_for_masked_lanes(x, out, n, BUG: tl.constexpr):
    i = tl.arange(0, 32)
    values = tl.load(x + i, i == n + BUG, other=n * n // (n - i))  # here
    tl.store(out + i, values)


@triton.jit
def divide_and_count(x, out, n, BUG: tl.constexpr):
    i = tl.arange(0, 32)
    bins = i % tl.load(x + i, i < n, other=0)  # here
    tl.store(out, tl.sum(tl.histogram(bins, 32, mask=i < n + BUG)))


@triton.jit
def quotient(a, b):
    if a < 0:
        return a
    return a // b  # here


@triton.jit
def divide_in_a_map(x, out, n, BUG: tl.constexpr):
    i, total = tl.arange(0, 32), tl.zeros((32,), tl.int32)
    for _ in range(n):
        total += tl.map_elementwise(quotient, i + 1, tl.load(x + i, i < n, other=0))
    tl.store(out + i, total, i < n + BUG)


@triton.jit
def lanes_store_to_one_element(x, out, n, BUG: tl.constexpr):
    i = tl.arange(0, 32)
    tl.store(out + i // 2, n + (i if BUG else i // 2))  # here


@triton.jit
def shift_in_place(x, out, n, BUG: tl.constexpr):
    i = tl.arange(0, 32)
    values = tl.load(x + i + 1, i < 31, other=0)
    if not BUG:
        tl.debug_barrier()
    tl.store(x + i, values)  # here
    tl.store(out + i, values + 18)


@triton.jit
def clear_and_scatter(x, out, n, BUG: tl.constexpr):
    i = tl.arange(0, 32)
    tl.store(out + i, -1)
    if not BUG:
        tl.debug_barrier()
    tl.store(out + 31 - i, i - 11)  # here


@triton.jit
def programs_store_to_one_element(x, out, n, BUG: tl.constexpr):
    tl.store(out, n + BUG * tl.program_id(0))  # here


@triton.jit
def leave_the_lock_early(x, out, n, BUG: tl.constexpr):
    i, lock = tl.arange(0, 8), out + 31
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    total = tl.load(out + i) + 5  # here
    if BUG:
        tl.atomic_xchg(lock, 0)
    tl.store(out + i, total)
    tl.debug_barrier()
    if not BUG:
        tl.atomic_xchg(lock, 0)


@triton.jit
def ticket(x, out, n, SEMANTICS: tl.constexpr, BARRIER: tl.constexpr):
    i, parts, counter = tl.arange(0, 4), out + 4, out + 31
    tl.store(parts + tl.program_id(0) * 4 + i, tl.load(x + i) + 4)
    if BARRIER:
        tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem=SEMANTICS) == tl.num_programs(0) - 1:
        tl.store(out + i, tl.sum(tl.load(parts + i[:, None] * 4 + i), 0))  # here
        tl.store(counter, 0)


@triton.jit
def relaxed_ticket(x, out, n, BUG: tl.constexpr):
    ticket(x, out, n, "relaxed" if BUG else "acq_rel", True)


PLANTED = [
    (assume, 1, "assume", "makes a tl.assume that is false"),
    (multiple_of_a_parameter, 1, "hint", r"tl.multiple_of\(..., 8\) that is false"),
    (multiple_of_a_pointer, 1, "hint", r"tl.multiple_of\(..., 16\)"),
    (max_contiguous, 1, "hint", r"tl.max_contiguous\(..., 8\)"),
    (max_constancy, 1, "hint", r"tl.max_constancy\(..., 8\)"),
    (assertion, 1, "assert", "fails an assertion: too large"),
    (gather, 1, "gather", "gathers from beyond the tile"),
    (divide_and_mask, 1, "division", "divides an integer by zero"),
    (divide_and_select, 1, "division", "divides an integer by zero"),
    (divide_in_a_loop, 1, "division", "divides an integer by zero"),
    (divide_scalars, 1, "division", "divides an integer by zero"),
    (divide_for_masked_lanes, 1, "division", "divides an integer by zero"),
    (divide_and_count, 1, "division", "divides an integer by zero"),
    (divide_in_a_map, 1, "division", "divides an integer by zero"),
    (lanes_store_to_one_element, 1, "lane_race", "element 0 of out .* lanes also writes"),
    (shift_in_place, 1, "lane_race", "writes element 1 of x .* lanes also reads"),
    (clear_and_scatter, 1, "lane_race", "writes element 31 of out .* lanes also writes"),
    (programs_store_to_one_element, 4, "race", "program 1 writes .* program 0 also writes"),
    (leave_the_lock_early, 4, "race", "program 1 reads element 0 .* program 0 also writes"),
    (relaxed_ticket, 4, "race", "program 3 reads element 4 .* program 0 also writes"),
]


def run(kernel, programs, *constants):
    x, out = torch.arange(1, 33, dtype=torch.int32), torch.zeros(32, dtype=torch.int32)
    kernel[(programs,)](x, out, 20, *constants)
    return out


def blamed_line(kernel):
    function = {relaxed_ticket: ticket, divide_in_a_map: quotient}.get(kernel, kernel)
    lines, first = inspect.getsourcelines(function.fn)
    offset = next(i for i, text in enumerate(lines) if text.endswith("# here\n"))
    return f"\n  at {__file__}:{first + offset}\n    {lines[offset].strip()}"


@pytest.mark.parametrize(
    ("kernel", "programs", "check", "message"), PLANTED, ids=[x[0].__name__ for x in PLANTED]
)
def test_a_bug_is_caught_at_its_line_unless_mended_or_waived(kernel, programs, check, message):
    report = rf"^{kernel.__name__}: .*{message}.* \[{check}\]"
    others = "bounds" if check == "race" else "race"
    with waived(kernel, others), waived("another", check):
        with pytest.raises(KernelFault, match=report) as caught:
            run(kernel, programs, 1)
    assert blamed_line(kernel) in str(caught.value)
    assert run(kernel, programs, 0)[0] == 20
    with waived(kernel, check):
        run(kernel, programs, 1)


@pytest.mark.parametrize("kernel", [multiple_of_a_parameter, assertion, divide_and_mask])
def test_launch_checks_the_same(kernel, each_device):
    if each_device.is_real_gpu:
        pytest.skip("a real GPU has no checked mode")
    with pytest.raises(KernelFault) as caught:
        launch(kernel, 1, Tensor(range(1, 33)), Out(32, "int32", 0), 20, 1)
    assert blamed_line(kernel) in str(caught.value)


def test_a_ticket_needs_a_barrier_unless_triton_adds_one():
    x = torch.zeros(32, dtype=torch.int32)
    ptx = ticket.warmup(x, x, 20, "acq_rel", False, grid=(1,)).asm["ptx"]
    assert ("bar.sync" in ptx[: ptx.index("atom.")]) == ATOMICS_HAVE_BARRIERS
    if ATOMICS_HAVE_BARRIERS:
        assert run(ticket, 4, "acq_rel", False)[0] == 20
    else:
        with pytest.raises(
            KernelFault, match=r"no tl.debug_barrier(?s:.*)before that at .*\n.*parts"
        ):
            run(ticket, 4, "acq_rel", False)


def test_a_waiver_names_a_check_and_a_kernel():
    with pytest.raises(ValueError, match=r"no check 'races'.*lane_race"), waived(assume, "races"):
        pass
    with pytest.raises(TypeError, match="a kernel or its name"), waived(3, "race"):
        pass


@triton.jit
def copy(x, out, step, n):
    i = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(out + i, tl.load(x + i * step, i < n), i < n)


def test_a_view_is_bounded_by_its_own_elements():
    x, out = torch.arange(40.0), torch.empty(8)
    copy[(2,)](x[3::2], out, 2, 8)
    assert out.equal(x[3:19:2])
    with pytest.raises(
        KernelFault, match=r"element 1 of x \(shape \(19,\), strides \(2,\)\).*bounds"
    ):
        copy[(2,)](x[3::2], out, 1, 8)
    with pytest.raises(KernelFault, match="reads element 14 of x"):
        copy[(2,)](x[:14], out, 2, 8)


def test_arguments_that_overlap_race_with_each_other():
    x = torch.arange(12.0)
    copy[(2,)](x, x, 1, 8)
    with pytest.raises(KernelFault, match=r"program 1 reads element 4 of x .* program 0 also wri"):
        copy[(2,)](x, x[4:], 1, 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_what_torch_leaves_empty_is_unwritten(dtype):
    x, out = torch.empty(8, dtype=dtype, device="cuda"), torch.empty(8, dtype=dtype)
    x[:5] = 1
    with pytest.raises(KernelFault, match=r"element 5 of x .* nothing has written"):
        copy[(2,)](x, out, 1, 8)
    copy[(2,)](x, out, 1, 5)
    assert out[:5].tolist() == [1] * 5
    assert not (out[5:] < 10**9).any()


@triton.jit
def double_each(table, sizes):
    x = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    i = tl.arange(0, 16)
    inside = i < tl.load(sizes + tl.program_id(0))
    tl.store(x + i, 2 * tl.load(x + i, inside), inside)


@triton.jit
def note_address(x, out):
    tl.store(out, (x + 1).to(tl.int64))


def test_a_table_of_pointers():
    xs = [torch.ones(n, device="cuda") for n in (3, 10)]
    table = torch.tensor([x[:].data_ptr() for x in xs])
    double_each[(2,)](table, torch.tensor([3, 10]))
    assert [x.tolist() for x in xs] == [[2] * 3, [2] * 10]
    with pytest.raises(KernelFault, match="program 1 reads memory that is outside every argument"):
        double_each[(2,)](table, torch.tensor([3, 11]))
    with pytest.raises(KernelFault, match="a race"):
        double_each[(2,)](table[[0, 0]], torch.tensor([3, 3]))
    note_address[(1,)](xs[0], table)
    assert table[0] == xs[0].data_ptr() + 4


@triton.jit
def fill_bytes(x):
    tl.store(x + 2 + tl.program_id(0), -1)
    tl.store(x.to(tl.pointer_type(tl.int8)) + tl.program_id(0), tl.program_id(0) + 1)


def test_programs_may_share_an_element_byte_by_byte():
    x = torch.zeros(11, dtype=torch.int32)
    fill_bytes[(8,)](x)
    assert x.view(torch.int8)[:8].tolist() == [*range(1, 9)]
    with pytest.raises(KernelFault, match="program 8 writes element 2 of x"):
        fill_bytes[(9,)](x)


@triton.jit
def exact_cases(x, out):
    i = tl.arange(0, 64)
    values = tl.load(x + i)
    tl.store(out + i, tl.floor(values / 2.0))
    tl.store(out + 64 + i, tl.exp2(values) * tl.exp(values * 0))


def test_what_is_exact_on_a_gpu_is_exact_here():
    x, out = torch.arange(-32.0, 32), torch.empty(2, 64)
    exact_cases[(1,)](x, out)
    assert out.equal(torch.stack([x // 2, 2**x]))
