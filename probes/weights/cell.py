"""Two checkpoints as one result."""

from collections.abc import Iterator, Mapping

from pydantic import JsonValue

from bitwatch.probes.errors import listing
from bitwatch.probes.family import Job
from bitwatch.probes.result import Finding, Result, Status
from bitwatch.probes.weights import wording
from bitwatch.probes.weights.account import draw_up, worst_status
from bitwatch.probes.weights.graph_constants import Sides, in_nodes, without_constants
from bitwatch.probes.weights.judging import Entry
from bitwatch.probes.weights.patterns import Renames, matches
from bitwatch.probes.weights.remedies import remedies
from bitwatch.probes.weights.spec import WeightsSpec
from bitwatch.probes.weights.tensor import for_matching


def compare_checkpoints(job: Job[WeightsSpec], sides: Sides, always_hash: bool) -> Result:
    """Hashing takes ten times as long as comparing, so without `always_hash` it is done only to check a hash."""
    spec, renames = job.spec, Renames(job.spec.rename)
    expected = {"baseline": spec.baseline_sha256, "candidate": spec.candidate_sha256}
    hashes = {role: side.sha256() for role, side in sides.items() if always_hash or expected[role]}
    stored = {role: for_matching(side.tensors) for role, side in sides.items()}
    ignored = {
        role: [each for each in side if any(matches(pattern, each) for pattern in spec.ignore)]
        for role, side in stored.items()
    }
    constants = in_nodes(sides, stored)
    left_out = {each for tensors in (*ignored.values(), *constants.values()) for each in tensors}
    baseline, candidate = ([each for each in side if each not in left_out] for side in stored.values())
    account = draw_up(baseline, candidate, renames, spec.tied)
    account = without_constants(account, sides, constants)
    entries, status = account.entries, worst_status(account.entries)
    # Two files are not damaged in the same way unless one is a copy of the other, so agreement needs no checksums.
    if status.fails or len(set(hashes.values())) < 2:
        for side in sides.values():
            side.check_archives()
    reason, wrong_hashes = wording.reason(entries, status), dict(_wrong_hashes(expected, sides, hashes))
    if wrong_hashes:
        whose = " and the ".join(f"{role}'s" for role in wrong_hashes)
        status, reason = Status.MISMATCH, f"The {whose} SHA-256 is not the one expected. {reason}"
    unread: dict[str, Mapping[str, list[str]]] = {
        "ignored": {role: [each.name for each in tensors] for role, tensors in ignored.items()},
        "graph_constants": {role: [each.name for each in tensors] for role, tensors in constants.items()},
        "not_tensors": {role: side.others for role, side in sides.items()},
    }
    details = {"counts": wording.counts(entries), "tensors": [_as_json(entry) for entry in entries], **unread}
    details["unconfirmed"] = [[link.baseline.name, link.candidate.name] for link in account.unconfirmed]
    return job.result(
        job.cells[0],
        status,
        reason,
        comparisons=[comparison for entry in entries for comparison in entry.comparisons],
        findings=[
            *(Finding(kind="sha256", message=message) for message in wrong_hashes.values()),
            *wording.findings(account),
            *remedies(entries, [*baseline, *candidate], all(side.is_graph for side in sides.values())),
            *_unread_findings(unread),
            *_unused_patterns(spec, sides, renames),
            *(finding for side in sides.values() for finding in side.findings),
        ],
        marks=[
            *(f"the {role}'s SHA-256 is {hashes[role]}" for role in wrong_hashes),
            *(_mark(entry) for entry in entries if entry.status.fails),
        ],
        cause={"summary": [*wrong_hashes.values(), *wording.cause(entries)]} if status.fails else {},
        facts=_facts(spec, sides, hashes),
        details=details,
    )


def _wrong_hashes(
    wanted: Mapping[str, str | None], sides: Sides, hashes: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    for role, expected in wanted.items():
        if expected and expected != hashes[role]:
            files = [file.name for file in sides[role].files]
            joined = f" It covers these files, one after another: {listing(files)}." * (len(files) > 1)
            yield role, f"The {role}'s SHA-256 is {hashes[role]}, and {expected} was expected.{joined}"


def _unread_findings(unread: Mapping[str, Mapping[str, list[str]]]) -> Iterator[Finding]:
    why = {
        "ignored": "as asked",
        "graph_constants": "being shapes, indices or scalars of the graph",
        "not_tensors": "being no tensors",
    }
    for kind, sides in unread.items():
        for role, names in sides.items():
            if names:
                yield Finding(kind=kind, message=f"Left out of the {role}, {why[kind]}: {listing(names, 6)}.")


def _unused_patterns(spec: WeightsSpec, sides: Sides, renames: Renames) -> Iterator[Finding]:
    tensors = [each for side in sides.values() for each in side.tensors]
    unused = {
        key: [pattern for pattern in patterns if not any(matches(pattern, each) for each in tensors)]
        for key, patterns in (("ignore", spec.ignore), ("tied", spec.tied))
    }
    for key, patterns in (unused | {"rename": renames.unused}).items():
        for pattern in patterns:
            yield Finding(kind="unused_pattern", message=f'The {key} pattern "{pattern}" matches no tensor.')


def _mark(entry: Entry) -> str:
    """With the values' hashes, so that accepting one change of a tensor does not excuse the next."""
    names = " -> ".join(each.name for each in (*entry.baseline, *entry.candidate))
    hashes = [each.digest[:12] for each in (*entry.baseline, *entry.candidate) if entry.candidate]
    return " ".join([entry.kinds[0], names, *hashes])


def _facts(spec: WeightsSpec, sides: Sides, hashes: Mapping[str, str]) -> dict[str, str]:
    facts = {"baseline": spec.baseline, "candidate": spec.candidate}
    facts |= {f"{role}_sha256": value for role, value in hashes.items()}
    facts |= {f"{role}_pinned": side.address for role, side in sides.items() if side.entries[0].on_hub}
    settings = spec.model_dump(include={"ignore", "rename", "tied"}, exclude_defaults=True)
    return facts | {key: str(value) for key, value in settings.items()}


def _as_json(entry: Entry) -> JsonValue:
    return {
        "kinds": [*entry.kinds],
        "status": entry.status.value,
        "baseline": [each.name for each in entry.baseline],
        "candidate": [each.name for each in entry.candidate],
        "note": entry.note,
    }
