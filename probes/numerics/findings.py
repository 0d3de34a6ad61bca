"""What makes two tensors' agreement worth less than it seems, or explains their disagreement."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from bitwatch.probes.errors import listing
from bitwatch.probes.result import Comparison, Finding

_PROVES_LITTLE = " Their agreement proves little; try realistic inputs."


def tensor_findings(comparisons: Sequence[Comparison]) -> list[Finding]:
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
