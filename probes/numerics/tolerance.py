"""How far a candidate may be from its baseline."""

import itertools
from typing import Any, Self

import ml_dtypes
import numpy as np
from pydantic import Field, model_validator

from bitwatch.probes.keys import Strict
from bitwatch.probes.numerics.chunks import CHUNK, Scratch, bit_chunks, distances
from bitwatch.probes.numerics.formats import Array, format_named, type_name
from bitwatch.probes.numerics.measure import Measurement, measure
from bitwatch.probes.result import Differences

GROSS_ERROR = 0.25


class Tolerance(Strict):
    """Every limit that is set must hold. With none set, the default for the tensor's type applies."""

    exact: bool = False
    max_ulp: int | None = Field(default=None, ge=0)
    rtol: float | None = Field(default=None, ge=0)
    atol: float | None = Field(default=None, ge=0)
    min_cosine: float | None = Field(default=None, gt=-1, le=1)

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, data: Any) -> Any:
        if isinstance(data, dict | cls):
            return data
        if data not in ("exact", "default"):
            raise ValueError('write "exact", "default", or a table of max_ulp, rtol, atol or min_cosine.')
        return {"exact": data == "exact"}

    @model_validator(mode="after")
    def _exact_stands_alone(self) -> Self:
        if self.exact and self.has_limits:
            raise ValueError("exact allows no difference, so it cannot go with another limit. Keep one of them.")
        return self

    def __str__(self) -> str:
        limits = self.model_dump(exclude_defaults=True).items()
        return "exact" if self.exact else ", ".join(f"{key} = {value}" for key, value in limits) or "default"

    @property
    def has_limits(self) -> bool:
        return any(limit is not None for limit in (self.max_ulp, self.rtol, self.atol, self.min_cosine))


EXACT = Tolerance(exact=True)


def judge(
    baseline: Array, candidate: Array, tolerance: Tolerance, default: float | None = None
) -> tuple[Differences, str | None]:
    """Measure two tensors of one type and shape. Also returns the limit that their finite values break, if any.

    `default` replaces their type's default tolerance, for values that were computed in a coarser one.
    """
    number = format_named(type_name(baseline))
    default = default or number.default_tolerance
    rtol = (tolerance.rtol if tolerance.has_limits else default) or 0
    measured = measure(baseline, candidate, number, rtol)
    found = measured.differences
    if not found.differing:
        return found, None
    if tolerance.exact or number.kind == "bool" or not (tolerance.has_limits or default):
        return found, "exact bits"
    if not tolerance.has_limits:
        within = measured.excess <= rtol * measured.baseline_rms
        return found, None if within else f"the default tolerance of {rtol:g}"
    return found, _broken_limit(tolerance, measured)


def _broken_limit(tolerance: Tolerance, measured: Measurement) -> str | None:
    found = measured.differences
    if tolerance.max_ulp is not None and (found.max_ulp or 0) > tolerance.max_ulp:
        return f"max_ulp = {tolerance.max_ulp}"
    # A side that is all zeros has no direction, so it meets no cosine unless the values are equal.
    cosine = -1 if found.cosine is None else found.cosine
    if tolerance.min_cosine is not None and found.max_ulp and cosine < tolerance.min_cosine:
        return f"min_cosine = {tolerance.min_cosine}"
    if (tolerance.rtol is not None or tolerance.atol is not None) and measured.excess > (tolerance.atol or 0):
        return f"rtol = {tolerance.rtol or 0:g}, atol = {tolerance.atol or 0:g}"
    return None


def beyond(baseline: Array, candidate: Array, tolerance: Tolerance) -> Array:
    """For flat tensors that break the tolerance, a flag for each pair that does. A cosine blames all that differ."""
    number = format_named(type_name(baseline))
    rtol, atol = tolerance.rtol, tolerance.atol
    if not tolerance.has_limits and not tolerance.exact and (rtol := number.default_tolerance):
        atol = rtol * measure(baseline, candidate, number).baseline_rms
    flags, scratch = np.zeros(baseline.size, bool), Scratch()
    chunks = zip(bit_chunks(baseline, number), bit_chunks(candidate, number), strict=True)
    with np.errstate(all="ignore"):
        for start, (left, right) in zip(itertools.count(0, CHUNK), chunks):
            a, b = (bits.view(number.dtype).astype(np.float64) for bits in (left, right))
            finite = np.isfinite(a) & np.isfinite(b)
            some = ~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))
            if rtol is not None or atol is not None:
                some |= finite & (np.abs(b - a) > (atol or 0) + (rtol or 0) * np.abs(a))
            if tolerance.max_ulp is not None:
                scratch.resize(left.size)
                some |= finite & (distances(left, right, left ^ right, number, scratch) > float(tolerance.max_ulp))
            flags[start : start + CHUNK] = some
    return flags if flags.any() else baseline.view(number.unsigned) != candidate.view(number.unsigned)


def is_inflated(baseline: Array, candidate: Array, found: Differences) -> bool:
    """Whether the default rule let a gross error pass, as it does when masked logits of -1e9 swell the RMS."""
    # A prime step does not keep landing on the same column.
    sample = baseline.flat[:: 1 if baseline.size < 1 << 16 else 1009 if baseline.size > 1 << 22 else 17]
    with np.errstate(all="ignore"):
        sizes = np.abs(sample.astype(np.float64))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        if not sizes.size or not found.max_abs_error or found.worst_index is None:
            return False
        at_worst = abs(float(baseline[tuple(found.worst_index)]))
        if found.max_abs_error > GROSS_ERROR * (at_worst + np.quantile(sizes, 0.25, method="lower")):
            return True
        # The largest error may be a huge value's own rounding. Huge values stand apart, with none just below them.
        ordinary = sizes[sizes < at_worst / 3]
        if not ordinary.size or ordinary.max() > at_worst / 300:
            return False
        return _has_gross_error(baseline, candidate, float(np.mean(ordinary)))


def _has_gross_error(baseline: Array, candidate: Array, typical: float) -> bool:
    number = format_named(type_name(baseline))
    # Subnormals are coarse, and some devices flush them.
    floor = float(ml_dtypes.finfo(number.dtype).smallest_normal)
    for pair in zip(bit_chunks(baseline, number), bit_chunks(candidate, number), strict=True):
        a, b = (bits.view(number.dtype).astype(np.float64) for bits in pair)
        if (np.abs(b - a) > floor + GROSS_ERROR * (np.abs(a) + typical)).any():
            return True
    return False
