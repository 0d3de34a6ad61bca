"""Runs a formula over corner and random operands, against a function of Python ints."""

import itertools
import random

import numpy as np
import pytest

from bitwatch.probes.replay.arithmetic.table import FORMULAS
from bitwatch.probes.replay.ptx.types import Modifiers, Unsupported

from arithmetic_oracle import FORMATS

sizes = pytest.mark.parametrize("size", [150, pytest.param(6000, marks=pytest.mark.full)])


def spell(*patterns):
    """`a.{x,y}.{z,}` gives a.x.z, a.x, a.y.z and a.y."""
    for pattern in patterns:
        choices = [part.split(",") for part in pattern.replace("}", "{").split("{")]
        for parts in itertools.product(*choices):
            yield ".".join(filter(None, "".join(parts).split(".")))


def make(statement, sources=2):
    opcode, *words = statement.split(".")
    modifiers = Modifiers(words)
    formula = FORMULAS[opcode](modifiers, sources)
    modifiers.finish()
    return formula


def bits_of(array):
    return array if array.dtype == bool else array.view(f"u{array.itemsize}")


def run(formula, *columns):
    """Bits in, bits out: a list for each result."""
    dtypes = [each.dtype for each in formula.arguments] + [np.dtype(bool)] * formula.reads_carry
    arrays = [
        np.array(column, bool if dtype.kind == "b" else f"u{dtype.itemsize}").view(dtype)
        for column, dtype in zip(columns, dtypes, strict=True)
    ]
    for array in arrays:
        array.flags.writeable = False
    with np.errstate(all="ignore"):
        results = formula.compute(*arrays)
    results = results if isinstance(results, tuple) else (results,)
    storages = [each.storage for each in formula.results] + [np.dtype(bool)] * formula.writes_carry
    assert [bits_of(each).dtype for each in results] == storages
    assert not any(np.shares_memory(result, array) for result in results for array in arrays)
    return [np.broadcast_to(bits_of(each), max(map(len, columns))).tolist() for each in results]


def result_of(statement, *operands):
    results = [each[0] for each in run(make(statement, len(operands)), *([each] for each in operands))]
    return results[0] if len(results) == 1 else tuple(results)


def as_signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def integer_corners(bits):
    top = 1 << bits - 1
    return sorted({each % (2 * top) for each in (0, 1, 2, -1, -2, top, top - 1, top + 1, 31, 32, 33, 64, 256)})


def corners(kind):
    if kind.kind == "pred":
        return [0, 1]
    if kind.kind == "packed":
        return [0]
    return FORMATS[kind.name].corners() if kind.kind == "float" else integer_corners(kind.bits)


def sample_integer(bits, generator):
    shape, place = generator.randrange(6), generator.randrange(bits)
    if shape == 0:
        return generator.choice(integer_corners(bits))
    if shape == 1:
        return generator.randrange(70)
    if shape == 2:  # near a tie, once rounded to a float
        value = (1 << place) + (1 << max(place - generator.choice([8, 11, 24, 53]), 0)) + generator.randint(-1, 1)
        return value * generator.choice([1, -1]) % (1 << bits)
    return generator.getrandbits(bits) >> (place if shape == 3 else 0)


def sample(kind, generator):
    if kind.kind == "pred":
        return generator.getrandbits(1)
    layout, packed = FORMATS.get(kind.name.removesuffix("x2")), kind.kind == "packed"
    width = kind.bits >> packed
    low, high = (layout.sample(generator) if layout else sample_integer(width, generator) for _ in range(2))
    return low | high << width if packed else low


def check(statement, oracle, size, *, sources=2, rows=(), approximate=False):
    """`oracle` maps the operands' bits to those of the result, or to a tuple of results."""
    formula, generator = make(statement, sources), random.Random(statement)
    assert formula.approximate == approximate
    with pytest.raises(Unsupported, match="unheard"):
        make(f"{statement}.unheard", sources)
    kinds = list(formula.arguments) + [make("not.pred").results[0]] * formula.reads_carry
    widths = [each.bits for each in formula.results] + [1] * formula.writes_carry
    pools = [corners(each) for each in kinds]
    if np.prod([len(each) for each in pools]) <= 6 * size:
        rows = [*rows, *itertools.product(*pools)]
    else:
        rows = [*rows, *([generator.choice(each) for each in pools] for _ in range(size))]
    rows += [[sample(each, generator) for each in kinds] for _ in range(size)]

    def compare(columns):
        for lane, actual in enumerate(zip(*run(formula, *columns), strict=True)):
            operands = [column[lane % len(column)] for column in columns]
            wanted = oracle(*operands)
            wanted = wanted if isinstance(wanted, tuple) else (wanted,)
            wanted = tuple(value % (1 << width) for value, width in zip(wanted, widths, strict=True))
            assert actual == wanted, f"{statement} of {[*map(hex, operands)]}: {[*map(hex, actual + wanted)]}"

    compare(list(zip(*rows, strict=True)))
    # Short arrays of ordinary values take the fast paths that one corner value among many would turn off.
    for shared in itertools.islice(itertools.cycle(itertools.product([1, 3], repeat=len(kinds))), max(size // 18, 8)):
        compare([[sample(kind, generator) for _ in range(count)] for kind, count in zip(kinds, shared, strict=True)])


def on_halves(oracle, width):
    mask = (1 << width) - 1
    return lambda *operands: sum(
        (oracle(*(each >> shift & mask for each in operands)) & mask) << shift for shift in (0, width)
    )
