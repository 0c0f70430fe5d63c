"""`tilegrad check` and `tilegrad run`."""

import json
import os

from ..devices import run_python

SCRIPT = """
import sys, numpy as np, triton, triton.language as tl, tilegrad

@triton.jit
def double(x, out, n):
    i = tl.arange(0, 1024)
    tl.store(out + i, 2 * tl.load(x + i, i < n), i < 512)

if __name__ == "__main__":
    x = tilegrad.Tensor(np.ones(512), device="gpu0")
    (y,) = tilegrad.launch(double, 1, x, tilegrad.Out(512), int(sys.argv[2]))
    a = tilegrad.Tensor(np.ones((64, 64)), "float16")
    print(sys.argv[1], y.numpy().sum(), (a @ a).numpy()[0, 0], end="")
"""


def check(tmp_path, *args):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = "-m", "tilegrad", "check", "--arch", "sm_90", "--json", tmp_path / "script.py"
    done = run_python(*command, *args)
    return done, {x.pop("name"): x for x in json.loads(done.stdout.splitlines()[-1])["kernels"]}


def test_it_lists_what_each_kernel_compiles_to(tmp_path):
    done, kernels = check(tmp_path, "--json", 512)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("--json 1024.0 64.0\n")
    assert all(text in done.stdout for text in ("simulated", "occupancy", "HGMMA", "100%"))
    assert 0 < kernels["double"].pop("registers") < kernels["matmul"]["registers"]
    plain = {"spill_bytes": 0, "shared_bytes": 0, "tensor_cores": False, "widest_load_bits": 128}
    assert kernels["double"] == plain
    assert kernels["matmul"]["tensor_cores"] is True
    assert kernels["matmul"]["widest_load_bits"] == 128
    assert kernels["matmul"]["shared_bytes"] > 0


def test_a_fault_fails_it(tmp_path):
    done, kernels = check(tmp_path, "-x", 513)
    assert done.returncode == 1
    assert "KernelFault: double: program 0 reads element 512 of x" in done.stderr
    assert "script.py:7" in done.stderr
    assert kernels["double"]["widest_load_bits"] == 32


def test_a_fault_that_the_script_catches_fails_it_too(tmp_path):
    (tmp_path / "inner.py").write_text(SCRIPT)
    catching = (
        "import runpy\ntry: runpy.run_module('inner', run_name='__main__')\nexcept Exception: pass"
    )
    (tmp_path / "script.py").write_text(catching)
    done = run_python("-m", "tilegrad", "check", tmp_path / "script.py", "-x", 513)
    assert (done.returncode, done.stderr) == (1, "the script caught 1 KernelFault(s)\n")


def test_a_missing_script_is_one_line():
    done = run_python("-m", "tilegrad", "check", "absent.py")
    assert (done.returncode, done.stderr) == (1, "tilegrad: error: absent.py does not exist\n")


def test_run_gives_a_script_megengine_its_arguments_and_its_status(tmp_path):
    (tmp_path / "beside.py").write_text("from megengine import tensor")
    script = "import sys, beside; print(beside.tensor([2]).tolist(), sys.argv[1:]); sys.exit(3)"
    (tmp_path / "script.py").write_text(script)
    done = run_python("-m", "tilegrad", "run", tmp_path / "script.py", "--", "--epochs", 1)
    assert (done.returncode, done.stdout) == (3, "[2] ['--', '--epochs', '1']\n"), done.stderr


def test_a_script_stays_the_main_module_to_the_end(tmp_path):
    (tmp_path / "script.py").write_text(
        "import atexit, os, pickle\n"
        "class Net: pass\n"
        "os.chdir('/')\n"
        "atexit.register(lambda: print(os.path.isfile(__file__), bool(pickle.dumps(Net()))))\n"
    )
    done = run_python("-m", "tilegrad", "run", os.path.relpath(tmp_path / "script.py"))
    assert (done.stdout, done.stderr) == ("True True\n", "")


GPU_SCRIPT = """
import sys, torch, triton, triton.language as tl, tilegrad

@triton.autotune([triton.Config({"N": 64, "K": k}, num_stages=5) for k in (512, 64)], [])
@triton.jit
def gram(x, out, depth, N: tl.constexpr, K: tl.constexpr):
    i, total = tl.arange(0, N)[:, None], tl.zeros((N, N), tl.float32)
    for k in range(0, depth, K):
        tile = tl.load(x + i * 1024 + k + tl.arange(0, K))
        total = tl.dot(tile, tile.T, total)
    tl.store(out + i * N + tl.arange(0, N), total)

assert torch.cuda.is_available()
x, out = torch.ones(65, 1024).half().cuda()[:64], torch.empty(64, 64, device="cuda")
gram[(1,)](x, out, int(sys.argv[1]))
ours = (tilegrad.Tensor([2.0]) + 1).item()
print(out[0, 0].item(), gram.best_config.kwargs["K"], torch.cuda.get_device_capability(), ours)
"""


def test_a_script_for_a_gpu_runs_and_is_checked_unchanged(tmp_path):
    (script := tmp_path / "script.py").write_text(GPU_SCRIPT)
    done = run_python("-m", "tilegrad", "run", script, 1024, CUDA_VISIBLE_DEVICES="")
    assert done.stdout == "1024.0 512 (9, 0) 3.0\n", done.stderr
    command = "-m", "tilegrad", "check", "--arch", "sm_89"
    done = run_python(*command, script, 1536)
    assert done.returncode == 1
    assert "gram: program 0 reads element 65536 of x" in done.stderr
    assert "script.py:9" in done.stderr
    done = run_python(*command, "--waive", "gram:bounds", script, 1536)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("1536.0 64 (8, 9) 3.0\n")  # the first config does not fit
    assert all(text in done.stdout for text in ("gram", "HMMA", "pointwise", "no fault found"))
