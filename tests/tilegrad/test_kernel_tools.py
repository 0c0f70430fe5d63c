"""Property tests that reach a kernel with their layouts, and sweeps of its time."""

import json
import time

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import find, given, settings
from numpy.testing import assert_array_equal

from bench.tutorials import softmax
from tilegrad import Out, Tensor, launch
from tilegrad.engine.ops.launch import Strided
from tilegrad.interop import values
from tilegrad.jit import trace
from tilegrad.testing import KernelFault, arrays, check_kernel, checked, shapes, sweep, torch_arrays

from ..devices import run_python


@triton.heuristics({"WIDTH": lambda args: args["x"].shape[1]})
@triton.jit(do_not_specialize=["row", "step"])
def flatten(x, out, row, step, WIDTH: tl.constexpr):
    i, j = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(out + i * WIDTH + j, tl.load(x + i * row + j * step))


def flattened(x):
    return launch(flatten, x.shape[0], Strided(x), Out(x.shape), *x._layout.strides)[0]


def test_a_strided_tensor_reaches_the_kernel_as_it_lies(each_device):
    @settings(max_examples=15)
    @given(arrays((3, 4)))
    def check(x):
        assert_array_equal(flattened(x).numpy(), x.numpy())

    check()
    data = np.arange(24.0).reshape(8, 3)
    traced = trace(lambda x: flattened((x + 1)[::-2].T), static=True)
    for n in range(3):
        assert_array_equal(traced(Tensor(data * n)).numpy(), (data * n + 1)[::-2].T)


def test_a_kernel_that_ignores_strides_is_found_out():
    x = Tensor(np.ones((3, 8)), device="cpu")[:, ::2]
    with checked(), pytest.raises(KernelFault, match=r"element 1 of x .* outside"):
        launch(flatten, 3, Strided(x), Out((3, 4)), 4, 1)
    with pytest.raises(TypeError, match="Strided: needs a Tensor, got ndarray"):
        Strided(np.ones(3))


def test_torch_arrays_have_the_layouts_and_values_of_arrays():
    for layout in ("dense", "transposed", "sliced", "broadcast", "misaligned"):
        ours, theirs = (
            find(strategy((3, 5), "bfloat16", layout, "extreme"), lambda x: True)
            for strategy in (arrays, torch_arrays)
        )
        assert (theirs.stride(), theirs.data_ptr() % 16 == 0) == (
            ours._layout.strides,
            ours._layout.aligned,
        )
        assert_array_equal(theirs.float().cpu(), ours.numpy().astype(np.float32))
    with pytest.raises(ValueError, match="no negative strides"):
        find(torch_arrays(layouts="reversed"), lambda x: True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn, torch.uint16, torch.bool])
def test_torch_arrays_have_torchs_dtypes(dtype):
    @given(torch_arrays(shapes(max_size=20), dtype, values=["ordinary", "extreme"]))
    def check(x):
        assert (x.dtype, x.clone().numel() <= 20) == (dtype, True)

    check()


def test_one_line_checks_a_kernel_and_names_a_layout_that_breaks_it():
    rows = torch_arrays((3, 5), ["float32", "float16"])
    check_kernel(softmax, lambda x: x.softmax(1), rows, examples=8)
    check_kernel(flattened, lambda x: x, arrays((3, 4)), examples=5)

    def as_if_dense(x):
        return softmax(x.as_strided((3, 5), (5, 1)))

    with pytest.raises(AssertionError) as caught:
        check_kernel(
            as_if_dense, lambda x: x.softmax(1), torch_arrays((3, 5), layouts="transposed")
        )
    assert "argument 0: shape (3, 5), strides (1, 3)" in "".join(caught.value.__notes__)
    with pytest.raises(AssertionError):
        check_kernel(lambda x: x * 1.001e-6, lambda x: x * 1e-6, rows.map(torch.Tensor.float))
    with pytest.raises(AssertionError, match="the shapes are"):
        check_kernel(lambda x: x[0], lambda x: x, rows)
    with pytest.raises(TypeError, match="needs a strategy"):
        check_kernel(softmax, softmax, torch.ones(3, 5))


def test_a_sweep_gives_the_table_json_plot_and_roofline(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(values, "roofline", lambda device, dtype: (1e6, 1e9))

    def taking(seconds, f):
        def run(x):
            clock[0] += seconds * len(x)
            return f(x)

        return run

    contestants = {"torch": taking(1e-3, lambda x: x.softmax(1)), "mine": taking(2e-3, softmax)}
    result = sweep(
        contestants,
        [3, 6],
        lambda n: torch.randn(n, 5, device="cuda"),
        flops=lambda n: 10**n,
        seconds=0.01,
    )
    result.save(tmp_path / "sweep.json")
    result.plot(tmp_path / "sweep.png")
    saved = json.loads((tmp_path / "sweep.json").read_text())
    assert saved["measured on a GPU"] == torch.cuda.is_available()
    figures = [[row[x] for x in ("size", "seconds", "ratio", "roofline")] for row in saved["rows"]]
    expected = [[3, 3e-3, 1, 0.04], [3, 6e-3, 2, 0.02], [6, 6e-3, 1, 1 / 6], [6, 12e-3, 2, 1 / 12]]
    np.testing.assert_allclose(figures, expected)
    assert str(result).splitlines()[3].split()[:5] == ["3", "mine", "6,000.0", "±0%", "2.00"]
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_times_nothing_that_is_wrong():
    contestants = {"right": torch.Tensor.abs_, "wrong": lambda x: x}
    with pytest.raises(AssertionError, match="at size 3, wrong differs from right"):
        sweep(contestants, [2, 3], lambda n: 1 - torch.arange(float(n)))
    with pytest.raises(TypeError, match="returned None"):
        sweep({"silent": lambda x: None}, [1], torch.ones)
    with pytest.raises(ValueError, match="at least one contestant and one size"):
        sweep(contestants, [], torch.ones)


def test_the_benchmark_beside_the_interpreter(tmp_path):
    options = "--quick", "--seconds", 0.01, "--filter", "softmax", "--json", tmp_path / "out.json"
    done = run_python("-m", "tilegrad", "bench", "interpreter", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert min(row["seconds"], row["checked"], row["interpreter"]) > 0
