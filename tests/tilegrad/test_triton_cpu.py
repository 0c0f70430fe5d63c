"""Code that was written for torch, Triton and a GPU runs unchanged."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional as T
from torch.testing import assert_close

import tilegrad
from bench.tutorials import attention, softmax
from tilegrad.testing import KernelFault, checked, triton_cpu

from ..devices import run_python
from ..engine.device import tutorials


@pytest.fixture
def cuda():
    with triton_cpu():
        yield


def test_tensors_say_where_they_are(cuda):
    host, x = torch.ones(2), torch.ones(2, device="cuda")
    moved = [host.cuda(), host.to("cuda:0"), host.to(device=0), host.to(x), x.new_zeros(3)]
    derived = [x * 2, x[1:], torch.cat([x, x]), x.max(0).values, torch.empty(1, device=x.device)]
    with torch.device("cuda"):
        by_default = [torch.zeros(1), torch.nn.Linear(2, 2).weight]
    layer = torch.nn.Linear(2, 2).cuda()
    layer(x).sum().backward()
    for y in (*moved, *derived, *by_default, layer.weight, layer.weight.grad):
        assert (y.is_cuda, y.is_cpu, y.device) == (True, False, torch.device("cuda", 0))
    for y in (host, x.cpu(), x.to("cpu"), host.copy_(x), torch.ones(1, pin_memory=True)):
        assert (y.is_cuda, y.device.type) == (False, "cpu")


def test_a_move_copies_and_a_stay_does_not(cuda):
    host = torch.zeros(2)
    x, from_numpy = host.cuda(), torch.as_tensor(host.numpy(), device="cuda")
    back = x.cpu()
    x += 1
    from_numpy += 1
    assert host.tolist() == back.tolist() == [0, 0]
    assert x.cuda() is x.to("cuda") is x
    assert host.cpu() is host


def test_generators_and_autocast(cuda):
    draws = [
        torch.randn(3, device="cuda", generator=torch.Generator(device="cuda").manual_seed(1))
        for _ in range(2)
    ]
    assert draws[0].equal(draws[1])
    assert isinstance(torch.default_generator, torch.Generator)
    with torch.autocast("cuda"):
        assert (draws[0][None] @ draws[1][:, None]).dtype == torch.float16


def test_the_queries_answer_for_the_chip_and_tilegrad_is_not_misled():
    there_is_one = torch.cuda.is_available()
    ours = tilegrad.is_cuda_available()
    with triton_cpu("sm_89"):
        assert (torch.cuda.is_available(), torch.cuda.device_count()) == (True, 1)
        assert tilegrad.is_cuda_available() == ours
        with triton_cpu("sm_100"):
            assert torch.cuda.get_device_capability() == (10, 0)
            assert torch.ones(1).cuda().is_cuda
        assert triton.runtime.driver.active.get_current_target().arch == 89
        assert torch.cuda.get_device_properties(0).multi_processor_count == 128
        assert "CPU" in torch.cuda.get_device_name()
        with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.current_stream().synchronize()
        with mock.patch("torch.cuda.is_available", lambda: False):
            assert not torch.cuda.is_available()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", None)
        assert torch.cuda.is_available()
    assert torch.cuda.is_available() == there_is_one
    assert "device_caches" not in vars(triton.JITFunction)
    with pytest.raises(ValueError, match="cannot stand in for sm_12"), triton_cpu("sm_12"):
        pass


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := softmax(x))
        return y

    @staticmethod
    def backward(ctx, dy):
        assert dy.is_cuda
        (y,), ones = ctx.saved_tensors, torch.ones(dy.shape[1], 1, device="cuda")
        return y * (dy - (y * dy) @ ones)


def test_real_strides_and_a_backward_pass(cuda):
    x = torch.randn(14, 5, device="cuda", requires_grad=True)
    grads = [
        torch.autograd.grad((f(x[::2].T) ** 2).sum(), x)
        for f in (Softmax.apply, lambda x: x.softmax(1))
    ]
    assert_close(*grads)


@pytest.mark.parametrize("device_types", [None, "cuda"])
def test_a_custom_op_runs_its_body_for_the_gpu(cuda, device_types):
    name = f"tilegrad_test::softmax_on_{device_types}"

    @torch.library.custom_op(name, mutates_args=(), device_types=device_types)
    def op(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        return softmax(x) * torch.ones(1, device="cuda")

    x = torch.randn(3, 5)
    if device_types:
        op.register_kernel("cpu")(lambda x: -x)
        assert op(x).equal(-x)
    assert_close(op(x.cuda()).cpu(), x.softmax(1))


@triton.jit
def accumulate(total, x, n, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i) if WHOLE else tl.load(x + i, i < n, other=0)
    tl.atomic_add(total, tl.sum(values))
    tl.store(x + i, -values, i < n)


def tuned(whole, **hooks):
    configs = [triton.Config({"BLOCK": n}, pre_hook=hooks.pop(f"pre_{n}", None)) for n in (8, 16)]
    return triton.autotune(configs, ["n"], **hooks)(triton.heuristics({"WHOLE": whole})(accumulate))


def test_autotune_with_its_hooks_and_heuristics(cuda):
    seen, x, total = [], torch.ones(24, device="cuda"), torch.zeros(1, device="cuda")
    kernel = tuned(
        lambda args: args["n"] % args["BLOCK"] == 0,
        reset_to_zero=["total"],
        restore_value=["x"],
        pre_16=lambda args: seen.append(args["BLOCK"]),
    )
    for _ in range(2):
        kernel[lambda meta: (triton.cdiv(24, meta["BLOCK"]),)](total, x, 24)
        seen.append(total.item())
    assert (seen, kernel.best_config.kwargs) == ([16, 24, 0], {"BLOCK": 8})


def test_checked_mode_tries_every_config_and_no_choice_is_left_for_a_gpu():
    kernel, x = tuned(lambda args: True), torch.ones(32)[:24]
    run = kernel[lambda meta: (triton.cdiv(24, meta["BLOCK"]),)]
    with triton_cpu():
        run(torch.zeros(1), x, 24)
        with checked(), pytest.raises(KernelFault, match="element 24 of x"):
            run(torch.zeros(1), x, 24)
    assert not kernel.cache
    assert not accumulate.device_caches


def test_a_launch_compiles_nothing_for_the_chip(cuda, monkeypatch):
    monkeypatch.setattr(triton, "compile", None)
    x = torch.ones(8, device="cuda")
    triton.jit(tutorials.add.fn)[(1,)](x, x, x, 8, BLOCK=8)
    assert x.tolist() == [2] * 8


def test_do_bench_and_a_compiled_kernels_facts(cuda):
    x, out = torch.ones(64, device="cuda"), torch.empty(64, device="cuda")
    compiled = tutorials.add.warmup(x, x, out, 64, BLOCK=64, grid=(1,))
    times = triton.testing.do_bench(
        lambda: compiled[(1, 1, 1)](x, x, out, 64, 64), 1, 2, None, [0.1, 0.9]
    )
    assert 0 < times[0] <= times[1]
    assert out.tolist() == [2] * 64
    assert ".target sm_90" in compiled.asm["ptx"]
    assert (compiled.n_regs > 0, compiled.n_spills, compiled.metadata.shared) == (True, 0, 0)
    with pytest.raises(ValueError, match="add: y is on meta"):
        tutorials.add[(1,)](x, x.to("meta"), out, 64, BLOCK=64)


def test_a_layer_norm_with_a_lock_raises_no_alarm(cuda):
    x, dy = torch.randn(2, 50, 37, device="cuda")
    weight = torch.randn(37, device="cuda", requires_grad=True)
    expected = torch.autograd.grad(T.layer_norm(x.requires_grad_(), [37], weight), (x, weight), dy)
    with checked():
        dx, partials = torch.empty_like(x), torch.empty(4, 37, device="cuda")
        locks = torch.zeros(8, dtype=torch.int32, device="cuda")
        tutorials.layer_norm_backward[(50,)](x, dy, dx, weight, partials, locks, 37, 1e-5, 4, 64)
    assert_close((dx, partials.sum(0)), expected)


def test_fused_attention_raises_no_alarm(cuda):
    q, k, v = inputs = [torch.randn(2, 70, 16, device="cuda", requires_grad=True) for _ in range(3)]
    dy, expected = torch.randn_like(q), T.scaled_dot_product_attention(*inputs, is_causal=True)
    scores = q @ k.mT / 4 + torch.full((70, 70), -torch.inf, device="cuda").triu(1)
    with checked():
        y, grads = attention(q, k, v), (torch.zeros_like(q), *torch.empty(2, 2, 70, 16).cuda())
        saved = scores.logsumexp(2), (y * dy).sum(2)
        tutorials.attention_backward[3, 2](q, k, v, dy, *saved, *grads, 70, SIZE=16, TILE=32)
    for got, wanted in zip(
        (y, *grads), (expected, *torch.autograd.grad(expected, inputs, dy)), strict=True
    ):
        assert (got - wanted).norm() < 4 * 2**-10 * wanted.norm()  # a few of TF32's steps


SUITE = """
import pytest, torch, triton, triton.language as tl
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

