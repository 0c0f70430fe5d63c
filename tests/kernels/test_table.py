"""Every row of the table, on drawn inputs, in checked mode and on a GPU if there is one."""

from contextlib import nullcontext
from itertools import cycle, islice
from random import Random

import pytest

import tilegrad
from tilegrad.testing import LAYOUTS, checked

from ..devices import TARGETS, default_device, planning_for
from .compare import compare
from .row import Class, Draw
from .table import ROWS

# Unchecked code moves whole runs in vectors, which is another path through the lowering.
UNCHECKED = "add-broadcast", "sum", "matmul", "conv2d", "max_pool2d", "softmax", "attention-causal"
MODES = ("checked", "checked", "unchecked")  # the last takes longer to compile


def own_cases(row):
    """What `make test` runs, as a class, a mode and the numbers of the examples."""
    for within in row.classes:
        once = within._replace(order=min(within.order, 1))
        # A fused op's second derivative is many small ops, each compiled for the example's layouts.
        if within.order == 2 and row.kind != "pointwise" and row.examples > 2:
            yield within, "checked", range(2)
            yield once, "checked", [2]
        elif within.layout != "dense":  # nearly every example has new strides, and compiles
            yield within, "checked", range(min(row.examples, 2))
        else:
            yield within, "checked", range(row.examples)
        if within == row.classes[0] and row.name in UNCHECKED:
            yield once, "unchecked", range(2)


def further_cases(row, seed):
    """What `make test-full` adds: the dtypes, layouts and targets that the row's classes lack.

    The full product would take hours to compile, so each case has a new one of all three. Which go
    together, and in which mode and example, is drawn from the seed.
    """
    rng, order = Random(f"{row.name} {seed}"), min(max(x.order for x in row.classes), 1)

    def lacking(field, options):
        found = [x for x in options if x not in {getattr(within, field) for within in row.classes}]
        return rng.sample(found, len(found)) or [rng.choice(options)]

    dtypes, layouts = lacking("dtype", row.dtypes), lacking("layout", LAYOUTS)
    kinds = [
        (dtype, layout, rng.choice(MODES), rng.randrange(row.examples))
        for dtype, layout in side_by_side(dtypes, layouts)
    ]
    # Other values cost no compile, and another target seldom does.
    for (dtype, layout, mode, number), target in side_by_side(kinds, lacking("target", [*TARGETS])):
        for values in sorted({"ordinary", *(x.values for x in row.classes)}):
            yield Class(dtype, layout, target, values, order), mode, [number]


def side_by_side(*lists):
    """`zip`, in which the shorter lists start again."""
    return islice(zip(*map(cycle, lists), strict=True), max(map(len, lists)))


def pytest_generate_tests(metafunc):
    if metafunc.function is not test_row:
        return
    seed, cases = metafunc.config.getoption("--seed"), []
    for row in ROWS:
        further = further_cases(row, seed) if metafunc.config.getoption("--full") else ()
        for found, marks in (own_cases(row), ()), (further, pytest.mark.full):
            for within, mode, numbers in found:
                for x in (mode, "gpu") if tilegrad.is_cuda_available() else (mode,):
                    name = f"{row.name}-{within}-{x}"
                    cases.append(pytest.param(row, within, x, numbers, seed, id=name, marks=marks))
    metafunc.parametrize(("row", "within", "mode", "numbers", "seed"), cases)


def described(x):
    return f"{x.dtype}{x.shape} by {x.strides}" if isinstance(x, tilegrad.Tensor) else repr(x)


def test_row(row, within, mode, numbers, seed):
    order = within.order if within.values == "ordinary" else 0
    # The bound on a sum's error takes roundings to be independent. Those of repeated terms are not.
    if row.kind == "linear" and within.layout == "broadcast" and within.values != "extreme":
        within = within._replace(exact=True)
    device = "gpu0" if mode == "gpu" else planning_for(within.target)
    for number in numbers:
        draw = Draw(within, number, seed)
        with default_device(device), checked() if mode == "checked" else nullcontext():
            operands = row.operands(draw)
            try:
                compare(row, operands, order, lambda y, d=draw: d.tensor(*y.shape, dtype=y.dtype))
            except Exception as error:
                shown = ", ".join(map(described, operands))
                error.add_note(f"example {number} of --seed {seed}: {shown}")
                raise


@pytest.mark.parametrize("seed", [0, 1])
def test_the_full_run_gives_each_row_every_dtype_layout_and_target(seed):
    for row in ROWS:
        met = [within for within, *_ in (*own_cases(row), *further_cases(row, seed))]
        assert {x.dtype for x in met} >= set(row.dtypes), row.name
        assert {x.layout for x in met} == set(LAYOUTS), row.name
        assert {x.target for x in met} == set(TARGETS), row.name


def test_operands_of_one_shape_are_drawn_apart():
    for number in range(8):
        draw = Draw(Class(), number)
        assert draw.tensor(9).tolist() != draw.tensor(9).tolist()
