"""The `weights` family: every tensor of two checkpoints, accounted for one to one."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from bitwatch.probes.errors import UserError, listing
from bitwatch.probes.family import Check, Context, Family, Job
from bitwatch.probes.files.checkpoints.checkpoint import Checkpoint, local_files
from bitwatch.probes.files.location import Location
from bitwatch.probes.result import Cause, Finding, Result, Status
from bitwatch.probes.weights import report
from bitwatch.probes.weights.account import Account, Sides
from bitwatch.probes.weights.spec import WeightsSpec


class WeightsFamily(Family[WeightsSpec]):
    spec = WeightsSpec
    details_type = report.WeightsDetails

    def jobs(self, spec: WeightsSpec, folder: Path) -> list[Job[WeightsSpec]]:
        return [Job(spec, spec.pool, (spec.candidate,), folder)]

    def run(self, job: Job[WeightsSpec], context: Context) -> Iterator[Result]:
        written = {"baseline": job.spec.baseline, "candidate": job.spec.candidate}
        sides = {role: Checkpoint(Location.in_job(job, path), context) for role, path in written.items()}
        yield _compare(job, sides, always_hash=not context.strict)  # an alert says which file changed

    def files(self, spec: WeightsSpec, folder: Path) -> dict[str, list[Path]]:
        return local_files((spec.baseline, spec.candidate), folder)

    def examine(self, job: Job[WeightsSpec], context: Context) -> Iterator[Check]:
        for written in dict.fromkeys((job.spec.baseline, job.spec.candidate)):
            try:
                count = len(Checkpoint(Location.in_job(job, written), context).tensors)
            except UserError as error:
                yield Check(written, False, str(error))
            else:
                yield Check(written, bool(count), f"Tensors in it: {count:,}.{'' if count else ' Name another file.'}")


def _compare(job: Job[WeightsSpec], sides: Sides, always_hash: bool) -> Result:
    """Hashing takes ten times as long as comparing, so without `always_hash` it is done only to check a hash."""
    expected = {"baseline": job.spec.baseline_sha256, "candidate": job.spec.candidate_sha256}
    hashes = {role: side.sha256() for role, side in sides.items() if always_hash or expected[role]}
    account = Account(sides, job.spec)
    # Two files are not damaged in the same way unless one is a copy of the other, so agreement needs no checksums.
    if account.faults or len(set(hashes.values())) < 2:
        for side in sides.values():
            side.check_archives()
    details = report.details(account)
    verdict = report.judge(account, details)
    wrong = {
        role: f"The {role}'s SHA-256 is {found}, and {expected[role]} was expected.{_files_covered(sides[role])}"
        for role, found in hashes.items()
        if expected[role] not in (None, found)
    }
    if wrong:
        whose = " and the ".join(f"{role}'s" for role in wrong)
        verdict.status, verdict.reason = (
            Status.MISMATCH,
            f"The {whose} SHA-256 is not the one expected. {verdict.reason}",
        )
        verdict.findings[:0] = [Finding(kind="sha256", message=message) for message in wrong.values()]
    verdict.findings += [finding for side in sides.values() for finding in side.findings]
    return job.judged(
        job.cells[0],
        verdict,
        marks=[*(f"the {role}'s SHA-256 is {hashes[role]}" for role in wrong), *map(report.mark, account.faults)],
        cause=Cause(summary=[*wrong.values(), *report.cause(account.faults)]) if verdict.status.fails else Cause(),
        facts=_facts(job.spec, sides, hashes),
        details=details,
    )


def _files_covered(side: Checkpoint) -> str:
    names = [file.name for file in side.files]
    return f" It covers these files, one after another: {listing(names)}." if len(names) > 1 else ""


def _facts(spec: WeightsSpec, sides: Sides, hashes: Mapping[str, str]) -> dict[str, str]:
    facts = {"baseline": spec.baseline, "candidate": spec.candidate}
    facts |= {f"{role}_sha256": value for role, value in hashes.items()}
    facts |= {f"{role}_pinned": side.address for role, side in sides.items() if side.entries[0].on_hub}
    settings = spec.model_dump(include={"ignore", "rename", "tied", "transposed"}, exclude_defaults=True)
    return facts | {key: str(value) for key, value in settings.items()}


FAMILY = WeightsFamily()
