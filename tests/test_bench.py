"""The benchmarks run, rehearsed at small sizes. Nothing here judges a time."""

import json
import time

import pytest

from bench.report import _run
from tilegrad.engine.device.cpu.build import cache_folder
from tilegrad.testing import benchmark

from .devices import run_python


@pytest.mark.full
def test_the_gpu_report_on_a_simulated_gpu(tmp_path):
    for table in (cache_folder() / "tuning").glob("simulated-GPU-sm_90-*.json"):
        table.unlink()  # or nothing would be tuned
    command = "-m", "bench", "report", "--quick", "--seconds", 3000, "--out", tmp_path
    done = run_python(*command, TILEGRAD_DEVICE="sim:sm_90")
    logs = "".join(log.read_text() for log in tmp_path.glob("*.log"))
    assert (tmp_path / "summary.txt").read_text().count("passed") == 12, done.stdout + logs
    for name in ("steps", "kernels", "host"):
        saved = json.loads((tmp_path / f"{name}.json").read_text())
        assert "simulated" in saved["device"]
        assert not saved["measured on a GPU"]
        assert saved["rows"][0]["ratio"] > 0
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert "beat the default in" in (tmp_path / "train-tuned.log").read_text()
    assert "tuning leaves" in (tmp_path / "tuned-steps.log").read_text()
    assert "2 rank(s) over gloo" in (tmp_path / "nccl.log").read_text()
    done = run_python(
        "-m", "bench", "compare", tmp_path / "steps.json", tmp_path / "more-steps.json"
    )
    assert "xor step" in done.stdout, done.stderr


def test_a_stage_that_fails_or_overruns_keeps_its_log(tmp_path):
    assert _run(["-c", "print('so far'); 1 / 0"], tmp_path / "log", 600) == "FAILED"
    assert "so far" in (tmp_path / "log").read_text()
    assert _run(["-c", "import time; time.sleep(600)"], tmp_path / "log", 0.5) == "cut short"


def test_the_timer_gives_the_median_and_leaves_out_the_warm_up(monkeypatch):
    clock, costs = [0.0], iter([9.0] * 3)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    timing = benchmark(lambda cost: clock.__setitem__(0, clock[0] + next(costs, cost)), 0.002)
    assert (timing, timing.median, timing.spread) == pytest.approx((0.002, 0.002, 0), abs=1e-9)
    assert repr(timing) == "2,000.0 µs ± 0%"
