"""Sums of floats whose bits may depend on which thread comes first."""

import numpy as np

from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.replay.hazards.stamps import Table
from bitwatch.probes.replay.ptx.syntax import Statement

_TYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
_BFLOAT16_STEP, _FEW_FLOAT32_STEPS = 2**-7, 2**-19
# What is kept for each word.
_TERMS, _ROUNDED, _CONTENDED, _SEEN = 3, 4, 8, 16


def float_added(statement: Statement) -> str | None:
    if "add" not in statement.modifiers:
        return None
    return next((_TYPES[stem] for word in statement.modifiers if (stem := word.removesuffix("x2")) in _TYPES), None)


def order_matters(
    table: Table, offsets: Array, found: Array, added: Array, racing: Array, type_name: str
) -> int | None:
    """The offset of a sum for which it may. `racing` flags the additions that an earlier one may come after.

    Two terms give the same bits either way round, and so do any number that add up with no rounding.
    """
    width, dtype = found.itemsize, FORMATS[type_name].dtype
    before, term = (np.ascontiguousarray(each).view(dtype).reshape(len(each), -1) for each in (found, added))
    total = before + term
    rounds = (((total - before != term) | (total - term != before)) & np.isfinite(total)).any(axis=1)
    words, first, which = np.unique(offsets, return_index=True, return_inverse=True)
    state = table.fit(width, np.zeros(0, np.uint8))[0][table.granules(words, width)].reshape(len(words), -1)[:, 0]
    terms = np.where(state & _SEEN, state & _TERMS, (before[first] != 0).any(axis=1))
    new_terms = np.bincount(which, (term != 0).any(axis=1))
    is_contended = (np.bincount(which, racing) > 0) | (new_terms > 1)
    state = state & (_ROUNDED | _CONTENDED) | _SEEN | np.minimum(terms + new_terms, _TERMS).astype(np.uint8)
    state |= (_ROUNDED * (np.bincount(which, rounds) > 0) + _CONTENDED * is_contended).astype(np.uint8)
    table.put(words, width, state)
    hits = words[state == _SEEN | _CONTENDED | _ROUNDED | _TERMS]
    return int(hits[0]) if len(hits) else None


def differ_by_rounding(first: Array, second: Array, in_one_warp: Array) -> bool:
    """For words that hold floats. A sum may cancel, so the scale is the largest of them all.

    Two warps may hold parts of a sum that nobody has joined, which are often near each other too.
    """
    if first.itemsize == 1:
        return False
    ours, theirs = (np.ascontiguousarray(each).view(f"f{first.itemsize}").astype(float) for each in (first, second))
    scale = np.abs(ours[np.isfinite(ours)]).max(initial=0)
    step = np.where(in_one_warp | (first.itemsize == 2), _BFLOAT16_STEP, _FEW_FLOAT32_STEPS)[:, None]
    return bool(((first == second) | (np.abs(ours - theirs) <= scale * step)).all())
