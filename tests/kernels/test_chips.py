"""What the kernels compile to for real chips, and whether a large problem fills them."""

import re

import pytest

import tilegrad.functional as F
from bench.cases import cases
from bench.training import Training
from tilegrad import Tensor
from tilegrad.amp import autocast
from tilegrad.autodiff import GradManager
from tilegrad.engine.device.compiler import Specialization
from tilegrad.engine.device.report import report
from tilegrad.jit import trace
from tilegrad.kernels.plan import vector_width
from tilegrad.kernels.target import CHIPS
from tilegrad.models import WORKLOADS

from ..devices import Planning, default_device

TUNED = ("sm_80", "sm_89", "sm_90")
# For each product, the arguments that count its rows and its columns.
PRODUCTS = {
    "matmul": ("M", "N"),
    "convolve": ("pixels", "filters"),
    "convolve_weight_gradient": ("terms", "filters"),
}


def allowed_load_bits(plan, launch):
    """What the rows of large float inputs allow. A window shifts an image's own rows."""
    widest = 0
    for x in launch.buffers:
        is_main = x.slot < len(plan.inputs) and x.size >= 4096 and x.layout.is_float
        if is_main and 1 in x.strides and x.layout.aligned:
            axis = x.strides.index(1)
            if not (re.match("conv|pool|unpool", launch.kernel.__name__) and axis != x.ndim - 1):
                width = vector_width(x.dtype, x.shape[axis], *(s for s in x.strides if s != 1))
                widest = max(widest, 8 * width * x.dtype.itemsize)
    return widest


def shortcomings(plan, launch, binary):
    found = report(binary)
    if found.spill_bytes:
        yield f"spills {found.spill_bytes} bytes"
    if found.widest_load_bits < (allowed := allowed_load_bits(plan, launch)):
        yield f"loads {found.widest_load_bits} bits of {allowed}"
    multiplies = found.name in PRODUCTS or found.name.startswith("attend")
    if multiplies and any(x.dtype.itemsize == 2 for x in launch.buffers):
        sizes = [launch.args[name] for name in PRODUCTS.get(found.name, ())]
        rows, columns = [getattr(n, "value", n) for n in sizes] or (64, 64)
        wanted = "HGMMA" if binary.arch == 90 and rows >= 64 and columns >= 16 else "MMA"
        if wanted not in "".join(found.tensor_core_instructions):
            yield f"has no {wanted}"


def variants():
    for chip in CHIPS:
        for name in WORKLOADS:
            for kind in ("float32", "float16", "traced"):
                usual = chip == "sm_90" and kind == "float16" and name in ("cnn", "gpt")
                usual = usual or (chip in TUNED and kind == "float32")
                yield pytest.param(chip, name, kind, marks=() if usual else pytest.mark.full)


@pytest.mark.parametrize(("chip", "name", "kind"), list(variants()))
def test_a_workloads_kernels_fit_the_chip_and_use_it_well(chip, name, kind):
    with default_device(Planning(chip)) as device:
        training = Training(name)
        with autocast(kind == "float16"):
            step = trace(training.step) if kind == "traced" else training.step
            step(*map(Tensor, training.batch(0)))
    kernels = {
        (x := Specialization(launch)).key: (plan, launch, x) for plan, launch in device.launches
    }
    assert {"matmul", "update"} <= {kernel.name for *_, kernel in kernels.values()}
    faults = []
    for plan, launch, kernel in kernels.values():
        binary = kernel.binary(device.target.arch)
        assert binary.metadata["shared"] <= device.target.shared_bytes, kernel.name
        assert (binary.metadata.get("tmem_size") or 0) <= 512, kernel.name
        shapes = [x.shape for x in launch.buffers][:2]
        for fault in shortcomings(plan, launch, binary) if chip in TUNED else ():
            faults.append(f"{kernel.name} of {shapes} {fault}")
    assert not faults


@pytest.mark.parametrize("chip", TUNED)
def test_a_large_problem_fills_every_multiprocessor(chip):
    with default_device(Planning(chip)) as device:
        for case in cases(on_gpu=True, quick=False):
            xs = [F.zeros(shape, "float16") for shape in case.shapes]
            labels = [F.zeros(case.labels[1], "int32")] if case.labels else []
            with GradManager().attach(xs) as gm:
                gm.backward(case.ours(*xs, *labels))
    large = [x for _, x in device.launches if any(y.size >= 2**22 for y in x.buffers)]
    assert len({launch.kernel for launch in large}) > 15
    idle = {x.kernel.__name__: x.grid[0] for x in large if x.grid[0] < CHIPS[chip].multiprocessors}
    assert not idle
