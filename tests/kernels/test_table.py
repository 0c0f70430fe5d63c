"""Every row of the table, on drawn inputs, in checked mode and on a GPU if there is one."""

from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilegrad
from tilegrad.testing import LAYOUTS, checked

from ..devices import TARGETS, default_device, planning_for
from .compare import compare
from .row import Class, Draw
from .table import ROWS

UNCHECKED = ("add-broadcast", "sum", "matmul", "conv2d", "max_pool2d", "softmax", "attention")


def crossed(row):
    """Every dtype with every layout, with each kind of values that the row's own classes have."""
    kinds = sorted({"ordinary", *(x.values for x in row.classes)})
    order = max(x.order for x in row.classes)
    return [
        Class(dtype, layout, "any", values, order if dtype == "float32" else min(order, 1))
        for dtype in row.dtypes
        for layout in LAYOUTS
        for values in kinds
    ]


def pytest_generate_tests(metafunc):
    full = metafunc.config.getoption("--full")
    cases = [
        pytest.param(row, within, mode, id=f"{row.name}-{within}-{mode}")
        for row in ROWS
        for within in (*row.classes, *(crossed(row) if full else ()))
        # Unchecked code moves whole runs in vectors, which is another path through the lowering.
        for mode in ("checked", "unchecked", "gpu")
        if mode != "gpu" or tilegrad.is_cuda_available()
        if mode != "unchecked" or full or (within == row.classes[0] and row.name in UNCHECKED)
    ]
    metafunc.parametrize(("row", "within", "mode"), cases)


def test_row(row, within, mode, pytestconfig):
    full = pytestconfig.getoption("--full")
    order = within.order if within.values == "ordinary" else 0
    order = min(order, 1) if mode == "unchecked" else order
    # The bound on a sum's error takes roundings to be independent. Those of repeated terms are not.
    if row.kind == "linear" and within.layout == "broadcast" and within.values != "extreme":
        within = within._replace(exact=True)

    # A fused op's second derivative is many small ops, each compiled for the example's layouts.
    examples = min(row.examples, 3) if order == 2 and row.kind != "pointwise" else row.examples
    # These have so many strides and vector widths that nearly every example compiles.
    examples = examples if within.layout == "dense" else min(examples, 4)

    @settings(max_examples=3 * row.examples if full else examples)
    @given(st.data())
    def check(data):
        draw = Draw(data, within)
        target = draw.pick(*TARGETS) if within.target == "any" else within.target
        device = "gpu0" if mode == "gpu" else planning_for(target)
        with default_device(device), checked() if mode == "checked" else nullcontext():
            compare(row, row.operands(draw), order, lambda y: draw.tensor(*y.shape, dtype=y.dtype))

    check()
