"""Recipes for edge cases, on which releases may differ harmlessly."""

import math

import ml_dtypes
import numpy as np

from bitwatch.probes.cases.case import Random, Values
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.ort.dimensions import Role, role_of
from bitwatch.probes.ort.generated import type_range, words_from
from bitwatch.probes.ort.graph import Port
from bitwatch.probes.ort.variants.maker import Change, Maker, Recipe
from bitwatch.probes.ort.variants.ordinary import MEDIUM, SHORT, is_float, within_type

_ODD_STRINGS = ("", " ", "naïve", "模型", "🙂", "a\tb", "x" * 300)
_SMALL_INPUT = 1 << 16


def edge_recipes(maker: Maker) -> list[Recipe]:
    """Those that find most come first."""
    axes = maker.axes
    special = {"NaN": _sprinkled(math.nan), "infinities": _sprinkled(math.inf, -math.inf), "large integers": _large}
    recipes = [
        *(Recipe(name, change=change) for name, change in special.items()),
        Recipe("zeros", change=_zeros),
        Recipe("values times 1,000", change=_scaled(1e3)),
        Recipe("values plus 1,000", change=_scaled(1, 1e3)),
        Recipe("extreme integers", change=_extreme),
        Recipe("all padding", padding="all"),
        Recipe("odd strings", change=_odd_strings),
        Recipe("values times 100", change=_scaled(100)),
        Recipe("values times 1,000,000", change=_scaled(1e6)),
        Recipe("values times 0.001", change=_scaled(1e-3)),
        Recipe("whole numbers", change=_whole),
    ]
    if (axes.batches or axes.lengths) and axes.layout(None, None, None).elements <= _SMALL_INPUT:
        # A kernel takes another path for many rows than for one.
        length = None if axes.layout(None, None, None).past else axes.in_proportion(MEDIUM, is_longest=False)
        recipes += [Recipe(f"{name} in a batch", SHORT, length, change=change) for name, change in special.items()]
    return [*recipes, *([Recipe("empty batch", batch=0)] if axes.batches else [])]


def _sprinkled(*specials: float) -> Change:
    """In few places, and not in the last row, so that what they leave alone is compared too."""

    def change(values: Array, port: Port, random: Random) -> Array | None:
        if not is_float(port) or not values.size or not np.isinf(np.array(math.inf, FORMATS[port.dtype].dtype)):
            return None
        changed = np.array(values, np.float64)
        room = values.size - (values[0].size if values.ndim > 1 and len(values) > 1 else 0)
        count = max(len(specials), min(room // 16, 8))
        changed.flat[Values((count,), (0, room - 1), np.int64).draw(random)] = np.resize(specials, count)
        return changed

    return change


def _scaled(factor: float, offset: float = 0) -> Change:
    return lambda values, port, _: (
        within_type(factor * values.astype(np.float64) + offset, port) if is_float(port) else None
    )


def _zeros(values: Array, port: Port, random: Random) -> Array | None:
    if port.dtype == "string" or port.usage.needs_distinct:
        return None
    return np.zeros(values.shape, FORMATS[port.dtype].dtype)


def _whole(values: Array, port: Port, random: Random) -> Array | None:
    """They land on the ties of rounding, and on the steps of Floor and Ceil."""
    return within_type(np.rint(64 * values.astype(np.float64)), port) if is_float(port) else None


def _large(values: Array, port: Port, random: Random) -> Array | None:
    """Of every magnitude, and most of all around the limits of narrower types, where a value is cut short."""
    if "int" not in port.dtype or not port.usage.is_plain or (bits := ml_dtypes.iinfo(port.dtype).bits) < 16:
        return None
    anywhere = Values(values.shape, (0, bits - 1)).draw(random)
    limits = random.choice(
        [width for width in (7, 8, 15, 16, 24, 31, 31, 31, 32, 53) if width < bits - 1], values.shape
    )
    exponents = np.where(random.random(values.shape) < 0.25, anywhere, limits + random.random(values.shape))
    signs = random.choice([1, -1] if type_range(port)[0] else [1], values.shape)
    return np.asarray(np.exp2(exponents - 1e-6).astype(np.int64) * signs)


def _extreme(values: Array, port: Port, random: Random) -> Array | None:
    if "int" not in port.dtype or port.usage.needs_distinct:
        return None
    least, most = type_range(port)
    if port.usage.is_plain:
        ends = [least, most, least + 1, most - 1, 1, max(least, -1)]
    elif least and port.usage.bound and role_of(port) is Role.OTHER:  # a negative index counts from the end
        ends = [max(least, -port.usage.bound), -1]
    else:
        return None
    return np.asarray(random.choice(np.array(ends, FORMATS[port.dtype].dtype), values.shape))


def _odd_strings(values: Array, port: Port, random: Random) -> Array | None:
    return words_from(_ODD_STRINGS, values.shape, random) if port.dtype == "string" else None
