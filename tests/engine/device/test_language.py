"""The rarer parts of Triton's language, on torch tensors, against torch and NumPy."""

import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from numpy.testing import assert_array_equal
from torch.testing import assert_close
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from tilegrad.testing import KernelFault

pytestmark = pytest.mark.usefixtures("either_lowering")


def assert_same(got, expected):
    assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def count(x, out, n):
    i = tl.arange(0, 64)
    tl.store(out + tl.arange(0, 8), tl.histogram(tl.load(x + i), 8, mask=i < n))


def test_a_histogram_counts_live_values_that_have_a_bin():
    x, out = torch.arange(64, dtype=torch.int32) ** 2 % 11 - 1, torch.empty(8, dtype=torch.int32)
    count[(1,)](x, out, 50)
    assert out.tolist() == [(x[:50] == n).sum() for n in range(8)]


@triton.jit
def multiply_add(a, b, c):
    i, j = tl.arange(0, 32)[:, None], tl.arange(0, 32)
    left, right, total = tl.load(a + i * 32 + j), tl.load(b + i * 32 + j), tl.load(c + i * 32 + j)
    tl.store(c + i * 32 + j, tl.dot(left, right.T, total, out_dtype=total.dtype))


@pytest.mark.parametrize(
    ("operand", "result", "largest"),
    [
        (torch.int8, torch.int32, 127),
        (torch.float16, torch.float16, 30),
        (torch.float64, torch.float64, 2**20),
        (torch.float8_e4m3fn, torch.float32, 15),
    ],
    ids=str,
)
def test_dots_of_other_types(operand, result, largest):
    a, b, c = torch.randint(-largest, largest, (3, 32, 32), generator=torch.manual_seed(0))
    total = c.to(result)
    multiply_add[(1,)](a.to(operand), b.to(operand), total)
    assert_same(total, (a @ b.T + c).to(result))


@triton.jit
def convert(x, out, n, ROUNDING: tl.constexpr = None):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + i, tl.load(x + i, i < n).to(out.dtype.element_ty, ROUNDING), i < n)


