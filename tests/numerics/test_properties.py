"""Seeded random tensors, against the slow version."""

import random
import sys

import numpy as np
import pytest

from bitwatch import compare_tensors
from bitwatch.probes.numerics import chunks, measure
from bitwatch.probes.numerics.formats import FORMATS

import slow_reference

# The slow version judges each element alone. test_rounding.py has the changes that only show in many together.
PATTERNS = ("other whole numbers", "nearly one value", "moved together")
QUICK = ("float32", "float16", "bfloat16", "float8_e4m3fn", "int64", "uint8", "int4", "bool")


def patterns(rng, name, count):
    """Two lists of bit patterns: edge values, near misses and anything at all."""
    width = slow_reference.WIDTHS[name]
    top, sign = (1 << width) - 1, 1 << (width - 1)
    mantissa = slow_reference.FLOATS.get(name, (0, 0))[1]
    infinity = (sign - 1) >> mantissa << mantissa
    edges = [
        (edge + step) & top | side for edge in (0, infinity, sign - 1) for step in (-1, 0, 1) for side in (0, sign)
    ]
    draw = rng.choice(
        [
            lambda: rng.choice(edges),
            lambda: rng.getrandbits(width),
            lambda: (sign // 2 - rng.getrandbits(mantissa + 1)) & top | rng.choice((0, sign)),
            lambda: rng.getrandbits(3) & top | rng.choice((0, sign)),
            lambda: 0,
        ]
    )
    change = rng.choice(
        [
            lambda bits: bits,
            lambda bits: (bits + rng.randint(0, 1)) & top,
            lambda bits: (bits + rng.randint(-12, 12)) & top,
            lambda bits: (bits + rng.getrandbits(max(1, mantissa // 2))) & top,
            lambda bits: bits if rng.random() < 0.9 else rng.choice(edges),
            lambda bits: bits ^ sign,
            lambda _: rng.getrandbits(width),
        ]
    )
    left = [draw() for _ in range(count)]
    return left, [change(bits) for bits in left]


def stored_somehow(rng, bits, name, shape):
    number = FORMATS[name]
    array = np.array(bits, number.unsigned).reshape(shape)
    dtype = number.dtype
    if rng.random() < 0.3 and dtype.itemsize > 1:
        array, dtype = array.byteswap(), dtype.newbyteorder()
    layout = rng.choice(["rows", "columns", "strided", "reversed"]) if shape else "rows"
    if layout == "columns":
        array = np.asfortranarray(array)
    elif layout == "strided":
        array = np.repeat(array, 2, axis=-1)[..., ::2]
    elif layout == "reversed":
        array = array[::-1].copy()[::-1]
    return array.view(dtype)


def check(name, rounds, precision):
    rng = random.Random(name)
    statuses = set()
    for _ in range(rounds):
        shape = rng.choice([(), (0,), (3, 0), (1,), (7,), (5, 9), (2, 3, 8)])
        left, right = patterns(rng, name, int(np.prod(shape)))
        found = compare_tensors(stored_somehow(rng, left, name, shape), stored_somehow(rng, right, name, shape))
        exact, rounded = slow_reference.compare(left, right, name)
        if exact["status"] == "close" and any(words in found.reason for words in PATTERNS):
            exact["status"] = "mismatch"
        assert {key: getattr(found, key) for key in exact} == exact, (left, right)
        if name == "float64" and rounded["max_abs_error"] > sys.float_info.max:
            del rounded["max_rel_error"]  # of an error that overflowed
        for key, value in rounded.items():
            margin = precision if key == "cosine" else 1e-322
            wanted = None if value is None else pytest.approx(float(min(value, sys.float_info.max)), precision, margin)
            assert getattr(found, key) == wanted, (key, left, right)
        if name not in slow_reference.FLOATS:
            assert found.max_abs_error == rounded["max_abs_error"]
        if found.differing:
            at = int(np.ravel_multi_index(found.worst_index, shape)) if shape else 0
            alone, errors = slow_reference.compare([left[at]], [right[at]], name)
            assert alone["differing"]
            if found.nonfinite_mismatches:
                assert alone["nan_mismatches"] + alone["inf_mismatches"]
            elif rounded["max_abs_error"] <= sys.float_info.max:
                assert float(errors["max_abs_error"]) == pytest.approx(float(rounded["max_abs_error"]), rel=precision)
        statuses.add(found.status)
    assert statuses == {"identical", "mismatch", *(["close"] if name in slow_reference.DEFAULT_T else [])}


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 16)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FORMATS]
)
def test_agrees_with_python_integers(name):
    check(name, rounds=250, precision=1e-12)


@pytest.mark.slow
def test_the_float32_arithmetic_of_large_tensors_agrees_too(monkeypatch):
    monkeypatch.setattr(measure, "NARROW_ABOVE", 0)
    check("float32", rounds=600, precision=1e-5)


def test_works_without_numpy_2s_bit_count(monkeypatch):
    monkeypatch.delattr(np, "bitwise_count")
    check("float16", rounds=100, precision=1e-12)


@pytest.mark.parametrize("name", [name for name in slow_reference.FLOATS if name.startswith("float8")])
def test_every_pair_of_fp8_values(name, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 4096)
    left, right = np.indices((256, 256), np.uint8).reshape(2, -1)
    places = [slow_reference.decode(bits, name)[1] for bits in range(256)]
    gaps = [abs(a - b) for a in places for b in places if a is not None and b is not None]
    found = compare_tensors(left.view(FORMATS[name].dtype), right.view(FORMATS[name].dtype))
    assert found.max_ulp == max(gaps)
    assert found.ulp_histogram[1:] == [sum(min(gap, 9) == bin for gap in gaps) for bin in range(1, 10)]
