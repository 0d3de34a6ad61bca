"""Compared tensors as text for people. Those that get no line of their own are counted, and named if they fail."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.result import Comparison

MOST_TENSORS = 20
MOST_IN_FULL = 3
_NUMBERED = re.compile(r"(\D*)(0|[1-9][0-9]{0,8})(\D.*)?")


def tensor_lines(comparisons: Sequence[Comparison], is_brief: bool = False) -> list[str]:
    """First the one that the verdict names. The others of each status keep the model's order, in which errors spread.

    `is_brief` is for a model's outputs: a decoder has two a layer, which would bury the verdict.
    """
    worst = max(comparisons, key=lambda each: (each.status.severity, each.max_abs_error or 0), default=None)
    ordered = sorted(comparisons, key=lambda each: (each is not worst, -each.status.severity))
    most, in_full = (3, 1) if is_brief else (MOST_TENSORS, MOST_IN_FULL)
    lines = [line for each in ordered[:in_full] for line in (_summary(each, is_brief), *_measurements(each))]
    lines += [_summary(each, is_brief) for each in ordered[in_full:most]]
    if rest := ordered[most:]:
        counts = []
        for status, count in Counter(each.status for each in rest).items():
            names = f" ({names_in_words(each.name for each in rest if each.status is status)})"
            counts.append(f"{count:,} {status}{'' if status.agrees else names}")
        lines.append(f"  and {len(rest):,} more: {', '.join(counts)}; --json has all")
    return lines


def names_in_words(names: Iterable[str]) -> str:
    """Names that differ only in a layer's number are joined, as a shell would write them: `present.{3..29}.key`."""
    layers: dict[tuple[str, str | None], list[int]] = {}
    for name in dict.fromkeys(names):
        if parts := _NUMBERED.fullmatch(name):
            layers.setdefault((parts[1], parts[3] or ""), []).append(int(parts[2]))
        else:
            layers[name, None] = []
    said = [start + span + (end or "") for (start, end), numbers in layers.items() for span in _spans(numbers) or [""]]
    return listing(one_line(each, 80) for each in said)


def _spans(numbers: Iterable[int]) -> list[str]:
    spans = []
    for _, pairs in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        spans += [f"{{{run[0]}..{run[-1]}}}"] if len(run) > 2 else run
    return spans


def _summary(each: Comparison, is_brief: bool) -> str:
    kind = f"{each.dtype} {each.shape}" if each.dtype else f"{each.candidate_dtype} {each.candidate_shape}"
    reason = each.reason
    if is_brief and each.max_abs_error and not each.nonfinite_mismatches:
        reason = f"{each.differing:,} of {each.elements:,} elements differ, by up to {each.max_abs_error:.3g}"
    return f"  {each.label}, {kind}: {each.status}, {reason}"


def _measurements(each: Comparison) -> list[str]:
    if not (each.differing and each.ulp_histogram):
        return []
    bins = ", ".join(f"{ulp if ulp < 9 else 'above 8'}: {n:,}" for ulp, n in enumerate(each.ulp_histogram) if n)
    return [
        f"    bits flipped {each.bits_flipped:,}; NaN mismatches {each.nan_mismatches:,}; "
        f"infinity mismatches {each.inf_mismatches:,}; worst element at {each.worst_index}",
        f"    largest error {_number(each.max_abs_error)} absolute, {_number(each.max_rel_error)} relative; "
        f"cosine {_number(each.cosine, 9)}; mean magnitude {_number(each.baseline_mean_abs)} "
        f"against {_number(each.candidate_mean_abs)}",
        f"    elements by ULP distance: {bins or 'none'}",
    ]


def _number(value: float | None, digits: int = 4) -> str:
    return "undefined" if value is None else f"{value:.{digits}g}"
