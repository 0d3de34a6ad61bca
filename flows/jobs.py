"""Running one job on this machine."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bitwatch.probes.family import Context, Job, JobOutcome, run_job
from bitwatch.probes.result import Result


def run_here(job: Job[Any], keep: Callable[[Result], None], strict: bool = False) -> JobOutcome:
    with tempfile.TemporaryDirectory(prefix="bitwatch-") as scratch:
        return run_job(job, Context(Path(scratch), _fetch_artifact, strict), keep)


def _fetch_artifact(uri: str, folder: Path) -> Path:
    from bitwatch.tracking.store import fetch_artifact  # MLflow takes seconds to import, and most jobs do without

    return fetch_artifact(uri, folder)
