"""Each kind of fault is planted in a kernel and caught, and the kernel's mended twin passes."""

import inspect
import re
import runpy

import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_allclose, assert_array_equal

import tilegrad
from tilegrad import Out, Tensor, launch
from tilegrad.testing import KernelFault, checked

from ...devices import default_device, simulated


@pytest.fixture(autouse=True, params=["cpu", "sim:sm_90"])
def checked_device(request):
    with default_device(simulated(request.param)), checked():
        yield


@triton.jit
def read_past_the_end(x, out, FAULTY: tl.constexpr):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    values = tl.load(x + i, i < 40 + FAULTY, other=0)  # here
    tl.store(out + i, values, i < 40)


@triton.jit
def write_before_the_start(x, out, FAULTY: tl.constexpr):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + i - FAULTY, tl.load(x + i, i < 40), i < 40)  # here


@triton.jit
def read_unwritten(x, out, FAULTY: tl.constexpr):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    before = tl.load(out + i, i < 40) if FAULTY else 0  # here
    tl.store(out + i, before + tl.load(x + i, i < 40), i < 40)


@triton.jit
def write_twice(x, out, FAULTY: tl.constexpr):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + i - FAULTY * tl.program_id(0), tl.load(x + i, i < 40), i < 40)  # here


@triton.jit
def read_a_neighbours_write(x, out, FAULTY: tl.constexpr):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + i, tl.load(x + i, i < 40), i < 40)
    tl.debug_barrier()
    seen = tl.load(out + tl.maximum(i - FAULTY, 0), i < 40)  # here
    tl.debug_barrier()
    tl.store(out + i, seen, i < 40)


@triton.jit
def read_back(x, out, FAULTY: tl.constexpr):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + i, -tl.load(x + i, i < 40), i < 40)
    if not FAULTY:
        tl.debug_barrier()
    tl.store(out + i, -tl.load(out + i, i < 40), i < 40)  # here