def converted(x, dtype, rounding=None):
    out = torch.empty(len(x), dtype=dtype)
    convert[(triton.cdiv(len(x), 256),)](x, out, len(x), rounding)
    return out


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_widens_exactly_rounds_to_even_and_saturates(dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert_same(converted(every, torch.float32), every.float())
    x = torch.arange(2**16).to(torch.uint16).view(torch.float16).float()
    largest = torch.finfo(dtype).max
    assert_same(converted(x, dtype).float(), x.clamp(-largest, largest).to(dtype).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_rounding_towards_zero(dtype):
    step, largest = torch.finfo(dtype).eps, torch.finfo(dtype).max
    x = torch.tensor([1 + 0.9 * step, -1 - 1.9 * step, 2, 3.4e38, -math.inf, math.nan])
    expected = torch.tensor([1, -1 - step, 2, largest, -math.inf, math.nan])
    assert_same(converted(x, dtype, "rtz").float(), expected)


def test_a_copy_keeps_the_bits_of_every_nan():
    for dtype in (torch.float16, torch.bfloat16):
        every = torch.arange(2**16).to(torch.uint16)
        assert converted(every.view(dtype), dtype).view(torch.uint16).equal(every)


@pytest.mark.parametrize(("dtype", "width"), [(torch.uint64, 64), (torch.uint32, 32)], ids=str)
def test_floats_reach_the_upper_half_of_unsigned_integers(dtype, width):
    x = torch.tensor([1.5 * 2 ** (width - 1), 2.0**width, 7.9, -3, math.nan])
    assert converted(x, dtype).tolist() == [3 << (width - 2), 2**width - 1, 7, 0, 0]


@triton.jit
def swap_if(x, expected, before):
    i = tl.arange(0, 4)
    new = tl.full((4,), 9, x.dtype.element_ty)
    tl.store(before + i, tl.atomic_cas(x + i, tl.load(expected + i), new))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_compare_and_swap_compares_bits(dtype):
    start = torch.tensor([1.5, 1.5, math.nan, 0.0], dtype=dtype)
    x, before = start.clone(), torch.empty_like(start)
    swap_if[(1,)](x, torch.tensor([1.5, 2.5, math.nan, -0.0], dtype=dtype), before)
    assert x.tolist() == [9, 1.5, 9, 0]
    assert_same(before, start)


@triton.jit(noinline=True)
def divide(a, b):
    if b == 0:
        return -1, a
    return a // b, a % b


@triton.jit(noinline=True)
def store_digits(out, n, base):
    for place in range(3):
        n, digit = divide(n, base)
        tl.store(out + place, digit)


@triton.jit
def digits(out, n):
    store_digits(out, n, 10)
    store_digits(out + 3, n, n - 407)


def test_calls_that_are_not_inlined():
    out = torch.empty(6, dtype=torch.int32)
    digits[(1,)](out, 407)
    assert out.tolist() == [7, 0, 4, 407, -1, -1]


@triton.jit
def euclid(a, b):
    steps = 0
    while b != 0:
        a, b, steps = b, a % b, steps + 1
    return a, steps


@triton.jit
def swap_neighbours(a, b):
    return b, a


@triton.jit
def mapped(x, out):
    i = tl.arange(0, 512)
    divisor, _ = tl.map_elementwise(euclid, tl.load(x + i), i)
    tl.store(out + i, divisor)
    tl.store(out + 512 + i, tl.map_elementwise(swap_neighbours, i, pack=2)[0])


def test_map_elementwise():
    x, out = torch.full((512,), 60, dtype=torch.int32), torch.empty(2, 512, dtype=torch.int32)
    mapped[(1,)](x, out)
    assert out.tolist() == [[math.gcd(60, n) for n in range(512)], [n ^ 1 for n in range(512)]]


@triton.jit
def sorted_rows(x, out, top):
    row, j = tl.arange(0, 2)[:, None], tl.arange(0, 32)
    values = tl.load(x + row * 32 + j)
    tl.store(out + row * 32 + j, tl.flip(tl.sort(values), 1))
    tl.store(top + row * 4 + tl.arange(0, 4), tl.topk(values, 4))


def test_sort_flip_and_topk():
    x, out, top = torch.randn(2, 32), torch.empty(2, 32), torch.empty(2, 4)
    sorted_rows[(1,)](x, out, top)
    assert_same((out, top), (x.sort(descending=True).values, x.topk(4).values))


@triton.jit
def library(x, out):
    i = tl.arange(0, 8)
    v = tl.load(x + i)
    size = tl.abs(v)
    results = (
        libdevice.isnan(v), libdevice.isinf(v), libdevice.finitef(v), libdevice.signbit(v) != 0,
        libdevice.isnan(v.to(tl.float64)), libdevice.isinf(v.to(tl.float64)),
        libdevice.rint(v), libdevice.round(v), libdevice.trunc(v), libdevice.nearbyint(v),
        libdevice.llrint(v), libdevice.llround(v), libdevice.float2int_rd(v),
        libdevice.float2uint_ru(v).to(tl.uint32),
        libdevice.fast_expf(v), libdevice.fast_exp10f(v), libdevice.fast_logf(size),
        libdevice.fast_log2f(size), libdevice.fast_log10f(size), libdevice.fast_sinf(v),
        libdevice.fast_cosf(v), libdevice.fast_tanf(v), libdevice.fast_powf(size, 1.5),
        libdevice.fast_dividef(v, 3.0), libdevice.pow(v, i), libdevice.ldexp(v, i),
        libdevice.j0(tl.minimum(size, 4.0)), libdevice.popc(i), libdevice.clz(i), libdevice.ffs(i),
    )  # fmt: skip
    for n in tl.static_range(len(results)):
        tl.store(out + n * 8 + i, results[n])


def test_libdevice():
    v = torch.tensor([0.5, 1.5, 2.5, -2.5, -0.7, 3.2, math.inf, math.nan], dtype=torch.float64)
    i, size, away = torch.arange(8), v.abs(), (v + v.sign() / 2).trunc()
    expected = [
        v.isnan(), v.isinf(), v.isfinite(), v < 0, v.isnan(), v.isinf(),
        v.round(), away, v.trunc(), v.round(),
        v.round().nan_to_num(0, 2**63), away.nan_to_num(0, 2**63), v.floor().nan_to_num(0, 2**31),
        v.ceil().nan_to_num(0, 2**32).clamp(min=0),
        v.exp(), 10**v, size.log(), size.log2(), size.log10(), v.sin(), v.cos(), v.tan(), size**1.5,
        v / 3, v**i, v * 2**i, torch.special.bessel_j0(size.nan_to_num(4).clamp(max=4)),
        [0, 1, 1, 2, 1, 2, 2, 3], [32, 31, 30, 30, 29, 29, 29, 29], [0, 1, 2, 1, 3, 1, 2, 1],
    ]  # fmt: skip
    out = torch.empty(len(expected), 8)
    library[(1,)](v.float(), out)
    expected = torch.stack([torch.as_tensor(x).float() for x in expected])
    assert_close(out, expected, rtol=2e-6, atol=2e-7, equal_nan=True)


@triton.jit
def directed(x, out):
    one = tl.load(x)
    tiny, third = one * 2**-30, one.to(tl.float64) / 3
    tl.store(out, libdevice.add_ru(one, tiny))
    tl.store(out + 1, libdevice.add_rd(one, -tiny))
    tl.store(out + 2, libdevice.add_rn(one, tiny))
    tl.store(out + 3, libdevice.div_rz(one, one * 3))
    tl.store(out + 4, libdevice.double2float_rd(third))
    tl.store(out + 5, libdevice.fma_ru(tiny, tiny, one))


def test_directed_rounding():
    out, one, third = torch.empty(6), np.float32(1), np.nextafter(np.float32(1 / 3), 0)
    directed[(1,)](torch.ones(1), out)
    above = np.nextafter(one, 2)
    assert_array_equal(out, [above, np.nextafter(one, 0), 1, third, third, above])


@triton.jit
def talk(x):
    values = tl.load(x + tl.arange(0, 2))
    tl.device_print('100% "a\\b"')
    tl.device_print("x", values)
    tl.device_print("two", values.to(tl.int8), tl.sum(values).to(tl.int8).to(tl.uint8))
    tl.device_print("bits", tl.max(values), hex=True)


def test_device_print(capfd):
    talk[(1,)](torch.tensor([1.5, -3.0]))
    assert capfd.readouterr().out.replace("pid (0, 0, 0) ", "").splitlines() == [
        '100% "a\\b"',
        "idx (0) x: 1.500000",
        "idx (1) x: -3.000000",
        "idx (0) two: (operand 0) 1",
        "idx (1) two: (operand 0) -3",
        "idx () two: (operand 1) 255",
        "idx () bits: 0x3fc00000",
    ]


@triton.jit
def guarded(x, limit):
    tl.device_assert(tl.program_id(0) < limit, "too far")
    tl.store(x + tl.program_id(0), 1)


def test_a_failed_assertion_ends_the_program_and_raises():
    x = torch.zeros(40)
    with pytest.raises(KernelFault, match=r"program 39 fails an assertion: too far.*\n.*\n.*limit"):
        guarded[(40,)](x, 39, debug=True)
    assert x[39] == 0
    guarded[(40,)](x, 40, debug=True)
    assert x.sum() == 40


@triton.jit
def copy_tiles(source, out, rows, width):
    target = tl.make_tensor_descriptor(out, [rows, width], [width, 1], [8, 16])
    place = [tl.program_id(0) * 8, 0]
    target.store(place, source.load(place) + 1)


def test_tensor_descriptors_from_the_host_and_in_a_kernel():
    x, out = torch.randn(10, 8), torch.empty(11, 12)
    copy_tiles[(2,)](TensorDescriptor.from_tensor(x, [8, 16]), out, 11, 12)
    assert_same(out, torch.nn.functional.pad(x, (0, 4, 0, 1)) + 1)


@triton.jit
def scalars(out, half: tl.float16, wide: tl.float64, small: tl.int8, big: tl.uint64, flag: tl.int1):
    values = half, wide, small, big, flag
    for n in tl.static_range(5):
        tl.store(out + n, values[n])


def test_scalar_annotations():
    out = torch.empty(5, dtype=torch.float64)
    scalars[(1,)](out, 0.1, 0.1, -7, 2**64 - 2**11, True)
    assert out.tolist() == [float(np.float16(0.1)), 0.1, -7, 2**64 - 2**11, 1]


@triton.jit
def geometric_sum(x, TERMS: tl.constexpr, FUSED: tl.constexpr):
    place = x + tl.arange(0, 16)
    ratio, total = tl.load(place), tl.zeros((16,), tl.float32)
    for _ in tl.static_range(TERMS):
        total = tl.fma(total, ratio, 1.0) if FUSED else total * ratio + 1.0
    tl.store(place, total)


@pytest.mark.parametrize("fused", [False, True])
def test_an_unrolled_chain_may_be_longer_than_pythons_stack(fused):
    x = torch.tensor([1.0, -1.0, 0.0, 0.5] * 4)
    geometric_sum[(1,)](x, 501, fused)
    assert x.tolist() == [501, 1, 1, 2] * 4


@triton.jit
def beyond(x, WHAT: tl.constexpr):
    v = tl.load(x + tl.arange(0, 4))
    if WHAT == "inline assembly":
        v = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [v], tl.float32, True, 1)
    else:
        v = libdevice.cyl_bessel_i0(v)
    tl.store(x + tl.arange(0, 4), v)


@pytest.mark.parametrize("what", ["inline assembly", "libdevice's cyl_bessel_i0f"])
def test_what_stays_out_is_named(what):
    with pytest.raises(NotImplementedError, match=f"beyond: .* lower {what} .*test_language.py"):
        beyond[(1,)](torch.ones(4), what)
