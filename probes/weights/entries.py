"""What became of one tensor: measured, judged, and said in a sentence."""

import sys
from dataclasses import dataclass, field

import numpy as np

from bitwatch.probes.numerics.compare import compare_tensors
from bitwatch.probes.numerics.formats import FORMATS, Array, type_name
from bitwatch.probes.numerics.tolerance import EXACT
from bitwatch.probes.result import Comparison, Status
from bitwatch.probes.weights import values
from bitwatch.probes.weights.tensor import Link, Tensor
from bitwatch.probes.weights.unmatched import Unpaired, nearest_axes

_NEARLY_ALL = 0.99


@dataclass
class Entry:
    """One line of the account."""

    kinds: list[str]
    status: Status
    baseline: list[Tensor]
    candidate: list[Tensor]
    note: str
    comparisons: list[Comparison] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    flushed: int = 0
    """How many values a cast turned into zero."""

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.baseline, *self.candidate]


@dataclass
class _Rounding:
    differing: int = 0
    flushed: int = 0
    nonzero: int = 0
    """After the cast."""
    overflowed: int = 0
    largest: float = 0


def _described(array: Array) -> str:
    return f"{type_name(array)} {list(array.shape)}"


def _both_names(link: Link) -> str:
    old, new = link.sides
    return old.name if old.name == new.name else f"{old.name} (now {new.name})"


def judge_link(link: Link, copy_of: Tensor | None) -> Entry:
    old, new = link.sides
    if link.axes is not None and not link.found_in:
        return _faithful(link, link.axes)
    kind, what, comparison = _difference(old, new)
    if link.found_in is new:
        kind, note = "swapped", f"{new.name} holds the values of {old.name}, and not those that it has in the baseline."
        comparison = _comparison(old, new, Status.MISMATCH, "it has the name of another tensor", new.array.size)
    elif link.found_in:
        kind, note = "swapped", f"The values of {old.name} are in {link.found_in.name}, and belong in {new.name}."
    elif copy_of:
        kind = "duplicated"
        note = f"{new.name} is a copy of {copy_of.name}, in place of the baseline's {old.name}: {what}."
    else:
        note = f"{_both_names(link)}: {what}."
    return Entry([kind], Status.MISMATCH, [old], [new], note, [comparison])


def judge_broken_rename(link: Link, stated: str) -> Entry:
    old, new = link.sides
    note = f"The values of {old.name} are in {new.name}, but rename says that they belong in {stated}."
    comparison = _comparison(old, new, Status.MISMATCH, f"it is not named {stated}", new.array.size)
    return Entry(["swapped"], Status.MISMATCH, [old], [new], note, [comparison])


def judge_exception(link: Link, faithful: Entry, kind: str, why: str, remedy: str) -> Entry:
    """For values that are faithful, but that a loader would miss or misread."""
    comparison = _comparison(*link.sides, Status.MISMATCH, why, link.baseline.array.size)
    kinds = [kind, *(each for each in faithful.kinds if each in ("renamed", "transposed"))]
    note = f"{_both_names(link)}: {why}. If that is meant, {remedy}."
    return Entry(kinds, Status.MISMATCH, [link.baseline], [link.candidate], note, [comparison], [link])


