"""Running one job on this machine."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from bitwatch.probes.family import Archive, Context, Inquiry, Job, JobOutcome, explain_result, run_job
from bitwatch.probes.result import Result


@contextlib.contextmanager
def job_context(strict: bool = False, archive: Archive | None = None) -> Iterator[Context]:
    with tempfile.TemporaryDirectory(prefix="bitwatch-") as scratch:
        yield Context(Path(scratch), _fetch_artifact, strict, archive=archive)


def run_here(job: Job[Any], keep: Callable[[Result], None], archive: Archive | None = None) -> JobOutcome:
    with job_context(archive=archive) as context:
        return run_job(job, context, keep)


def explain_here(job: Job[Any], result: Result, inquiry: Inquiry) -> dict[str, JsonValue]:
    with job_context() as context:
        return explain_result(job, result, context, inquiry)


def _fetch_artifact(uri: str, folder: Path) -> Path:
    from bitwatch.tracking.store.client import (
        fetch_artifact,  # MLflow takes seconds to import, and most jobs do without
    )

    return fetch_artifact(uri, folder)
