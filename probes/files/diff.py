"""Two tensor files as one result."""

from collections.abc import Mapping
from pathlib import Path

from bitwatch.probes.files.tensors import TensorFile
from bitwatch.probes.numerics.compare import compare_named, overall, tensor_findings
from bitwatch.probes.numerics.formats import Array, format_named
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.result import Result


def diff_result(baseline: Path, candidate: Path, tolerance: Tolerance, untyped: str | None) -> Result:
    if untyped:
        format_named(untyped)
    left, right = TensorFile(baseline, untyped), TensorFile(candidate, untyped)
    sides: tuple[Mapping[str, Array], Mapping[str, Array]] = left, right
    if len(left) == len(right) == 1 and (left.single or right.single):
        name = next(iter(right if left.single and not right.single else left))
        sides = {name: next(iter(left.values()))}, {name: next(iter(right.values()))}
    comparisons = compare_named(*sides, lambda _: tolerance)
    status, reason = overall(comparisons, "tensor")
    return Result(
        probe=baseline.name,
        family="diff",
        cell=candidate.name,
        status=status,
        reason=reason,
        comparisons=comparisons,
        findings=tensor_findings(comparisons),
        facts={"baseline": str(baseline), "candidate": str(candidate)},
    )
