"""Running jobs on this machine."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import JsonValue

from bitwatch.probes.family import Archive, Context, Inquiry, Job, JobOutcome, explain_result, run_job
from bitwatch.probes.result import Result
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.scratch import remove_abandoned, scratch_folder
from bitwatch.probes.runtimes.time_limit import time_limit

if TYPE_CHECKING:
    from bitwatch.tracking.store.recorder import Recorder


@contextlib.contextmanager
def job_context(strict: bool = False, archive: Archive | None = None) -> Iterator[Context]:
    remove_abandoned()
    with scratch_folder() as scratch:
        resolved: dict[str, str] = {}
        fetch = functools.partial(_fetch_artifact, resolved=resolved)
        yield Context(scratch, fetch, strict, archive=archive, resolved=resolved)


def run_here(job: Job[Any], keep: Callable[[Result], None], archive: Archive | None = None) -> JobOutcome:
    with job_context(archive=archive) as context:
        return run_job(job, context, keep)


def explain_here(job: Job[Any], result: Result, inquiry: Inquiry) -> dict[str, JsonValue]:
    with job_context() as context:
        return explain_result(job, result, context, inquiry)


@dataclass(frozen=True)
class LocalExecutor:
    """Runs the jobs one after another."""

    run_job: Callable[[Job[Any], Callable[[Result], None], Archive], JobOutcome] = run_here
    run_search: Callable[[Job[Any], Result, Inquiry], dict[str, JsonValue]] = explain_here

    def run(self, jobs: Sequence[Job[Any]], recorder: "Recorder", deadline: float) -> Iterator[JobOutcome]:
        from bitwatch.tracking.alerts.archive import StoredArchive

        archive = StoredArchive(recorder.night)
        for number, job in enumerate(jobs, 1):
            progress(f"job {number} of {len(jobs)}: {job.spec.name} ({job.pool})")
            with time_limit(deadline - time.time()):
                done = self.run_job(job, recorder.keep, archive)
            yield done

    def explain(self, job: Job[Any], result: Result, inquiry: Inquiry) -> dict[str, JsonValue]:
        return self.run_search(job, result, inquiry)


def _fetch_artifact(uri: str, folder: Path, resolved: dict[str, str]) -> Path:
    # MLflow takes seconds to import, and most jobs do without.
    from bitwatch.tracking.store.registry import fetch_artifact

    return fetch_artifact(uri, folder, resolved)
