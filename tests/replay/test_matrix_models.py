"""How each model rounds, against one dot product at a time in exact fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from bitwatch.probes.replay.arithmetic.formats import FORMATS, narrow
from bitwatch.probes.replay.machine.faults import Stop
from bitwatch.probes.replay.matrix.units import MMA_MODELS, accumulate, model_for, summation, units_agree
from bitwatch.probes.replay.ptx.types import Unsupported

from matrix_reference import DTYPES, aligned_dot, bits_of, small, unit_dot, width
from matrix_support import mma, sizes_of, wgmma

SHAPES = {16: "m16n8k16", 32: "m16n8k8", 8: "m16n8k32"}
KINDS = [("f16", "f16", "f32"), ("f16", "f16", "f16"), ("bf16", "bf16", "f32"), ("tf32", "tf32", "f32")]
FP8_KINDS = [("e4m3", "e4m3", "f32"), ("e4m3", "e5m2", "f16"), ("e5m2", "e5m2", "f32")]
UNITS = [("volta", *each) for each in KINDS[:2]] + [("ampere", *each) for each in KINDS]
UNITS += [(model, *each) for model in ("ada", "hopper", "blackwell") for each in KINDS + FP8_KINDS]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def spread(random, name, centres, *shape):
    """A matrix around each of the powers of two, with some zeros."""
    powers = np.reshape(centres, (-1, 1, 1)) + random.integers(-3, 4, (len(centres), *shape))
    values = random.normal(size=powers.shape) * 2.0**powers * (random.random(powers.shape) > 0.1)
    largest = float(ml_dtypes.finfo(DTYPES[name]).max)
    return values.clip(-largest, largest).astype(DTYPES[name])


def wide_ranging(a_type, b_type, output, m, n, k):
    """Ordinary sums, and those that have subnormal factors, underflow, or overflow."""
    random, given, sums = np.random.default_rng(3), ml_dtypes.finfo(DTYPES[a_type]), np.finfo(DTYPES[output])
    low, high = max(sums.minexp // 2 - 3, given.minexp), min(sums.maxexp // 2 - 2, given.maxexp)
    return (
        spread(random, a_type, [0, given.minexp - 2, low, high], m, k),
        spread(random, b_type, [0, 2, low, high], k, n),
        spread(random, output, [0, given.minexp, 2 * low, 2 * high], m, n),
    )


def one_by_one(dot, name, a, b, c):
    if name == "tf32":
        a, b = ((bits_of(each) & 0xFFFFE000).view(np.float32) for each in (a, b))
    a, b, expected = a.astype(float), b.astype(float), np.zeros_like(c)
    for at, row, column in np.ndindex(c.shape):
        expected[at, row, column] = dot(a[at, row].tolist(), b[at, :, column].tolist(), float(c[at, row, column]))
    return expected


def assert_same_bits(actual, expected):
    canonical = np.where(np.isnan(expected), (1 << 8 * expected.itemsize - 1) - 1, bits_of(expected))
    np.testing.assert_array_equal(bits_of(actual), canonical)


@pytest.mark.parametrize(("model", "a_type", "b_type", "output"), UNITS)
def test_a_model_sums_as_its_definition_says(model, a_type, b_type, output):
    shape = SHAPES[width(a_type)]
    a, b, c = wide_ranging(a_type, b_type, output, *sizes_of(shape))
    result = mma(shape, f"{output}.{a_type}.{b_type}.{output}", a, b, c, mma=model)
    expected = one_by_one(lambda *each: unit_dot(model, *each, (a_type, b_type), output), a_type, a[:, :6], b, c[:, :6])
    assert_same_bits(result.d[:, :6], expected)
    assert not result.inexact


@pytest.mark.parametrize(("name", "block", "kept"), [("f16", 16, 25), ("tf32", 8, 25), ("e4m3", 32, 13)])
def test_hoppers_wgmma(name, block, kept):
    a, b, c = wide_ranging(name, name, "f32", 64, 8, block)
    d = wgmma(f"f32.{name}.{name}", a, b, c, mma="hopper").d
    expected = one_by_one(
        lambda *each: aligned_dot(*each, (name, name), "f32", block, kept), name, a[:, ::13], b, c[:, ::13]
    )
    assert_same_bits(d[:, ::13], expected)


def dot_product(name, output, a, b, c, model, shape=None, **options):
    shape = shape or SHAPES[width(name)]
    m, n, k = sizes_of(shape)
    left, right = np.zeros((4, m, k), DTYPES[name]), np.zeros((4, k, n), DTYPES[name])
    left[:, 0, : len(a)], right[:, : len(b), 0] = a, b
    addend = np.zeros((4, m, n), DTYPES[output])
    addend[:, 0, 0] = c
    result = mma(shape, f"{output}.{name}.{name}.{output}", left, right, addend, mma=model, **options)
    return result.d[0, 0, 0], result.inexact


def test_split16_rounds_halfway_through_32_products_only():
    ones = [1] + [0] * 15 + [1]
    assert dot_product("e4m3", "f16", ones, ones, 2048, "exact")[0] == 2050
    assert dot_product("e4m3", "f16", ones, ones, 2048, "split16")[0] == 2048
    assert dot_product("e4m3", "f32", ones, ones, 2**24, "split16")[0] == 2**24
    assert dot_product("f16", "f16", ones[::2], ones[::2], 2048, "split16")[0] == 2050


def test_exact_rounds_once():
    # Through f32, this would be a tie, and go down to 1.
    assert dot_product("f16", "f16", [2**-11, 2**-14], [1, 2**-14], 1, "exact")[0] == 1 + 2**-10


@pytest.mark.parametrize("model", MMA_MODELS)
@pytest.mark.parametrize("output", ["f16", "f32"])
def test_nan_and_infinity(model, output):
    inf, nan = math.inf, math.nan
    cases = [
        ([inf, 1], [2, 3], 1, inf),
        ([inf, 1], [-(2**-24), 3], 1, -inf),
        ([1], [1], -inf, -inf),
        ([inf, 1], [0, 3], 1, nan),
        ([inf, *[0] * 14, inf], [1, *[0] * 14, -1], 0, nan),
        ([inf], [1], -inf, nan),
        ([-nan], [0], 1, nan),
        ([1], [1], -nan, nan),
        ([1, -1], [1, 1], -0.0, 0.0),
    ]
    for *given, expected in cases:
        assert_same_bits(dot_product("f16", output, *given, model)[0], DTYPES[output](expected))


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
def test_f64_is_a_chain_of_fmas(mode):
    a, b = np.random.default_rng(4).normal(size=(2, 16))
    total = 0.25
    for x, y in zip(a, b, strict=True):
        true = Fraction(x) * Fraction(y) + Fraction(total)
        total, toward = float(true), {"rn": None, "rz": 0, "rm": -math.inf, "rp": math.inf}[mode]
        if toward is not None and (total - toward) * (Fraction(total) - true) > 0:
            total = math.nextafter(total, toward)
    assert dot_product("f64", "f64", a, b, 0.25, None, "m16n8k16", variant=f".{mode}") == (total, False)


@pytest.mark.parametrize(
    ("model", "name"), [("volta", "bf16"), ("volta", "tf32"), ("volta", "e5m2"), ("ampere", "e4m3")]
)
def test_a_model_refuses_a_type_that_its_gpu_lacks(model, name):
    with pytest.raises(Stop, match=f"the {model} model has no .{name}"):
        dot_product(name, "f32", [1], [1], 0, model)


def test_only_blackwell_has_kinds():
    given = "e4m3", "f16", [1, 0, 1], [1, 0, 1], 2048
    assert dot_product(*given, "blackwell", variant=".kind::f8f6f4")[0] == 2050
    with pytest.raises(Stop, match=r"the hopper model has no \.kind::f8f6f4"):
        dot_product(*given, "hopper", variant=".kind::f8f6f4")


def test_only_measured_gpus_have_a_default_model():
    known = {(7, 0): "volta", (8, 0): "ampere", (8, 6): "ampere", (8, 9): "ada", (9, 0): "hopper", (10, 0): "blackwell"}
    assert {each: model_for(each) for each in known} == known
    assert [model_for(each) for each in (None, (7, 5), (12, 0))] == [None] * 3


@pytest.mark.parametrize(
    ("name", "output", "a", "c", "inexact"),
    [
        ("f16", "f32", [2**12, 1], 2**23, False),
        ("f16", "f32", [1.5], 2**24, True),
        ("f16", "f32", [2**-24], 1, True),
        ("f16", "f32", [0], 1 / 3, False),
        ("f16", "f16", [1000, 1], 1000, False),
        ("f16", "f16", [1, *[0] * 14, 1], 2048, True),
        ("bf16", "f32", [2.0**60, 2.0**40], 0, False),
        ("bf16", "f32", [2.0**60, 1, -(2.0**60)], 0, True),
        ("e4m3", "f32", [1], 2**13, False),
        ("e4m3", "f32", [1], 2**14, True),
    ],
)
def test_with_no_model_only_a_sum_that_loses_bits_is_inexact(name, output, a, c, inexact):
    assert dot_product(name, output, a, [1] * len(a), c, None)[1] == inexact
    assert not dot_product(name, output, a, [1] * len(a), c, "exact")[1]


def near_the_limit(random, name, count, rows, k):
    """Few significant bits, in a range of powers that differs by matrix, so that about half of the sums lose bits."""
    info = ml_dtypes.finfo(DTYPES[name])
    centres = random.choice([0, 0, info.minexp, info.minexp // 2 - 3, info.maxexp // 2 - 3], (count, 1, 1))
    powers = centres + np.rint(random.normal(size=(count, rows, k)) * random.uniform(0, 5, (count, 1, 1)))
    values = (
        random.integers(-7, 8, powers.shape)
        * 2.0**powers
        * (random.random(powers.shape) < random.random((count, 1, 1)))
    )
    return values.clip(-float(info.max), float(info.max)).astype(DTYPES[name])


@pytest.mark.parametrize("count", [300, pytest.param(30_000, marks=pytest.mark.full)])
@pytest.mark.parametrize(("a_type", "b_type", "output"), KINDS + FP8_KINDS)
def test_where_units_are_said_to_agree_every_model_does(a_type, b_type, output, count):
    random, k = np.random.default_rng(5), 256 // width(a_type)
    formats = tuple(FORMATS[name] for name in (a_type, b_type, output))
    a, b = (near_the_limit(random, name, count, 8, k) for name in (a_type, b_type))
    values = a.astype(float), b.astype(float)
    sums = values[0] @ values[1].swapaxes(1, 2)
    c = (sums * random.choice([0, -1, 1, 64, 2**-6, 4096], sums.shape)).astype(DTYPES[output]).astype(float)
    agree = units_agree(bits_of(a), bits_of(b), c, sums + c, formats)
    exact, ways, differ = narrow(sums + c + 0.0, formats[2]), set(), np.zeros_like(agree)
    for model, opcode, length in np.ndindex(len(MMA_MODELS), 3, 2):
        try:
            ways.add(summation(MMA_MODELS[model], ("mma", "wmma", "wgmma")[opcode], a_type, k >> length))
        except Unsupported:
            continue
    for way in ways:
        differ |= narrow(accumulate(way, *values, c, formats), formats[2]) != exact
    assert not (agree & differ).any()
    assert agree.mean() > 0.2 and differ.mean() > 0.02


@pytest.mark.parametrize(("a_type", "b_type", "output"), KINDS + FP8_KINDS)
def test_small_whole_numbers_are_never_inexact(a_type, b_type, output):
    random, shape = np.random.default_rng(6), SHAPES[width(a_type)]
    m, n, k = sizes_of(shape)
    given = small(random, a_type, 64, m, k), small(random, b_type, 64, k, n), small(random, output, 64, m, n) * 200
    assert not mma(shape, f"{output}.{a_type}.{b_type}.{output}", *given).inexact
