"""Comparing named tensors: measure, judge, and say the outcome in a sentence."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from bitwatch.probes.errors import listing
from bitwatch.probes.numerics.formats import FORMATS, Array, NumberFormat, type_name
from bitwatch.probes.numerics.measure import measure
from bitwatch.probes.numerics.mismatched import kept_output
from bitwatch.probes.numerics.tolerance import Tolerance, judge
from bitwatch.probes.result import Comparison, Differences, Finding, KeptOutput, Status

DEFAULT = Tolerance()
_PROVES_LITTLE = " Their agreement proves little; try realistic inputs."


def compare_tensors(
    baseline: ArrayLike, candidate: ArrayLike, tolerance: Tolerance = DEFAULT, *, name: str = "tensor"
) -> Comparison:
    """Measure how two tensors differ and judge it. Types are never converted and shapes never broadcast."""
    return _compare(name, np.asarray(baseline), np.asarray(candidate), tolerance)


def compare_as(
    common: np.dtype[np.generic], name: str, baseline: Array, candidate: Array, tolerance: Tolerance
) -> Comparison:
    """Tensors of two types, in one that holds both. The default tolerance is the coarser type's, which can be met."""
    formats = [FORMATS[type_name(each)] for each in (baseline, candidate)]
    coarser = max(formats, key=lambda number: number.default_tolerance or 0)
    precision = coarser if coarser.default_tolerance else None
    return _compare(name, baseline.astype(common), candidate.astype(common), tolerance, precision=precision)


def compare_named(
    baseline: Mapping[str, Array],
    candidate: Mapping[str, Array],
    tolerance_for: Callable[[str], Tolerance],
    tf32: bool = False,
) -> list[Comparison]:
    """Compare every tensor of either side, holding one pair at a time."""
    return [
        _compare(
            name,
            baseline[name] if name in baseline else None,  # noqa: SIM401 - get() would hide a reader's KeyError
            candidate[name] if name in candidate else None,  # noqa: SIM401
            tolerance_for(name),
            tf32,
        )
        for name in dict.fromkeys([*baseline, *candidate])
    ]


def _compare(
    name: str,
    baseline: Array | None,
    candidate: Array | None,
    tolerance: Tolerance,
    tf32: bool = False,
    precision: NumberFormat | None = None,
) -> Comparison:
    if baseline is None or candidate is None:
        found = _unpaired(baseline, candidate)
        status, reason = Status.MISMATCH, f"the {'baseline' if baseline is None else 'candidate'} lacks it"
    elif type_name(baseline) != type_name(candidate):
        found = _unpaired(baseline, candidate)
        status, reason = Status.MISMATCH, f"the type changed from {type_name(baseline)} to {type_name(candidate)}"
    elif baseline.shape != candidate.shape:
        found = _unpaired(baseline, candidate)
        status, reason = Status.MISMATCH, f"the shape changed from {list(baseline.shape)} to {list(candidate.shape)}"
    elif type_name(baseline) == "string":
        found = _measure_strings(baseline, candidate)
        status = Status.MISMATCH if found.differing else Status.IDENTICAL
        reason = f"{found.differing:,} of {found.elements:,} strings differ"
    else:
        if tf32 and type_name(_real(baseline)) == "float32":
            precision = FORMATS["float16"]
        found, broken_limit = judge(_real(baseline), _real(candidate), tolerance, precision)
        status, reason = _in_words(found, broken_limit)
    return Comparison(
        **found.model_dump(),
        name=name,
        status=status,
        reason=reason,
        dtype=None if baseline is None else type_name(baseline),
        shape=None if baseline is None else list(baseline.shape),
        candidate_dtype=None if candidate is None else type_name(candidate),
        candidate_shape=None if candidate is None else list(candidate.shape),
        kept=kept_output(candidate, tolerance, precision) if status.fails and candidate is not None else None,
    )


def is_within(kept: KeptOutput, earlier: Array, later: Array) -> bool:
    """Whether an output has stayed within the tolerance that it was judged by."""
    tolerance, precision = Tolerance.model_validate(kept.tolerance), FORMATS.get(kept.precision or "")
    return _compare("", earlier, later, tolerance, precision=precision).status.agrees