def judge_unpaired(unpaired: Unpaired, stated: str | None) -> Entry:
    """`stated` is the name that the user gave it, if the candidate has no such name."""
    tensor, copy_of = unpaired.tensor, unpaired.copy_of
    sides = ([tensor], []) if unpaired.in_baseline else ([], [tensor])
    own, other = ("baseline", "candidate") if unpaired.in_baseline else ("candidate", "baseline")
    if unpaired.tied and copy_of and not stated:
        note = f"{tensor.name} is tied to {copy_of.name} in the {own}, and the {other} stores them once."
        link = unpaired.across
        if not link or link.axes is None or link.baseline.array.dtype == link.candidate.array.dtype:
            return Entry(["tied"], Status.IDENTICAL, *sides, note)
        cast = _faithful(link, link.axes)
        cast.comparisons[0].name = tensor.name
        kinds, note = (["changed"], cast.note) if cast.status.fails else (["tied", "cast"], note)
        return Entry(kinds, cast.status, *sides, note, cast.comparisons, cast.links, cast.flushed)
    subject = f"{tensor.name} ({_described(tensor.array)})"
    if stated:
        kind, note = "dropped", f"{subject} is not in the candidate, where rename says that it is {stated}."
    elif unpaired.in_baseline:
        kind, note = "dropped", f"{subject} is not in the candidate."
        note += f" It equals {copy_of.name}; if the two are tied, list it as tied." if copy_of else ""
    elif copy_of:
        kind = "duplicated"
        note = f"{subject} is a second copy of {copy_of.name}. If the two are tied, list it as tied."
    else:
        kind, note = "added", f"{subject} is not in the baseline."
    old, new = (tensor, None) if unpaired.in_baseline else (None, tensor)
    comparison = _comparison(old, new, Status.MISMATCH, f"the {other} lacks it", tensor.array.size)
    return Entry([kind], Status.MISMATCH, *sides, note, [comparison])


def _comparison(old: Tensor | None, new: Tensor | None, status: Status, reason: str, differing: int) -> Comparison:
    subject = old or new
    assert subject
    return Comparison(
        name=subject.name,
        status=status,
        reason=reason,
        elements=subject.array.size,
        differing=differing,
        dtype=type_name(old.array) if old else None,
        shape=list(old.array.shape) if old else None,
        candidate_dtype=type_name(new.array) if new else None,
        candidate_shape=list(new.array.shape) if new else None,
    )


def _faithful(link: Link, axes: values.Axes) -> Entry:
    old, new = link.sides
    changes = {}
    if old.name != new.name and not link.whole:
        changes["renamed"] = f"renamed to {new.name}"
    if values.is_transposed(axes):
        shapes = f"from {list(old.array.shape)} to {list(new.array.shape)}"
        changes["transposed"] = f"transposed {shapes} by axes {list(axes)}"
    if old.array.dtype == new.array.dtype:
        comparison, flushed = _comparison(old, new, Status.IDENTICAL, "the same bits", 0), 0
        comparison.bits_flipped = comparison.max_ulp = comparison.max_abs_error = 0
    else:
        rounding = _rounding(old.array.transpose(axes), new.array)
        cast = changes["cast"] = f"cast from {type_name(old.array)} to {type_name(new.array)}"
        comparison, flushed = _comparison(old, new, Status.CLOSE, cast, rounding.differing), rounding.flushed
        comparison.max_abs_error = rounding.largest
        if rounding.overflowed or _underflows(old.array.transpose(axes), new.array, rounding):
            lost, how = (rounding.overflowed, "overflow") if rounding.overflowed else (flushed, "underflow to zero")
            comparison.status, comparison.inf_mismatches = Status.MISMATCH, rounding.overflowed
            comparison.reason = f"{lost:,} of {old.array.size:,} elements {how} when {cast}"
            note = f"{_both_names(link)}: {comparison.reason}."
            return Entry(["changed"], Status.MISMATCH, [old], [new], note, [comparison])
    if values.holds_no_number(old.array):
        comparison.baseline_nonfinite = comparison.candidate_nonfinite = old.array.size
    note = f"{old.name} is {', and '.join(changes.values()) or 'the same'}."
    return Entry(list(changes) or ["same"], comparison.status, [old], [new], note, [comparison], [link], flushed)


