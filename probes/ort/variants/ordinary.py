"""Recipes for cases that any user's traffic holds. A difference on one of them is a failure."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from bitwatch.probes.cases.case import Random, Values, stream_for
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.ort.conditions import Branch
from bitwatch.probes.ort.dimensions import FILLED_CACHE
from bitwatch.probes.ort.generated import type_range
from bitwatch.probes.ort.graph import Port
from bitwatch.probes.ort.variants.maker import Change, Maker, Recipe

# Odd, and just past a power of two, so that a kernel runs whole vectors or blocks and then a tail.
SHORT, MEDIUM, LONG, LONGEST = 3, 19, 67, 259
PAST_WINDOW = 9
LEFT_PADDING, RIGHT_PADDING = "left padding", "right padding"
WIDE_INTEGERS = 100
_SMALL_ROW = 4096


def ordinary_recipes(maker: Maker, windows: Sequence[int], most_tokens: int) -> list[Recipe]:
    """Those that find most come first, since a large model gets only the first few."""
    axes = maker.axes
    cache_varies = axes.cache_grows and maker.may_fill_cache
    is_table = not axes.lengths and axes.layout(1, None, None).elements <= _SMALL_ROW

    def of_batch(size: int, is_wanted: bool = True) -> list[Recipe]:
        return [Recipe(f"batch {size}", batch=size)] if axes.batches and is_wanted else []

    def of_length(size: int) -> list[Recipe]:
        size = min(size, most_tokens)
        return [Recipe(f"length {size}", length=size)] if axes.lengths and not _is_step(maker) else []

    def of_cache(size: int, recipe: Recipe | None = None) -> list[Recipe]:
        size = min(size, most_tokens - SHORT)
        return [replace(recipe or Recipe(f"{size} cached tokens"), past=size)] if cache_varies and size > 0 else []

    medium = min(axes.in_proportion(MEDIUM, is_longest=False), most_tokens)
    return [
        *of_batch(SHORT),
        *of_length(axes.in_proportion(LONG, is_longest=False)),
        *([] if _is_step(maker) else [Recipe(RIGHT_PADDING, padding="right")]),
        *(each for window in windows for each in of_length(window + PAST_WINDOW)),
        *of_length(1),
        *of_cache(FILLED_CACHE, Recipe("padded cache", padding="left")),
        *(each for window in windows for each in of_cache(window + PAST_WINDOW)),
        *of_cache(LONG),
        *([] if maker.is_given else [Recipe("values from 0 to 1", change=_from_0_to_1)]),
        Recipe(LEFT_PADDING, length=None if _is_step(maker) else medium, padding="left"),
        *of_length(SHORT),
        *of_batch(LONG, is_table),
        *([Recipe("padded batch", SHORT, medium, padding="by row")] if axes.batches and not _is_step(maker) else []),
        *([] if maker.is_given else [Recipe("integers over their range", change=_over_their_range)]),
        *(of_cache(FILLED_CACHE, Recipe("batch 3 with a cache", batch=SHORT)) if axes.batches else []),
        *of_length(axes.in_proportion(LONGEST, is_longest=True)),
        *of_batch(LONGEST, is_table),
        *([Recipe("uneven lengths", length=medium, uneven=True)] if axes.has_several_lengths else []),
        *(of_cache(FILLED_CACHE, Recipe("3 tokens after a cache", length=SHORT)) if axes.lengths else []),
        *([] if maker.is_given else [Recipe("negative values", change=_negative)]),
        Recipe("other values"),
    ]


def random_recipes(maker: Maker, seed: int, most_tokens: int) -> Iterator[Recipe]:
    """Without end, for a user who asks for more."""
    random = stream_for("variants", seed)
    longest = min(maker.axes.in_proportion(LONGEST, is_longest=True), most_tokens)
    for number in itertools.count(1):
        batch, length = (int(Values((), (1, most), np.int64).draw(random)) for most in (4, longest))
        yield Recipe(f"random sizes {number}", batch, None if _is_step(maker) else length)


def branch_recipes(maker: Maker, branch: Branch, most_tokens: int) -> Iterator[Recipe]:
    """Ways to get past each threshold of its conditions, the mildest first."""
    changes: list[Change] = [_flags(True), _flags(False), *(_moved(1, by) for by in (1, -1, 4, -4))]
    changes += [_moved(by, 0) for by in (0.1, 4)]
    sizes = []
    for number in dict.fromkeys(each for condition, _ in branch.conditions for each in condition.thresholds):
        beyond = 2 * abs(number) + 1
        changes += [_moved(0, number + step) for step in (0, 1, -1)]
        changes += [_moved(1, beyond), _moved(1, -beyond), _moved(beyond, 0), _moved(abs(number) / 16, 0)]
        sizes += [int(number) + step for step in (0, 1, -1) if number.is_integer() and 0 < number + step <= most_tokens]
    for size in sizes:
        yield from (Recipe(branch.name, length=size), Recipe(branch.name, batch=size))
    if not maker.is_given:
        yield from (Recipe(branch.name, change=change) for change in changes)


def is_float(port: Port) -> bool:
    return port.dtype in FORMATS and FORMATS[port.dtype].kind == "float"


def within_type(values: Array, port: Port) -> Array:
    """Finite values stay finite in the input's own type."""
    largest = float(ml_dtypes.finfo(FORMATS[port.dtype].dtype).max)
    return np.asarray(np.clip(values, -largest, largest))


def _is_step(maker: Maker) -> bool:
    """Whether the first case is one step of a decoder, to which many exports can add no second token."""
    return maker.axes.cache_grows and maker.axes.layout(None, None, None).past > 0


def _from_0_to_1(values: Array, port: Port, random: Random) -> Array | None:
    return Values(values.shape, (0, 1)).draw(random) if is_float(port) else None


def _negative(values: Array, port: Port, random: Random) -> Array | None:
    return -np.abs(values) if is_float(port) else None


def _over_their_range(values: Array, port: Port, random: Random) -> Array | None:
    if "int" not in port.dtype or port.usage.needs_distinct or not values.size:
        return None
    least, most = type_range(port)
    if bound := port.usage.bound:
        ends = np.array(values)
        ends.flat[0], ends.flat[-1] = 0, min(bound - 1, most)
        return ends
    if not port.usage.is_plain or most < 256:
        return None
    wide = Values(values.shape, (max(least, -WIDE_INTEGERS), WIDE_INTEGERS), np.int64).draw(random)
    return np.where(wide == 0, 1, wide)  # it may be a divisor


def _flags(value: bool) -> Change:
    return lambda values, port, _: np.full(values.shape, value) if port.dtype == "bool" else None


def _moved(factor: float, offset: float) -> Change:
    def change(values: Array, port: Port, _: Random) -> Array | None:
        if is_float(port):
            return within_type(factor * values.astype(np.float64) + offset, port)
        if "int" not in port.dtype:
            return None
        least, most = (0, port.usage.bound - 1) if port.usage.bound else type_range(port)
        ends = max(least, -(2**31)), min(most, 2**31 if port.usage.is_plain or port.usage.bound else LONGEST)
        return np.asarray(np.clip(np.rint(factor * values + offset), *ends)).astype(np.int64)

    return change
