"""The CPU device: its cache, its threads, and what its lowering takes and refuses."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from numpy.testing import assert_array_equal

import tilegrad.functional as F
from tilegrad import Out, Tensor, launch
from tilegrad.engine.device.compiler import Specialization
from tilegrad.engine.device.cpu import build
from tilegrad.engine.device.cpu.lower import Lowering

from ...devices import Planning, default_device, run_python


@pytest.fixture(autouse=True)
def cpu():
    with default_device("cpu"):
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEGRAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


SEVEN = "int answer(void) { return 7; }"


def test_a_library_is_built_once(cache, monkeypatch):
    path = build.build("answer", SEVEN)
    monkeypatch.setenv("CC", "/nowhere")
    assert build.build("answer", SEVEN) == path
    assert list(cache.iterdir()) == [path]
    assert cache.stat().st_mode & 0o077 == 0


def test_a_kernel_is_lowered_once(cache):
    assert build.kept_source("answer", "key", lambda: SEVEN) == SEVEN
    assert build.kept_source("answer", "key", lambda: pytest.fail("lowered again")) == SEVEN


def test_a_frozen_kernel_has_the_c_of_the_general_one():
    with default_device(Planning("sm_90")) as device:
        F.softmax(F.zeros((5, 12)), 1)
    kernels = [Specialization(replace(device.launches[-1][1], frozen=x)) for x in (False, True)]
    general, frozen = (x.ttir() for x in kernels)
    assert "assume" in frozen
    assert Lowering().source(frozen) == Lowering().source(general)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_entry_is_rebuilt(cache, kept):
    path = build.build("answer", SEVEN)
    path.write_bytes(path.read_bytes()[:kept])
    assert build.load(build.build("answer", SEVEN)).answer() == 7


def test_concurrent_builds_leave_one_whole_entry(cache):
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: build.build("answer", SEVEN), range(4)))
    assert set(cache.iterdir()) == paths
    assert build.load(paths.pop()).answer() == 7


def test_an_interrupted_build_leaves_nothing(cache):
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build.kept_source("answer", "key", interrupted)
    assert not list(cache.iterdir())


def test_another_processor_has_other_entries(cache, monkeypatch):
    path = build.build("answer", SEVEN)
    monkeypatch.setattr(build, "processor_features", lambda: "an older one")
    assert build.build("answer", SEVEN) != path


def test_a_cache_that_cannot_be_written_is_only_a_warning(cache):
    cache.write_text("a file in the way")
    with pytest.warns(UserWarning, match="TILEGRAD_CACHE_DIR"):
        assert build.load(build.build("answer", SEVEN)).answer() == 7


@pytest.mark.parametrize(
    ("variable", "message"), [("PATH", "none of cc, gcc and clang"), ("CC", "CC names /nowhere")]
)
def test_a_missing_compiler_is_named(cache, monkeypatch, variable, message):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, "/nowhere")
    with pytest.raises(build.BuildError, match=f"needs a C compiler, but {message}"):
        build.build("answer", SEVEN)


def test_an_edited_function_inside_a_tuple_is_compiled_again(tmp_path):
    script = """
import triton, triton.language as tl, tilegrad
@triton.jit
def value(): return {}
@triton.jit
def kernel(out, STEPS: tl.constexpr): tl.store(out, STEPS[0][0]())
print(tilegrad.launch(kernel, 1, tilegrad.Out((), "int32"), STEPS=((value,),))[0].item())
"""
    for number in (3, 4):
        (tmp_path / "script.py").write_text(script.format(number))
        done = run_python(tmp_path / "script.py", TILEGRAD_DEVICE="cpu")
        assert done.stdout == f"{number}\n", done.stderr


def test_a_forked_child_can_launch():
    x = Tensor(np.ones(100_000))
    assert (x + x).numpy().sum() == 200_000  # the workers are running
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        os._exit(int((x + x).numpy().sum() != 200_000))
    assert os.waitpid(child, 0)[1] == 0


def test_threads_launch_side_by_side():
    def work(value):
        x = Tensor(np.full(100_000, float(value)))
        return all(((x + x).numpy() == 2 * value).all() for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


@triton.jit
def clock(out):
    tl.store(out, tl.extra.cuda.globaltimer())


def test_an_op_that_cannot_be_lowered_is_named():
    message = r"clock: the CPU device cannot lower inline assembly .*test_cpu\.py"
    with pytest.raises(NotImplementedError, match=message):
        launch(clock, 1, Out((), "int64"))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_widens_exactly_and_floats_round_to_even(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        assert_array_equal(Tensor(halves).astype("float32").numpy(), wide)
        ties = wide / 2 + np.roll(wide, 1) / 2
        near = np.stack([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), wide * 1.1])
        rounded = Tensor(near).astype(dtype).numpy()
        assert_array_equal(rounded.astype(np.float32), near.astype(dtype).astype(np.float32))


@triton.jit
def collatz(x, out):
    n, steps = tl.load(x + tl.program_id(0)), 0
    if n < 1:
        tl.store(out + tl.program_id(0), -1)
        return
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    tl.store(out + tl.program_id(0), steps)


def test_while_loops_and_early_returns():
    (steps,) = launch(collatz, 4, Tensor([1, 6, 0, 27]), Out(4, "int32"))
    assert steps.tolist() == [0, 8, -1, 111]


@triton.jit
def shuffles(x, out, best):
    i = tl.arange(0, 16)
    values = tl.load(x + i)
    even, odd = tl.split(tl.reshape(values, (8, 2)))
    tl.store(out + i, tl.cumsum(values, 0, reverse=True))
    tl.store(out + 16 + i, tl.sort(values))
    tl.store(out + 32 + i, tl.reshape(tl.join(odd, even), (16,)))
    tl.store(out + 48 + i, tl.gather(values, 15 - i, 0))
    tl.store(out + 64 + i, values // (i - 3))
    tl.store(best, tl.argmax(values, 0))


def test_scans_sorts_joins_and_a_division_by_zero():
    x = np.random.default_rng(0).permutation(16)
    out, best = launch(shuffles, 1, Tensor(x), Out((5, 16), "int32"), Out((), "int32"))
    expected = [x[::-1].cumsum()[::-1], np.sort(x), x.reshape(8, 2)[:, ::-1].ravel(), x[::-1]]
    assert_array_equal(out.numpy()[:4], expected)
    assert_array_equal(out.numpy()[4, 4:], x[4:] // np.arange(1, 13))
    assert best.item() == x.argmax()


@triton.jit
def through_float8(x, out):
    tl.store(out, tl.load(x).to(tl.float8e4nv).to(tl.float32))


def test_launch_has_float8():
    assert launch(through_float8, 1, Tensor(1.3, device="cpu"), Out(()))[0].item() == 1.25