def _in_words(found: Differences, broken_limit: str | None) -> tuple[Status, str]:
    if not found.differing:
        return Status.IDENTICAL, "the same bits"
    count = f"{found.differing:,} of {found.elements:,} elements differ"
    if found.nonfinite_mismatches:
        return Status.MISMATCH, f"{count}, {found.nonfinite_mismatches:,} of them in being NaN or infinite"
    size = f"{count}, by up to {found.max_abs_error:.3g} ({found.max_ulp:,} ULP)"
    if broken_limit:
        return Status.MISMATCH, f"{size}, which breaks {broken_limit}"
    return Status.CLOSE, f"{size}, within tolerance"


def _real(array: Array) -> Array:
    """A complex tensor as its real and imaginary parts, along a new last axis."""
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def _measure_strings(baseline: Array, candidate: Array) -> Differences:
    differs = np.asarray(baseline.astype(object) != candidate.astype(object))
    worst = [int(index) for index in np.unravel_index(differs.argmax(), differs.shape)] if differs.any() else None
    return Differences(elements=baseline.size, differing=int(differs.sum()), worst_index=worst)


def _unpaired(baseline: Array | None, candidate: Array | None) -> Differences:
    """With no element-wise pairing, every element counts as differing, and each side is described alone."""
    sides = {"baseline": _alone(baseline), "candidate": _alone(candidate)}
    elements = max(side.elements for side in sides.values())
    own = {key: value for role, side in sides.items() for key, value in side if key.startswith(role)}
    return Differences(elements=elements, differing=elements, **own)


def _alone(array: Array | None) -> Differences:
    if array is None or type_name(array) not in FORMATS:
        return Differences(elements=0 if array is None else array.size, differing=0)
    return measure(array, array, FORMATS[type_name(array)]).differences


def overall(comparisons: Sequence[Comparison], noun: str) -> tuple[Status, str]:
    """The status of a whole cell and its one-sentence reason. `noun` is what the tensors are to the user."""
    if not comparisons:
        return Status.UNVERIFIED, f"There is no {noun} to compare."
    worst = max(comparisons, key=lambda comparison: (comparison.status.severity, comparison.max_abs_error or 0))
    if worst.status is Status.IDENTICAL:
        subject = f"All {len(comparisons)} {noun}s have" if len(comparisons) > 1 else f"The {noun} has"
        return worst.status, f"{subject} the same bits on both sides."
    alike = sum(comparison.status is worst.status for comparison in comparisons)
    state = "mismatch" if worst.status is Status.MISMATCH else f"are {worst.status}"
    if worst.status is Status.CLOSE and alike < len(comparisons):
        state += ", and the rest identical"
    share = f" ({alike} of {len(comparisons)} {noun}s {state})" if len(comparisons) > 1 else ""
    return worst.status, f"{worst.label}: {worst.reason}{share}."


def tensor_findings(comparisons: Sequence[Comparison]) -> list[Finding]:
    """What makes the tensors' agreement worth less than it seems, or explains their disagreement."""
    labels: dict[tuple[str, str], list[str]] = defaultdict(list)
    for comparison in comparisons:
        for oddity in _oddities(comparison):
            labels[oddity].append(comparison.label)
    findings = [Finding(kind=kind, message=text.format(listing(names))) for (kind, text), names in labels.items()]
    if comparisons and all(comparison.status.agrees and not comparison.elements for comparison in comparisons):
        findings.append(Finding(kind="empty", message="Every tensor is empty: only types and shapes were compared."))
    return findings


def _oddities(each: Comparison) -> Iterator[tuple[str, str]]:
    """Each a kind of finding, and its message with a place for the tensors' names."""
    for kind, what, left, right in (
        ("all_zero", "All zeros", each.baseline_all_zero, each.candidate_all_zero),
        ("all_nan", "All NaN", each.baseline_all_nan, each.candidate_all_nan),
    ):
        if left and right:
            yield kind, f"{what} on both sides: {{}}.{_PROVES_LITTLE}"
        elif left or right:
            yield kind, f"{what} on the {'baseline' if left else 'candidate'} only: {{}}."
    if min(each.baseline_nonfinite, each.candidate_nonfinite) > each.elements / 2 and not each.baseline_all_nan:
        yield "nonfinite", f"Mostly NaN or infinite on both sides: {{}}.{_PROVES_LITTLE}"
