"""The baseline `accepted`: files that a suite keeps for a series, and replaces only when someone accepts an alert."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitwatch.probes.errors import Unavailable, UserError
from bitwatch.probes.family import Archive, Job
from bitwatch.probes.result import Finding
from bitwatch.probes.runtimes.sides import ACCEPTED


@dataclass(frozen=True)
class Series:
    """What one cell has accepted, and may offer for acceptance."""

    job: Job[Any]
    cell: str
    archive: Archive | None

    def last_accepted(self, otherwise: str) -> dict[str, Path] | None:
        """None before the first night. `otherwise` is what to write outside a suite."""
        if self.archive is None:
            raise UserError(f'"{ACCEPTED}" is a baseline only in a suite. {otherwise}')
        return self.archive.last_accepted(self.job, self.cell)

    def keep(self, files: Mapping[str, Path], findings: list[Finding]) -> dict[str, str]:
        """For `Result.kept_files`. A store that is down must not cost the verdict."""
        try:
            return self.archive.keep(files) if self.archive else {}
        except Unavailable as error:
            message = f"Tonight's files could not be stored, so they cannot become the baseline: {error}"
            findings.append(Finding(kind=ACCEPTED, message=message))
            return {}


def nothing_accepted(noun: str, kept: bool) -> str:
    """The reason for a series' first result."""
    then = "Later nights are compared with this one." if kept else "A night with alerts on records the first."
    return f"No {noun} has been accepted yet. {then}"