@triton.jit
def write_an_input(x, out, FAULTY: tl.constexpr):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store((x if FAULTY else out) + i, tl.load(x + i, i < 40), i < 40)  # here


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (read_past_the_end, "program 2 reads element 40 of x .* outside"),
        (write_before_the_start, "program 0 writes element -1 of out .* outside"),
        (read_unwritten, "program 0 reads element 0 of out .* nothing has written"),
        (write_twice, "program 1 writes element 15 of out .* program 0 also writes"),
        (read_a_neighbours_write, "program 1 reads element 15 of out .* program 0 also writes"),
        (read_back, "program 0 reads element 0 of out .* stored itself"),
        (write_an_input, "program 0 writes element 0 of x .* an input"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_planted_fault_is_caught_at_its_line(kernel, message):
    x = Tensor(np.arange(40.0))
    lines, first = inspect.getsourcelines(kernel.fn)
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    with pytest.raises(KernelFault, match=f"{kernel.__name__}: {message}") as caught:
        launch(kernel, 3, x, Out(40), FAULTY=1)
    assert f"{__file__}:{line}\n" in str(caught.value)
    assert_array_equal(launch(kernel, 3, x, Out(40), FAULTY=0)[0].numpy(), np.arange(40))


def test_an_output_left_partly_unwritten():
    x = Tensor(np.arange(40.0))
    message = r"write_twice .*: the output out of shape \(40,\) has 8 elements .* first at \(32,\)"
    with pytest.raises(KernelFault, match=message):
        launch(write_twice, 2, x, Out(40), FAULTY=0)
    with pytest.raises(KernelFault, match="no program ran"):
        launch(write_twice, 0, x, Out(40), FAULTY=0)
    assert launch(write_twice, 2, x, Out(40, init=7), FAULTY=0)[0].numpy()[-1] == 7


def test_a_view_ends_where_it_ends_although_its_memory_goes_on():
    with pytest.raises(KernelFault, match="element 40 of x"):
        launch(read_past_the_end, 3, Tensor(np.arange(80.0))[:40], Out(40), FAULTY=1)


@triton.jit
def total(x, out, HOW: tl.constexpr):
    if HOW == "cleared by the first" and tl.program_id(0) == 0:
        tl.store(out, 0)
    if HOW == "plain":
        tl.store(out, tl.load(out) + tl.load(x + tl.program_id(0)))
    else:
        tl.atomic_add(out, tl.load(x + tl.program_id(0)))


def test_atomics_do_not_race_but_need_a_start():
    x = Tensor([1, 2, 3])
    assert launch(total, 3, x, Out((), "int32", 0), HOW="atomic")[0].item() == 6
    for how, init, message in [
        ("plain", 0, "a race"),
        ("cleared by the first", 0, "a race"),
        ("atomic", None, "nothing has written"),
    ]:
        with pytest.raises(KernelFault, match=message):
            launch(total, 3, x, Out((), "int32", init), HOW=how)


@triton.jit
def overwrite_what_another_read(out):
    if tl.program_id(0) == 0:
        tl.store(out, tl.load(out + 1))
    else:
        tl.store(out + 1, 5.0)


def test_a_write_after_anothers_read_is_a_race():
    with pytest.raises(KernelFault, match=r"program 1 writes .* program 0 also reads"):
        launch(overwrite_what_another_read, 2, Out(2, init=0))


@triton.jit
def sum_and_max(x, out, OTHER: tl.constexpr):
    values = tl.load(x + tl.arange(0, 4), tl.arange(0, 4) < 3, other=OTHER)
    tl.store(out, tl.sum(values))
    tl.store(out + 1, tl.max(values))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_masked_load_with_no_other_gives_poison(dtype):
    x = Tensor([1, 2, 3], dtype)
    assert (launch(sum_and_max, 1, x, Out(2, dtype), OTHER=None)[0].numpy() != [6, 3]).all()
    assert launch(sum_and_max, 1, x, Out(2, dtype), OTHER=0)[0].tolist() == [6, 3]


@triton.jit
def number_programs(out):
    i = tl.program_id(0) + tl.program_id(1) + tl.program_id(2)
    tl.store(out + i, i)


def test_grids_obey_cudas_limits():
    for grid in [(1, 65_536, 1), (1, 1, 65_536), (2**31, 1, 1), (2**16, 2**15, 1)]:
        with pytest.raises(KernelFault, match=re.escape(f"number_programs: the grid {grid}")):
            launch(number_programs, grid, Out(65_536, "int32"))
    for grid in [(65_536,), (1, 65_535)]:
        (out,) = launch(number_programs, grid, Out(max(grid), "int32"))
        assert_array_equal(out.numpy(), np.arange(max(grid)))


@triton.jit
def product(a, b, out, PRECISION: tl.constexpr):
    square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    result = tl.dot(tl.load(a + square), tl.load(b + square), input_precision=PRECISION)
    tl.store(out + square, result)


@pytest.mark.parametrize(("precision", "kept"), [(None, 0), ("tf32x3", 1), ("ieee", 1)])
def test_tf32_loses_its_bits(precision, kept):
    a, b = Tensor(np.eye(16) * (1 + 2**-12)), Tensor(np.eye(16))
    (out,) = launch(product, 1, a, b, Out((16, 16)), PRECISION=precision)
    assert_array_equal(out.numpy(), np.eye(16) * (1 + kept * 2**-12))


@pytest.mark.parametrize("sign", [1, -1])
def test_tf32x3_rounds_the_largest_floats_to_infinity(sign):
    last_finite = np.uint32(0x7F7FEFFF).view(np.float32)
    a, b = np.zeros((2, 16, 16), np.float32)
    a[:2, 0], b[0, 0] = sign * np.array([np.nextafter(last_finite, np.inf), last_finite]), 0.5
    for x, y, axes in [(a, b, (0, 1)), (b.T, a.T, (1, 0))]:
        (out,) = launch(product, 1, Tensor(x), Tensor(y), Out((16, 16)), PRECISION="tf32x3")
        corner = out.numpy().transpose(axes)[:2, :2]
        assert_allclose(corner, [[sign * np.inf, np.nan], [sign * last_finite / 2, 0]], rtol=1e-6)


@triton.jit
def root_and_third(x, out, EXACT: tl.constexpr):
    i = tl.arange(0, 64)
    values = tl.load(x + i)
    tl.store(out + i, tl.sqrt_rn(values) if EXACT else tl.sqrt(values))
    tl.store(out + 64 + i, tl.div_rn(values, 3.0) if EXACT else values / 3.0)


@pytest.mark.parametrize(("exact", "errors"), [(False, {-2, 2}), (True, {0})])
def test_approximate_instructions_are_two_ulp_off(exact, errors):
    x = np.arange(1, 65, dtype=np.float32)
    (out,) = launch(root_and_third, 1, Tensor(x), Out((2, 64)), EXACT=exact)
    ulps = out.numpy().view(np.int32) - np.stack([np.sqrt(x), x / 3]).view(np.int32)
    assert set(ulps[0]) == set(ulps[1]) == errors


def test_every_config_that_a_gpu_would_time_is_checked():
    tuned = triton.autotune([triton.Config({"FAULTY": n}) for n in (0, 1)], [])(read_past_the_end)
    with pytest.raises(KernelFault, match="element 40 of x"):
        launch(tuned, 3, Tensor(np.arange(40.0)), Out(40))


@triton.jit
def call_a_helper(x, out):
    helper(x, out, 1)  # noqa: F821


def test_a_fault_names_the_file_that_its_line_has_moved_to(tmp_path, monkeypatch):
    source = f"import triton\nimport triton.language as tl\n{inspect.getsource(write_an_input.fn)}"
    for path in (tmp_path / "first.py", tmp_path / "second.py"):
        path.write_text(source)
        monkeypatch.setitem(globals(), "helper", runpy.run_path(str(path))["write_an_input"])
        with pytest.raises(KernelFault, match=re.escape(f"at {path}:")):
            launch(triton.jit(call_a_helper.fn), 3, Tensor(np.arange(40.0)), Out(40))


def test_a_profile_does_not_hide_a_fault():
    with tilegrad.profile(), pytest.raises(KernelFault, match="left unwritten"):
        launch(write_twice, 2, Tensor(np.arange(80.0))[::2], Out(40), FAULTY=0)