@triton.jit
def last_wins(out):
    tl.store(out, tl.program_id(0) < 2)

@triton.jit
def clock(out):
    tl.store(out, tl.extra.cuda.globaltimer())

@pytest.mark.parametrize("programs", [2, 3])
def test_flag(programs):
    last_wins[(programs,)](out := torch.full((1,), 7, device="cuda"))
    assert out.item() < 2

def test_clock():
    clock[(1,)](torch.zeros(1).long().cuda())
"""


@pytest.mark.parametrize(
    ("flags", "outcome"),
    [
        (["--triton-cpu"], "2 passed, 1 skipped"),
        (["--triton-checked"], "1 failed, 1 passed, 1 skipped"),
        (["--triton-checked", "--triton-waive=last_wins:race"], "2 passed, 1 skipped"),
    ],
)
def test_the_plugin(flags, outcome, tmp_path):
    (tmp_path / "conftest.py").write_text("import torch; assert torch.cuda.is_available()")
    (tmp_path / "test_it.py").write_text(SUITE)
    options = "-p", "pytest_tilegrad", "-rs", "--rootdir", tmp_path, *flags
    done = run_python("-m", "pytest", *options, tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    assert f"= {outcome}" in done.stdout, done.stdout + done.stderr
    assert "test_it.py:18: clock: the CPU device cannot lower inline assembly" in done.stdout


def test_the_plugin_imports_nothing_without_a_flag(tmp_path):
    test = "import sys\ndef test(): assert not {'tilegrad', 'torch', 'triton'} & {*sys.modules}"
    (tmp_path / "test_it.py").write_text(test)
    options = "-p", "pytest_tilegrad", "--rootdir", tmp_path
    done = run_python("-m", "pytest", *options, tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    assert "1 passed" in done.stdout, done.stdout + done.stderr
