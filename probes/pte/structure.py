"""The verdict on two programs as they are written, before anything runs, and each of them in counts."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.numerics.verdict import Verdict, worst
from bitwatch.probes.pte.details import SideSummary
from bitwatch.probes.pte.diff.changes import Change
from bitwatch.probes.pte.diff.op_names import signature
from bitwatch.probes.pte.reader.program import PORTABLE, Program
from bitwatch.probes.result import Finding, Status

MOST_FINDINGS_A_KIND = 40


def judge_structure(old: Program, new: Program, changes: Sequence[Change], allow: Collection[str]) -> Verdict:
    refused = [change for change in changes if not change.is_allowed(allow)]
    if refused:
        verdict = Verdict(Status.MISMATCH, refused[0].message)
        if len(refused) == 2:
            verdict.reason += f" There is one more change ({refused[1].kind})."
        elif len(refused) > 2:
            verdict.reason += f" There are {len(refused) - 1:,} more changes ({_kinds(refused[1:])})."
    elif changes:
        verdict = Verdict(Status.CLOSE, f"It changed only in allowed ways: {_kinds(changes)}.")
    else:
        verdict = Verdict(Status.IDENTICAL, "It is the same program.")
    sides = {"baseline": old, "candidate": new}
    gaps = [Verdict(Status.UNVERIFIED, missing_data(role, side)) for role, side in sides.items() if side.missing]
    verdict = worst([verdict, *gaps])
    verdict.findings[:0] = [*_findings(changes, allow), *_opaque_findings(old, new)]
    return verdict


def missing_data(role: str, program: Program) -> str:
    where = f"not in {listing(file.name for file in program.data_files)}" if program.data_files else "in a .ptd file"
    option = "--data" if role == "program" else f"--{role}-data or {role}_data"
    keys = listing((one_line(key, 24) for key in program.missing), 3)
    return f"{len(program.missing):,} of the {role}'s constants ({keys}) are {where}. Name its .ptd with {option}."


def _kinds(changes: Sequence[Change]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in Counter(change.kind for change in changes).items())


def _findings(changes: Sequence[Change], allow: Collection[str]) -> Iterator[Finding]:
    totals, shown = Counter(change.kind for change in changes), Counter[str]()
    for change in changes:
        shown[change.kind] += 1
        if shown[change.kind] <= MOST_FINDINGS_A_KIND:
            yield Finding(kind=change.kind, message=change.message + (" (allowed)" if change.is_allowed(allow) else ""))
        elif shown[change.kind] == totals[change.kind]:
            rest = totals[change.kind] - MOST_FINDINGS_A_KIND
            yield Finding(kind=change.kind, message=f"And {rest:,} more of this kind, which details.changes lists.")


def _opaque_findings(*programs: Program) -> Iterator[Finding]:
    if parts := dict.fromkeys(what for program in programs for what in program.opaque_parts):
        message = f"Opaque to bitwatch, and compared by hash alone: {listing(parts)}."
        if any(not each.readable for program in programs for each in program.partitions):
            message += " If such a delegate reads a .ptd, that is compared only where it is named."
        yield Finding(kind="opaque", message=message)


def summarize(program: Program, other: Program) -> SideSummary:
    ops, other_ops = program.ops, other.ops
    digests = {each.blob.digest for each in other.constants if each.blob.data is not None}
    return SideSummary(
        ops=len(ops),
        op_counts=dict(Counter(op.name for op in ops).most_common()),
        delegated_ops=sum(op.backend != PORTABLE for op in ops),
        delegate_calls=len(program.partitions),
        op_types_only_here=sorted({op.name for op in ops} - {op.name for op in other_ops}),
        signatures_only_here=sorted({*map(signature, ops)} - {*map(signature, other_ops)}),
        constants=len(program.constants),
        constants_in_other=sum(each.blob.digest in digests for each in program.constants),
        constant_bytes=sum(each.size or 0 for each in program.constants),
        planned_bytes=sum(size for method in program.methods.values() for size in method.arenas),
        file_bytes=sum(file.stat().st_size for file in (program.path, *program.data_files)),
    )
