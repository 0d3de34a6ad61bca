"""The verdict on two programs as they are written, before anything runs."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.numerics.verdict import Verdict, worst
from bitwatch.probes.pte.diff.changes import Change
from bitwatch.probes.pte.diff.compare import compare_programs
from bitwatch.probes.pte.diff.summary import SideSummary, summarize
from bitwatch.probes.pte.reader.program import Program
from bitwatch.probes.result import Finding, Status

MOST_FINDINGS_A_KIND = 40
MOST_LISTED_CHANGES = 5000


@dataclass(frozen=True)
class Structure:
    verdict: Verdict
    refused: list[Change]
    """The changes that the probe does not allow."""
    details: dict[str, Any]
    candidate: SideSummary


def judge_structure(old: Program, new: Program, allow: Collection[str]) -> Structure:
    changes = compare_programs(old, new)
    refused = [change for change in changes if not _is_allowed(change, allow)]
    if refused:
        more = f" There are {len(refused) - 1:,} more changes ({_kinds(refused[1:])})." if len(refused) > 2 else ""
        more = f" There is one more change ({refused[1].kind})." if len(refused) == 2 else more
        verdict = Verdict(Status.MISMATCH, refused[0].message + more)
    elif changes:
        verdict = Verdict(Status.CLOSE, f"It changed only in allowed ways: {_kinds(changes)}.")
    else:
        verdict = Verdict(Status.IDENTICAL, "It is the same program.")
    verdict.findings = [*_findings(changes, allow), *_opaque_findings(old, new)]
    gaps = [
        Verdict(Status.UNVERIFIED, missing_data(role, program))
        for role, program in (("baseline", old), ("candidate", new))
        if program.missing
    ]
    findings, verdict.findings = verdict.findings, []
    verdict = worst([verdict, *gaps])
    verdict.findings[:0] = findings
    listed = [
        {"kind": each.kind, "method": each.method, "message": each.message, "allowed": _is_allowed(each, allow)}
        | ({"measured": asdict(each.measured)} if each.measured else {})
        for each in changes[:MOST_LISTED_CHANGES]
    ]
    candidate = summarize(new, old)
    summary = {"baseline": summarize(old, new).model_dump(), "candidate": candidate.model_dump()}
    return Structure(verdict, refused, {"summary": summary, "changes": listed}, candidate)


def missing_data(role: str, program: Program) -> str:
    where = f"not in {listing(file.name for file in program.data_files)}" if program.data_files else "in a .ptd file"
    option = {"baseline": "--a-data or baseline_data", "candidate": "--b-data or candidate_data"}.get(role, "--data")
    keys = listing((one_line(key, 24) for key in program.missing), 3)
    return f"{len(program.missing):,} of the {role}'s constants ({keys}) are {where}. Name its .ptd with {option}."


def _is_allowed(change: Change, allow: Collection[str]) -> bool:
    return all(kind in allow for kind in (change.kind, *change.also))


def _kinds(changes: Sequence[Change]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in Counter(change.kind for change in changes).items())


def _findings(changes: Sequence[Change], allow: Collection[str]) -> Iterator[Finding]:
    totals, shown = Counter(change.kind for change in changes), Counter[str]()
    for change in changes:
        shown[change.kind] += 1
        if shown[change.kind] <= MOST_FINDINGS_A_KIND:
            yield Finding(kind=change.kind, message=change.message + " (allowed)" * _is_allowed(change, allow))
        elif shown[change.kind] == totals[change.kind]:
            rest = totals[change.kind] - MOST_FINDINGS_A_KIND
            yield Finding(kind=change.kind, message=f"And {rest:,} more of this kind, which details.changes lists.")


def _opaque_findings(*programs: Program) -> Iterator[Finding]:
    if parts := dict.fromkeys(what for program in programs for what in program.opaque_parts):
        message = f"Opaque to bitwatch, and compared by hash alone: {listing(parts)}."
        if any(not each.readable for program in programs for each in program.partitions):
            message += " If such a delegate reads a .ptd, that is compared only where it is named."
        yield Finding(kind="opaque", message=message)
