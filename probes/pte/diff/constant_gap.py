"""How far a constant moved. A retrained model changes all of them, so this measures only what a finding says."""

import math
from dataclasses import dataclass

import numpy as np

from bitwatch.probes.numerics.chunks import Scratch, bit_chunks, distances
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.numerics.measure import measure


@dataclass
class Gap:
    elements: int
    differing: int = 0
    max_ulp: int = 0
    max_abs_error: float = 0
    worst_index: list[int] | None = None
    nonfinite_mismatches: int = 0


def measure_gap(old: Array, new: Array, scratch: Scratch) -> Gap:
    """Of two arrays with one type and shape. The scratch is the caller's, since fresh pages cost more than the sums."""
    number = FORMATS[old.dtype.name]
    if old.dtype == np.float32 and (gap := _finite_gap(old, new, scratch)):
        return gap
    full = measure(old, new, number).differences
    sizes = full.max_ulp or 0, full.max_abs_error or 0
    return Gap(full.elements, full.differing, *sizes, full.worst_index, full.nonfinite_mismatches)


def _finite_gap(old: Array, new: Array, scratch: Scratch) -> Gap | None:
    number, gap, start, worst = FORMATS["float32"], Gap(old.size), 0, None
    for left, right in zip(bit_chunks(old, number), bit_chunks(new, number), strict=True):
        scratch.resize(left.size)
        flipped = np.bitwise_xor(left, right, out=scratch.get("flipped", left.dtype))
        if differing := int(np.count_nonzero(flipped)):
            errors = scratch.get("errors", np.float32)
            with np.errstate(all="ignore"):
                np.abs(np.subtract(right.view(np.float32), left.view(np.float32), out=errors), out=errors)
            if not math.isfinite(largest := float(errors.max())):
                return None
            if worst is None or largest > gap.max_abs_error:
                gap.max_abs_error, worst = largest, start + int((errors if largest else flipped).argmax())
            gap.differing += differing
            gap.max_ulp = max(gap.max_ulp, int(distances(left, right, flipped, number, scratch).max()))
        start += left.size
    gap.worst_index = None if worst is None else [int(index) for index in np.unravel_index(worst, old.shape)]
    return gap
