"""The products waste nothing on sm_90, and keep the order of their sums when they are traced."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilegrad.functional as F
from tilegrad import Tensor
from tilegrad.amp import autocast
from tilegrad.autodiff import GradManager
from tilegrad.engine.device.compiler import Specialization
from tilegrad.engine.device.report import report
from tilegrad.jit import trace
from tilegrad.models import WORKLOADS

from ..devices import Planning, bodies, default_device, static_step
from .binaries import divisions, ptxas_warnings, repeated_dots, sum_orders
from .test_chips import shortcomings


def compiled(launch, arch=90):
    return Specialization(launch).binary(arch)


def launches_of(f, chip="sm_90"):
    with default_device(Planning(chip)) as device:
        f()
    return [launch for _, launch in device.launches]


def narrow_tiles(launch):
    """The bodies of a joined launch share its warps, although a small tile has work for fewer."""
    fewer = (x for x in launch.members if x.options["num_warps"] < launch.options["num_warps"])
    return {(x.args["BLOCK_M"], x.args["BLOCK_N"]) for x in fewer if "BLOCK_M" in x.args}


def waste(binary, folder, narrow=()):
    repeated = (x for x in repeated_dots(binary) if x[0] not in narrow)
    yield from (f"covers {covered} for {tile}" for tile, covered in repeated)
    yield from ptxas_warnings(binary, folder)


def faults_of(plan, launches, folder):
    for launch in {Specialization(x).key: x for x in launches}.values():
        binary = compiled(launch)
        assert binary.metadata["shared"] <= plan.target.shared_bytes
        found = [*shortcomings(plan, launch, binary), *divisions(binary)]
        found += waste(binary, folder, narrow_tiles(launch))
        yield from (
            f"{launch.choices[0].name if launch.choices else launch.name}: {x}" for x in found
        )


@pytest.mark.parametrize("bfloat16", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_bodies_of_a_static_step_waste_nothing(name, bfloat16, tmp_path):
    plan = static_step(name, bfloat16)
    assert {"matmul", "update"} <= {launch.name for launch in bodies(plan.launches)}
    assert not [*faults_of(plan, bodies(plan.launches), tmp_path)]


def joined_steps():
    for name in WORKLOADS:
        for bfloat16 in (False, True):
            for level in (0, 1):
                usual = (name, bfloat16, level) == ("mlp", False, 1)
                yield pytest.param(name, bfloat16, level, marks=() if usual else pytest.mark.full)


@pytest.mark.parametrize(("name", "bfloat16", "opt_level"), list(joined_steps()))
def test_nor_do_its_joined_launches(name, bfloat16, opt_level, tmp_path):
    plan = static_step(name, bfloat16, opt_level, compiles=True)
    joined = [x for x in plan.launches if x.members]
    assert joined
    assert not [*faults_of(plan, joined, tmp_path)]


@pytest.mark.parametrize("name", WORKLOADS)
def test_autocast_adds_at_most_two_launches(name):
    assert len(static_step(name, True).launches) <= len(static_step(name, False).launches) + 2


@pytest.mark.parametrize("name", WORKLOADS)
def test_few_programs_never_run_a_long_loop(name):
    for x in bodies(static_step(name, False).launches):
        if x.kernel.__name__ == "matmul" and x.grid[0] < 132:
            assert min(x.args["chunk"].value, x.args["K"].value) <= 16 * x.args["BLOCK_K"]


def test_the_checks_see_what_they_look_for():
    (launch,) = launches_of(lambda: F.zeros((16, 64)) @ F.zeros((64, 16)))[2:]
    assert divisions(compiled(launch))
    assert repeated_dots(compiled(replace(launch, options=launch.options | {"num_warps": 4})))


def attention_cases():
    for chip in ("sm_80", "sm_89", "sm_90"):
        for dtype in ("float16", "float32"):
            for head in (32, 64, 128):
                for causal in (False, True):
                    usual = (chip, dtype, causal) == ("sm_90", "float16", False)
                    usual |= (chip, dtype, head, causal) == ("sm_90", "float32", 64, True)
                    usual |= (chip, dtype, head, causal) == ("sm_80", "float16", 128, False)
                    marks = () if usual else pytest.mark.full
                    yield pytest.param(chip, dtype, head, causal, marks=marks)


@pytest.mark.parametrize("keys", [256, 16], ids=["long", "one tile"])
@pytest.mark.parametrize(("chip", "dtype", "head", "causal"), list(attention_cases()))
def test_attention_wastes_nothing(chip, dtype, head, causal, keys, tmp_path):
    def both_ways():
        with GradManager().attach(q := F.zeros((4, keys, head), dtype)) as gm:
            gm.backward(F.scaled_dot_product_attention(q, q, q, is_causal=causal))

    forward, backward = (
        compiled(x, int(chip[3:])) for x in launches_of(both_ways, chip) if x.choices
    )
    assert (report(forward).spill_bytes, report(backward).spill_bytes) == (0, 0)
    assert not [*waste(forward, tmp_path), *ptxas_warnings(backward, tmp_path)]
    # There, the blocks that would repeat nothing spill.
    assert not repeated_dots(backward) or (dtype, head) == ("float32", 128)


def test_row_major_16_bit_weights_are_loaded_as_wide_as_any():
    def convolve():
        F.conv2d(F.zeros((8, 32, 16, 16), "float16"), F.zeros((64, 32, 3, 3), "float16"))

    ptx = compiled(launches_of(convolve)[-1]).ptx()
    assert "cp.async.cg" in ptx
    assert "ld.global.b16" not in ptx


def test_the_largest_tiles_convert_a_copy_and_so_fit(tmp_path):
    with autocast():
        *_, first, second, product = launches_of(
            lambda: F.zeros((4096, 512)) @ F.zeros((512, 4096))
        )
    assert [x.args["out"].dtype for x in (first, second)] == ["float16"] * 2
    binary = compiled(product)
    assert (report(binary).spill_bytes, [*waste(binary, tmp_path)]) == (0, [])


@pytest.mark.full
@settings(max_examples=4)
@given(st.integers(1, 70), st.integers(600, 3000), st.integers(1, 70), st.booleans())
def test_no_sum_changes_its_order_in_any_static_trace(m, k, n, transposed):
    test_no_sum_changes_its_order_in_a_static_trace(m, k, n, transposed)


@pytest.mark.parametrize(
    ("m", "k", "n", "transposed"), [(64, 2048, 10, False), (33, 700, 49, True)]
)
def test_no_sum_changes_its_order_in_a_static_trace(m, k, n, transposed):
    def step(a, b, c, bias):
        with GradManager().attach([b, bias]) as gm:
            y = F.linear(a, b, bias) + (c.T if transposed else c)
            gm.backward(total := F.layer_norm(y, (n,), affine=False).sum(0))
        return total, b.grad * 2, bias.grad

    def orders(f):
        def call():
            shapes = (m, k), (n, k), (n, m) if transposed else (m, n), (n,)
            f(*map(F.zeros, shapes))

        launches = [x for x in launches_of(call) if x.name != "pointwise"]
        assert "add_parts" in [x.name for x in bodies(launches)]
        return {order for x in launches for order in sum_orders(compiled(x))}

    assert orders(step) == orders(trace(step, static=True)) != set()


@pytest.mark.parametrize("name", ["cnn", pytest.param("gpt", marks=pytest.mark.full)])
def test_freezing_changes_no_layout(name):
    launches = {x.kernel: x for x in bodies(static_step(name, False).launches)}.values()
    orders = [[sum_orders(compiled(replace(x, frozen=f))) for x in launches] for f in (False, True)]
    assert orders[0] == orders[1]
    assert sum(map(bool, orders[0])) > 3


def test_a_function_of_many_shapes_goes_back_to_the_general_kernels():
    def call_with_lengths():
        for length in range(17, 25):
            f(Tensor([[0.0] * 64] * length))

    f = trace(lambda x: x @ x.T, static=True)
    launches = launches_of(call_with_lengths)
    assert [x.frozen for x in launches] == [True] * 3 + [False] * 5
    assert not launches_of(lambda: trace(F.neg)(Tensor([1.0])))[0].frozen
