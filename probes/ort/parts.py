"""The verdict across the parts of a model: which op type to suspect, and what to try next."""

from collections import defaultdict
from collections.abc import Sequence

from bitwatch.probes.errors import listing
from bitwatch.probes.ort.records import OrtDetails
from bitwatch.probes.ort.side import CPU
from bitwatch.probes.result import Result, Status, Summary

# Ops that move, count or index values. Nearly every decoder has some that the other parts lack.
_PLUMBING = frozenset(
    "Add Cast Concat ConstantOfShape Div Equal Expand Flatten Gather Identity Mul Range ReduceSum Reshape "
    "Shape Size Slice Split Squeeze Sub Transpose Unsqueeze Where".split()
)


def _proven(part: OrtDetails) -> set[str]:
    """The op types that a right answer vouches for: not those that only ever ran on another provider."""
    placed = part.placement.get("candidate", {})
    elsewhere = {op for provider, ops in placed.items() if provider != part.provider for op in ops}
    return set(part.op_types) - (elsewhere - set(placed.get(part.provider, {})))


def summarize_parts(results: Sequence[Result]) -> list[Summary]:
    by_candidate: dict[str, list[tuple[Result, OrtDetails]]] = defaultdict(list)
    for result in results:
        part = OrtDetails.read(result.details)
        if part.candidate:
            by_candidate[part.candidate].append((result, part))
    return [_verdict(candidate, parts) for candidate, parts in by_candidate.items()]


def _verdict(candidate: str, parts: list[tuple[Result, OrtDetails]]) -> Summary:
    failing = [(result, part) for result, part in parts if _symptom(result)]
    passing = [part for result, part in parts if result.status.agrees and not _symptom(result)]
    unchecked = [part.part for result, part in parts if result.status is Status.UNVERIFIED and not _symptom(result)]
    states = [f"{part.part} {_symptom(result)}" for result, part in failing]
    if passing:
        states.append(f"{listing(part.part for part in passing)} {'agrees' if len(passing) == 1 else 'agree'}")
    if unchecked:
        states.append(f"{listing(unchecked)} could not be checked")
    message = f"With {candidate}: {'; '.join(states)}."
    suspects: list[str] = []
    if failing and all(_may_be_an_op(result) for result, _ in failing):
        suspects, why = _suspects([part for _, part in failing], passing)
        message += f" {why} Try next: {_next_steps(failing[0][1].provider, suspects)}."
    return Summary(
        probe=parts[0][0].probe,
        kind="parts_verdict",
        message=message,
        cells=[result.cell for result, _ in failing],
        details={"candidate": candidate, "suspects": [*suspects]},
    )


def _may_be_an_op(result: Result) -> bool:
    """Not for a candidate that ran no ONNX op, or for a model that has changed since its outputs were accepted."""
    facts = result.facts
    accepted = facts.get("baseline_model_sha256")
    return facts.get("candidate_setup") not in ("outputs", "torch") and accepted in (None, facts.get("model_sha256"))


def _symptom(result: Result) -> str | None:
    if result.status is Status.CRASH:
        return "crashes"
    if result.status is Status.MISMATCH:
        wrong = [comparison for comparison in result.comparisons if comparison.status is Status.MISMATCH]
        if any(comparison.candidate_all_zero for comparison in wrong):
            return "is all zeros"
        return "is all NaN" if any(comparison.candidate_all_nan for comparison in wrong) else "differs"
    # The first output is the part's product. Agreeing on nothing at all vouches for no op.
    first = next(iter(result.comparisons), None)
    if first and first.status.agrees and (first.candidate_all_zero or first.candidate_all_nan):
        return f"is all {'zeros' if first.candidate_all_zero else 'NaN'} on both sides"
    return None


def _suspects(failing: list[OrtDetails], passing: list[OrtDetails]) -> tuple[list[str], str]:
    cleared = set().union(*(_proven(part) for part in passing))
    shared = set.intersection(*(set(part.op_types) for part in failing)) - cleared
    scattered = set().union(*(part.op_types for part in failing)) - cleared
    custom = set().union(*(part.custom_op_types for part in failing))
    # Sharing only plumbing is weaker evidence than each having a computing op of its own.
    ops = shared if shared - _PLUMBING or not scattered - _PLUMBING else scattered
    suspects = sorted(ops & custom or ops - _PLUMBING or ops or scattered)
    if not suspects:
        held = set().union(*(part.op_types for part in failing))
        return [], (
            f"Each op type in the failing parts ({listing(sorted(held - _PLUMBING or held))}) works in another part, "
            "so suspect a shape, a type or a fusion."
        )
    named = f"The suspect is {suspects[0]}" if len(suspects) == 1 else f"The suspects are {listing(suspects)}"
    if not shared >= set(suspects):
        return suspects, f"{named}: no one op type is in every failing part, so there may be several faults."
    if len(failing) > 1:
        return suspects, f"{named}, which the failing parts share."
    return suspects, f"{named}, which {'only the failing part contains' if passing else 'no other part vouches for'}."


def _next_steps(provider: str, suspects: list[str]) -> str:
    steps = [
        "the CPU provider (provider=cpu)" if provider != CPU else "the CPU provider with opt=off, or another release"
    ]
    if suspects:
        steps.append(f"an export without {listing(suspects, 3)}")
    return "; ".join([*steps, "an fp16 build"])