def _rounding(baseline: Array, candidate: Array) -> _Rounding:
    found = _Rounding()
    if not (baseline.dtype.kind == "c" or (values.is_float(baseline.dtype) and values.is_float(candidate.dtype))):
        return found
    widest = max(baseline.dtype, candidate.dtype, key=lambda dtype: dtype.itemsize)
    wide = widest if widest.itemsize >= 4 else np.dtype("float32")
    with np.errstate(all="ignore"):
        for block in values.blocks(baseline, candidate):
            before, after = (values.converted(each, wide) for each in block)
            errors = np.abs(after - before)
            if not np.isfinite(largest := errors.max()):
                finite = np.isfinite(after)
                lost = (np.isfinite(before) & ~finite) | (np.isinf(before) & (before != after))
                found.overflowed += int(np.count_nonzero(lost))
                errors = np.where(finite & ~lost, errors, 0)
                largest = errors.max()
            found.differing += int(np.count_nonzero(errors != 0))
            zeros = after == 0
            found.nonzero += zeros.size - int(np.count_nonzero(zeros))
            if zeros.any():
                found.flushed += int(np.count_nonzero(zeros & (before != 0)))
            found.largest = min(max(found.largest, float(largest)), sys.float_info.max)
    found.differing += found.overflowed
    return found


def _underflows(baseline: Array, candidate: Array, rounding: _Rounding) -> bool:
    """Whether zero took nearly all of its values, or most of their sum. Dead channels beside live ones are neither."""
    if rounding.flushed <= rounding.nonzero:  # and each value that was lost is smaller than each that was kept
        return False
    if rounding.flushed >= _NEARLY_ALL * (rounding.flushed + rounding.nonzero):
        return True
    lost = kept = 0.0
    for before, after in values.blocks(baseline, candidate):
        sizes = np.abs(values.converted(before, np.dtype("complex128")))
        lost += sizes[after == 0].sum()
        kept += sizes[(after != 0) & np.isfinite(sizes)].sum()
    return lost > kept


def looks_quantized(old: Tensor, new: Tensor) -> bool:
    """Floats that became integers far beyond their own range, which no cast would do."""
    before, after = old.array, new.array
    if not (values.is_float(before.dtype) and after.dtype.kind in "iu" and before.size and after.size):
        return False
    return max(int(after.max()), -int(after.min())) > 2 * max(float(before.max()), -float(before.min()), 1)


def _difference(old: Tensor, new: Tensor) -> tuple[str, str, Comparison]:
    """The kind of fault, its words, and its measurements."""
    before, after = old.array, new.array
    retyped, same_bytes = type_name(before) != type_name(after), values.same_bytes(before, after)
    axes = None if same_bytes else nearest_axes(before, after)
    if axes is None or (retyped and {before.dtype.kind, after.dtype.kind} & {"c", "S"}):
        kind = "retyped" if retyped and (same_bytes or before.shape == after.shape) else "reshaped"
        what = f"{_described(before)} became {_described(after)}{', with the same bytes' if same_bytes else ''}"
        return kind, what, _comparison(old, new, Status.MISMATCH, what, before.size)
    if looks_quantized(old, new):
        what = f"{_described(before)} was quantized to {type_name(after)}"
        return "changed", what, _comparison(old, new, Status.MISMATCH, what, before.size)
    before, steps = before.transpose(axes), ["transposing"] if values.is_transposed(axes) else []
    if retyped:
        steps.append(f"a cast from {type_name(before)} to {type_name(after)}")
        # A cast that loses no value would have been accepted, so an integer's loss is measured in a type that shows it.
        common = after.dtype if values.is_float(before.dtype) and values.is_float(after.dtype) else np.dtype("float64")
        before, after = values.converted(before, common), values.converted(after, common)
    if type_name(before) not in FORMATS and before.dtype.kind not in "cS":
        before, after = (values.converted(each, np.dtype("float64")) for each in (before, after))
    comparison = compare_tensors(before, after, EXACT, name=old.name)
    what = comparison.reason.removesuffix(", which breaks exact bits")
    if comparison.candidate_all_zero and not comparison.baseline_all_zero:
        what += ", and it is now all zeros"
    if steps:
        what += f", after allowing for {' and '.join(steps)}"
    sides = _comparison(old, new, Status.MISMATCH, what, 0)
    told = ("status", "reason", "dtype", "shape", "candidate_dtype", "candidate_shape")
    return "changed", what, comparison.model_copy(update={key: getattr(sides, key) for key in told})
